"""The host's side of inference: a batch goes out once and is redone if a capacity falls short."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxops._device import platform
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine import plan as planning
from jaxops.deepmd._engine.graph import Graph, NeighborList, as_batch, empty_list
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.plan import LEAST_ATOMS, Capacity, Plan, round_up
from jaxops.deepmd._engine.predict import Prediction, Wanted, predict
from jaxops.deepmd._engine.programs import programs_for, search_program
from jaxops.deepmd._engine.refiner import Refiner, tabulate
from jaxops.deepmd._engine.survey import ATOMS_PER_FRAME, survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._runtime.settings import own_settings

# In eV/Å on a force, and in eV on the energy and the virial of up to so many atoms.
TOLERANCE, _TOLERANCE_ATOMS = 1e-6, 500
_FIRST_GOAL = 1e-11  # A table with this error usually meets the tolerance at once.
_REFINEMENTS = 6
SKIN = 1 / 6  # Of the cutoff: 1 Å for the usual 6, which lasts some tens of steps.
# One call leaves most cores of a CPU idle. Each thread has its own copy of the results, and XLA
# spreads it over further cores.
_MAX_THREADS = 4
_threads = ThreadPoolExecutor(_MAX_THREADS - 1, "jaxops-evaluator")

Sizes = tuple[int, int, int]  # The capacities for atoms and frames, and the usual number of atoms.


@dataclass
class KeptList:
    """The last neighbour list, for the next call or a committee's next model."""

    skin: float = 0.0
    key: tuple[Plan, float] | None = None
    parts: list[NeighborList] = field(default_factory=list)


class Evaluator:
    """Runs one model with few compilations, by remembering what to allow for."""

    def __init__(self, model: Model, *, exact: bool) -> None:
        self.model, a = model, model.architecture
        self.programs, self._refiner = programs_for(a), Refiner(model)
        with jax.enable_x64(a.can_use_float64):
            self._operands = jax.device_put(model.operands())
        self._exact, self._bias = exact, np.append(model.bias, 0)
        # Short rows, and four types at an atom, are cheap beside a second compilation.
        self._room = Capacity(0, 0, 32 if sum(a.descriptor.sel) <= 32 else 64, most_types=4)
        self.was_direct = False  # Whether the last result came without the table.
        self._surveyed: set[float] = set()
        self._hopeless_input = np.inf  # No table covers the inputs from this one on.
        self._plans: dict[Any, Plan] = {}

    @functools.cached_property
    def table(self) -> Table | None:
        """The best table that has served so far. None stands for the direct embedding."""
        return None if self._exact else self._tabulated(self._refiner.first(_FIRST_GOAL))

    def _tabulated(self, edges: np.ndarray | None) -> Table | None:
        return None if edges is None else self.programs.jit(tabulate)(self.model.params, edges)

    def allow_for(self, counts: NeighborCounts, listed: int = 0) -> None:
        """Grow what is too small for so many neighbours."""
        room, descriptor = self._room, self.model.architecture.descriptor
        if counts.total > room.neighbors:  # Each slot costs time, so there is little to spare.
            self._room = room = replace(room, neighbors=round_up(1.06 * counts.total, steps=8))
        if listed > room.listed:
            self._room = room = replace(room, listed=32 * math.ceil(1.15 * listed / 32))
        if descriptor.needed_sel(counts) != descriptor.sel:
            self._room = replace(room, may_overflow=True)

    def plan_for(self, sizes: Sizes, types: np.ndarray, skin: float = 0.0) -> Plan:
        """For these sizes, and for as many types as a row of `types` holds."""
        a, room = self.model.architecture, self._room
        if (most := room.most_types or 0) < a.ntypes:
            found = max(np.count_nonzero(np.bincount(row[row >= 0])) for row in types)
            self._room = room = replace(room, most_types=max(most, round_up(int(found), steps=2)))
        if (key := (room, sizes, skin > 0)) not in self._plans:
            listed = max(room.listed, 32 * math.ceil(room.neighbors / 32)) if skin else 0
            room = replace(room, atoms=sizes[0], frames=sizes[1], listed=listed)
            self._plans = {key: planning.plan(a, room, parts=_thread_count(), usual_atoms=sizes[2])}
        return self._plans[key]

    def run(
        self,
        plan_now: Callable[[], Plan],
        graph_of: Callable[[Plan, int], Graph],
        wanted: Wanted,
        atoms: int,
        measure: Callable[[], None] = lambda: None,
    ) -> Prediction:
        """The sum over the parts' graphs, once the plan has room and the table is exact enough."""
        tables, program = [self.table], self.programs.jit(predict, "plan", "wanted")

        def run() -> Prediction:
            plan, model = plan_now(), self._operands._replace(table=tables[-1])

            def call(part: int) -> Prediction:
                result = program(model, graph_of(plan, part), plan=plan, wanted=wanted)
                # device_get starts all copies at once, which only an accelerator gains from.
                is_near = platform() == "cpu"
                return jax.tree.map(np.asarray, result) if is_near else jax.device_get(result)

            return functools.reduce(_added, _side_by_side(call, plan.parts))

        def is_short(result: Prediction) -> bool:
            if result.report.is_sound(plan := plan_now()):
                return False
            measure()
            self.allow_for(result.report.counts, result.report.listed if plan.listed else 0)
            if plan_now() == plan:
                raise InputError("the coordinates are too large to tell the atoms' places apart")
            return True

        def is_inexact(result: Prediction) -> bool:
            table, error = tables[-1], result.report.table_error
            self.was_direct, excess = table is None, float(table_excess(error, atoms, np))
            if table is None or excess <= 1:
                self.table = table or self.table
                return False
            edges, largest = None, float(error.largest_input)
            if largest < self._hopeless_input and len(tables) < _REFINEMENTS:
                edges = self._refiner.refined(np.array(table.edges), excess, largest)
            tables.append(self._tabulated(edges))
            if edges is None and largest > table.edges[-1]:  # The table still serves other frames.
                self._hopeless_input = min(self._hopeless_input, largest)
            elif edges is None:
                self.table = None
            return True

        return planning.until_sufficient(run, is_short, is_inexact)

    def on_frames(self, frames: Frames, sizes: Sizes, wanted: Wanted, kept: KeptList | None) -> Any:
        """A `Prediction` for one batch, with the bias."""
        a, skin = self.model.architecture, kept.skin if kept else 0.0
        types = frames.atype if a.descriptor.mixes_types else frames.atype.reshape(1, -1)
        batch = as_batch([frames], *sizes[:2], atom_parameters(self.model, frames))

        def plan_now() -> Plan:
            plan = self.plan_for(sizes, types, skin)
            if kept and kept.key != (plan, a.rcut):
                kept.key, kept.parts = (plan, a.rcut), [empty_list(plan, batch)] * plan.parts
            return plan

        def graph_of(plan: Plan, part: int) -> Graph:
            graph = search_program()(plan, batch, a.rcut, part, skin, kept and kept.parts[part])
            if kept:
                kept.parts[part] = graph.neighbors
            return graph

        def measure() -> None:
            """Count the neighbours, which also puts any fault of the frames into words."""
            counts = survey(frames, a.rcut, a.ntypes).neighbors
            listed = survey(frames, a.rcut + skin, a.ntypes).neighbors.total if skin else 0
            self.allow_for(counts, listed)
            self._surveyed.add(skin)

        if skin not in self._surveyed:
            measure()
        result = self.run(plan_now, graph_of, wanted, int((batch.atype >= 0).sum()), measure)
        return result._replace(atom_energy=result.atom_energy + self._bias[batch.atype])


