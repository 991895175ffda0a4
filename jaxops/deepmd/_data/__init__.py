"""Labelled frames from deepmd-kit's formats, ASE's and DFT programs', read as they are needed."""

from jaxops.deepmd._data.batches import BatchStream, TrainingData, load_data
from jaxops.deepmd._data.frames import Frames, System, system_groups
from jaxops.deepmd._data.system import find_systems

__all__ = [
    "BatchStream",
    "Frames",
    "System",
    "TrainingData",
    "find_systems",
    "load_data",
    "system_groups",
]
