"""The pickle that LAMMPS loads, and the object in it that ``pair_style mliap unified`` calls.

A pickle is one call of `load` on built-in values, so that function and this module may never move.
"""

import logging
import pickle
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.containers import from_bytes, to_bytes
from jaxops.deepmd._inference.arguments import as_parameters
from jaxops.deepmd._inference.evaluator import Evaluator
from jaxops.deepmd._inference.given_pairs import BadPair, PairEvaluator, PairList
from jaxops.deepmd._inference.model_devi import check_alike
from jaxops.deepmd._lammps import FUNCTIONS, element_names, process, python_lines
from jaxops.deepmd._lammps.deviation_file import DeviationFile, Keywords, parse_keywords
from jaxops.deepmd._lammps.simulation import Simulation
from jaxops.deepmd._models.model import Model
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
