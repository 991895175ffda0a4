"""Taking over an existing model, which must be the one that the input describes."""

import json
import math
import operator
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jaxops.deepmd._config import ModelInput
from jaxops.deepmd._config.reader import Implied, read_model_section
from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import checkpoint_file, is_checkpoint, read_checkpoint
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._files.kinds import kind_of
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._models.model import Model, as_dtype
from jaxops.deepmd._models.pairs import distinct_pairs
from jaxops.deepmd._runtime.settings import own_settings
from jaxops.deepmd._training.source import Source

_SWITCH = "the switch to use_srtab"
_OWN_KEYS = ("trainable", "seed", "rcond")


def read_model_or_checkpoint(path: Path) -> Model:
    path = checkpoint_file(path)
    return read_checkpoint(path).model if is_checkpoint(path) else read_model(path)


@own_settings()
def implied_keys(source: Source) -> Implied:
    """What the input's sel and trainable depend on, if it leaves the rest to the model."""
    if not (source.use_pretrain_script and source.path):
        return {}
    stored = _stored_sections(read_model_or_checkpoint(source.path))
    return {
        "descriptor": {"type": stored["descriptor"]["type"]},
        "fitting_net": {"neuron": tuple(stored["fitting_net"]["neuron"])},
    }


def with_stored_sections(section: ModelInput, model: Model) -> ModelInput:
    """The model's descriptor and fitting, but for the input's say on how they train and on sel."""
    stored, given = _stored_sections(model), section.as_json()
    sel = given["descriptor"]["sel"]
    if isinstance(sel, str) or _holds(sel, model.architecture.descriptor.sel):
        stored["descriptor"]["sel"] = sel
    for name, settings in stored.items():
        given[name] = settings | {key: given[name][key] for key in _OWN_KEYS if key in given[name]}
    return read_model_section(given)


def check_described(section: ModelInput, model: Model, path: Path, source: Source) -> None:
    """Refuse an input that describes another model.

    Unless it is a restart, the input may choose the precision, what trains, a larger sel and a
    short-range table. It may not drop such a table.
    """
    stored = model.architecture
    type_map = section.type_map or stored.type_map
    _require_same([("type_map", type_map, stored.type_map)], path)
    kinds = [
        kind_of(DESCRIPTORS, d).names[0]
        for d in (section.parts(stored.ntypes)[0], stored.descriptor)
    ]
    _require_same([("descriptor.type", kinds[0], kinds[1])], path)
    wanted = section.completed(type_map, stored.descriptor).architecture()
    ours, theirs = _by_input_key(wanted), _by_input_key(stored)
    if stored.short_range and not wanted.short_range:
        needed = {
            "use_srtab": model.model_def_script.get("use_srtab"),
            **asdict(stored.short_range),
        }
        raise InputError(
            f"{path} has a short-range table, which cannot be dropped; give the input's model "
            f"section {json.dumps(needed)[1:-1]}"
        )
    ignored = set()
    if not source.restart:
        ignored = {"precision", "descriptor.trainable", "fitting_net.trainable", _SWITCH}
        if _holds(wanted.descriptor.sel, stored.descriptor.sel):
            ignored.add("descriptor.sel")
    if source.has_new_fitting:
        ignored.update(key for key in ours if key.startswith("fitting_net."))
    else:
        _warn_if_atom_ener_is_missed(model, path)
    _require_same([(key, ours[key], theirs.get(key)) for key in ours if key not in ignored], path)


def adopted_model(section: ModelInput, model: Model) -> Model:
    """The model as a completed section with the same ``sel`` describes it."""
    wanted = section.architecture()
    params = as_dtype(model.params, wanted.dtype)
    return replace(model, architecture=wanted, params=params, model_def_script=section.as_json())


def _stored_sections(model: Model) -> dict[str, dict[str, Any]]:
    a = model.architecture
    return {
        "descriptor": kind_of(DESCRIPTORS, a.descriptor).stored.settings(model),
        "fitting_net": kind_of(FITTINGS, a.fitting).stored.settings(model),
    }


def _holds(sel: Sequence[int], earlier: Sequence[int]) -> bool:
    """Whether `sel` has a slot for every neighbour that an earlier one has."""
    return len(sel) == len(earlier) and all(map(operator.ge, sel, earlier))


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
    return settings | {
        "precision": a.dtype,
        _SWITCH: a.short_range and asdict(a.short_range),
        "pair_exclude_types": distinct_pairs(a.pair_exclude_types),
        "atom_exclude_types": sorted(set(a.atom_exclude_types)),
    }


def _require_same(comparisons: list[tuple[str, Any, Any]], source: Path) -> None:
    for key, ours, theirs in comparisons:
        if ours != theirs:
            raise InputError(
                f"the input describes another model than {source}: "
                f"{key} is {json.dumps(ours)} in the input, but {json.dumps(theirs)} there"
                + "; sel can only grow, with --init-model or --finetune"
                * (key == "descriptor.sel")
            )
