"""The static sizes of a compiled program: what it has room for, and how it divides the atoms.

Atoms are sorted into tiles of one size and one type each. A tile's type is data, which selects its
nets, so one program serves every composition. Tiles run in chunks, which bounds memory.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from jaxops._device import accelerator_memory, platform
from jaxops.deepmd._models.embedding import MAX_PIECES, TERMS
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.network import count_weights

Result = TypeVar("Result")
Use = Literal["forces", "training", "energy"]
Composition = tuple[int, tuple[int, ...]]  # At most so many atoms, and so many of each type.

# Padding costs next to nothing, so everything up to this size shares one program.
LEAST_ATOMS = 1024
# A chunk's share of an accelerator. Users multiply the energy's by vmap and higher derivatives.
_MEMORY_SHARE = {"forces": 1 / 8, "training": 1 / 8, "energy": 1 / 32}
# The pairs in a chunk on a CPU. Forces are fastest within its cache, but a gradient computes each
# of several chunks twice, so a usual training batch should be a single one.
_PAIRS_ON_CPU = {"forces": 2**13, "training": 2**16, "energy": 36 * 1024}
_VALUES_ON_CPU = 2**23  # Likewise, for the values of a descriptor without a table.
# The gradients in the cell and the weights are running sums along a loop over chunks. Short loops
# within loops make those as accurate as pairwise sums.
_LONGEST_LOOP = 16


@dataclass(frozen=True)
class Capacity:
    """What a program has room for. It reports what it needed, and is run again if that was more."""

    atoms: int
    frames: int
    neighbors: int  # Of one atom, within the cutoff.
    listed: int = 0  # Within the cutoff and the skin, if there is one. A multiple of 32.
    most_types: int | None = None  # In a frame where the descriptor mixes them, else in a batch.
    may_overflow: bool = False  # Whether an atom may have more neighbours than ``sel``.
    # For a search among all pairs: the atoms of a frame and their images. Cells must be compact.
    all_pairs: tuple[int, int] | None = None

    @property
    def slots(self) -> int:
        """The length of a row of the neighbour list."""
        return self.listed or self.neighbors


@dataclass(frozen=True, kw_only=True)
class Plan(Capacity):
    """Each of `parts` devices or threads runs `chunks` chunks of `tiles` tiles of `size` atoms."""

    parts: int
    chunks: int
    tiles: int
    size: int
    searched: int  # The centres in one pass of the search.
    sorted_types: int  # How many types the atoms are sorted by. With 0, each atom is a tile.
    # The tiles' types, if there is one chunk and they never change. No weights are copied then.
    fixed_types: tuple[int, ...] | None = None
    skips_padding: bool = False  # The loop ends with the atoms, and so has no gradient.


def plan(
    a: Architecture | None,
    capacity: Capacity,
    use: Use = "forces",
    *,
    parts: int = 1,
    compositions: Collection[Composition] = (),
    usual_atoms: int = 0,
    may_fix_types: bool = True,
) -> Plan:
    """The tiles and chunks for these `compositions`, or else for any of about `usual_atoms`.

    Without an architecture each atom is a tile, for looking at its neighbours.
    """
    atoms = max((atoms for atoms, _ in compositions), default=capacity.atoms)
    chunk = chunk_atoms(a, capacity.neighbors, use, math.ceil(atoms / parts))
    sorted_types = 0 if a is None or a.descriptor.mixes_types else a.ntypes
    fixed_types = None
    if a is None or not sorted_types:
        size, tiles = 1, capacity.atoms
    elif compositions:
        (_, counts), *others = compositions
        is_fixed = may_fix_types and parts == 1 and not others and sum(counts) == atoms <= chunk
        size, tiles = _cheapest_tiles(a, compositions, capacity.neighbors, chunk, parts, is_fixed)
        if is_fixed:
            kinds = np.repeat(np.arange(a.ntypes), -(-np.array(counts) // size))
            fixed_types, chunk = tuple(kinds.tolist()), tiles * size
    else:
        size = _usual_tile(a.ntypes, usual_atoms, capacity.neighbors)
        tiles = (atoms + min(capacity.most_types or a.ntypes, a.ntypes) * (size - 1)) // size
        chunk = size if platform() == "cpu" else chunk
    chunks = math.ceil(tiles / (parts * max(1, chunk // size)))
    while compositions and (passes := math.prod(loop_lengths(chunks))) != chunks:
        chunks = passes
    return Plan(
        **vars(capacity),
        parts=parts,
        chunks=chunks,
        tiles=math.ceil(tiles / (parts * chunks)),
        size=size,
        # A CPU searches within its cache. On an accelerator a slot takes up to 64 bytes.
        searched=32 if platform() == "cpu" else max(32, _memory() // (8 * 64 * capacity.slots)),
        sorted_types=sorted_types,
        fixed_types=fixed_types,
        skips_padding=not compositions,
    )


def chunk_atoms(a: Architecture | None, neighbors: int, use: Use, atoms: int = 0) -> int:
    """How many atoms to evaluate at once, out of so many."""
    if platform() != "cpu":
        return max(1, int(_MEMORY_SHARE[use] * _memory() / _bytes_per_atom(a, neighbors)))
    chunk = _PAIRS_ON_CPU[use] // neighbors
    if a and not a.descriptor.embedding_count:
        fitting = _VALUES_ON_CPU // a.descriptor.values_per_atom(neighbors)
        # A batch of up to twice that is faster whole than with each chunk computed twice.
        chunk = min(chunk, atoms if use == "training" and atoms <= 2 * fitting else fitting)
    return max(1, chunk)


def _memory() -> int:
    return accelerator_memory() or 2**32  # A device that does not say is taken to be small.


def _bytes_per_atom(a: Architecture | None, neighbors: int) -> int:
    """An estimate from above for either embedding, as if in float64 and with little fusion."""
    if a is None:
        return 8 * 1024 * neighbors  # Room for a descriptor's features.
    direct = 6 * a.descriptor.values_per_atom(neighbors)
    tabulated = 4 * TERMS * (2 * neighbors + 2 * a.ntypes * MAX_PIECES)
    fitting = 4 * sum(layer.n_in for layer in a.fitting.layers)
    copied_weights = count_weights(a.fitting.layers) // 64  # For a tile of that size.
    return 8 * (32 * neighbors + max(direct, tabulated) + fitting + copied_weights)


def _cheapest_tiles(
    a: Architecture,
    compositions: Collection[Composition],
    neighbors: int,
    chunk: int,
    parts: int,
    is_fixed: bool,
) -> tuple[int, int]:
    """The size with the least work, padding included, and how many tiles of it are needed."""
    atoms, counts = (np.array(column) for column in zip(*compositions, strict=True))
    # What a tile costs beside its atoms, in atoms: mostly the copy of its fitting net.
    weights = count_weights(a.fitting.layers)
    overhead = 2 if is_fixed else 2 + 16 * weights / (weights + 2000 * neighbors)

    def needed(size: int) -> int:
        by_total = (atoms + np.count_nonzero(counts, axis=1) * (size - 1)) // size
        return int(np.minimum(by_total, (-(-counts // size)).sum(axis=1)).max())

    sizes = range(1, min(128, chunk) + 1)
    size = min(sizes, key=lambda size: math.ceil(needed(size) / parts) * (size + overhead))
    return size, needed(size)


def _usual_tile(ntypes: int, atoms: int, neighbors: int) -> int:
    """Larger tiles copy fewer weights and pad more. These few sizes suit any composition."""
    if atoms > LEAST_ATOMS:  # Only 256 keeps several cores busy, and pays once types fill it.
        size = 256 if atoms > 384 * ntypes else 128
    else:
        size = 64 if atoms > 32 * ntypes else 32
    is_sparse = ntypes > 8 and atoms < 16 * ntypes
    return min(8 if is_sparse else size, round_down(2**16 / neighbors))


def loop_lengths(chunks: int) -> tuple[int, ...]:
    """Nested short loops with at least so many passes in all.

    >>> [loop_lengths(chunks) for chunks in (1, 16, 17, 369)]
    [(), (16,), (5, 4), (8, 7, 7)]
    """
    if chunks == 1:
        return ()
    length = math.ceil(chunks ** (1 / math.ceil(math.log(chunks, _LONGEST_LOOP))))
    return length, *loop_lengths(math.ceil(chunks / length))


def atom_capacity(atoms: int) -> int:
    return max(LEAST_ATOMS, round_up(atoms, steps=1 if atoms < 2**15 else 4))


def round_up(size: float, steps: int = 4) -> int:
    """The next size on a geometric ladder with `steps` (a power of two) rungs per doubling.

    >>> [round_up(size) for size in (0, 7, 9, 64, 65, 192)]
    [0, 7, 10, 64, 80, 192]
    """
    rung = max(1, (1 << int(size).bit_length()) // (2 * steps))
    return rung * math.ceil(size / rung)


def round_down(size: float) -> int:
    """The largest power of two within `size`, and at least 1."""
    return 1 << max(int(size), 1).bit_length() - 1


def until_sufficient(run: Callable[[], Result], *growers: Callable[[Result], bool]) -> Result:
    """Repeat `run` for as long as one of the growers finds its capacity short and enlarges it."""
    for _ in range(50):
        result = run()
        if not any(grow(result) for grow in growers):
            return result
    raise FloatingPointError("the result is still inexact after 50 refinements")
