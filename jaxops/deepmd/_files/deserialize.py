"""A model from the tree of dictionaries that deepmd-kit stores, with every part checked."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files import short_range
from jaxops.deepmd._files.conventions import from_backend
from jaxops.deepmd._files.kinds import kind_named
from jaxops.deepmd._files.serialize import DISTANCE_KEY
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.model import Architecture, Model, as_dtype
from jaxops.deepmd._models.net_keys import check_type_numbers
from jaxops.deepmd._models.network import Tree


def deserialize(tree: Tree, folder: Path = Path()) -> Model:
    """The inverse of `serialize`. A table that a conversion dropped is looked for in `folder`.

    A part that is missing or of the wrong kind raises what indexing it raises.
    """
    outer, script = tree["model"], dict(tree.get("model_def_script") or {})
    _check_supported(outer, script)
    net, table = outer["models"] if outer["type"] == "zbl" else (outer, None)
    model = _read_net_model(net, outer)
    a, statistics = model.architecture, dict(model.statistics)
    if table is not None:
        a = replace(a, short_range=short_range.read_mixing(outer))
        _check_part_of_mixture(net, "standard", a.ntypes)
        _check_part_of_mixture(table, "pairtab", a.ntypes)
        statistics |= short_range.read_table(table, a) | {"table_shift": statistics["bias"]}
    elif script.get("use_srtab"):
        statistics |= short_range.find_dropped_table(script, a, folder)
        a = replace(a, short_range=short_range.read_mixing(script))
        is_bare = not script.get("srtab_add_bias", True)
        statistics["table_shift"] = (statistics["bias"] + _out_bias(net, a.ntypes)) * is_bare
    statistics["bias"] = statistics["bias"] + _out_bias(outer, a.ntypes)
    distance = tree.get("@variables", {}).get("min_nbor_dist", tree.get(DISTANCE_KEY))
    distance = None if distance is None else float(distance)
    return from_backend(Model(a, model.params, statistics, script, distance), tree.get("backend"))


def _read_net_model(net: Tree, outer: Tree) -> Model:
    kind = kind_named(DESCRIPTORS, net["descriptor"]["type"], "descriptor")
    stored_fitting = kind_named(FITTINGS, net["fitting"]["type"], "fitting").stored
    descriptor, params, statistics = kind.stored.from_tree(net["descriptor"])
    fitting, more_params, more_statistics = stored_fitting.from_tree(net["fitting"])
    params, statistics = params | more_params, statistics | more_statistics
    is_double = any(array.dtype == np.float64 for array in jax.tree.leaves(params))
    a = Architecture(
        tuple(outer["type_map"] or ()),
        descriptor,
        fitting,
        "float64" if is_double else "float32",
        pair_exclude_types=tuple(
            (int(i), int(j)) for i, j in outer.get("pair_exclude_types") or ()
        ),
        atom_exclude_types=tuple(map(int, outer.get("atom_exclude_types") or ())),
    )
    _check_consistent(a, net["fitting"], len(statistics["bias"]))
    return Model(a, as_dtype(params, a.dtype), statistics)


def _out_bias(model: Tree, ntypes: int) -> np.ndarray:
    if (variables := model.get("@variables", {})).get("out_bias") is None:
        return np.zeros(ntypes)
    return stored_nets.read_array(variables, "out_bias", (ntypes,), "the model")


def _check_supported(model: Tree, script: Tree) -> None:
    if model.get("spin") or script.get("spin"):
        raise InputError("models with spin are not supported")
    if model["type"] not in ("standard", "zbl"):
        raise InputError(
            f"the model type {model['type']!r} is not supported, only 'standard' or 'zbl'"
        )
    stored_nets.check_version(model, "model", newest=2)
    stored_nets.refuse_settings(script, "model_def_script", ("modifier",))
    if str(bridging := script.get("bridging_method")).lower() != "none":
        raise InputError(f"model_def_script.bridging_method = {bridging!r} is not supported")


def _check_part_of_mixture(part: Tree, kind: str, ntypes: int) -> None:
    where = f"the {kind} part of the zbl model"
    if part["type"] != kind:
        raise InputError(f"{where} has the type {part['type']!r}, which is not supported")
    stored_nets.check_version(part, where, newest=2)
    stored_nets.refuse_settings(part, where, ("atom_exclude_types", "pair_exclude_types"))
    if _out_bias(part, ntypes).any():
        raise InputError(f"{where} has an out_bias of its own, which is not supported")


def _check_consistent(a: Architecture, fitting: Tree, fitted_types: int) -> None:
    if not all(isinstance(name, str) for name in a.type_map):
        raise InputError(
            f"type_map {list(a.type_map)} must hold names; in YAML, put them in quotes"
        )
    if a.type_map and len(a.type_map) != a.ntypes:
        raise InputError(
            f"type_map {list(a.type_map)} does not match the descriptor's {a.ntypes} types"
        )
    if fitted_types != a.ntypes:
        raise InputError(
            f"{a.ntypes} types need as many fitting nets, but there are {fitted_types}"
        )
    if bool(fitting.get("mixed_types")) != a.descriptor.mixes_types:
        raise InputError(
            f"fitting.mixed_types = {fitting.get('mixed_types')} is not supported with this "
            "descriptor"
        )
    if {*(excluded := fitting.get("exclude_types") or ())} - {*a.atom_exclude_types}:
        raise InputError(
            f"fitting.exclude_types = {excluded!r} is not supported beyond atom_exclude_types"
        )
    for key in ("pair_exclude_types", "atom_exclude_types"):
        check_type_numbers(f"model.{key}", getattr(a, key), a.ntypes)
    inputs = a.descriptor.width + a.fitting.numb_fparam + a.fitting.numb_aparam
    stored_nets.check_widths("fitting", a.fitting.layers, inputs, 1)
