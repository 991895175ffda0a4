"""A model as the tree of dictionaries that deepmd-kit stores, with every part checked on reading.

deepmd-kit hands these keys to its constructors, so none may be added or left out below "model".
Its back ends read some of them differently, and a file names the one whose rules hold.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import short_range
from jaxops.deepmd._models.descriptor import Descriptor
from jaxops.deepmd._models.fitting import Fitting
from jaxops.deepmd._models.model import DESCRIPTORS, Architecture, Model, Operands, isolated_outputs
from jaxops.deepmd._models.network import Tree, as_dtype, check_version, read_array, refuse_settings
from jaxops.deepmd._models.schema import kind_named

_LIKE_TENSORFLOW = ("TensorFlow", "jaxops")
_EXCLUSIONS = ("atom_exclude_types", "pair_exclude_types")
# Under deepmd-kit's own key, `dp compress` would ignore its training script after a conversion,
# and then fail for want of one.
_DISTANCE_KEY = "jaxops_min_nbor_dist"
# TensorFlow refuses any env_protection, and to the other back ends this one is lost in rounding.
# So it keeps `dp convert-backend` from making a .pb file that would compute something else.
_BARS_TENSORFLOW = 1e-30
COMPRESSED = "this model is compressed, which is not supported; use the original from before that"
UNKNOWN_WEIGHT = "the weight {} belongs to no model that is supported"


def named_array(find: Callable[[str], Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if (array := find(name)) is None:
        raise InputError(f"the weight {name} is missing, so this model is not supported")
    return read_array({"@variables": {name: array}}, name, shape, "the model")


def named_weights(a: Architecture, read: Callable[[Any, Any], np.ndarray]) -> Tree:
    """From ``read(path, shape)``, for paths such as ("fitting", net, layer, "matrix")."""

    def leaf(keys: Any, like: np.ndarray) -> np.ndarray:
        part, *steps, kind = (key.key if hasattr(key, "key") else key.idx for key in keys)
        rest = *steps, {"w": "matrix", "b": "bias"}.get(kind, kind)
        if part == "embedding":  # Its nets are stacked.
            return np.stack([read((part, net, *rest), x.shape) for net, x in enumerate(like)])
        return read((part, *rest), like.shape)

    shapes = a.descriptor.new_weights(None) | a.fitting.new_weights(None)
    return jax.tree.map_with_path(leaf, shapes)


def deserialize(tree: Tree, folder: Path = Path()) -> Model:
    """The model. A table that a conversion dropped is looked for in `folder`.

    A part that is missing or of the wrong kind raises what indexing it raises.
    """
    outer, script = tree["model"], dict(tree.get("model_def_script") or {})
    if (kind := outer["type"]) not in ("standard", "zbl"):
        raise InputError(f"the model type {kind!r} is not supported, only 'standard' or 'zbl'")
    check_version(outer, "model", newest=2)
    refuse_settings(outer, "model", ("spin",))
    net, table = outer["models"] if outer["type"] == "zbl" else (outer, None)
    a = _architecture(outer, net, script, tree.get("backend"))
    params, statistics = a.fitting.read_tree(net["fitting"])
    params |= a.descriptor.read_weights(net["descriptor"])
    statistics |= a.descriptor.read_statistics(net["descriptor"])
    if table is not None:
        _check_part_of_mixture(net, "standard", a.ntypes)
        _check_part_of_mixture(table, "pairtab", a.ntypes)
        statistics |= short_range.read_table_tree(table, a) | {"table_shift": statistics["bias"]}
    statistics["bias"] = statistics["bias"] + _out_bias(outer, a.ntypes)
    distance = tree.get("@variables", {}).get("min_nbor_dist", tree.get(_DISTANCE_KEY))
    distance = None if distance is None else float(distance)
    if table is None and a.short_range:
        statistics |= short_range.find_dropped_table(a, folder, distance)
        statistics["table_shift"] = statistics["bias"] * (not a.srtab_add_bias)
    if not any(array.dtype == np.float64 for array in jax.tree.leaves(params)):
        a = a.with_dtype("float32")
    model = Model(a, as_dtype(params, a.dtype), statistics, script, distance)
    return from_backend(model, tree.get("backend"))


def serialize(model: Model) -> Tree:
    """The tree, with a NumPy array or None at each entry of its "@variables" dictionaries."""
    a, script = model.architecture.with_dtype(model.architecture.dtype), model.model_def_script
    d, davg = a.descriptor, a.descriptor.stored_davg(model.statistics)[0]
    protection = d.env_protection or _BARS_TENSORFLOW * bool(why_not_tensorflow(model))
    env_mat = {"rcut": d.rcut, "rcut_smth": d.rcut_smth, "protection": protection}
    descriptor = {"@class": "Descriptor", "@version": 2, **d.settings(), "sel": list(d.sel)}
    descriptor |= {"env_protection": protection, "env_mat": env_mat | {"use_exp_switch": False}}
    descriptor |= {"type_map": list(a.type_map), "spin": None}
    descriptor["@variables"] = as_dtype({"davg": davg, "dstd": model.statistics["dstd"]}, "float64")
    descriptor |= d.weights_tree(model.params, a.type_map)

    stored = _with_shifted_bias(model, "jaxops", -1)  # With a full atom_ener, back ends agree.
    # The fitting's own bias lies inside the mixture with a table. Only TensorFlow needs it there.
    inner = stored.statistics.get("table_shift", stored.bias * (not d.mixes_types))
    inner = replace(stored, statistics={"bias": inner}).bias
    fitting = a.fitting.to_tree(model.params, model.statistics, inner)
    fitting |= {"type_map": list(a.type_map), "exclude_types": list(a.atom_exclude_types)}

    whole: Tree = {"type": "standard", "descriptor": descriptor, "fitting": fitting}
    whole |= _common_keys(a)
    section = a.as_json()
    if a.short_range:
        parts = [whole, _common_keys(a) | short_range.table_tree(a, model.statistics)]
        whole = _common_keys(a) | {"type": "zbl", "models": parts, "weights": "mean"}
        whole |= {name: section[name] for name in short_range.SWITCH_KEYS}
    whole |= {name: section[name] for name in _EXCLUSIONS}
    whole["@variables"]["out_bias"][0, :, 0] = stored.bias - inner

    script = script | ({"type_map": list(a.type_map)} if a.type_map else {})
    for name, part in (("descriptor", d), ("fitting_net", a.fitting)):
        known = {k: x for k, x in script.get(name, {}).items() if k in part.spellings()}
        script[name] = known | part.settings()
    backend = "PyTorch" if model.statistics["davg"][d.excluded_slots].any() else "jaxops"
    tree = {"backend": backend, "model": whole, "model_def_script": script}
    if model.min_nbor_dist is not None and np.isfinite(model.min_nbor_dist):
        return tree | {_DISTANCE_KEY: float(model.min_nbor_dist)}
    return tree


def why_not_tensorflow(model: Model) -> str | None:
    """Why deepmd-kit's TensorFlow back end cannot compute a model whose descriptor it reads."""
    a = model.architecture
    if not a.descriptor.stored_davg(model.statistics)[1]:
        return "it treats the empty slots of exclude_types differently"
    there = replace(a.fitting, tensorflow_shortcuts=True)
    if there.layers != a.fitting.layers and not a.descriptor.mixes_types:
        return "its fitting nets have no shortcut in the first layer, nor where a width doubles"
    return None


