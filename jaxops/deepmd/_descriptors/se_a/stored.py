"""se_a in a .dp file.

Of an excluded pair's slots, TensorFlow drops all. The other back ends, and `SeA`, drop only the
filled ones. The two rules agree where davg is zero, since an empty slot then holds zeros.
"""

from typing import Any

import numpy as np

from jaxops.deepmd._descriptors import environment_files
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import stored_nets
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Params, Statistics, Tree, select_nets, stack_nets
from jaxops.deepmd._models.se_a import SeA, excluded_slots, without_excluded_slots
from jaxops.deepmd._models.stored_nets import LIKE_TENSORFLOW

_NEGLIGIBLE = 1e-30


def from_tree(tree: Tree) -> tuple[SeA, Params, Statistics]:
    fields = environment_files.read_fields(tree)
    layers, nets = stored_nets.read_nets(tree["embeddings"], "embedding")
    d = SeA(layers=layers, type_one_side=tree["embeddings"]["ndim"] == 1, **fields)
    environment_files.check_consistent(d, d.ntypes, inputs=1)
    _check_nets(d, nets)
    statistics = environment_files.read_statistics(tree, d, d.ntypes)
    unused = [{k: np.zeros(s, np.float16) for k, s in layer.shapes.items()} for layer in layers]
    return d, {"embedding": stack_nets([net or unused for net in nets])}, statistics


def _check_nets(d: SeA, nets: list[Any]) -> None:
    if len(nets) != d.embedding_count:
        raise InputError(
            f"{d.ntypes} types need {d.embedding_count} embedding nets, but there are {len(nets)}"
        )
    missing = np.array([net is None for net in nets])[d.net_of_pair] & ~d.excluded
    for centre, neighbor in np.argwhere(missing)[:1]:
        raise InputError(f"a net for the types {centre} and {neighbor} is missing")


def settings(model: Model) -> Tree:
    shared = environment_files.settings(_descriptor(model), model.architecture.dtype)
    return {"type": "se_e2_a", **shared}


def to_tree(model: Model) -> Tree:
    d, a, stack = _descriptor(model), model.architecture, model.params["embedding"]
    networks = [
        environment_files.embedding_tree(d.layers, select_nets(stack, index), a.dtype)
        for index in range(d.embedding_count)
    ]
    ndim = 1 if d.type_one_side else 2
    return {
        **environment_files.common_tree(d, a.type_map, model.statistics),
        **settings(model),
        "embeddings": stored_nets.nets_tree("embedding", ndim, d.ntypes, networks),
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
