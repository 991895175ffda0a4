"""The energy fitting in a .dp file."""

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._fittings.energy.fitting import EnergyFitting
from jaxops.deepmd._model import stored_nets
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._model.protocols import Params, Statistics, Tree

_UNSUPPORTED = (
    *("numb_fparam", "numb_aparam", "dim_case_embd", "mixed_types", "tot_ener_zero"),
    *("exclude_types", "layer_name", "spin"),
)


def from_tree(tree: Tree) -> tuple[EnergyFitting, Params, Statistics]:
    stored_nets.check_version(tree, "fitting", newest=4)
    stored_nets.refuse_settings(tree, "fitting", _UNSUPPORTED)
    layers, nets = stored_nets.read_nets(tree["nets"], "fitting")
    if None in nets:
        raise InputError(f"the fitting net for the type {nets.index(None)} is missing")
    atom_ener = tuple(e if e is None else float(e) for e in tree.get("atom_ener") or ())
    bias = stored_nets.read_array(tree["@variables"], "bias_atom_e", (len(nets),), "the fitting")
    fitting = EnergyFitting(len(nets), layers, atom_ener)
    return fitting, {"fitting": nets}, {"bias": bias.astype(np.float64)}


def settings(model: Model) -> Tree:
    fitting = model.architecture.fitting
    assert isinstance(fitting, EnergyFitting)
    return {
        "type": "ener",
        "numb_fparam": 0,
        "numb_aparam": 0,
        # deepmd-kit's back ends read a short atom_ener differently, but agree on a full one.
        "atom_ener": fitting.atom_ener_of_all if fitting.atom_ener else [],
        "trainable": [layer.trainable for layer in fitting.layers],
        **stored_nets.net_settings(fitting.layers[:-1], model.architecture.dtype),
    }


def to_tree(model: Model) -> Tree:
    a, layers = model.architecture, model.architecture.fitting.layers
    networks = [
        {
            "@class": "FittingNetwork",
            "@version": 1,
            "in_dim": layers[0].n_in,
            "out_dim": 1,
            "bias_out": True,
            **stored_nets.net_settings(layers[:-1], a.dtype),
            "layers": stored_nets.layers_tree(layers, weights, a.dtype),
        }
        for weights in model.params["fitting"]
    ]
    unused = ("fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std", "case_embd")
    return {
        "@class": "Fitting",
        "@version": 4,
        **settings(model),
        "type_map": list(a.type_map),
        "var_name": "energy",
        "ntypes": a.ntypes,
        "dim_descrpt": layers[0].n_in,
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
        "nets": stored_nets.nets_tree("fitting", 1, a.ntypes, networks),
        "@variables": {
            "bias_atom_e": np.asarray(model.bias, np.float64).reshape(a.ntypes, 1),
            **dict.fromkeys(unused),
        },
    }


def conversion_fault(model: Model) -> str | None:
    for index, layer in enumerate(model.architecture.fitting.layers[:-1]):
        if layer.shortcut != (index > 0 and layer.n_in == layer.n_out):
            return (
                f"fitting layer {index} ({layer.n_in} -> {layer.n_out} wide) has "
                f"{'a' if layer.shortcut else 'no'} shortcut in .dp files, unlike in "
                "deepmd-kit's TensorFlow back end, and `dp convert-backend` ignores the difference"
            )
    return None
