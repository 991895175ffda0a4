"""The pickle that LAMMPS loads, and the pair style in it, with its keywords and model_devi.out.

A pickle is one call of `load` on built-in values, so that function and this module may never move.
"""

import contextlib
import functools
import logging
import math
import pickle
import shlex
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.containers import from_bytes, to_bytes
from jaxops.deepmd._inference.arguments import as_parameters
from jaxops.deepmd._inference.evaluator import Evaluator
from jaxops.deepmd._inference.given_pairs import BadPair, PairEvaluator, PairList
from jaxops.deepmd._inference.model_devi import as_lines, check_alike, heading_line, spread, summary
from jaxops.deepmd._lammps import FUNCTIONS, element_names, process, python_lines
from jaxops.deepmd._lammps.simulation import Simulation, pair_sums
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.outputs import Backup, check_writable, exclusive, write_text
from jaxops.deepmd._runtime.settings import own_settings

FORMAT_VERSION = 1
_Values = list[float] | None
_log = logging.getLogger(__name__)
_latest: list["PairStyle"] = []  # The objects of the last pair_style: a hybrid may load several.


def to_pickle(models: Sequence[Model], exact: bool, fparam: _Values, aparam: _Values) -> bytes:
    """It holds the models themselves, so that it can be copied to another machine alone."""
    state = {"format": FORMAT_VERSION, "models": list(map(to_bytes, models)), "exact": exact}
    state |= {name: x for name, x in [("fparam", fparam), ("aparam", aparam)] if x is not None}

    class Call:
        def __reduce__(self) -> tuple[Any, ...]:
            return load, (state,)

    return pickle.dumps(Call(), protocol=4)


@process.ending_job_on_error()
@own_settings()
def load(state: dict[str, Any]) -> "PairStyle":
    if state["format"] > FORMAT_VERSION:
        raise InputError(
            f"this file for LAMMPS has format version {state['format']}, and this jaxops reads up "
            f"to {FORMAT_VERSION}; upgrade jaxops, or write it again with `jaxops-dp lammps`"
        )
    if process.find_place() and (world := process.mpi_world()):  # Reading some models starts JAX.
        process.prepare_process(world.rank, world.size)
    models = [from_bytes(content) for content in state["models"]]
    style = PairStyle(models, state["exact"], state.get("fparam"), state.get("aparam"))
    _latest[:] = [*(other for other in _latest if other.simulation is None), style]
    for name in FUNCTIONS:
        setattr(sys.modules["__main__"], name, connect)  # LAMMPS's `python` command looks there.
    return style


@process.ending_job_on_error()
@own_settings()
def connect(pointer: Any, text: str = "") -> None:
    """Take the running LAMMPS, which the ``python`` command passes for ``SELF``, and keywords."""
    keywords = parse_keywords(text)
    simulation = Simulation(pointer, python_lines(max(len(x.models) for x in _latest))[1])
    if keywords.heat_flux:
        simulation.define_heat_flux()
    for style in _latest:
        style.connect(simulation, keywords)


@dataclass(frozen=True)
class Keywords:
    """Those of the script's ``python`` line."""

    out_freq: int = 100
    out_file: Path = Path("model_devi.out")
    atomic: bool = False
    relative: float | None = None
    relative_v: float | None = None
    heat_flux: bool = False


def parse_keywords(text: str) -> Keywords:
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise InputError(f"cannot read the keywords {text!r}: {error}") from error
    given: dict[str, Any] = {}
    for key in words:
        if key not in (known := [field.name for field in fields(Keywords)]):
            raise InputError(f"unknown keyword {key!r}; there are {', '.join(known)}")
        if key in ("atomic", "heat_flux"):
            given[key] = True
        elif not (value := next(words, "")):
            raise InputError(f"the keyword {key} needs a value")
        else:
            given[key] = Path(value) if key == "out_file" else _number(key, value)
    return Keywords(**given)


