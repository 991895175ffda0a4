"""The atoms of a batch, grouped by type so that each fitting net runs on its own atoms only."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# One int32 array (chunks, capacity) per type, of indices into the flattened (frames, atoms),
# padded with -1. Only the shapes are static, so any composition that fits shares a compilation.
# Chunks are evaluated one after another, which bounds the memory.
Layout = tuple[Any, ...]


def count_types(atype: np.ndarray, ntypes: int) -> np.ndarray:
    """How many atoms of each type there are in all; padding (-1) is not counted."""
    return np.bincount(atype[atype >= 0], minlength=ntypes)


def make_layout(atype: np.ndarray, capacities: Sequence[int], chunks: int = 1) -> Layout:
    """Group the atoms of `atype` (F, N) into `chunks` blocks of `capacities[t]` for each type t."""
    blocks = []
    for kind, capacity in enumerate(capacities):
        atoms = np.flatnonzero(atype == kind)
        if atoms.size > chunks * capacity:
            raise ValueError(f"{atoms.size} atoms of type {kind} exceed {chunks} x {capacity}")
        block = np.full(chunks * capacity, -1, np.int32)
        block[: atoms.size] = atoms
        blocks.append(block.reshape(chunks, capacity))
    return tuple(blocks)


def round_up(size: int, steps: int = 4) -> int:
    """The next size on a geometric ladder with `steps` (a power of two) rungs per doubling.

    >>> [round_up(size) for size in (0, 7, 9, 64, 65, 192)]
    [0, 7, 10, 64, 80, 192]
    """
    rung = max(1, (1 << int(size).bit_length()) // (2 * steps))
    return rung * math.ceil(size / rung)
