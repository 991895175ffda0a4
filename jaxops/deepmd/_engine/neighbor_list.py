"""The neighbour list that surveys, statistics, training and inference all use.

Its compiled search depends on no model, cutoff, cell or composition: only on a capacity for the
atoms and one for each atom's neighbours.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.atoms import Atoms, Slots, separation, squared_distance
from jaxops._neighbors.candidates import sort_into_bins
from jaxops._neighbors.search import MAX_NEIGHBORS, list_neighbors
from jaxops.deepmd._capacity import round_down, round_up, until_sufficient
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._engine.geometry import COINCIDENT, Geometry, sphere

Tag = TypeVar("Tag")

# Padding costs next to nothing, so everything up to this size shares one program.
LEAST_ATOMS = 1024
ATOMS_PER_FRAME = 8  # A program has a cell for each so many atoms of its capacity.
_LEAST_NEIGHBORS = 64
_HEADROOM = 1.25
_CENTRES_AT_ONCE = {"cpu": 32}  # For its cache.


class Extremes(NamedTuple):
    """Over the centres of a search."""

    listed: Any  # The most neighbours within the cutoff and the skin.
    fullest: Any  # The centre that has them, if they overflowed.
    within_cutoff: Any
    closest: Any  # The least distance.
    pair: Any  # The two atoms that have it, if they coincide.


@dataclass(frozen=True)
class NeighborList:
    """A row of neighbours for each of `centres`, out to the cutoff and the skin."""

    geometry: Geometry
    centres: np.ndarray  # Padded with -1 to the capacity for atoms.
    slots: Slots  # On the device.
    extremes: Extremes
    cutoff: float
    skin: float

    def padded(self) -> tuple[Atoms, np.ndarray]:
        """The atoms and their types at the capacity that the slots were found with."""
        size = len(self.centres)
        return _padded(self.geometry.atoms, size), pad(self.geometry.atype, size, -1)

    def moved(self, frames: Frames) -> "NeighborList | None":
        """This list for the same atoms in new places, if no unlisted pair can be in the cutoff."""
        if (result := self.geometry.moved(frames)) is None:
            return None
        geometry, stretch, shortening = result
        outermost = self.cutoff + self.skin
        complete = stretch * outermost - shortening >= self.cutoff
        apart = stretch * min(self.extremes.closest, outermost) - shortening > COINCIDENT
        return replace(self, geometry=geometry) if complete and apart else None

    def rows(self, count: int, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the host, the first rows' neighbours, types (count, capacity) and vectors (3, ...)."""
        slots = Slots(*(np.asarray(x)[:count, :capacity] for x in self.slots))
        xyz = np.stack(separation(np, self.geometry.atoms, self.centres[:count], slots))
        return slots.index, np.append(self.geometry.atype, np.int32(-1))[slots.index], xyz


class NeighborSearch:
    """Makes neighbour lists, and remembers how many neighbours to allow for."""

    def __init__(self, cutoff: float, skin: float = 0.0, least_capacity: int = 0) -> None:
        self.cutoff, self.skin = cutoff, skin
        self._capacity = _capacity_for(least_capacity)

    def expected_capacity(self, geometry: Geometry) -> int:
        typical = geometry.density.max() * sphere(self.cutoff + self.skin)
        return max(self._capacity, _capacity_for(_HEADROOM * typical))

    def __call__(
        self, geometry: Geometry, centres: np.ndarray, least_size: int = 0
    ) -> NeighborList:
        """The neighbours of `centres`, in which -1 is padding. Bad geometry is an `InputError`."""
        counts = len(geometry.atype), len(centres), ATOMS_PER_FRAME * len(geometry), least_size
        size, used = atom_capacity(max(counts)), len(centres)
        atoms, centres = _padded(geometry.atoms, size), pad(centres.astype(np.int32), size, -1)
        capacity = self._capacity = self.expected_capacity(geometry)

        def run() -> tuple[Slots, Extremes]:
            at_once = _CENTRES_AT_ONCE.get(jax.default_backend(), round_down(2**21 / capacity))
            static = {"capacity": capacity, "at_once": math.gcd(at_once, size)}
            # Positions stay in float64 where the hardware has it, so that a float32 model is as
            # accurate in a large box as in a small one.
            with jax.enable_x64(jax.default_backend() != "tpu"):
                slots, extremes = neighbor_search(
                    atoms, centres, used, self.cutoff, self.skin, **static
                )
            return slots, jax.device_get(extremes)

        def grow(result: tuple[Slots, Extremes]) -> bool:
            nonlocal capacity
            found = result[1]
            if found.closest < COINCIDENT:
                atom, other = found.pair.tolist()
                geometry.refuse_coincident(atom, other, float(found.closest))
            if found.listed > MAX_NEIGHBORS:
                geometry.refuse_crowded(int(found.fullest))
            if is_short := found.listed > capacity:
                capacity = self._capacity = _capacity_for(_HEADROOM * found.listed)
            return bool(is_short)

        slots, extremes = until_sufficient(run, grow)
        return NeighborList(geometry, centres, slots, extremes, self.cutoff, self.skin)

    def over(
        self, tagged: Iterable[tuple[Tag, Frames]]
    ) -> Iterator[tuple[list[Tag], NeighborList]]:
        """Lists for all atoms of these frames, packed into full batches, and each frame's tag."""
        for batch in _packed(tagged):
            geometry = Geometry([part for _, part in batch], self.cutoff)
            tags = [tag for tag, part in batch for _ in range(len(part))]
            yield tags, self(geometry, np.arange(len(geometry.atype)))


