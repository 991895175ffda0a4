"""Frames divided into batches, each with its tiles and its neighbour list."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops.deepmd._capacity import round_down
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._engine.chunks import atoms_in_memory
from jaxops.deepmd._engine.geometry import Geometry
from jaxops.deepmd._engine.neighbor_list import (
    ATOMS_PER_FRAME,
    LEAST_ATOMS,
    NeighborList,
    NeighborSearch,
)
from jaxops.deepmd._engine.tiles import sort_into_tiles
from jaxops.deepmd._models.model import Architecture

MEMORY_SHARE = 1 / 8  # Of an accelerator, for a chunk.
_MOST_PAIRS_IN_TILE = 2**16
USUAL_TYPES = 4
# Only so large a tile keeps several cores busy. It pays once each type fills enough of them.
_LARGEST_TILE, _LEAST_TILES = 256, 1.5


class Batch(NamedTuple):
    frames: Frames
    centres: np.ndarray  # These two are from `sort_into_tiles`.
    types: np.ndarray
    neighbors: NeighborList


def tile_size(architecture: Architecture, atoms: int, neighbors: int) -> int:
    """Larger tiles copy fewer weights and pad more. The few sizes suit any composition."""
    if architecture.descriptor.mixes_types:
        return 1
    ntypes = architecture.ntypes
    by_atoms = 128 if atoms > LEAST_ATOMS else 64 if atoms > 32 * ntypes else 32
    if atoms > max(LEAST_ATOMS, _LEAST_TILES * _LARGEST_TILE * ntypes):
        by_atoms = _LARGEST_TILE
    is_sparse = ntypes > 2 * USUAL_TYPES and atoms < 16 * ntypes
    return min(8 if is_sparse else by_atoms, round_down(_MOST_PAIRS_IN_TILE / max(neighbors, 1)))


class Batcher:
    """With a skin, it keeps the last neighbour list for as long as the atoms stay within it."""

    def __init__(self, architecture: Architecture, skin: float = 0.0, cutoff: float = 0.0) -> None:
        self.architecture = architecture
        self._search = NeighborSearch(max(cutoff, architecture.rcut), skin)
        self._kept: Batch | None = None

    def __call__(self, frames: Frames) -> Iterator[Batch]:
        if self._kept and (moved := self._kept.neighbors.moved(frames)):
            yield self._kept._replace(frames=frames, neighbors=moved)
            return
        a = self.architecture
        in_memory = atoms_in_memory(a, sum(a.descriptor.sel), MEMORY_SHARE)
        capacity = max(LEAST_ATOMS, round_down(in_memory or 0))
        # Sizes follow the whole call, so that a short last batch compiles nothing.
        atoms = max(frames.natoms, min(frames.atype.size, capacity))
        padding = (
            min(a.ntypes, USUAL_TYPES) * tile_size(a, atoms, 0) * (not a.descriptor.mixes_types)
        )
        together = max(1, (capacity - padding) // max(frames.natoms, ATOMS_PER_FRAME))
        least_size = min(together, len(frames)) * frames.natoms + padding
        for start in range(0, len(frames), together):
            part = frames[start : start + together]
            geometry = Geometry([part], self._search.cutoff)
            size = tile_size(a, atoms, self._search.expected_capacity(geometry))
            centres, types = sort_into_tiles(geometry.atype, size)
            batch = Batch(part, centres, types, self._search(geometry, centres.ravel(), least_size))
            self._kept = batch if self._search.skin else None
            yield batch
