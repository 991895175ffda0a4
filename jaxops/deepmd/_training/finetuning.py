"""What fine-tuning does to a model before its first step."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from jaxops.deepmd._config import ModelInput, TrainingInput
from jaxops.deepmd._data import BatchStream
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import Model, new_params
from jaxops.deepmd._models.pairs import renumbered_pairs
from jaxops.deepmd._models.protocols import Fitting, MixingDescriptor
from jaxops.deepmd._training.bias import Mode, describe_change, fit_bias, with_bias
from jaxops.deepmd._training.statistics import sample_data

_log = logging.getLogger(__name__)


def with_type_map(model: Model, type_map: tuple[str, ...], source: Path, seed: int) -> Model:
    """The model for the input's types. What it knows of a type goes with the type's name."""
    a = model.architecture
    if type_map == a.type_map:
        return model
    if not a.descriptor.mixes_types:
        raise InputError(
            f"model.type_map is {list(type_map)} in the input, but {list(a.type_map)} in {source}, "
            "whose descriptor has a net for each type and so cannot change them. Keep its type "
            "map: the data need not hold every type"
        )
    earlier = np.array([a.type_map.index(name) if name in a.type_map else -1 for name in type_map])
    if new := [name for name in type_map if name not in a.type_map]:
        _log.info("new types, which %s does not know: %s", source, ", ".join(new))
    descriptor, params, statistics = cast(MixingDescriptor, a.descriptor).with_types(
        earlier, model.params, model.statistics, seed
    )
    for name in statistics.keys() & {"bias", "table_shift"}:
        statistics[name] = np.append(statistics[name], 0)[earlier]
    fitting = a.fitting.with_types(earlier)
    architecture = replace(
        a,
        type_map=type_map,
        descriptor=descriptor,
        fitting=fitting,
        pair_exclude_types=renumbered_pairs(a.pair_exclude_types, earlier),
        atom_exclude_types=tuple(np.flatnonzero(np.isin(earlier, a.atom_exclude_types)).tolist()),
    )
    return replace(model, architecture=architecture, params=params, statistics=statistics)


def with_measured_new_types(model: Model, config: TrainingInput, stream: BatchStream) -> Model:
    """Fill in the statistics that `with_type_map` left open."""
    a, statistics = model.architecture, dict(model.statistics)
    if any(np.isnan(array).any() for array in statistics.values()):
        for name, measured in a.descriptor.statistics(sample_data(a, config, stream).sums).items():
            statistics[name] = np.where(np.isnan(statistics[name]), measured, statistics[name])
    return replace(model, statistics=statistics)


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
