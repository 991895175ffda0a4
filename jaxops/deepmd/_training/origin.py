"""Where a run starts: a new model, an existing one, or a checkpoint."""

import functools
import json
import logging
import math
import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._data import TrainingData
from jaxops.deepmd._data.geometry import Survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import ModelInput, TrainingInput
from jaxops.deepmd._model.architecture import Architecture, embedding_layers, fitting_layers
from jaxops.deepmd._model.initial_weights import new_model
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._model_files.containers import read_model
from jaxops.deepmd._training.changes import decisive_settings, warn_of_changes
from jaxops.deepmd._training.checkpoint import (
    Checkpoint,
    checkpoint_file,
    is_checkpoint,
    read_checkpoint,
)
from jaxops.deepmd._training.devices import shared_random_seed
from jaxops.deepmd._training.embedding import first_edges
from jaxops.deepmd._training.stat_file import cached_sample
from jaxops.deepmd._training.statistics import sample_data, statistics_of

_log = logging.getLogger(__name__)

# Layers by their own fields, in the words of an input file.
_LAYER_KEYS = {
    "n_out": "neuron",
    "activation": "activation_function",
    "shortcut": "shortcuts",
    "timestep": "resnet_dt",
    "trainable": "trainable",
}


def read_model_or_checkpoint(path: Path) -> Model:
    path = checkpoint_file(path)
    return read_checkpoint(path).model if is_checkpoint(path) else read_model(path)


def precision(section: ModelInput) -> str:
    """The one dtype that the whole model computes in: the wider of the two nets'."""
    both = {section.descriptor.precision, section.fitting.precision}
    return "float64" if "float64" in both else "float32"


def fresh_model(config: TrainingInput, data: TrainingData, survey: Survey, writes: bool) -> Model:
    """An untrained model, with the types, ``sel`` and statistics that the data gives it."""
    section = config.model.completed(data.type_map, survey.max_neighbors)
    architecture = _architecture(section)
    run = config.training
    seed = shared_random_seed() if run.seed is None else run.seed
    measure = functools.partial(sample_data, architecture, config, data.training)
    if run.stat_file is None:
        sample = measure()
    else:
        sample = cached_sample(
            Path(run.stat_file), run.stat_file_mode, architecture, measure, writes
        )
    return new_model(
        architecture,
        statistics_of(architecture, sample),
        descriptor_seed=seed if section.descriptor.seed is None else section.descriptor.seed,
        fitting_seed=seed if section.fitting.seed is None else section.fitting.seed,
        model_def_script=section.as_json(),
    )


def adopted_model(section: ModelInput, model: Model, source: Path, restart: bool) -> Model:
    """`model`, which must be the one that the input describes.

    Unless it is a restart, the input may choose another precision and other trainable layers.
    """
    stored = model.architecture
    type_map = section.type_map or stored.type_map
    _require_same([("type_map", type_map, stored.type_map)], source)
    descriptor = replace(section.descriptor, sel=section.descriptor.sel or stored.sel)
    section = replace(section, type_map=type_map, descriptor=descriptor)
    wanted = _architecture(section)
    ignored = () if restart else ("precision", "descriptor.trainable", "fitting_net.trainable")
    ours, theirs = _by_input_key(wanted), _by_input_key(stored)
    _require_same([(key, ours[key], theirs[key]) for key in ours if key not in ignored], source)
    _warn_if_atom_ener_is_missed(model, source)
    params = jax.tree.map(lambda array: np.asarray(array, wanted.dtype), model.params)
    return replace(model, architecture=wanted, params=params, model_def_script=section.as_json())


def _warn_if_atom_ener_is_missed(model: Model, source: Path) -> None:
    """deepmd-kit and release 0.1.0 reach ``atom_ener`` only with ``set_davg_zero``."""
    a = model.architecture
    for name, wanted, energy in zip(a.type_map, a.atom_ener, model.statistics.bias, strict=False):
        if wanted is not None and not math.isclose(energy, wanted, abs_tol=1e-6):
            warnings.warn(
                f"in {source}, an isolated {name} atom has {energy:.9g} eV and not its atom_ener "
                f"of {wanted:.9g}, and training holds it there; only a new model would differ",
                stacklevel=1,
            )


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
    if edges is None and not exact:
        _log.info("using the direct embedding, as the run that wrote the checkpoint did")
    warn_of_changes(resumed, config, settings)
    return replace(resumed, model=model, edges=edges, settings=settings)


def _architecture(section: ModelInput) -> Architecture:
    d, f = section.descriptor, section.fitting
    assert section.type_map is not None and d.sel is not None
    inputs = d.neuron[-1] * d.axis_neuron
    return Architecture(
        type_map=section.type_map,
        sel=d.sel,
        rcut=d.rcut,
        rcut_smth=d.rcut_smth,
        embedding=embedding_layers(d.neuron, d.activation_function, d.resnet_dt, d.trainable),
        axis_neuron=d.axis_neuron,
        fitting=fitting_layers(inputs, f.neuron, f.activation_function, f.resnet_dt, f.trainable),
        type_one_side=d.type_one_side,
        exclude_types=d.exclude_types,
        atom_ener=f.atom_ener,
        set_davg_zero=d.set_davg_zero,
        dtype=precision(section),
    )


def _by_input_key(architecture: Architecture) -> dict[str, Any]:
    """The architecture in a form in which equal models are equal."""
    a = architecture
    values = {field.name: getattr(a, field.name) for field in fields(a)}
    values["precision"] = values.pop("dtype")
    values["exclude_types"] = sorted({tuple(sorted(pair)) for pair in a.exclude_types})
    values["atom_ener"] = [a.atom_ener[t] if a.is_pinned(t) else None for t in range(a.ntypes)]
    synonyms = {"gelu_tf": "gelu", "linear": "none"}
    for section, net in (("descriptor", "embedding"), ("fitting_net", "fitting")):
        layers = values.pop(net)
        for name, key in _LAYER_KEYS.items():
            per_layer = [getattr(layer, name) for layer in layers]
            values[f"{section}.{key}"] = [synonyms.get(value, value) for value in per_layer]
    values["fitting_net.neuron"].pop()  # An input does not list the output layer.
    return values


def _require_same(comparisons: list[tuple[str, Any, Any]], source: Path) -> None:
    for key, ours, theirs in comparisons:
        if ours != theirs:
            raise InputError(
                f"the input describes another model than {source}: "
                f"{key} is {json.dumps(ours)} in the input, but {json.dumps(theirs)} there"
            )