def from_backend(stored: Model, backend: str | None) -> Model:
    """The model that gives the energies which these stored values give in `backend`."""
    if backend in _LIKE_TENSORFLOW:
        statistics = stored.architecture.descriptor.as_in_tensorflow(stored.statistics)
        stored = replace(stored, statistics=statistics)
    return _with_shifted_bias(stored, backend, 1)


def _with_shifted_bias(model: Model, backend: str | None, sign: int) -> Model:
    """deepmd-kit's ``atom_ener`` subtracts a net's output for zero features, and a `Model` that for
    an isolated atom. The two differ unless davg is zero, and the bias makes up for it.
    """
    a = model.architecture
    if not (zeroed := a.pinned_types):
        return model
    if a.descriptor.mixes_types:  # Their one net's output is subtracted for every type.
        zeroed = tuple(range(a.ntypes))
    elif backend not in _LIKE_TENSORFLOW:  # They pin the types that a short atom_ener leaves out.
        zeroed += tuple(range(len(a.fitting.atom_ener), a.ntypes))
    wide, types = model.in_float64(), np.array(zeroed, np.int32)
    a = wide.architecture

    @jax.jit
    def difference(operands: Operands) -> jax.Array:
        zeros = jnp.zeros((len(types), 1, a.descriptor.width), a.dtype)
        theirs = a.fitting(operands.params, zeros, types)[:, 0]
        return isolated_outputs(a, operands).at[types].add(-theirs)

    with jax.enable_x64(a.can_use_float64):
        shift = np.asarray(difference(wide.operands()), float)
    biases = model.statistics.keys() & {"bias", "table_shift"}
    shifted = {name: model.statistics[name] + sign * shift for name in biases}
    return replace(model, statistics=model.statistics | shifted)


