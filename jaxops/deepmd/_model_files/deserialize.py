"""A model from the tree of dictionaries that deepmd-kit stores, with every part checked."""

import jax
import numpy as np

from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._model import stored_nets
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, as_dtype
from jaxops.deepmd._model.protocols import Tree
from jaxops.deepmd._model_files.conventions import from_backend
from jaxops.deepmd._model_files.kinds import kind_named
from jaxops.deepmd._model_files.serialize import DISTANCE_KEY


def deserialize(tree: Tree) -> Model:
    """The inverse of `serialize`.

    A part that is missing or of the wrong kind raises what indexing it raises.
    """
    model, script = tree["model"], dict(tree.get("model_def_script") or {})
    _check_supported(model, script)
    kind = kind_named(DESCRIPTORS, model["descriptor"]["type"], "descriptor")
    descriptor, params, statistics = kind.stored.from_tree(model["descriptor"])
    stored_fitting = kind_named(FITTINGS, model["fitting"]["type"], "fitting").stored
    fitting, more_params, more_statistics = stored_fitting.from_tree(model["fitting"])
    params, statistics = params | more_params, statistics | more_statistics

    is_double = any(array.dtype == np.float64 for array in jax.tree.leaves(params))
    dtype = "float64" if is_double else "float32"
    a = Architecture(tuple(model["type_map"] or ()), descriptor, fitting, dtype)
    _check_consistent(a, len(statistics["bias"]))
    if (variables := model.get("@variables", {})).get("out_bias") is not None:
        statistics["bias"] += stored_nets.read_array(
            variables, "out_bias", (a.ntypes,), "the model"
        )
    distance = tree.get("@variables", {}).get("min_nbor_dist", tree.get(DISTANCE_KEY))
    distance = None if distance is None else float(distance)
    stored = Model(a, as_dtype(params, dtype), statistics, script, distance)
    return from_backend(stored, tree.get("backend"))


def _check_supported(model: Tree, script: Tree) -> None:
    if model["type"] != "standard":
        raise InputError(f"the model type {model['type']!r} is not supported, only 'standard'")
    stored_nets.check_version(model, "model", newest=2)
    stored_nets.refuse_settings(
        model, "model", ("atom_exclude_types", "pair_exclude_types", "spin")
    )
    stored_nets.refuse_settings(script, "model_def_script", ("use_srtab", "modifier"))
    if str(bridging := script.get("bridging_method")).lower() != "none":
        raise InputError(f"model_def_script.bridging_method = {bridging!r} is not supported")


def _check_consistent(a: Architecture, fitted_types: int) -> None:
    if not all(isinstance(name, str) for name in a.type_map):
        raise InputError(
            f"type_map {list(a.type_map)} must hold names; in YAML, put them in quotes"
        )
    if a.type_map and len(a.type_map) != a.ntypes:
        raise InputError(f"type_map {list(a.type_map)} does not match sel {list(a.descriptor.sel)}")
    if fitted_types != a.ntypes:
        raise InputError(
            f"{a.ntypes} types need as many fitting nets, but there are {fitted_types}"
        )
    stored_nets.check_widths("fitting", a.fitting.layers, a.descriptor.width, 1)
