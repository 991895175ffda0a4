"""The state that a run starts from: a new model's, an existing one's, or a checkpoint."""

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data import TrainingData
from jaxops.deepmd._engine.survey import Survey
from jaxops.deepmd._files.checkpoint import Checkpoint
from jaxops.deepmd._models.model import Model, new_params
from jaxops.deepmd._training import finetuning, short_range
from jaxops.deepmd._training.adoption import adopted_model
from jaxops.deepmd._training.bias import Mode
from jaxops.deepmd._training.changes import decisive_settings, warn_of_changes
from jaxops.deepmd._training.devices import shared_random_seed
from jaxops.deepmd._training.embedding import first_edges
from jaxops.deepmd._training.larger_sel import with_larger_sel
from jaxops.deepmd._training.source import Source
from jaxops.deepmd._training.stat_file import cached_sample
from jaxops.deepmd._training.statistics import sample_data, sample_parameters

_log = logging.getLogger(__name__)


def fresh_model(config: TrainingInput, data: TrainingData, survey: Survey, writes: bool) -> Model:
    """An untrained model, with the types, ``sel`` and statistics that the data gives it."""
    section = config.model.completed(data.type_map, survey.neighbors)
    architecture = section.architecture()
    run = config.training
    measure = functools.partial(sample_data, architecture, config, data.training)
    if run.stat_file is None:
        sample = measure()
    else:
        sample = cached_sample(
            Path(run.stat_file), run.stat_file_mode, architecture, measure, writes
        )
    params = new_params(architecture, *_seeds(config))
    statistics = architecture.descriptor.statistics(sample.sums) | {"bias": sample.bias}
    statistics |= sample_parameters(architecture.fitting, section, data.training)
    return short_range.with_table(
        Model(architecture, params, statistics, section.as_json()), section
    )


def inherited_model(
    config: TrainingInput,
    data: TrainingData,
    survey: Survey,
    model: Model,
    source: Source,
    exact: bool,
) -> Model:
    """An existing model, which has passed `check_described`, made ready for this run."""
    earlier, type_map = model.architecture.descriptor, model.architecture.type_map
    if source.restart:
        section = short_range.with_stored_keys(config.model, model)
        return adopted_model(section.completed(type_map, earlier), model)
    descriptor = config.model.descriptor.with_sel_from(earlier, survey.neighbors)
    section = replace(config.model, type_map=type_map, descriptor=descriptor)
    section = section.completed(type_map, earlier)
    wanted = section.architecture()
    model = short_range.with_table(model, section)
    if source.finetune:
        model = finetuning.with_measured_new_types(model, config, data.training)
    if source.has_new_fitting:
        a = replace(model.architecture, descriptor=wanted.descriptor, dtype=wanted.dtype)
        grown = wanted.descriptor.grown_from(earlier, model.statistics)[0]
        model = replace(model, architecture=a, statistics=grown)
        model = finetuning.with_new_fitting(model, wanted.fitting, _seeds(config)[1])
        measured = sample_parameters(wanted.fitting, section, data.training)
        model = replace(model, statistics=model.statistics | measured)
    elif wanted.descriptor.sel != earlier.sel:
        model = with_larger_sel(model, wanted.descriptor, data.training.systems)
    model = adopted_model(section, model)
    if source.finetune:
        mode: Mode = "set" if source.has_new_fitting else "change"
        model = finetuning.with_fitted_bias(model, section, data.training, mode, exact)
    return short_range.with_shift(model, section)


def _seeds(config: TrainingInput) -> list[int]:
    """For the descriptor's weights and for the fitting's."""
    seed = shared_random_seed() if config.training.seed is None else config.training.seed
    parts = config.model.descriptor, config.model.fitting
    return [seed if part.seed is None else part.seed for part in parts]


def starting_point(
    config: TrainingInput,
    data: TrainingData,
    survey: Survey,
    model: Model,
    resumed: Checkpoint | None,
    exact: bool,
) -> Checkpoint:
    """The checkpoint that the run goes on from. Without `resumed`, that of step 0."""
    closest = min(survey.min_distance, model.min_nbor_dist or math.inf)
    model = replace(model, min_nbor_dist=closest if math.isfinite(closest) else None)
    settings = decisive_settings(config, data)
    edges = None if exact else resumed.edges if resumed else first_edges(model)
    if resumed is None:
        zeros = jax.tree.map(np.zeros_like, model.params)
        return Checkpoint(0, model, zeros, zeros, edges, settings)
    if edges is None and not exact and model.architecture.descriptor.embedding_count:
        _log.info("using the direct embedding, as the run that wrote the checkpoint did")
    warn_of_changes(resumed, config, settings)
    return replace(resumed, model=model, edges=edges, settings=settings)
