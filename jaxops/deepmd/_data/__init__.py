"""Labelled frames in deepmd-kit's four formats and in ASE's, read from disk as they are needed."""

from jaxops.deepmd._data.batches import BatchStream
from jaxops.deepmd._data.frames import LABELS, Frames, cell_with_open_axes
from jaxops.deepmd._data.groups import SystemGroup, system_groups
from jaxops.deepmd._data.loading import TrainingData, load_data
from jaxops.deepmd._data.system import System, find_systems

__all__ = [
    "LABELS",
    "BatchStream",
    "Frames",
    "System",
    "SystemGroup",
    "TrainingData",
    "cell_with_open_axes",
    "find_systems",
    "load_data",
    "system_groups",
]
