"""DPA-1 in a .dp file. The settings of attention repeat at several depths; the innermost count."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxops.deepmd._descriptors import environment_files
from jaxops.deepmd._descriptors.dpa1.inputs import (
    DEFAULT_LN_EPS,
    ORDER_DEPENDENT,
    SETTINGS,
    V2,
    named,
)
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.dpa1 import DPA1
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import (
    Layer,
    Params,
    Statistics,
    Tree,
    Weights,
    select_nets,
    stack_nets,
)


def from_tree(tree: Tree) -> tuple[DPA1, Params, Statistics]:
    fields = environment_files.read_fields(tree)
    stored_nets.refuse_settings(tree, "descriptor", ("attn_mask", "use_econf_tebd"))
    if tree.get("lmax", 1) != 1:
        raise InputError(f"descriptor.lmax = {tree['lmax']!r} is not supported")
    tree = tree | V2 if tree["type"] == "se_atten_v2" else tree
    layers, [net] = stored_nets.read_nets(tree["embeddings"], "embedding")
    is_stripped = tree["tebd_input_mode"] == "strip"
    strip_layers, [strip] = (
        stored_nets.read_nets(tree["embeddings_strip"], "strip") if is_stripped else ((), [[]])
    )
    [vectors] = tree["type_embedding"]["embedding"]["layers"]
    if str(activation := vectors["activation_function"]).lower() not in ("linear", "none"):
        raise InputError(f"the activation {activation!r} of the type embedding is not supported")
    attention = tree["attention_layers"]["attention_layers"]
    own: Tree = {name: tree.get(name) for name in (*SETTINGS, "smooth_type_embedding")}
    own |= {"ln_eps": tree.get("ln_eps") or DEFAULT_LN_EPS, **_attention_settings(attention, own)}
    own |= {"attn_layer": len(attention), "use_tebd_bias": vectors["@variables"]["b"] is not None}
    own["sel"] = (sum(fields["sel"]),)
    d = DPA1(
        **fields | own,
        ntypes=int(tree["ntypes"]),
        type_one_side=bool(tree["type_one_side"]),
        layers=layers,
        strip_layers=strip_layers,
    )
    environment_files.check_consistent(d, d.ntypes, 1 if strip_layers else 1 + d.pair_vector_width)
    if strip_layers:
        stored_nets.check_widths("strip", strip_layers, d.pair_vector_width, layers[-1].n_out)
    params = {
        "embedding": stack_nets([net]),
        "type_embedding": _read_type_vectors(d, vectors),
        "strip": strip,
        "attention": [_read_attention(d, layer) for layer in attention],
    }
    return d, params, _read_statistics(tree, d)


def _attention_settings(layers: list[Tree], outer: Tree) -> Tree:
    found = []
    for layer in layers:
        inner = layer["attention_layer"]
        stored_nets.refuse_settings(inner, "attention_layer", ("do_mask",))
        if inner.get("num_heads", 1) != 1:
            raise InputError(f"attention_layer.num_heads = {inner['num_heads']} is not supported")
        if inner["smooth"] != outer["smooth_type_embedding"]:
            raise InputError("attention_layer.smooth differs from smooth_type_embedding")
        settings = {name: inner[name] for name in ("scaling_factor", "normalize", "temperature")}
        settings |= {"attn": inner["hidden_dim"], "attn_dotr": inner["dotr"]}
        found.append(settings | {"ln_eps": layer["attn_layer_norm"]["eps"]})
    if any(settings != found[0] for settings in found):
        raise InputError("the attention layers must all have the same settings")
    return found[0] if found else {}


def _read(layer: Tree, shapes: Mapping[str, tuple[int, ...]], where: str) -> Weights:
    return {k: stored_nets.read_array(layer["@variables"], k, s, where) for k, s in shapes.items()}


def _read_type_vectors(d: DPA1, layer: Tree) -> Weights:
    shapes = {"w": (d.ntypes, d.tebd_dim), **({"b": (d.tebd_dim,)} if d.use_tebd_bias else {})}
    vectors = _read(layer, shapes, "the type embedding")
    shortcut = d.type_shortcut.astype(vectors["w"].dtype) * bool(layer["resnet"])
    return vectors | {"w": vectors["w"] + shortcut}


def _read_attention(d: DPA1, layer: Tree) -> dict[str, Weights]:
    weights = {
        name: _read(layer["attention_layer"][f"{name}_proj"], projection.shapes, f"{name}_proj")
        for name, projection in d.projections.items()
    }
    shapes = dict.fromkeys("wb", (d.layers[-1].n_out,))
    return weights | {"norm": _read(layer["attn_layer_norm"], shapes, "attn_layer_norm")}


def _read_statistics(tree: Tree, d: DPA1) -> Statistics:
    statistics = environment_files.read_statistics(tree, d, d.ntypes)
    for name, array in statistics.items():
        if (array != array[:, :1]).any():
            raise InputError(f"{name} in the descriptor varies by slot, which is not supported")
    if statistics["davg"].any() and not (d.strip_layers and d.smooth_type_embedding):
        raise InputError(f"se_atten without set_davg_zero is not supported: {ORDER_DEPENDENT}")
    return statistics


def settings(model: Model) -> Tree:
    return named(_settings(model), "se_atten") | {"sel": model.architecture.descriptor.sel[0]}


def _settings(model: Model) -> Tree:
    d = _descriptor(model)
    return {
        **environment_files.settings(d, model.architecture.dtype),
        **{name: getattr(d, name) for name in (*SETTINGS, "smooth_type_embedding", "ln_eps")},
        "tebd_input_mode": "strip" if d.strip_layers else "concat",
        "attn_mask": False,
        "use_econf_tebd": False,
    }


def to_tree(model: Model) -> Tree:
    d, a, params = _descriptor(model), model.architecture, model.params
    nets = {"embeddings": (d.layers, select_nets(params["embedding"], 0))}
    if d.strip_layers:
        nets["embeddings_strip"] = d.strip_layers, params["strip"]
    return {
        **environment_files.common_tree(d, a.type_map, model.statistics),
        **named(_settings(model), "dpa1"),
        "ntypes": d.ntypes,
        **{
            name: stored_nets.nets_tree(
                "embedding", 0, d.ntypes, [environment_files.embedding_tree(*net, a.dtype)]
            )
            for name, net in nets.items()
        },
        "type_embedding": _type_embedding_tree(d, model),
        "attention_layers": _attention_tree(d, params["attention"], a.dtype),
    }


def _type_embedding_tree(d: DPA1, model: Model) -> Tree:
    a, vectors = model.architecture, model.params["type_embedding"]
    layer = Layer(d.ntypes, d.tebd_dim, "Linear", trainable=d.layers[0].trainable)
    weights = vectors | {"w": vectors["w"] - d.type_shortcut}
    net: Tree = environment_files.embedding_tree([layer], [weights], a.dtype) | {
        "bias": d.use_tebd_bias
    }
    net["layers"][0] |= {"bias": d.use_tebd_bias, "resnet": True}
    net["layers"][0]["@variables"].setdefault("b", None)
    return {
        "@class": "TypeEmbedNet",
        "@version": 2,
        "ntypes": d.ntypes,
        **stored_nets.net_settings([layer], a.dtype),
        "trainable": layer.trainable,
        "padding": True,
        "use_econf_tebd": False,
        "use_tebd_bias": d.use_tebd_bias,
        "type_map": list(a.type_map),
        "embedding": net,
    }


def _attention_tree(d: DPA1, layers: list[Any], dtype: str) -> Tree:
    shared = {
        "nnei": d.sel[0],
        "embed_dim": d.layers[-1].n_out,
        "hidden_dim": d.attn,
        "dotr": d.attn_dotr,
        "do_mask": False,
        **{name: getattr(d, name) for name in ("scaling_factor", "normalize", "temperature")},
        "precision": dtype,
    }
    outer = shared | {"trainable_ln": d.trainable_ln, "ln_eps": d.ln_eps}

    def layer_tree(weights: dict[str, Weights]) -> Tree:
        inner = shared | {"num_heads": 1, "bias": True, "smooth": d.smooth_type_embedding}
        for name, projection in d.projections.items():
            [tree] = stored_nets.layers_tree([projection], [weights[name]], dtype)
            inner[f"{name}_proj"] = tree | {"resnet": False}
        norm = {
            "@class": "LayerNorm",
            "@version": 1,
            "eps": d.ln_eps,
            "trainable": d.trainable_ln,
            "precision": dtype,
            "@variables": {name: np.asarray(x, dtype) for name, x in weights["norm"].items()},
        }
        return outer | {"attention_layer": inner, "attn_layer_norm": norm}

    return {
        "@class": "NeighborGatedAttention",
        "@version": 1,
        "layer_num": d.attn_layer,
        **outer,
        "attention_layers": list(map(layer_tree, layers)),
    }


def from_backend(model: Model, backend: str | None) -> Statistics:
    return model.statistics


def to_backend(model: Model) -> tuple[Statistics, str, str | None]:
    return model.statistics, "jaxops", None


def _descriptor(model: Model) -> DPA1:
    assert isinstance(model.architecture.descriptor, DPA1)
    return model.architecture.descriptor