def _architecture(outer: Tree, net: Tree, script: Tree, backend: str | None) -> Architecture:
    """The file's settings, checked as those of an input are."""
    descriptor, fitting = net["descriptor"], net["fitting"]
    kind = kind_named(Descriptor.path, descriptor["type"], DESCRIPTORS)
    kind_named(Fitting.path, fitting["type"], [Fitting])
    check_version(descriptor, "descriptor", newest=3)
    check_version(fitting, "fitting", newest=4)
    refuse_settings(descriptor, "descriptor", ("spin",))
    refuse_settings(env_mat := descriptor.get("env_mat", {}), "env_mat", ("use_exp_switch",))
    refuse_settings(fitting, "fitting", ("tot_ener_zero", "spin"))
    protection = descriptor.get("env_protection") or env_mat.get("protection") or 0
    section: Tree = {name: outer.get(name) for name in ("type_map", *_EXCLUSIONS)}
    section["descriptor"] = kind.keys_in(descriptor) | {"sel": [*descriptor["sel"]]}
    section["descriptor"]["env_protection"] = 0 if protection == _BARS_TENSORFLOW else protection
    section["fitting_net"] = Fitting.keys_in(fitting, backend)
    section["fitting_net"]["rcond"] = script.get("fitting_net", {}).get("rcond")
    only_there = {"data_stat_protect", "spin", "modifier", "bridging_method"}
    section |= {name: script[name] for name in script.keys() & only_there}
    if outer["type"] == "zbl" or script.get("use_srtab"):
        switch = outer if outer["type"] == "zbl" else script
        section |= {name: switch.get(name) for name in short_range.SWITCH_KEYS}
        section["use_srtab"] = script.get("use_srtab") or "table.txt"
        section["srtab_add_bias"] = script.get("srtab_add_bias", True)
    a = Architecture.read(section, stored=True)
    if bool(mixed := fitting.get("mixed_types")) != a.descriptor.mixes_types:
        raise InputError(f"fitting.mixed_types = {mixed} is not supported with this descriptor")
    if {*(excluded := fitting.get("exclude_types") or ())} - {*a.atom_exclude_types}:
        raise InputError(f"fitting.exclude_types = {excluded} goes beyond atom_exclude_types")
    return a


def _common_keys(a: Architecture) -> Tree:
    """What a model of any type has, for one without exclusions or a bias."""
    variables = {"out_bias": np.zeros((1, a.ntypes, 1)), "out_std": np.ones((1, a.ntypes, 1))}
    keys = {"@class": "Model", "@version": 2, "@variables": variables, "type_map": list(a.type_map)}
    return keys | {"rcond": None, "preset_out_bias": None} | {name: [] for name in _EXCLUSIONS}


def _out_bias(model: Tree, ntypes: int) -> np.ndarray:
    if model.get("@variables", {}).get("out_bias") is None:
        return np.zeros(ntypes)
    return read_array(model, "out_bias", (ntypes,), "the model")


def _check_part_of_mixture(part: Tree, kind: str, ntypes: int) -> None:
    where = f"the {kind} part of the zbl model"
    if part["type"] != kind:
        raise InputError(f"{where} has the type {part['type']!r}, which is not supported")
    check_version(part, where, newest=2)
    refuse_settings(part, where, _EXCLUSIONS)
    if _out_bias(part, ntypes).any():
        raise InputError(f"{where} has an out_bias of its own, which is not supported")
