"""The host's side of inference: padding, chunks, capacities that grow, and errors."""

import functools
import math
from typing import NoReturn

import jax
import numpy as np

from jaxops._neighbors.bits import WORD
from jaxops._neighbors.plan import Plan, plan_search
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._data.geometry import check_frames, survey_frames
from jaxops.deepmd._energy.chunks import atoms_in_memory, chunk_atoms
from jaxops.deepmd._energy.layout import Layout, count_types, make_layout, round_up
from jaxops.deepmd._energy.predict import Prediction, predict
from jaxops.deepmd._energy.programs import programs_for
from jaxops.deepmd._energy.table import Table
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.table_keeper import TableKeeper
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model

# Of an accelerator's memory: what a chunk is sized for, and what its padding may bring that to.
_MEMORY_SHARE = 1 / 8
_PADDED_SHARE = 1 / 2


class Evaluator:
    """Evaluates frames of any size with few compilations, by remembering the capacities in use."""

    def __init__(self, model: Model, *, exact: bool) -> None:
        self._model = model
        self._ordered = model.needs_ordered_slots
        # The search stays in float64 where the hardware has it, so that a float32 model is as
        # accurate in a large box as in a small one.
        self._is_double = model.architecture.can_use_float64
        with jax.enable_x64(self._is_double):
            self._params, self._statistics = jax.device_put((model.params, model.statistics))
        self._programs = programs_for(model.architecture)
        self._predict = self._programs.jit(predict, "plan", "atom_virial")
        self._tables = TableKeeper(model, exact=exact)
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._capacities: dict[tuple[int, ...], list[int]] = {}

    def __call__(self, frames: Frames, atom_virial: bool) -> list[np.ndarray]:
        """Atom energies (F, N), forces (F, N, 3), and virials (F, N, 3, 3) or (F, 1, 3, 3)."""
        a, (count, natoms) = self._model.architecture, frames.atype.shape
        energies, forces = np.zeros((count, natoms)), np.zeros((count, natoms, 3))
        virials = np.zeros((count, natoms if atom_virial else 1, 3, 3))
        most_neighbors = np.zeros(a.ntypes, int)
        done = 0
        while done < count:
            part, result = self._next_frames(frames, done, atom_virial)
            size, rows = len(part), slice(done, done + len(part))
            energies[rows] = result.atom_energy[:size, :natoms]
            forces[rows] = result.force[:size, :natoms]
            virial = result.virial[:, None] if result.atom_virial is None else result.atom_virial
            virials[rows] = virial[:size, :natoms]
            most_neighbors = np.maximum(most_neighbors, result.diagnostics.counts.max(axis=0))
            done += size

        finite = np.isfinite(energies).all(axis=1) & np.isfinite(forces).all(axis=(1, 2))
        if not finite.all():
            where = frames.where(int(finite.argmin()))
            raise InputError(f"{where}: the energy or a force overflows {a.dtype}")
        a.warn_if_truncated(most_neighbors.tolist(), stacklevel=3)
        energies += np.where(frames.atype >= 0, self._model.statistics.bias[frames.atype], 0)
        return [energies, forces, virials]

    def _next_frames(
        self, frames: Frames, start: int, atom_virial: bool
    ) -> tuple[Frames, Prediction]:
        """Evaluate as many frames from `start` on as fill a chunk, and at least one."""
        a = self._model.architecture
        # The search works on whole words of atoms, so padding to one is free.
        natoms = round_up(WORD * math.ceil(frames.natoms / WORD), steps=8)
        key = natoms, frames.box is None
        if key not in self._plans:
            check_frames(frames, a.rcut)  # Refuse before spending seconds on a compilation.
            self._plans[key] = plan_search(
                natoms, frames.box, rcut=a.rcut, sel=a.sel, ordered=self._ordered
            )
        while True:
            plan = self._plans[key]
            chunk = chunk_atoms(a, plan, natoms, _MEMORY_SHARE)
            fitting = min(len(frames), max(1, chunk // natoms))
            together = 1 << fitting.bit_length() - 1
            part = frames[start : start + together]
            with jax.enable_x64(self._is_double):
                result = self._tables.evaluate(
                    functools.partial(self._run, plan, part, (together, natoms), atom_virial)
                )
            report = result.diagnostics
            if not report.valid.all():
                _explain_invalid(a, part, int(report.valid.argmin()))
            if report.complete.all():
                return part, result
            # A search that was cut short undercounts, and would have to grow a second time.
            # The survey also refuses a crowd that no capacity should grow to hold.
            counts = survey_frames(part, a.rcut, a.ntypes).max_neighbors
            self._plans[key] = plan.grown(np.maximum(report.needed, [0, 0, *counts]))

    def _run(
        self,
        plan: Plan,
        frames: Frames,
        shape: tuple[int, int],
        atom_virial: bool,
        table: Table | None,
    ) -> Prediction:
        # Repeat the last frame, whose cell is known to be as good as any, but without its atoms.
        repeated = np.minimum(np.arange(shape[0]), len(frames) - 1)
        box = None if frames.box is None else frames.box[repeated]
        coord, atype = np.zeros((*shape, 3)), np.full(shape, -1, np.int32)
        coord[: len(frames), : frames.natoms] = frames.coord
        atype[: len(frames), : frames.natoms] = frames.atype
        model = self._params, self._statistics
        inputs = coord, atype, box, self._layout(plan, atype), table
        return jax.device_get(self._predict(*model, *inputs, plan=plan, atom_virial=atom_virial))

    def _layout(self, plan: Plan, atype: np.ndarray) -> Layout:
        sizes = self._model.architecture, plan, atype.shape[1]
        chunks = math.ceil(atype.size / chunk_atoms(*sizes, _MEMORY_SHARE))
        counts = count_types(atype, len(plan.sel))
        counts[0] += not counts.any()  # Even frames of nothing but padding need one row.
        capacities = self._capacities.setdefault((*atype.shape, chunks), [0] * len(counts))
        for kind, count in enumerate(counts):
            if (needed := math.ceil(count / chunks)) > capacities[kind]:
                # A lone chunk is cheap, so it has room for other small molecules from the start.
                wanted = max(needed, capacities[kind] * 3 // 2, 8 if chunks == 1 else 1)
                capacities[kind] = round_up(wanted, steps=8)
        if sum(capacities) > atoms_in_memory(*sizes, _PADDED_SHARE):
            # Earlier frames of other compositions have left too much padding.
            capacities[:] = [math.ceil(count / chunks) for count in counts]
        return make_layout(atype, capacities, chunks)


def _explain_invalid(architecture: Architecture, frames: Frames, frame: int) -> NoReturn:
    survey_frames(frames, architecture.rcut, architecture.ntypes)
    raise InputError(
        f"{frames.where(frame)}: atoms lie so far from the origin that rounding cannot tell them "
        "apart or place them in the cell"
    )
