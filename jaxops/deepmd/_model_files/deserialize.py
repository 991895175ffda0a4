"""A model from the tree of dictionaries that deepmd-kit stores, with every part checked."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, Statistics, stack_nets
from jaxops.deepmd._model.network import ACTIVATIONS, Layer, Weights, allows_shortcut
from jaxops.deepmd._model_files.conventions import from_backend
from jaxops.deepmd._model_files.serialize import DISTANCE_KEY, Tree

_Net = tuple[tuple[Layer, ...], list[Weights]]

# Settings that change the energy when they are anything but absent, empty, zero or false.
_UNSUPPORTED = {
    "model": ("atom_exclude_types", "pair_exclude_types", "spin"),
    "descriptor": ("env_protection", "spin"),
    "descriptor.env_mat": ("protection", "use_exp_switch"),
    "fitting": (
        *("numb_fparam", "numb_aparam", "dim_case_embd", "mixed_types", "tot_ener_zero"),
        *("exclude_types", "layer_name", "spin"),
    ),
    "model_def_script": ("use_srtab", "modifier"),
}


def deserialize(tree: Tree) -> Model:
    """The inverse of `serialize`.

    A part that is missing or of the wrong kind raises what indexing it raises.
    """
    _check_supported(tree)
    model = tree["model"]
    descriptor, fitting = model["descriptor"], model["fitting"]
    embedding_layers, embedding_nets = _collection(descriptor["embeddings"], "embedding")
    fitting_layers, fitting_nets = _collection(fitting["nets"], "fitting")
    is_double = any(w.dtype == np.float64 for w in jax.tree.leaves([embedding_nets, fitting_nets]))
    a = Architecture(
        type_map=tuple(model["type_map"] or ()),
        sel=tuple(map(int, descriptor["sel"])),
        rcut=float(descriptor["rcut"]),
        rcut_smth=float(descriptor["rcut_smth"]),
        embedding=embedding_layers,
        axis_neuron=int(descriptor["axis_neuron"]),
        fitting=fitting_layers,
        type_one_side=descriptor["embeddings"]["ndim"] == 1,
        exclude_types=tuple((int(i), int(j)) for i, j in descriptor["exclude_types"]),
        atom_ener=tuple(e if e is None else float(e) for e in fitting.get("atom_ener") or ()),
        set_davg_zero=bool(descriptor.get("set_davg_zero")),
        dtype="float64" if is_double else "float32",
    )
    _check_consistent(a, embedding_nets, fitting_nets)

    unused = [{k: np.zeros(s) for k, s in layer.shapes.items()} for layer in a.embedding]
    params = {
        "embedding": stack_nets([net or unused for net in embedding_nets]),
        "fitting": fitting_nets,
    }
    distance = tree.get("@variables", {}).get("min_nbor_dist", tree.get(DISTANCE_KEY))
    stored = Model(
        a,
        jax.tree.map(lambda w: w.astype(a.dtype), params),
        _statistics(model, a),
        dict(tree.get("model_def_script") or {}),
        None if distance is None else float(distance),
    )
    return from_backend(stored, tree.get("backend"))


def _check_supported(tree: Tree) -> None:
    model = tree["model"]
    _check_kind(model, "model", ("standard",), newest=2)
    _check_kind(model["descriptor"], "descriptor", ("se_e2_a", "se_a"), newest=3)
    _check_kind(model["fitting"], "fitting", ("ener",), newest=4)
    parts = {
        "model": model,
        "descriptor": model["descriptor"],
        "descriptor.env_mat": model["descriptor"].get("env_mat", {}),
        "fitting": model["fitting"],
        "model_def_script": tree.get("model_def_script") or {},
    }
    for where, keys in _UNSUPPORTED.items():
        for key in keys:
            if value := parts[where].get(key):
                raise InputError(f"{where}.{key} = {value!r} is not supported")
    if str(bridging := parts["model_def_script"].get("bridging_method")).lower() != "none":
        raise InputError(f"model_def_script.bridging_method = {bridging!r} is not supported")


def _check_kind(part: Tree, where: str, kinds: Sequence[str], newest: int) -> None:
    if part["type"] not in kinds:
        raise InputError(f"the {where} type {part['type']!r} is not supported, only {kinds[0]!r}")
    _check_version(part, where, newest)


def _check_version(part: Tree, where: str, newest: int) -> None:
    if part.get("@version", 1) > newest:
        raise InputError(
            f"{where} has @version {part['@version']}, from a newer deepmd-kit; "
            f"this jaxops reads up to {newest}"
        )


def _collection(collection: Tree, kind: str) -> tuple[tuple[Layer, ...], list[Any]]:
    """The layers that all nets share, and each net's weights (None for a net left out)."""
    _check_version(collection, f"the collection of {kind} nets", newest=1)
    nets = [
        None if network is None else _net(network, f"{kind} net {index}")
        for index, network in enumerate(collection["networks"])
    ]
    kinds = {net[0] for net in nets if net}
    if len(kinds) != 1:
        raise InputError(f"the {kind} nets must all have the same layers")
    return kinds.pop(), [net and net[1] for net in nets]


