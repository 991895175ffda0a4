"""Labelled frames from deepmd-kit's formats, ASE's and DFT programs', read as they are needed."""

from jaxops.deepmd._data.batches import BatchStream, TrainingData, load_data
from jaxops.deepmd._data.frames import LABELS, Frames, System, cell_with_open_axes, system_groups
from jaxops.deepmd._data.system import find_systems

__all__ = [
    "LABELS",
    "BatchStream",
    "Frames",
    "System",
    "TrainingData",
    "cell_with_open_axes",
    "find_systems",
    "load_data",
    "system_groups",
]