def _number(key: str, text: str) -> float:
    kind, name = (int, "an integer") if key == "out_freq" else (float, "a number")
    with contextlib.suppress(ValueError):
        if 0 <= kind(text) < math.inf:
            return kind(text)
    raise InputError(f"the keyword {key} must be {name} from 0 on, not {text!r}")


@functools.cache
def _claim(path: Path) -> None:
    refusal = f"another job or partition is writing {path}; give each its own out_file"
    if path.is_file() or not path.exists():  # Many may write to /dev/null.
        process.until_exit.enter_context(exclusive(path, refusal))


class DeviationFile:
    """As ``pair_style deepmd`` writes it. All ranks make each call together, and rank 0 writes."""

    def __init__(self, simulation: Simulation, keywords: Keywords) -> None:
        self._simulation, self.keywords = simulation, keywords
        self._is_restart, self._is_open = simulation.step > 0, False

    def is_due(self) -> bool:
        frequency, step = self.keywords.out_freq, self._simulation.step
        if frequency and not self._is_open and self._simulation.rank == 0:
            self._open(self.keywords.out_file, step)  # Not sooner: reset_timestep may have come.
        return frequency > 0 and step % frequency == 0

    def _open(self, path: Path, step: int) -> None:
        """A restarted run keeps the rows up to its step. A file that loses any is backed up."""
        check_writable(path)
        _claim(path.resolve())
        lines = [heading_line(self.keywords.atomic)]
        earlier = path.read_text("utf-8", "replace").splitlines(True) if path.is_file() else []
        if self._is_restart and step > 0 and earlier and earlier[0].split() == lines[0].split():
            lines = earlier.copy()
            # The earlier run may have gone on past its restart file, or been killed within a row.
            while len(lines) > 1 and not _is_row_up_to(lines[-1], step):
                lines.pop()
        if lines != earlier:
            Backup().keep(path)
            write_text(path, "".join(lines), append=False)
        self._is_open = True

    def add_row(self, data: Any, gradients: Sequence[np.ndarray]) -> None:
        """From ML-IAP's `data`, and each model's gradient in its pairs."""
        keywords, simulation = self.keywords, self._simulation
        sums = pair_sums(data, np.hstack(gradients))
        ids, forces = simulation.sum_over_ghosts(np.subtract(*sums))
        listed = data.iatoms if data.nlistatoms else []
        forces = forces[listed].reshape(-1, len(gradients), 3).swapaxes(0, 1)
        by_atom = np.linalg.norm(spread(forces, None, keywords.relative), axis=-1)
        rij = data.rij if data.npairs else np.zeros((0, 3))
        virials = np.array([-(gradient.T @ rij).ravel() for gradient in gradients])
        parts = simulation.gather((ids[listed], by_atom, virials))
        if not any(len(ids) for ids, _, _ in parts):
            return
        all_ids, all_deviations, all_virials = zip(*parts, strict=True)
        by_atom = np.concatenate(all_deviations)[np.concatenate(all_ids).argsort()]
        virials = np.sum(all_virials, axis=0) / len(by_atom)
        of_virial = spread(virials, None, keywords.relative_v, by_component=True)
        row = np.hstack([*summary(of_virial, by_atom), *[by_atom] * keywords.atomic])
        write_text(keywords.out_file, as_lines([simulation.step], row[None]), append=True)


def _is_row_up_to(line: str, step: int) -> bool:
    first = line.lstrip().partition(" ")[0]
    return line.endswith("\n") and first.isdecimal() and int(first) <= step