def _net(network: Tree, where: str) -> _Net:
    _check_version(network, where, newest=2)
    layers, weights = [], []
    for index, stored in enumerate(network["layers"]):
        here = f"layer {index} of {where}"
        _check_version(stored, here, newest=2)
        variables = stored["@variables"]
        n_in, n_out = variables["w"].shape
        activation = str(stored["activation_function"]).lower()
        if activation not in ACTIVATIONS:
            raise InputError(f"the activation {activation!r} in {here} is not supported")
        layer = Layer(
            n_in,
            n_out,
            activation,
            shortcut=bool(stored["resnet"]) and allows_shortcut(n_in, n_out),
            timestep=variables["idt"] is not None,
            trainable=bool(stored.get("trainable", True)),
        )
        if variables["b"] is None:
            variables = {**variables, "b": np.zeros(n_out, variables["w"].dtype)}
        layers.append(layer)
        weights.append({k: _array(variables, k, s, here) for k, s in layer.shapes.items()})
    return tuple(layers), weights


def _array(variables: Tree, name: str, shape: tuple[int, ...], where: str) -> np.ndarray:
    array = variables[name]
    if array.dtype.kind != "f":
        raise InputError(f"{name} in {where} has dtype {array.dtype}, which is not supported")
    if array.size != np.prod(shape):
        raise InputError(f"{name} in {where} has shape {array.shape}, but {shape} is needed")
    if not np.isfinite(array).all():
        raise InputError(f"{name} in {where} holds NaN or infinity")
    return array.reshape(shape)


def _statistics(model: Tree, a: Architecture) -> Statistics:
    shape = (a.ntypes, sum(a.sel), 4)
    davg, dstd = (
        _array(model["descriptor"]["@variables"], name, shape, "the descriptor").astype(np.float64)
        for name in ("davg", "dstd")
    )
    if (dstd <= 0).any():
        raise InputError(f"dstd in the descriptor must be positive, but holds {dstd.min()}")
    bias = _array(model["fitting"]["@variables"], "bias_atom_e", (a.ntypes,), "the fitting")
    bias = bias.astype(np.float64)
    if model.get("@variables", {}).get("out_bias") is not None:
        bias = bias + _array(model["@variables"], "out_bias", (a.ntypes,), "the model")
    return Statistics(davg, dstd, bias)


def _check_consistent(a: Architecture, embedding_nets: list[Any], fitting_nets: list[Any]) -> None:
    if not a.sel or min(a.sel) < 0 or not any(a.sel):
        raise InputError(f"sel = {list(a.sel)} leaves no room for neighbours")
    if not all(isinstance(name, str) for name in a.type_map):
        raise InputError(
            f"type_map {list(a.type_map)} must hold names; in YAML, put them in quotes"
        )
    if a.type_map and len(a.type_map) != a.ntypes:
        raise InputError(f"type_map {list(a.type_map)} does not match sel {list(a.sel)}")
    if not 0 <= a.rcut_smth <= a.rcut < np.inf or a.rcut == 0:
        raise InputError(f"rcut_smth = {a.rcut_smth} must lie between 0 and rcut = {a.rcut}")
    if any(not 0 <= kind < a.ntypes for pair in a.exclude_types for kind in pair):
        raise InputError(f"exclude_types {a.exclude_types} names a type beyond {a.ntypes - 1}")
    if len(embedding_nets) != a.embedding_count or len(fitting_nets) != a.ntypes:
        raise InputError(
            f"{a.ntypes} types need {a.embedding_count} embedding and {a.ntypes} fitting nets, "
            f"but there are {len(embedding_nets)} and {len(fitting_nets)}"
        )
    for centre, neighbor in np.ndindex(a.ntypes, a.ntypes):
        is_missing = embedding_nets[a.embedding_index(centre, neighbor)] is None
        if fitting_nets[centre] is None or (is_missing and not a.excludes(centre, neighbor)):
            raise InputError(f"a net for the types {centre} and {neighbor} is missing")
    width = a.embedding[-1].n_out
    if not 0 < a.axis_neuron <= width:
        raise InputError(f"axis_neuron = {a.axis_neuron} must lie between 1 and {width}")
    _check_widths("embedding", a.embedding, 1, width)
    _check_widths("fitting", a.fitting, width * a.axis_neuron, 1)


def _check_widths(kind: str, layers: Sequence[Layer], n_in: int, n_out: int) -> None:
    if [*(layer.n_in for layer in layers), n_out] != [n_in, *(layer.n_out for layer in layers)]:
        shapes = [layer.shapes["w"] for layer in layers]
        raise InputError(f"the {kind} weights {shapes} do not lead from {n_in} to {n_out} values")