def atom_capacity(atoms: int) -> int:
    return max(LEAST_ATOMS, round_up(atoms, steps=1 if atoms < 2**15 else 4))


def pad(array: np.ndarray, length: int, fill: Any = 0) -> np.ndarray:
    padded = np.full((length, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _capacity_for(neighbors: float) -> int:
    return max(_LEAST_NEIGHBORS, round_up(neighbors, steps=2))


def _padded(atoms: Atoms, size: int) -> Atoms:
    cells = size // ATOMS_PER_FRAME
    return Atoms(*map(pad, atoms, [size] * 3 + [cells] * 3, [0, 0, -1, 0, 1, False]))


def _packed(tagged: Iterable[tuple[Tag, Frames]]) -> Iterator[list[tuple[Tag, Frames]]]:
    batch: list[tuple[Tag, Frames]] = []
    free = LEAST_ATOMS
    for tag, frames in tagged:
        size, start = max(frames.natoms, ATOMS_PER_FRAME), 0
        while start < len(frames):
            if batch and free < size:
                yield batch
                batch, free = [], LEAST_ATOMS
            batch.append((tag, part := frames[start : start + max(1, free // size)]))
            start, free = start + len(part), free - size * len(part)
    if batch:
        yield batch


@functools.partial(jax.jit, static_argnames=("capacity", "at_once"))
def neighbor_search(
    atoms: Atoms,
    centres: jax.Array,
    used: jax.Array,
    cutoff: jax.Array,
    skin: jax.Array,
    *,
    capacity: int,
    at_once: int,
) -> tuple[Slots, Extremes]:
    """Search the first `used` centres. An overflow or a clash ends it, so a heap costs little."""
    bins = sort_into_bins(atoms, cutoff + skin)

    def unfinished(state: tuple[jax.Array, Slots, Extremes]) -> jax.Array:
        first, _, found = state
        return (first < used) & (found.listed <= capacity) & (found.closest >= COINCIDENT)

    def advance(state: tuple[jax.Array, Slots, Extremes]) -> tuple[jax.Array, Slots, Extremes]:
        first, slots, found = state
        own = lax.dynamic_slice_in_dim(centres, first, at_once)
        rows, count = list_neighbors(atoms, bins, own, cutoff + skin, capacity)
        square = squared_distance(atoms, own, rows)
        by_centre = square.min(axis=1)
        row = by_centre.argmin()
        pair = jnp.stack([own[row], rows.index[row, square[row].argmin()]])
        closest = jnp.sqrt(by_centre[row])
        found = Extremes(
            jnp.maximum(found.listed, count.max()),
            own[count.argmax()],
            jnp.maximum(found.within_cutoff, (square < cutoff**2).sum(1, dtype=np.int32).max()),
            jnp.minimum(found.closest, closest),
            pair,
        )
        written = (
            lax.dynamic_update_slice_in_dim(*both, first, 0)
            for both in zip(slots, rows, strict=True)
        )
        return first + at_once, Slots(*written), found

    shape, zero = (len(centres), capacity), np.int32(0)
    empty = Slots(jnp.full(shape, -1, np.int32), jnp.zeros((*shape, 3), np.int16))
    far = jnp.array(np.inf, atoms.position.dtype)
    start: Any = zero, empty, Extremes(zero, zero, zero, far, np.zeros(2, np.int32))
    return lax.while_loop(unfinished, advance, start)[1:]
