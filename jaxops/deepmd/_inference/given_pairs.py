"""Inference on the pairs of someone else's neighbour list."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.atoms import Atoms, Slots
from jaxops._neighbors.bits import take
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.graph import COINCIDENT, Graph, NeighborList, pad, sort_into_tiles
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.plan import Plan, atom_capacity
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.evaluator import Evaluator
from jaxops.deepmd._models.pairs import NeighborCounts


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


PairResults = tuple[np.ndarray, np.ndarray, NeighborCounts]  # Energies (N,) and gradient (P, 3).


class PairEvaluator:
    """Its sizes change only when the atoms outgrow them, so that drifting ones compile nothing."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.architecture = evaluator, evaluator.model.architecture
        self._size = self._usual_atoms = 0

    def __call__(self, pairs: PairList) -> PairResults:
        """The types and the centres must be in range. Bad geometry is an `InputError`."""
        used = _used_pairs(pairs, self.architecture.rcut)
        if used is None:
            return self._on_grouped(pairs)
        kept = {x: getattr(pairs, x).take(used, 0) for x in ("rij", "centre", "neighbor_types")}
        energies, gradient, counts = self._on_grouped(pairs._replace(**kept))
        place = np.full(len(pairs.rij), len(used))
        place[used] = np.arange(len(used))
        return energies, pad(gradient, len(used) + 1).take(place, axis=0), counts

    def _on_grouped(self, pairs: PairList) -> PairResults:
        a, evaluator, natoms = self.architecture, self.evaluator, len(pairs.atom_types)
        if not natoms:
            return np.zeros(0), np.zeros((0, 3)), NeighborCounts.none(a.ntypes)
        bounds = np.searchsorted(pairs.centre, np.arange(natoms + 1, dtype=pairs.centre.dtype))
        count = np.diff(bounds)
        if count[fullest := int(count.argmax())] > MAX_NEIGHBORS:
            fault = f"more than the limit of {MAX_NEIGHBORS} neighbours within {a.rcut:g} Å"
            raise BadPair(f"centre {fullest} has {fault}. Are the lengths in Å?", fullest)
        evaluator.allow_for(NeighborCounts.none(a.ntypes)._replace(total=int(count[fullest])))
        if natoms > self._size:  # With room for a rank's atoms to drift.
            self._size, self._usual_atoms = atom_capacity(math.ceil(1.15 * natoms)), natoms
        types = pairs.neighbor_types if a.descriptor.mixes_types else pairs.atom_types
        size, sizes = self._size, (self._size, 1, self._usual_atoms)
        plan_now = functools.partial(evaluator.plan_for, sizes, types[None])
        # The centres lie at the origin, and each pair is an atom of its own, after all of them.
        # The force on such an atom is minus the pair's gradient.
        position = np.zeros((size * (1 + plan_now().neighbors), 3), a.dtype)
        atype, own = np.full(len(position), -1, np.int32), slice(size, size + len(pairs.rij))
        position[own], atype[own] = pairs.rij, pairs.neighbor_types
        atype[:natoms] = pairs.atom_types
        atoms = Atoms(position, None, atype[:size], np.zeros((1, 3, 3), a.dtype), None, None)
        frame = Frames(position[None], atype[None, :size], fparam=pairs.fparam)
        if pairs.aparam is not None:
            frame = replace(frame, aparam=pad(pairs.aparam[0], size)[None])
        parameters, ends = atom_parameters(evaluator.model, frame), pad(bounds + size, size + 1)

        def graph_of(plan: Plan, part: int) -> Graph:
            centres, kinds, slots, counts = _rows(plan, atype[:size], ends.astype(np.int32), part)
            found = NeighborList(centres, kinds, slots, counts, atype)
            return Graph(atoms, found, parameters, np.zeros(1), np.True_)

        with jax.enable_x64(a.can_use_float64):
            result = evaluator.run(plan_now, graph_of, "force", natoms)
        energies = result.atom_energy[:natoms] + evaluator.model.bias[pairs.atom_types]
        gradient = np.negative(result.force[own], dtype=np.float64)
        if not (np.isfinite(energies).all() and np.isfinite(gradient).all()):
            faulty = ~np.isfinite(energies)
            faulty[pairs.centre[~np.isfinite(gradient).all(axis=1)]] = True
            worst = int(faulty.argmax())
            raise BadPair(f"centre {worst}: {evaluator.model.overflow_cause}", worst)
        return energies, gradient, result.report.counts


@functools.partial(jax.jit, static_argnums=0)
def _rows(plan: Plan, atype: jax.Array, bounds: jax.Array, part: jax.Array) -> Any:
    """The first fields of a `NeighborList`, from the index of each centre's first pair."""
    centres, tile_types = sort_into_tiles(plan, atype, part)
    first, end = (take(bounds, centres.reshape(-1, 1) + i) for i in (0, 1))
    index, image = first + np.arange(plan.neighbors, dtype=np.int32), jnp.zeros((len(end), 1, 3))
    return centres, tile_types, Slots(jnp.where(index < end, index, -1), image), end - first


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
        gap = f"they are {math.sqrt(square[pair]):.1g} Å apart, and the limit is {COINCIDENT:g}"
        message = f"rij: the atoms of pair {pair}, of centre {centre[pair]}, coincide ({gap})"
        raise BadPair(message, int(centre[pair]), int(pair))
    is_grouped = (centre[1:] >= centre[:-1]).all()
    if is_grouped and longest < cutoff**2:
        return None
    used = np.flatnonzero(square < cutoff**2)
    return used if is_grouped else used[np.argsort(centre[used], kind="stable")]
