"""Models of deepmd-kit's PyTorch back end: a frozen .pth, or a .pt checkpoint.

Both are zip files of a pickle and its tensors. PyTorch would run the TorchScript in a .pth as it
loads it. Here no name in the pickle is looked up, so nothing in the file can run.
"""

import functools
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files import tree
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Statistics, Tree, as_dtype
from jaxops.deepmd._models.se_r import SeR
from jaxops.deepmd._models.short_range import spline_of

_DTYPES = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Bool": "?"}
# These follow from the model's input, or have no effect on an energy.
_IGNORED = re.compile(r".*(out_std|type_mask|mapping_list\.\d+|rcuts|nsels|sec|fparam_tensor)")
_DERIVED = "ntypes", "type_map", "mixed_types", "dim_descrpt"  # Keys that building a model adds.
# A mixture with a table has the nets one level down, and releases differ in an underscore.
_PREFIX = re.compile(
    r"^(model\.)?(model\.Default\.)?(atomic_model\.)?(models\.0\.(?=[df]))?|_(?=networks)"
)
_SCOPES = {"se_e2_a": "descriptor.sea", "se_e2_r": "descriptor"}
_ATTENTION = "{scope}.dpa1_attention.attention_layers.{1}."
_NAMES = {
    "fitting": "fitting_net.filter_layers.networks.{1}.layers.{2}.{3}",
    "embedding": "{scope}.filter_layers.networks.{1}.layers.{2}.{3}",
    "strip": "{scope}.filter_layers_strip.networks.0.layers.{1}.{2}",
    "type_embedding": "descriptor.type_embedding.embedding.embedding_net.layers.0.{1}",
    "norm": _ATTENTION + "attn_layer_norm.{3}",
    **dict.fromkeys(("in", "out"), _ATTENTION + "attention_layer.{2}_proj.{3}"),
}


class _Inert:
    """Stands for any class or function that the pickle names."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments[0] if arguments else None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        [name] = (x for x in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", x))
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._folder = archive, name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return np.dtype(_DTYPES[name.removesuffix("Storage")])
        return {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _tensor}.get(name, _Inert)

    def persistent_load(self, identity: Any) -> np.ndarray:
        return np.frombuffer(self._archive.read(f"{self._folder}/{identity[2]}"), identity[1])


def _tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    # Unlike as_strided, this constructor checks that the view lies within the storage.
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, size * offset, [size * x for x in strides])


def _entries(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its dotted name, as in a module's state."""
    while isinstance(node, _Inert):
        node = node.state
    if not isinstance(node, dict | list) or path.endswith("model_params."):
        yield path[:-1], node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _entries(child, f"{path}{key}.")


def read_archive(content: bytes) -> Model:
    try:
        entries = dict(_entries(_Unpickler(zipfile.ZipFile(io.BytesIO(content))).load()))
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, ValueError):
        entries = {}
    names = (name for name in entries if not name.startswith(("optimizer", "ema.")))
    own = {_PREFIX.sub("", name): entries[name] for name in names}
    script = own.get("_extra_state.model_params") or json.loads(own.get("model_def_script") or "{}")
    if not script or "model_dict" in script:
        raise InputError("this is not a single-task model of deepmd-kit, or it is cut short")
    unread = {name: x for name, x in own.items() if isinstance(x, np.ndarray) and x.size}
    if any(".compress_" in name for name in unread):
        raise InputError(tree.COMPRESSED)
    a, distance = _architecture(script, own), np.max(unread.pop("min_nbor_dist", 0))
    read = functools.partial(tree.named_array, lambda name: unread.pop(name, None))
    d: Any = a.descriptor
    scope = _SCOPES.get(d.names[0], "descriptor.se_atten")

    def weight(path: tuple[Any, ...], shape: Any) -> np.ndarray:
        name = _NAMES[path[2] if path[0] == "attention" else path[0]]
        array = read(name.format(*path, scope=scope), shape)
        # The types' vectors are stored as a layer, without what its shortcut adds.
        return array + d.type_shortcut if path == ("type_embedding", "matrix") else array

    params, statistics = tree.named_weights(a, weight), _statistics(read, a, scope)
    for name in sorted(x for x in unread if unread[x].any() and not _IGNORED.fullmatch(x)):
        raise InputError(tree.UNKNOWN_WEIGHT.format(name))
    model = Model(a, as_dtype(params, a.dtype), statistics, script, max(float(distance), 0) or None)
    return tree.from_backend(model, "PyTorch")


def _architecture(script: Tree, attributes: Tree) -> Architecture:
    """From the stored input, except where a frozen model says that it was built otherwise."""
    for key in ("hessian_mode", "preset_out_bias"):  # They matter only to its training.
        script.pop(key, None)
    for part in script.keys() & {"descriptor", "fitting_net"}:
        script[part] = {key: x for key, x in script[part].items() if key not in _DERIVED}
    if script.get("descriptor", {}).get("type") in SeR.names:  # It knows no other kind.
        script["descriptor"]["type_one_side"] = True
    if script.get("use_srtab"):  # Training there ignores the input's value.
        script["smin_alpha"] = attributes.get("smin_alpha", Architecture.smin_alpha)
    a, name = Architecture.read(script), "fitting_net.filter_layers.networks.0.layers.{}.resnet"
    shortcuts = (i for i, layer in enumerate(a.fitting.layers) if layer.shortcut)
    has_fewer = not all(attributes.get(name.format(i), True) for i in shortcuts)
    return replace(a, fitting_net=replace(a.fitting, tensorflow_shortcuts=has_fewer))


def _statistics(read: Callable[..., np.ndarray], a: Architecture, scope: str) -> Statistics:
    d, names = a.descriptor, {"davg": "mean", "dstd": "stddev"}
    shape = a.ntypes, sum(d.sel), d.ncolumns
    stored = {key: read(f"{scope}.{name}", shape) for key, name in names.items()}
    statistics = d.read_statistics({"@variables": stored})
    for name, size in filter(all, a.fitting.statistic_sizes().items()):
        statistics[name] = read(f"fitting_net.{name}", (size,)).astype(float)
    inner = read("fitting_net.bias_atom_e", (a.ntypes,)).astype(float)
    statistics["bias"] = inner + read("out_bias", (a.ntypes,))
    if not a.short_range:
        return statistics
    # The file has only the table's cubics, whose constant terms are its values.
    start, spacing, pieces, _ = read("models.1.tab_info", (4,))
    cubics = read("models.1.tab_data", (a.ntypes, a.ntypes, int(pieces), 4))
    cubics, r = cubics[np.triu_indices(a.ntypes)], start + spacing * np.arange(pieces + 1)
    table = np.column_stack([r, np.vstack([cubics[..., 3].T, cubics[:, -1].sum(axis=-1)])])
    if not np.allclose(spline_of(table), cubics, rtol=0, atol=1e-10 * abs(cubics).max()):
        raise InputError("the weight tab_data is a kind of spline that is not supported")
    return statistics | {"pair_table": table, "table_end": np.array(r[-1]), "table_shift": inner}
