"""Taking over an existing model, which must be the one that the input describes."""

import json
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import ModelInput
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, as_dtype
from jaxops.deepmd._model_files.containers import read_model
from jaxops.deepmd._training.checkpoint import checkpoint_file, is_checkpoint, read_checkpoint


def read_model_or_checkpoint(path: Path) -> Model:
    path = checkpoint_file(path)
    return read_checkpoint(path).model if is_checkpoint(path) else read_model(path)


def adopted_model(section: ModelInput, model: Model, source: Path, restart: bool) -> Model:
    """Unless it is a restart, the input may choose another precision and other trainable layers."""
    stored = model.architecture
    type_map = section.type_map or stored.type_map
    _require_same([("type_map", type_map, stored.type_map)], source)
    section = section.completed(type_map, stored.descriptor)
    wanted = section.architecture()
    ignored = () if restart else ("precision", "descriptor.trainable", "fitting_net.trainable")
    ours, theirs = _by_input_key(wanted), _by_input_key(stored)
    _require_same([(key, ours[key], theirs.get(key)) for key in ours if key not in ignored], source)
    _warn_if_atom_ener_is_missed(model, source)
    params = as_dtype(model.params, wanted.dtype)
    return replace(model, architecture=wanted, params=params, model_def_script=section.as_json())


def _warn_if_atom_ener_is_missed(model: Model, source: Path) -> None:
    """deepmd-kit and release 0.1.0 reach ``atom_ener`` only with ``set_davg_zero``."""
    a = model.architecture
    for name, wanted, energy in zip(a.type_map, a.fitting.atom_ener, model.bias, strict=False):
        if wanted is not None and not math.isclose(energy, wanted, abs_tol=1e-6):
            warnings.warn(
                f"in {source}, an isolated {name} atom has {energy:.9g} eV and not its atom_ener "
                f"of {wanted:.9g}, and training holds it there; only a new model would differ",
                stacklevel=1,
            )


def _by_input_key(a: Architecture) -> dict[str, Any]:
    parts = {"descriptor": a.descriptor.by_input_key(), "fitting_net": a.fitting.by_input_key()}
    settings = {f"{name}.{key}": x for name, part in parts.items() for key, x in part.items()}
    return settings | {"precision": a.dtype}


def _require_same(comparisons: list[tuple[str, Any, Any]], source: Path) -> None:
    for key, ours, theirs in comparisons:
        if ours != theirs:
            raise InputError(
                f"the input describes another model than {source}: "
                f"{key} is {json.dumps(ours)} in the input, but {json.dumps(theirs)} there"
            )
