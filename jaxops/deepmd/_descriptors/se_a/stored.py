"""se_a in a .dp file.

Of an excluded pair's slots, TensorFlow drops all. The other back ends, and `SeA`, drop only the
filled ones. The two rules agree where davg is zero, since an empty slot then holds zeros.
"""

from typing import Any

import numpy as np

from jaxops.deepmd._descriptors.se_a.descriptor import SeA
from jaxops.deepmd._descriptors.se_a.statistics import excluded_slots, without_excluded_slots
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model import stored_nets
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._model.network import select_nets, stack_nets
from jaxops.deepmd._model.protocols import Params, Statistics, Tree
from jaxops.deepmd._model.stored_nets import LIKE_TENSORFLOW

_NEGLIGIBLE = 1e-30


def from_tree(tree: Tree) -> tuple[SeA, Params, Statistics]:
    stored_nets.check_version(tree, "descriptor", newest=3)
    stored_nets.refuse_settings(tree, "descriptor", ("env_protection", "spin"))
    unsupported = ("protection", "use_exp_switch")
    stored_nets.refuse_settings(tree.get("env_mat", {}), "descriptor.env_mat", unsupported)
    layers, nets = stored_nets.read_nets(tree["embeddings"], "embedding")
    d = SeA(
        sel=tuple(map(int, tree["sel"])),
        rcut=float(tree["rcut"]),
        rcut_smth=float(tree["rcut_smth"]),
        layers=layers,
        axis_neuron=int(tree["axis_neuron"]),
        type_one_side=tree["embeddings"]["ndim"] == 1,
        exclude_types=tuple((int(i), int(j)) for i, j in tree["exclude_types"]),
        set_davg_zero=bool(tree.get("set_davg_zero")),
    )
    _check_consistent(d, nets)
    shape = (d.ntypes, sum(d.sel), 4)
    statistics = {
        name: stored_nets.read_array(tree["@variables"], name, shape, "the descriptor").astype(
            float
        )
        for name in ("davg", "dstd")
    }
    if (least := statistics["dstd"].min()) <= 0:
        raise InputError(f"dstd in the descriptor must be positive, but holds {least}")
    unused = [{k: np.zeros(s, np.float16) for k, s in layer.shapes.items()} for layer in layers]
    return d, {"embedding": stack_nets([net or unused for net in nets])}, statistics


def _check_consistent(d: SeA, nets: list[Any]) -> None:
    if not d.sel or min(d.sel) < 0 or not any(d.sel):
        raise InputError(f"sel = {list(d.sel)} leaves no slot for neighbours")
    if not 0 <= d.rcut_smth <= d.rcut < np.inf or d.rcut == 0:
        raise InputError(f"rcut_smth = {d.rcut_smth} must lie between 0 and rcut = {d.rcut}")
    if any(not 0 <= kind < d.ntypes for pair in d.exclude_types for kind in pair):
        raise InputError(f"exclude_types {d.exclude_types} names a type beyond {d.ntypes - 1}")
    if len(nets) != d.embedding_count:
        raise InputError(
            f"{d.ntypes} types need {d.embedding_count} embedding nets, but there are {len(nets)}"
        )
    missing = np.array([net is None for net in nets])[d.net_of_pair] & ~d.excluded
    for centre, neighbor in np.argwhere(missing)[:1]:
        raise InputError(f"a net for the types {centre} and {neighbor} is missing")
    width = d.layers[-1].n_out
    if not 0 < d.axis_neuron <= width:
        raise InputError(f"axis_neuron = {d.axis_neuron} must lie between 1 and {width}")
    stored_nets.check_widths("embedding", d.layers, 1, width)


def settings(model: Model) -> Tree:
    d = _descriptor(model)
    return {
        "type": "se_e2_a",
        "sel": list(d.sel),
        "rcut": d.rcut,
        "rcut_smth": d.rcut_smth,
        "axis_neuron": d.axis_neuron,
        "type_one_side": d.type_one_side,
        "exclude_types": [list(pair) for pair in d.exclude_types],
        "set_davg_zero": d.set_davg_zero,
        "env_protection": 0.0,
        "trainable": all(layer.trainable for layer in d.layers),
        **stored_nets.net_settings(d.layers, model.architecture.dtype),
    }


def to_tree(model: Model) -> Tree:
    d, dtype, stack = _descriptor(model), model.architecture.dtype, model.params["embedding"]
    networks = [
        {
            "@class": "EmbeddingNetwork",
            "@version": 2,
            "in_dim": 1,
            "bias": True,
            **stored_nets.net_settings(d.layers, dtype),
            "layers": stored_nets.layers_tree(d.layers, select_nets(stack, index), dtype),
        }
        for index in range(d.embedding_count)
    ]
    ndim = 1 if d.type_one_side else 2
    return {
        "@class": "Descriptor",
        "@version": 2,
        **settings(model),
        "type_map": list(model.architecture.type_map),
        "spin": None,
        "env_mat": {
            "rcut": d.rcut,
            "rcut_smth": d.rcut_smth,
            "protection": 0.0,
            "use_exp_switch": False,
        },
        "embeddings": stored_nets.nets_tree("embedding", ndim, d.ntypes, networks),
        "@variables": {
            name: np.asarray(model.statistics[name], float) for name in ("davg", "dstd")
        },
    }


def from_backend(model: Model, backend: str | None) -> Statistics:
    if backend in LIKE_TENSORFLOW:
        return without_excluded_slots(_descriptor(model), model.statistics)
    return model.statistics


def to_backend(model: Model) -> tuple[Statistics, str, str | None]:
    excluded, statistics = excluded_slots(_descriptor(model)), model.statistics
    warning = (
        "This model will give wrong energies if converted to {}: it applies exclude_types as "
        "deepmd-kit's {} back end does. Convert it to {} instead."
    )
    if statistics["davg"][excluded].any():
        return statistics, "PyTorch", warning.format(".pb", "PyTorch", ".pth")
    davg = _compressible_davg(statistics, excluded)
    misleads = (davg[excluded] > _NEGLIGIBLE).any()
    message = warning.format(".pth", "TensorFlow", ".pb") if misleads else None
    return statistics | {"davg": davg}, "jaxops", message


def _compressible_davg(statistics: Statistics, excluded: np.ndarray) -> np.ndarray:
    """`dp compress` starts a type's table at floor(-davg / dstd) of its first slot, even if that is
    excluded. Any positive davg there gives -1, which usually covers the empty slots that count.
    """
    davg, dstd = np.array(statistics["davg"]), statistics["dstd"]
    depth = (davg / dstd)[..., 0].max(axis=1)
    first = np.where(depth > 1, depth * dstd[:, 0, 0], _NEGLIGIBLE)
    is_needed = excluded[:, 0] & (depth > 0)
    davg[is_needed, 0, 0] = first[is_needed]
    return davg


def _descriptor(model: Model) -> SeA:
    assert isinstance(model.architecture.descriptor, SeA)
    return model.architecture.descriptor
