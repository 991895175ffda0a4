"""The checksum that model files and checkpoints carry over their contents."""

import hashlib
import json
from typing import Any

import numpy as np


def checksum(tree: Any) -> str:
    """SHA-256 of a tree of JSON values and arrays, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(tree, sort_keys=True, default=_digest).encode()).hexdigest()


def _digest(array: np.ndarray) -> list[Any]:
    array = np.asarray(array, array.dtype.newbyteorder("<"))
    return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
