"""What every `EnvironmentDescriptor` has in a .dp file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.descriptor import EnvironmentDescriptor
from jaxops.deepmd._models.network import Layer, Statistics, Tree, Weights


def read_fields(tree: Tree) -> dict[str, Any]:
    stored_nets.check_version(tree, "descriptor", newest=3)
    stored_nets.refuse_settings(tree, "descriptor", ("spin",))
    stored_nets.refuse_settings(tree.get("env_mat", {}), "descriptor.env_mat", ("use_exp_switch",))
    protection = tree.get("env_protection") or tree.get("env_mat", {}).get("protection") or 0
    return {
        "sel": tuple(map(int, tree["sel"])),
        "rcut": float(tree["rcut"]),
        "rcut_smth": float(tree["rcut_smth"]),
        "axis_neuron": int(tree["axis_neuron"]),
        "exclude_types": tuple((int(i), int(j)) for i, j in tree["exclude_types"]),
        "set_davg_zero": bool(tree.get("set_davg_zero")),
        "env_protection": float(protection),
    }


def check_consistent(d: EnvironmentDescriptor, ntypes: int, inputs: int) -> None:
    if not d.sel or min(d.sel) < 0 or not any(d.sel):
        raise InputError(f"sel = {list(d.sel)} leaves no slot for neighbours")
    if not 0 <= d.rcut_smth <= d.rcut < np.inf or d.rcut == 0:
        raise InputError(f"rcut_smth = {d.rcut_smth} must lie between 0 and rcut = {d.rcut}")
    if not 0 <= d.env_protection < np.inf:
        raise InputError(f"env_protection = {d.env_protection} must not be negative")
    if any(not 0 <= kind < ntypes for pair in d.exclude_types for kind in pair):
        raise InputError(f"exclude_types {d.exclude_types} names a type beyond {ntypes - 1}")
    width = d.layers[-1].n_out
    if not 0 < d.axis_neuron <= width:
        raise InputError(f"axis_neuron = {d.axis_neuron} must lie between 1 and {width}")
    stored_nets.check_widths("embedding", d.layers, inputs, width)


def read_statistics(tree: Tree, d: EnvironmentDescriptor, ntypes: int) -> Statistics:
    shape = ntypes, sum(d.sel), 4
    davg, dstd = (
        stored_nets.read_array(tree["@variables"], name, shape, "the descriptor").astype(float)
        for name in ("davg", "dstd")
    )
    if (least := dstd.min()) <= 0:
        raise InputError(f"dstd in the descriptor must be positive, but holds {least}")
    return {"davg": davg, "dstd": dstd}


def settings(d: EnvironmentDescriptor, dtype: str) -> Tree:
    return {
        "sel": list(d.sel),
        "rcut": d.rcut,
        "rcut_smth": d.rcut_smth,
        "axis_neuron": d.axis_neuron,
        "type_one_side": d.type_one_side,
        "exclude_types": [list(pair) for pair in d.exclude_types],
        "set_davg_zero": d.set_davg_zero,
        "env_protection": d.env_protection,
        "trainable": all(layer.trainable for layer in d.layers),
        **stored_nets.net_settings(d.layers, dtype),
    }


def common_tree(d: EnvironmentDescriptor, type_map: Sequence[str], statistics: Statistics) -> Tree:
    return {
        "@class": "Descriptor",
        "@version": 2,
        "type_map": list(type_map),
        "spin": None,
        "env_mat": {
            "rcut": d.rcut,
            "rcut_smth": d.rcut_smth,
            "protection": d.env_protection,
            "use_exp_switch": False,
        },
        "@variables": {name: np.asarray(statistics[name], float) for name in ("davg", "dstd")},
    }


def embedding_tree(layers: Sequence[Layer], weights: Sequence[Weights], dtype: str) -> Tree:
    return {
        "@class": "EmbeddingNetwork",
        "@version": 2,
        "in_dim": layers[0].n_in,
        "bias": True,
        **stored_nets.net_settings(layers, dtype),
        "layers": stored_nets.layers_tree(layers, weights, dtype),
    }
