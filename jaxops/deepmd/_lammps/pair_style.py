"""The object that ``pair_style mliap unified`` calls on every rank, for each evaluation."""

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.arguments import as_parameters
from jaxops.deepmd._inference.evaluator import Evaluator
from jaxops.deepmd._inference.given_pairs import PairEvaluator, PairList, PairResults
from jaxops.deepmd._lammps.deviation_file import DeviationFile, parse_keywords
from jaxops.deepmd._lammps.instance import Instance
from jaxops.deepmd._lammps.process import ending_job_on_error, prepare_process, warn_once
from jaxops.deepmd._lammps.script import DEVIATION_FUNCTION, DEVIATION_LINES, element_names
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.settings import own_settings


class PairStyle:
    """The first model drives the dynamics. Any others only measure its deviation."""

    # ML-IAP reads these two, and calls the two methods that do nothing.
    ndescriptors = nparams = 1

    def __init__(self, models: Sequence[Model], exact: bool, fparam: Any, aparam: Any) -> None:
        self.element_types = element_names(models[0].architecture)
        self.rcutfac = max(model.architecture.rcut for model in models) / 2
        self._models, self._exact, self._parameters = models, exact, (fparam, aparam)
        self._deviation: DeviationFile | None = None
        if len(models) > 1:
            # LAMMPS's `python` command looks for functions there.
            setattr(sys.modules["__main__"], DEVIATION_FUNCTION, self._write_deviation)

    def compute_descriptors(self, data: Any) -> None:
        pass

    def compute_gradients(self, data: Any) -> None:
        pass

    def compute_forces(self, data: Any) -> None:
        with ending_job_on_error(), own_settings():
            if len(self._models) > 1 and self._deviation is None:
                raise InputError(
                    f"this file holds {len(self._models)} models, and their deviation needs these "
                    "lines after each pair_style:\n" + "\n".join(DEVIATION_LINES)
                )
            pairs, architecture = _pair_list(data), self._models[0].architecture
            fparam, aparam = as_parameters(
                architecture, *self._parameters, 1, len(pairs.atom_types)
            )
            pairs = pairs._replace(fparam=fparam, aparam=aparam)
            energies, gradient, _ = self._evaluate(0, pairs)
            data.energy = energies.sum()
            if len(energies):
                data.eatoms = energies
            if len(gradient):
                data.update_pair_forces(gradient)
            if self._deviation and self._deviation.is_due():
                others = (self._evaluate(n, pairs).gradient for n in range(1, len(self._models)))
                self._deviation.add_row(data, [gradient, *others])

    def _write_deviation(self, pointer: Any, keywords: str = "") -> None:
        with ending_job_on_error():
            self._deviation = DeviationFile(Instance(pointer), parse_keywords(keywords))

    @functools.cached_property
    def _evaluators(self) -> list[PairEvaluator]:
        prepare_process()  # Not on loading, so that reading the file changes nothing.
        return [PairEvaluator(Evaluator(model, exact=self._exact)) for model in self._models]

    def _evaluate(self, number: int, pairs: PairList) -> PairResults:
        evaluator = self._evaluators[number]
        results, a = evaluator(pairs), evaluator.architecture
        if a.descriptor.needed_sel(results.counts) != a.descriptor.sel:
            with warnings.catch_warnings(record=True, action="always") as caught:
                a.warn_if_truncated(results.counts)
            warn_once("sel", str(caught[0].message))
        return results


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
