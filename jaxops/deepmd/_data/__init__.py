"""Labelled frames in deepmd-kit's four formats, read from disk as they are needed."""

from jaxops.deepmd._data.frames import LABELS, Frames

__all__ = ["LABELS", "Frames"]
