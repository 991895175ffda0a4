"""What fine-tuning does to a model before its first step."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

from jaxops.deepmd._data import BatchStream
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import ModelInput
from jaxops.deepmd._model.model import Model, new_params
from jaxops.deepmd._model.protocols import Fitting
from jaxops.deepmd._training.bias import Mode, describe_change, fit_bias, with_bias

_log = logging.getLogger(__name__)


def with_type_map(model: Model, type_map: tuple[str, ...], source: Path) -> Model:
    """The model for the input's types. A descriptor that can change its types does so here."""
    if type_map != (stored := model.architecture.type_map):
        raise InputError(
            f"model.type_map is {list(type_map)} in the input, but {list(stored)} in {source}, "
            "whose descriptor has a net for each type and so cannot change them. Keep its type "
            "map: the data need not hold every type"
        )
    return model


def with_new_fitting(model: Model, fitting: Fitting, seed: int) -> Model:
    """The trained descriptor under an untrained fitting, with the bias that ``atom_ener`` asks."""
    a = replace(model.architecture, fitting=fitting)
    kept = {key: model.params[key] for key in a.descriptor.trainable()}
    bias = model.bias.copy()
    bias[list(a.pinned_types)] = [energy for energy in fitting.atom_ener if energy is not None]
    return with_bias(replace(model, architecture=a, params=new_params(a, 0, seed) | kept), bias)


def with_fitted_bias(
    model: Model, section: ModelInput, stream: BatchStream, mode: Mode, exact: bool
) -> Model:
    """Fit the bias on the batches from which a new model takes its statistics."""
    systems = range(len(stream.systems))
    sample = (part for index in systems for part in stream.sample(index, section.data_stat_nbatch))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The job checks sel.
        fit = fit_bias(model, sample, mode, section.fitting.rcond, exact=exact)
    if not len(fit.counts):
        _log.info("the training data has no energies, so the energy bias stays as it is")
        return model
    _log.info("%s", describe_change(model, fit.model))
    return fit.model
