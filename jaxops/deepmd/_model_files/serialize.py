"""A model as the tree of dictionaries that deepmd-kit stores.

deepmd-kit hands these keys to its constructors, so none may be added or left out below "model".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, unstack_net
from jaxops.deepmd._model.network import Layer, Weights
from jaxops.deepmd._model_files.conventions import to_backend

Tree = dict[str, Any]

# Under deepmd-kit's own key, `dp compress` would ignore its training script after a conversion,
# and then fail for want of one.
DISTANCE_KEY = "jaxops_min_nbor_dist"


def serialize(model: Model) -> Tree:
    """The tree, with a NumPy array or None at each entry of its "@variables" dictionaries."""
    a = model.architecture
    model, backend = to_backend(model)
    tree: Tree = {
        "backend": backend,
        "model": {
            "@class": "Model",
            "@version": 2,
            "type": "standard",
            "type_map": list(a.type_map),
            "descriptor": _descriptor(model),
            "fitting": _fitting(model),
            "atom_exclude_types": [],
            "pair_exclude_types": [],
            "rcond": None,
            "preset_out_bias": None,
            "@variables": {
                "out_bias": np.zeros((1, a.ntypes, 1)),
                "out_std": np.ones((1, a.ntypes, 1)),
            },
        },
        "model_def_script": _script(model),
    }
    if model.min_nbor_dist is not None and np.isfinite(model.min_nbor_dist):
        tree[DISTANCE_KEY] = float(model.min_nbor_dist)
    return tree


def conversion_fault(architecture: Architecture) -> str | None:
    """Why deepmd-kit's TensorFlow back end would compute another function, if it would."""
    for index, layer in enumerate(architecture.fitting[:-1]):
        if layer.shortcut != (index > 0 and layer.n_in == layer.n_out):
            return (
                f"fitting layer {index} ({layer.n_in} -> {layer.n_out} wide) has "
                f"{'a' if layer.shortcut else 'no'} shortcut in .dp files, unlike in "
                "deepmd-kit's TensorFlow back end, and `dp convert-backend` ignores the difference"
            )
    return None


def _script(model: Model) -> Tree:
    """The input's "model" section, with what it left open (such as sel: auto) filled in."""
    a, script = model.architecture, model.model_def_script
    return {
        **script,
        **({"type_map": list(a.type_map)} if a.type_map else {}),
        "descriptor": {**script.get("descriptor", {}), **_descriptor_settings(a)},
        "fitting_net": {**script.get("fitting_net", {}), **_fitting_settings(a)},
    }


def _net_settings(hidden: Sequence[Layer], dtype: str) -> Tree:
    return {
        "neuron": [layer.n_out for layer in hidden],
        "activation_function": hidden[0].activation if hidden else "tanh",
        "resnet_dt": any(layer.timestep for layer in hidden),
        "precision": dtype,
    }


def _descriptor_settings(a: Architecture) -> Tree:
    return {
        "type": "se_e2_a",
        "sel": list(a.sel),
        "rcut": a.rcut,
        "rcut_smth": a.rcut_smth,
        "axis_neuron": a.axis_neuron,
        "type_one_side": a.type_one_side,
        "exclude_types": [list(pair) for pair in a.exclude_types],
        "set_davg_zero": a.set_davg_zero,
        "env_protection": 0.0,
        "trainable": all(layer.trainable for layer in a.embedding),
        **_net_settings(a.embedding, a.dtype),
    }


def _fitting_settings(a: Architecture) -> Tree:
    # deepmd-kit's back ends read a short atom_ener differently, but agree on a full one.
    padding = [None] * (a.ntypes - len(a.atom_ener)) if a.atom_ener else []
    return {
        "type": "ener",
        "numb_fparam": 0,
        "numb_aparam": 0,
        "atom_ener": [*a.atom_ener, *padding],
        "trainable": [layer.trainable for layer in a.fitting],
        **_net_settings(a.fitting[:-1], a.dtype),
    }


def _descriptor(model: Model) -> Tree:
    a = model.architecture
    networks = [
        {
            "@class": "EmbeddingNetwork",
            "@version": 2,
            "in_dim": 1,
            "bias": True,
            **_net_settings(a.embedding, a.dtype),
            "layers": _layers(a.embedding, unstack_net(model.params["embedding"], index), a.dtype),
        }
        for index in range(a.embedding_count)
    ]
    return {
        "@class": "Descriptor",
        "@version": 2,
        **_descriptor_settings(a),
        "type_map": list(a.type_map),
        "spin": None,
        "env_mat": {
            "rcut": a.rcut,
            "rcut_smth": a.rcut_smth,
            "protection": 0.0,
            "use_exp_switch": False,
        },
        "embeddings": _collection("embedding", 1 if a.type_one_side else 2, a.ntypes, networks),
        "@variables": {
            "davg": np.asarray(model.statistics.davg, np.float64),
            "dstd": np.asarray(model.statistics.dstd, np.float64),
        },
    }


def _fitting(model: Model) -> Tree:
    a = model.architecture
    networks = [
        {
            "@class": "FittingNetwork",
            "@version": 1,
            "in_dim": a.fitting[0].n_in,
            "out_dim": 1,
            "bias_out": True,
            **_net_settings(a.fitting[:-1], a.dtype),
            "layers": _layers(a.fitting, weights, a.dtype),
        }
        for weights in model.params["fitting"]
    ]
    unused = ("fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std", "case_embd")
    return {
        "@class": "Fitting",
        "@version": 4,
        **_fitting_settings(a),
        "type_map": list(a.type_map),
        "var_name": "energy",
        "ntypes": a.ntypes,
        "dim_descrpt": a.fitting[0].n_in,
        "dim_out": 1,
        "dim_case_embd": 0,
        "mixed_types": False,
        "default_fparam": None,
        "rcond": model.model_def_script.get("fitting_net", {}).get("rcond"),
        "tot_ener_zero": False,
        "layer_name": None,
        "use_aparam_as_mask": False,
        "spin": None,
        "exclude_types": [],
        "nets": _collection("fitting", 1, a.ntypes, networks),
        "@variables": {
            "bias_atom_e": np.asarray(model.statistics.bias, np.float64).reshape(a.ntypes, 1),
            **dict.fromkeys(unused),
        },
    }


def _collection(kind: str, ndim: int, ntypes: int, networks: list[Tree]) -> Tree:
    return {
        "@class": "NetworkCollection",
        "@version": 1,
        "network_type": f"{kind}_network",
        "ndim": ndim,
        "ntypes": ntypes,
        "networks": networks,
    }


def _layers(layers: Sequence[Layer], weights: Sequence[Weights], dtype: str) -> list[Tree]:
    return [
        {
            "@class": "Layer",
            "@version": 2,
            "bias": True,
            "use_timestep": layer.timestep,
            "activation_function": layer.activation,
            # The flag is also set where the widths allow no shortcut, except on the output.
            "resnet": layer.shortcut or layer.n_out not in (1, layer.n_in, 2 * layer.n_in),
            "precision": dtype,
            "trainable": layer.trainable,
            "@variables": {"idt": None} | {k: np.asarray(v, dtype) for k, v in weight.items()},
        }
        for layer, weight in zip(layers, weights, strict=True)
    ]
