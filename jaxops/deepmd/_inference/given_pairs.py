"""Inference on the pairs of someone else's neighbour list."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._engine.geometry import COINCIDENT
from jaxops.deepmd._engine.neighbor_list import atom_capacity, pad
from jaxops.deepmd._engine.pair_sources import Rows
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.tiles import sort_into_tiles
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.batches import tile_size
from jaxops.deepmd._inference.evaluator import Evaluator
from jaxops.deepmd._models.pairs import NeighborCounts

_ATOM_HEADROOM = 1.15


class BadPair(InputError):
    """A fault of one centre or one pair. LAMMPS turns these indices into atom IDs."""

    def __init__(self, message: str, centre: int | None = None, pair: int | None = None) -> None:
        super().__init__(message)
        self.centre, self.pair = centre, pair


class PairList(NamedTuple):
    """P pairs of N centres, with types as a model's indices."""

    rij: np.ndarray  # (P, 3) float64, from the centre to the neighbour
    centre: np.ndarray  # (P,)
    atom_types: np.ndarray  # (N,) int32
    neighbor_types: np.ndarray  # (P,) int32
    fparam: np.ndarray | None = None  # As in `Frames`, for one frame.
    aparam: np.ndarray | None = None


class PairResults(NamedTuple):
    energies: np.ndarray  # (N,)
    gradient: np.ndarray  # (P, 3)
    counts: NeighborCounts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GroupedPairs:
    """Pairs that follow one another by centre. The compiled loop cuts its rows out of them."""

    rij: Any
    neighbor_type: Any
    first: Any  # Each centre's first pair,
    count: Any  # and how many it has.
    capacity: int = field(metadata={"static": True})

    def rows(self, chunk: Any, centres: jax.Array) -> tuple[Rows, jax.Array]:
        first, count = take(self.first, centres), take(self.count, centres) * (centres >= 0)

        def cut(array: jax.Array) -> jax.Array:
            return jax.vmap(lambda at: lax.dynamic_slice_in_dim(array, at, self.capacity))(first)

        filled = np.arange(self.capacity, dtype=np.int32) < count[:, None]
        types = jnp.where(filled, cut(self.neighbor_type), -1)
        # Nothing is added to the neighbours, so they need no indices.
        rows = Rows(jnp.minimum(types, 0), types, jnp.moveaxis(cut(self.rij), -1, 0))
        return cpu_barrier(rows), count.max()


class PairEvaluator:
    """Its sizes change only when the atoms outgrow them, so that drifting ones compile nothing."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.architecture = evaluator, evaluator.model.architecture
        self._tile, self._size = 1, 0

    def __call__(self, pairs: PairList) -> PairResults:
        """The types and the centres must be in range. Bad geometry is an `InputError`."""
        used = _used_pairs(pairs, self.architecture.rcut)
        if used is None:
            return self._on_grouped(pairs)
        rij, centre, types = (
            x.take(used, axis=0) for x in (pairs.rij, pairs.centre, pairs.neighbor_types)
        )
        results = self._on_grouped(pairs._replace(rij=rij, centre=centre, neighbor_types=types))
        place = np.full(len(pairs.rij), len(used))
        place[used] = np.arange(len(used))
        return results._replace(gradient=pad(results.gradient, len(used) + 1).take(place, axis=0))

    def _on_grouped(self, pairs: PairList) -> PairResults:
        a, evaluator, natoms = self.architecture, self.evaluator, len(pairs.atom_types)
        if not natoms:
            return PairResults(np.zeros(0), np.zeros((0, 3)), NeighborCounts.none(a.ntypes))
        bounds = np.searchsorted(pairs.centre, np.arange(natoms + 1, dtype=pairs.centre.dtype))
        first, count = bounds[:-1].astype(np.int32), np.diff(bounds).astype(np.int32)
        if count.max() > MAX_NEIGHBORS:
            raise BadPair(
                f"centre {count.argmax()} has more than the limit of {MAX_NEIGHBORS} neighbours "
                f"within {a.rcut:g} Å. Are the lengths in Å?",
                int(count.argmax()),
            )
        evaluator.allow_for(int(count.max()))
        evaluator.allow_for_types(pairs.neighbor_types[None])
        frame = Frames(
            np.zeros((1, 0, 3)), pairs.atom_types[None], fparam=pairs.fparam, aparam=pairs.aparam
        )
        parameters = atom_parameters(evaluator.model, frame)
        centres, types = self._tiles(pairs.atom_types)
        size, capacity = self._size, evaluator.capacity
        source = _GroupedPairs(
            pad(pairs.rij.astype(a.dtype, copy=False), size * capacity),
            pad(pairs.neighbor_types, size * capacity),
            pad(first, size),
            pad(count, size),
            capacity,
        )
        result = evaluator.on_tiles(
            centres, types, parameters, lambda: source, size, "pair_gradient"
        )

        row, (filled,) = np.empty(natoms, np.intp), np.nonzero(centres.ravel() >= 0)
        row[centres.ravel()[filled]] = filled
        slot = np.repeat(row * capacity - first, count) + np.arange(len(pairs.rij))
        gradient = result.pair_gradient.reshape(-1, 3).take(slot, axis=0)
        energies = result.atom_energy[:natoms] + evaluator.model.bias[pairs.atom_types]
        if not (np.isfinite(energies).all() and np.isfinite(gradient).all()):
            faulty = ~np.isfinite(energies)
            faulty[pairs.centre[~np.isfinite(gradient).all(axis=1)]] = True
            worst = int(faulty.argmax())
            raise BadPair(f"centre {worst}: {evaluator.model.overflow_cause}", worst)
        counts = NeighborCounts.of(result.neighbor_counts)
        return PairResults(energies, gradient.astype(np.float64, copy=False), counts)

    def _tiles(self, atom_types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centres, types = sort_into_tiles(atom_types, self._tile)
        if centres.size > self._size:
            self._tile = tile_size(self.architecture, len(atom_types), self.evaluator.capacity)
            centres, types = sort_into_tiles(atom_types, self._tile)
            self._size = max(self._size, atom_capacity(math.ceil(_ATOM_HEADROOM * centres.size)))
        return centres, types


def _used_pairs(pairs: PairList, cutoff: float) -> np.ndarray | None:
    """Those within the cutoff, in order of their centres. None if that is the list as it is."""
    rij, centre = pairs.rij, pairs.centre
    if not len(rij):
        return None
    with np.errstate(over="ignore"):
        square = np.square(rij) @ np.ones(3)
    longest = square.max()
    if not np.isfinite(longest) and not (finite := np.isfinite(rij).all(axis=1)).all():
        pair = finite.argmin()
        message = f"rij: pair {pair}, of centre {centre[pair]}, is {rij[pair].tolist()}"
        raise BadPair(message, int(centre[pair]), int(pair))
    if square[pair := square.argmin()] < COINCIDENT**2:
        raise BadPair(
            f"rij: the atoms of pair {pair}, of centre {centre[pair]}, coincide (they are "
            f"{math.sqrt(square[pair]):.1g} Å apart, and the limit is {COINCIDENT:g})",
            int(centre[pair]),
            int(pair),
        )
    is_grouped = (centre[1:] >= centre[:-1]).all()
    if is_grouped and longest < cutoff**2:
        return None
    used = np.flatnonzero(square < cutoff**2)
    return used if is_grouped else used[np.argsort(centre[used], kind="stable")]