def table_excess(error: TableError, atoms: int, xp: Any) -> Any:
    """The table's error, as a multiple of the tolerance."""
    return xp.maximum(error.force, _TOLERANCE_ATOMS * error.energy / max(atoms, 1)) / TOLERANCE


def evaluate_frames(
    evaluators: Sequence[Evaluator],
    frames: Frames,
    atom_virial: bool = False,
    kept: KeptList | None = None,
) -> list[list[np.ndarray]]:
    """For each model: atom energies (F, N), forces (F, N, 3) and virials (F, 1 or N, 3, 3).

    Like models share one neighbour search.
    """
    a, (count, natoms) = evaluators[0].model.architecture, frames.atype.shape
    kept = kept or (KeptList() if len(evaluators) > 1 else None)
    padded, slots = max(natoms, ATOMS_PER_FRAME), sum(a.descriptor.sel)
    in_memory = 0 if platform() == "cpu" else planning.chunk_atoms(a, slots, "forces")
    # Sizes follow the whole call, so that a short last batch compiles nothing.
    together = min(count, max(1, max(LEAST_ATOMS, planning.round_down(in_memory)) // padded))
    size = planning.atom_capacity(together * padded)
    cells = 1 if together == 1 and size > LEAST_ATOMS else size // ATOMS_PER_FRAME
    sizes = size, cells, together * natoms
    wanted: Wanted = "atom_virial" if atom_virial else "virial"
    shapes = [(count, natoms), (count, natoms, 3), (count, natoms if atom_virial else 1, 3, 3)]
    outputs = [[np.empty(shape) for shape in shapes] for _ in evaluators]
    most = [NeighborCounts.none(a.ntypes)] * len(evaluators)
    with jax.enable_x64(a.can_use_float64):
        for start in range(0, count, max(1, together)):
            part = frames if together == count else frames[start : start + together]
            for number, evaluator in enumerate(evaluators):
                *found, report = evaluator.on_frames(part, sizes, wanted, kept)
                for output, values in zip(outputs[number], found, strict=True):
                    rows = output[start : start + together].reshape(-1, *output.shape[2:])
                    rows[:] = values[: len(rows)]
                most[number] |= report.counts
    for evaluator, (energies, forces, _), counts in zip(evaluators, outputs, most, strict=True):
        finite = np.isfinite(energies).all(axis=1) & np.isfinite(forces).all(axis=(1, 2))
        if not finite.all():
            where = frames.where(int(finite.argmin()))
            raise InputError(f"{where}: {evaluator.model.overflow_cause}")
        evaluator.model.architecture.warn_if_truncated(counts, stacklevel=4)
    return outputs


def _added(one: Prediction, other: Prediction) -> Prediction:
    sums = (None if x is None else x + y for x, y in zip(one[:3], other[:3], strict=True))
    return Prediction._make([*sums, one.report.joined(other.report, np)])


def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = int(os.environ.get("PJRT_NPROC") or cores or 1)  # XLA's limit, as on a rank of LAMMPS.
    return min(cores, _MAX_THREADS) if platform() == "cpu" else 1


def _side_by_side(call: Callable[[int], Prediction], parts: int) -> list[Prediction]:
    device, is_x64 = jax.config.jax_default_device, jax.enable_x64.value  # type: ignore[attr-defined]

    def run(part: int) -> Prediction:
        # Each thread has its own settings.
        with own_settings(), jax.default_device(device), jax.enable_x64(is_x64):
            return call(part)

    others = [_threads.submit(run, part) for part in range(1, parts)]
    return [call(0), *(other.result() for other in others)]
