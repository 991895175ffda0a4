"""Atoms sorted into tiles of one size and one type each.

A tile's type is data, which selects its nets, so one compiled program serves every composition.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxops.deepmd._engine.chunks import whole_loops
from jaxops.deepmd._engine.neighbor_list import pad
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.network import count_weights

_LARGEST_TILE = 128


class Tiles(NamedTuple):
    centres: Any  # (chunks, B, Z) int32, atoms padded with -1
    types: Any  # (chunks, B) int32
    parameters: Any = None  # (chunks, B, Z, P + Q), for a model that takes any.

    def with_parameters(self, by_atom: np.ndarray | None) -> "Tiles":
        return self if by_atom is None else self._replace(parameters=by_atom[self.centres])


@dataclass(frozen=True)
class Tiling:
    """The shape of `Tiles`."""

    chunks: int
    tiles: int  # In a chunk.
    size: int
    # The tiles' types, if there is one chunk and they never change. No weights are copied then.
    fixed_types: tuple[int, ...] | None = None
    most_types: int | None = None  # In one frame, where the descriptor mixes types.

    @property
    def centres(self) -> int:
        return self.chunks * self.tiles * self.size

    def fill(self, centres: np.ndarray, types: np.ndarray) -> Tiles:
        """The result of `sort_into_tiles`, padded to this shape."""
        count, shape = self.chunks * self.tiles, (self.chunks, self.tiles)
        if self.fixed_types is not None:  # A short batch leaves some tiles of each type empty.
            fixed, own = np.array(self.fixed_types, np.int32), centres
            place = (
                np.searchsorted(fixed, types)
                + np.arange(len(types))
                - np.searchsorted(types, types)
            )
            centres, types = np.full((count, self.size), -1, np.int32), fixed
            centres[place] = own
        return Tiles(pad(centres, count, -1).reshape(*shape, -1), pad(types, count).reshape(shape))


def sort_into_tiles(atype: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The atoms (B, size) of each tile, and its type (B,). Atoms of type -1 are left out.

    >>> [array.tolist() for array in sort_into_tiles(np.array([2, 0, -1, 2, 2]), 2)]
    [[[1, -1], [0, 3], [4, -1]], [0, 2, 2]]
    """
    atoms = np.argsort(atype, kind="stable")[np.count_nonzero(atype < 0) :]
    counts = np.bincount(atype[atoms])
    tiles = -(-counts // size)
    padding = tiles * size - counts
    centres = np.full(tiles.sum() * size, -1, np.int32)
    centres[np.arange(len(atoms)) + np.repeat(np.cumsum(padding) - padding, counts)] = atoms
    return centres.reshape(-1, size), np.repeat(np.arange(len(counts), dtype=np.int32), tiles)


def cheapest_tiling(
    architecture: Architecture,
    batches: Sequence[tuple[int, Sequence[int]]],
    neighbors: int,
    chunk_atoms: int,
    devices: int = 1,
    may_fix_types: bool = True,
    most_types: int | None = None,
) -> Tiling:
    """One device's share of batches that have at most so many atoms, and so many of each type."""
    atoms, counts = (np.array(column) for column in zip(*set(batches), strict=True))
    if architecture.descriptor.mixes_types:  # No nets are selected, so each atom is a tile.
        share = math.ceil(atoms.max() / devices)
        chunks = whole_loops(math.ceil(share / chunk_atoms))
        return Tiling(chunks, math.ceil(share / chunks), 1, most_types=most_types)
    is_fixed = (
        may_fix_types and devices == len(atoms) == 1 and counts.sum() == atoms[0] <= chunk_atoms
    )
    # What a tile costs beside its atoms, in atoms: mostly the copy of its fitting net.
    weights = count_weights(architecture.fitting.layers)
    overhead = 2 if is_fixed else 2 + 16 * weights / (weights + 2000 * neighbors)

    def tiles_needed(size: int) -> int:
        by_total = (atoms + np.count_nonzero(counts, axis=1) * (size - 1)) // size
        return math.ceil(np.minimum(by_total, (-(-counts // size)).sum(axis=1)).max() / devices)

    sizes = range(1, min(_LARGEST_TILE, chunk_atoms) + 1)
    size = min(sizes, key=lambda size: tiles_needed(size) * (size + overhead))
    tiles = tiles_needed(size)
    if is_fixed:
        types = np.repeat(np.arange(counts.size), -(-counts[0] // size))
        return Tiling(1, tiles, size, tuple(types.tolist()))
    chunks = whole_loops(math.ceil(tiles / max(1, chunk_atoms // size)))
    return Tiling(chunks, math.ceil(tiles / chunks), size)
