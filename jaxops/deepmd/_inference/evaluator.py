"""The host's side of inference: capacities that grow, the table's tolerance, and errors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._capacity import round_down, round_up, until_sufficient
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._engine.chunks import atoms_in_memory, atoms_on_cpu
from jaxops.deepmd._engine.pair_sources import ListedPairs, PairSource
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.predict import Prediction, predict
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.tiles import Tiling
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.batches import MEMORY_SHARE, USUAL_TYPES, Batch, Batcher
from jaxops.deepmd._inference.table_keeper import TableKeeper
from jaxops.deepmd._inference.threads import side_by_side, thread_count
from jaxops.deepmd._models.model import Model, Operands
from jaxops.deepmd._models.pairs import NeighborCounts

# Rows of up to so many slots are cheap beside a second compilation for denser atoms.
_LEAST_NEIGHBORS = 64
_HEADROOM = 1.06
# A chunk of single atoms, for a CPU's cache.
_PAIRS_ON_CPU, _VALUES_ON_CPU = 2**13, 2**23


class Evaluator:
    """Runs one model with few compilations, by remembering how many neighbours to allow for."""

    def __init__(self, model: Model, *, exact: bool) -> None:
        self.model, a = model, model.architecture
        with jax.enable_x64(a.can_use_float64):
            params = a.fitting.stacked(model.params, np)
            self._operands = jax.device_put(Operands(params, model.compact_statistics()))
        self._programs = programs_for(a)
        self._predict = self._programs.jit(predict, "tiling", "natoms", "results")
        self._tables = TableKeeper(model, exact=exact)
        self.capacity = min(_LEAST_NEIGHBORS, sum(a.descriptor.sel))
        self._most_types = USUAL_TYPES

    def allow_for(self, neighbors: int) -> bool:
        """Grow the rows' capacity if it is less than this, and say whether it was."""
        if is_short := neighbors > self.capacity:
            self.capacity = round_up(_HEADROOM * neighbors, steps=8)
        return bool(is_short)

    def allow_for_types(self, by_frame: np.ndarray) -> None:
        """Grow the number of types that can meet at an atom, to suit each row of types."""
        a = self.model.architecture
        if a.descriptor.mixes_types and self._most_types < a.ntypes:
            most = max(np.count_nonzero(np.bincount(row[row >= 0])) for row in by_frame)
            self._most_types = max(self._most_types, round_up(int(most), steps=2))

    def on_batch(self, batch: Batch, atom_virial: bool) -> Prediction:
        found = batch.neighbors
        if found.cutoff == self.model.architecture.rcut:  # A committee's list may reach further.
            self.allow_for(found.extremes.within_cutoff)
        self.allow_for_types(batch.frames.atype)
        atoms, atype = found.padded()

        def source() -> ListedPairs:
            capacity = min(self.capacity, found.slots.index.shape[1])
            return ListedPairs(atoms, atype, found.slots, self.model.architecture.rcut, capacity)

        results = "atom_virial" if atom_virial else "forces"
        parameters = atom_parameters(self.model, batch.frames)
        return self.on_tiles(batch.centres, batch.types, parameters, source, len(atype), results)

    def on_tiles(
        self,
        centres: np.ndarray,
        types: np.ndarray,
        parameters: np.ndarray | None,
        source: Callable[[], PairSource],
        size: int,
        results: str,
    ) -> Prediction:
        """`predict`, on tiles that are padded to `size` centres, and at most as many atoms."""
        a, tile = self.model.architecture, centres.shape[1]
        chunk, most_types = atoms_in_memory(a, self.capacity, MEMORY_SHARE), None
        if a.descriptor.mixes_types:
            chunk = chunk or atoms_on_cpu(a, self.capacity, _PAIRS_ON_CPU, _VALUES_ON_CPU)
            most_types = self._most_types
        together = math.gcd(round_down((chunk or 0) / tile), size // tile)
        tiling = Tiling(size // (together * tile), together, tile, most_types=most_types)
        tiles = tiling.fill(centres, types).with_parameters(parameters)
        used = math.ceil(len(types) / together)
        ends = np.linspace(used, 0, max(1, min(thread_count(), used)) + 1).astype(np.int32)
        spans = list(zip(ends[1:], ends, strict=False))
        static: dict[str, Any] = {"tiling": tiling, "natoms": size, "results": results}

        def run() -> Prediction:
            operands = self._operands._replace(table=trial.table), tiles, source()
            parts = side_by_side(
                lambda span: jax.device_get(self._predict(*operands, span, **static)), spans
            )
            return functools.reduce(operator.or_, parts)

        with jax.enable_x64(a.can_use_float64):
            trial = self._tables.trial(int(np.count_nonzero(centres >= 0)))
            return until_sufficient(
                run,
                lambda result: self.allow_for(result.neighbor_counts[-1]),
                lambda result: trial.refine(result.table_error),
            )


def evaluate_frames(
    evaluators: Sequence[Evaluator], batcher: Batcher, frames: Frames, atom_virial: bool
) -> list[list[np.ndarray]]:
    """For each model: atom energies (F, N), forces (F, N, 3) and virials (F, N, 3, 3).

    The models share one neighbour search. Unless `atom_virial` is set, only a frame's total virial
    has a meaning, and the second axis has one entry.
    """
    count, natoms = frames.atype.shape
    shapes = [(count, natoms), (count, natoms, 3), (count, natoms if atom_virial else 1, 3, 3)]
    outputs = [[np.zeros(shape) for shape in shapes] for _ in evaluators]
    most = [NeighborCounts.none(each.model.architecture.ntypes) for each in evaluators]
    done = 0
    for batch in batcher(frames):
        shape = batch.frames.atype.shape
        for number, result in enumerate(_on_batch(evaluators, batch, atom_virial)):
            found = [x[: math.prod(shape)].reshape(*shape, *x.shape[1:]) for x in result[:3]]
            if not atom_virial:
                found[2] = found[2].sum(axis=1, keepdims=True, dtype=np.float64)
            for output, values in zip(outputs[number], found, strict=True):
                output[done : done + shape[0]] = values
            most[number] |= NeighborCounts.of(result.neighbor_counts)
        done += shape[0]

    for evaluator, (energies, forces, _), counts in zip(evaluators, outputs, most, strict=True):
        a = evaluator.model.architecture
        finite = np.isfinite(energies).all(axis=1) & np.isfinite(forces).all(axis=(1, 2))
        if not finite.all():
            where = frames.where(int(finite.argmin()))
            raise InputError(f"{where}: {evaluator.model.overflow_cause}")
        a.warn_if_truncated(counts, stacklevel=4)
        energies += np.where(frames.atype >= 0, evaluator.model.bias[frames.atype], 0)
    return outputs


def _on_batch(evaluators: Sequence[Evaluator], batch: Batch, atom_virial: bool) -> list[Prediction]:
    def run(evaluator: Evaluator) -> Prediction:
        return evaluator.on_batch(batch, atom_virial)

    is_repeated = len(set(evaluators)) < len(evaluators)  # One evaluator serves one thread.
    return list(map(run, evaluators)) if is_repeated else side_by_side(run, evaluators)