class PairStyle:
    """The first model drives the dynamics. Any others only measure its deviation."""

    # ML-IAP reads these two, and calls the two methods that do nothing.
    ndescriptors = nparams = 1

    def __init__(self, models: Sequence[Model], exact: bool, fparam: Any, aparam: Any) -> None:
        self.element_types = element_names(models[0].architecture)
        self.rcutfac = max(model.architecture.rcut for model in models) / 2
        self.simulation: Simulation | None = None
        self.models, self._exact, self._parameters = models, exact, (fparam, aparam)
        self._evaluators: list[PairEvaluator] = []
        self._deviation: DeviationFile | None = None

    def connect(self, simulation: Simulation, keywords: Keywords) -> None:
        """A script may repeat this, to show its later computes or to change the keywords."""
        self.simulation = simulation
        if not self._evaluators:  # These start JAX, for which `Simulation` has set up the process.
            self._evaluators = [PairEvaluator(Evaluator(x, exact=self._exact)) for x in self.models]
        if len(self.models) > 1 and not (self._deviation and self._deviation.keywords == keywords):
            self._deviation = DeviationFile(simulation, keywords)
            try:
                check_alike([f"model {n}" for n in range(len(self.models))], self.models)
            except InputError as error:  # The file is from an older release, and has to run.
                _log.warning("%s", error)

    def compute_descriptors(self, data: Any) -> None:
        pass

    compute_gradients = compute_descriptors

    @process.ending_job_on_error()
    @own_settings()
    def compute_forces(self, data: Any) -> None:
        if "kokkos" in type(data).__module__:  # Its arrays have other types, and may be on a GPU.
            raise InputError(
                "pair_style mliap/kk is not supported: run without `-sf kk`, or put `suffix off` "
                "before pair_style and `suffix on` after it. JAX finds a GPU by itself"
            )
        if (simulation := self.simulation) is None:
            raise InputError(
                "a model has to see LAMMPS's units, bonds and computes. Add these lines after each "
                "pair_style:\n" + "\n".join(python_lines(len(self.models)))
            )
        pairs = _pair_list(data)
        simulation.check(data, pairs.centre, 2 * self.rcutfac, self._lone_atom_energies)
        deviation = self._deviation if self._deviation and self._deviation.is_due() else None
        try:
            numbers = range(len(self.models) if deviation else 1)
            results = [self._evaluate(n, pairs, simulation.electron_volt) for n in numbers]
        except BadPair as error:
            atoms = [] if error.centre is None else [data.iatoms[error.centre]]
            atoms += [] if error.pair is None else [data.pair_j[error.pair]]
            raise InputError(f"{simulation.where(*atoms)}: {error}") from None
        if deviation:
            deviation.add_row(data, [gradient for _, gradient in results])
        energies, gradient = results[0]
        data.energy = energies.sum()
        if len(energies):
            data.eatoms = energies
        if len(gradient):
            data.update_pair_forces(gradient)
        simulation.tally_heat_flux(self, data, gradient)

    def _evaluate(self, number: int, pairs: PairList, unit: float) -> tuple[np.ndarray, np.ndarray]:
        """One model's atomic energies and its gradient in the pairs, times `unit`."""
        a = self.models[number].architecture
        fparam, aparam = as_parameters(a, *self._parameters, 1, len(pairs.atom_types))
        pairs = pairs._replace(fparam=fparam, aparam=aparam)
        energies, gradient, counts = self._evaluators[number](pairs)
        if a.descriptor.needed_sel(counts) != a.descriptor.sel:
            with warnings.catch_warnings(record=True, action="always") as caught:
                a.warn_if_truncated(counts)
            process.warn_once("sel", str(caught[0].message))
        return unit * energies, unit * gradient

    def _lone_atom_energies(self) -> np.ndarray:
        types = np.arange(len(self.element_types), dtype=np.int32)
        return self._evaluate(0, PairList(np.zeros((0, 3)), types[:0], types, types[:0]), 1)[0]


def _pair_list(data: Any) -> PairList:
    """LAMMPS's arrays cannot be read while they are empty."""
    none = np.zeros(0, np.int32)
    if data.nlistatoms and data.natomneigh != data.nlistatoms:
        raise InputError("the last argument of `pair_style mliap unified` must be 0")
    atom_types = data.ielems if data.nlistatoms else none
    if not data.npairs:
        return PairList(np.zeros((0, 3)), none, atom_types, none)
    # pair_i counts all the rank's atoms, of which a hybrid style lists only some.
    centre = np.repeat(np.arange(len(atom_types), dtype=np.int32), data.numneighs)
    return PairList(data.rij, centre, atom_types, data.jelems)
