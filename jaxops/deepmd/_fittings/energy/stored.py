"""The energy fitting in a .dp file."""

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._fittings.energy.inputs import check_parameters
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.fitting import EnergyFitting
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Params, Statistics, Tree

_UNSUPPORTED = ("dim_case_embd", "tot_ener_zero", "use_aparam_as_mask", "layer_name", "spin")
_PARAMETER_STATISTICS = [f"{x}param_{name}" for x in "fa" for name in ("avg", "inv_std")]


def from_tree(tree: Tree) -> tuple[EnergyFitting, Params, Statistics]:
    stored_nets.check_version(tree, "fitting", newest=4)
    stored_nets.refuse_settings(tree, "fitting", _UNSUPPORTED)
    layers, nets = stored_nets.read_nets(tree["nets"], "fitting")
    if None in nets:
        raise InputError(f"the fitting net for the type {nets.index(None)} is missing")
    atom_ener = tuple(e if e is None else float(e) for e in tree.get("atom_ener") or ())
    mixed, default = bool(tree.get("mixed_types")), tree.get("default_fparam")
    counts = [int(tree.get(name) or 0) for name in ("numb_fparam", "numb_aparam")]
    default = None if default is None else tuple(map(float, default))
    ntypes = int(tree["ntypes"]) if mixed else len(nets)
    fitting = EnergyFitting(ntypes, layers, atom_ener, mixed, counts[0], counts[1], default)
    check_parameters(fitting, "fitting")
    sizes = dict(zip(_PARAMETER_STATISTICS, np.repeat(counts, 2).tolist(), strict=True))
    statistics = {
        name: stored_nets.read_array(tree["@variables"], name, (size,), "the fitting").astype(float)
        for name, size in (sizes | {"bias_atom_e": ntypes}).items()
        if size
    }
    statistics["bias"] = statistics.pop("bias_atom_e")
    return fitting, {"fitting": nets}, statistics


def settings(model: Model) -> Tree:
    fitting = model.architecture.fitting
    assert isinstance(fitting, EnergyFitting)
    return {
        "type": "ener",
        "numb_fparam": fitting.numb_fparam,
        "numb_aparam": fitting.numb_aparam,
        "default_fparam": fitting.default_fparam and list(fitting.default_fparam),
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
    mixed = a.descriptor.mixes_types
    return {
        "@class": "Fitting",
        "@version": 4,
        **settings(model),
        "type_map": list(a.type_map),
        "var_name": "energy",
        "ntypes": a.ntypes,
        "dim_descrpt": a.descriptor.width,
        "dim_out": 1,
        "dim_case_embd": 0,
        "mixed_types": mixed,
        "rcond": model.model_def_script.get("fitting_net", {}).get("rcond"),
        "tot_ener_zero": False,
        "layer_name": None,
        "use_aparam_as_mask": False,
        "spin": None,
        "exclude_types": list(a.atom_exclude_types),
        "nets": stored_nets.nets_tree("fitting", 0 if mixed else 1, a.ntypes, networks),
        "@variables": {
            "bias_atom_e": np.asarray(model.bias, np.float64).reshape(a.ntypes, 1),
            **{name: model.statistics.get(name) for name in _PARAMETER_STATISTICS},
            "case_embd": None,
        },
    }


def conversion_fault(model: Model) -> str | None:
    if model.architecture.descriptor.mixes_types:  # Such a model goes to PyTorch.
        return None
    for index, layer in enumerate(model.architecture.fitting.layers[:-1]):
        if layer.shortcut != (index > 0 and layer.n_in == layer.n_out):
            return (
                f"fitting layer {index} ({layer.n_in} -> {layer.n_out} wide) has "
                f"{'a' if layer.shortcut else 'no'} shortcut in .dp files, unlike in "
                "deepmd-kit's TensorFlow back end, and `dp convert-backend` ignores the difference"
            )
    return None
