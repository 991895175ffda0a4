"""Labelled frames in deepmd-kit's four formats, read from disk as they are needed."""

from jaxops.deepmd._data.batches import BatchStream
from jaxops.deepmd._data.frames import LABELS, Frames
from jaxops.deepmd._data.loading import TrainingData, load_data
from jaxops.deepmd._data.system import System, find_systems

__all__ = ["LABELS", "BatchStream", "Frames", "System", "TrainingData", "find_systems", "load_data"]
