"""Read any model, and write deepmd-kit's portable files, .dp (HDF5) and .yaml.

Their checksums lie where other programs pass over them, outside the data, so a program that
rewrites a file leaves no stale one behind. A flipped bit that hides one has hit nothing else.
"""

import datetime
import hashlib
import io
import json
import os
import pkgutil
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np
import yaml

from jaxops.deepmd._config.document import parse_yaml
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.tree import deserialize, serialize, why_not_tensorflow
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Tree
from jaxops.deepmd._runtime.outputs import write_atomically

# Stored at the top level, the one place where deepmd-kit ignores a key that it does not know.
FORMAT_KEY = "jaxops_format"
FORMAT_VERSION = 3  # Only DPA-1 with TensorFlow's rules needs it, so other models stay at 2.

_YAML = (".yaml", ".yml")
MODEL_SUFFIXES = (".dp", *_YAML)
# deepmd-kit's models of this name are folders. A file is a .dp model from ``jaxops-dp --jax``.
BORROWED_SUFFIX = ".savedmodel"
# A reader is imported when it is needed, as protobuf is slow to load.
READERS = {".pb": "tensorflow:read_graph"} | dict.fromkeys((".pth", ".pt"), "pytorch:read_archive")
_BACKEND_FORMATS = (".pte", ".pt2", ".hlo", ".jax", ".savedmodel", ".json")

_MARK = b"\njaxops sha256 "
_TRAILER_SIZE = len(_MARK) + 64
_Path = str | os.PathLike[str]


def read_model(path: _Path) -> Model:
    """The model in a file, by its suffix; `InputError` says what is wrong with any other file."""
    suffix = Path(path).suffix.lower()
    try:
        if suffix in _BACKEND_FORMATS and not (suffix == BORROWED_SUFFIX and Path(path).is_file()):
            remedy = f"If it is deepmd-kit's, use `dp convert-backend MODEL{suffix} MODEL.dp`"
            raise InputError(f"this is not a .dp, .yaml, .pb, .pth or .pt model. {remedy}")
        content = Path(path).read_bytes()
        if suffix in READERS:
            return pkgutil.resolve_name(f"{__package__}.{READERS[suffix]}")(content)
        tree = _parse_yaml(content) if suffix in _YAML else _parse_hdf5(content)
        return deserialize(tree, Path(path).parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path}: the model is damaged or cut short: no {error}") from error
    except (AttributeError, IndexError, OSError, RuntimeError, TypeError, ValueError) as error:
        if getattr(error, "filename", None):
            raise InputError(f"{path}: cannot read the model: {error}") from error
        raise InputError(f"{path}: the model is damaged or cut short: {error}") from error


def write_model(model: Model, path: _Path, suffixes: tuple[str, ...] = MODEL_SUFFIXES) -> None:
    """Write a .dp or .yaml file atomically."""
    check_model_path(path, suffixes)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves((model.params, model.statistics))):
        raise InputError(f"{path} is not written: the model holds NaN or infinity")
    warn_if_not_portable(model)
    write_atomically(path, _as_yaml(model) if Path(path).suffix in _YAML else to_bytes(model))


def to_bytes(model: Model) -> bytes:
    """The content of a .dp file."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:

        def store(array: np.ndarray) -> str:
            name = f"variable_{len(file):04d}"
            # Unlike the trailer, this checksum is also checked when deepmd-kit reads the file.
            return file.create_dataset(name, data=array, fletcher32=array.ndim > 0).name

        file.attrs["json"] = json.dumps(_map_variables(store, _with_header(model)))
    return with_trailer(buffer.getvalue())


def from_bytes(content: bytes) -> Model:
    """The inverse of `to_bytes`, for the same or an earlier format version."""
    return deserialize(_parse_hdf5(content))


def _with_header(model: Model) -> Tree:
    now = str(datetime.datetime.now(datetime.UTC))
    version = FORMAT_VERSION if model.architecture.descriptor.tensorflow_rules else 2
    return {"software": "jaxops", "time": now, FORMAT_KEY: version, **serialize(model)}


def check_model_path(path: _Path, suffixes: tuple[str, ...] = MODEL_SUFFIXES) -> None:
    """Refuse a name that deepmd-kit, which goes by the suffix, would not open."""
    if Path(path).suffix not in suffixes:
        raise InputError(f"{path}: the name of a model file must end in .dp, .yaml or .yml")


def warn_if_not_portable(model: Model) -> None:
    """Say which of deepmd-kit's back ends will refuse the model's file."""
    a = model.architecture
    if a.descriptor.tensorflow_rules or (a.short_range and not a.descriptor.mixes_types):
        cause = "deepmd-kit's .dp files hold neither TensorFlow's DPA-1, nor a table without DPA-1"
        warnings.warn(f"This model runs only in jaxops: {cause}", stacklevel=2)
    elif fault := why_not_tensorflow(model):
        message = f"deepmd-kit converts this model to .pth, but not to TensorFlow's .pb, as {fault}"
        warnings.warn(message, stacklevel=2)


def with_trailer(content: bytes) -> bytes:
    """An HDF5 file and then its checksum. HDF5 ignores that, and cuts it off on writing."""
    return content + _MARK + hashlib.sha256(content).hexdigest().encode()


def check_trailer(content: bytes) -> bool:
    """Whether there is one. Call this first, as a damaged file can hang or crash HDF5."""
    is_present = content[-_TRAILER_SIZE:].startswith(_MARK)
    if is_present and with_trailer(content[:-_TRAILER_SIZE]) != content:
        raise ValueError("it does not match its checksum")
    return is_present


def _check_header(tree: Any) -> None:
    # In YAML, "software" follows all that matters, so a file cut anywhere before it lacks it.
    if not isinstance(tree, dict) or "model" not in tree or "software" not in tree:
        raise InputError("this is not a model, or is cut short: it has no 'model' or 'software'")
    check_format("the model", tree.get(FORMAT_KEY, 0), FORMAT_VERSION)


def check_format(what: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{what} has format version {version}, beyond {newest}; upgrade jaxops")


def _map_variables(convert: Callable[[Any], Any], node: Any, is_variable: bool = False) -> Any:
    """A copy of the tree with `convert` applied to every array."""
    if isinstance(node, list):
        return [_map_variables(convert, item, is_variable) for item in node]
    if isinstance(node, dict) and node.get("@class") != "np.ndarray":
        items = node.items()
        return {k: _map_variables(convert, x, is_variable or k == "@variables") for k, x in items}
    return convert(node) if is_variable and node is not None else node


def _parse_hdf5(content: bytes) -> Tree:
    check_trailer(content)
    if not content.startswith(b"\x89HDF"):
        what = "not an HDF5 file" if content else "empty"
        raise InputError(f"this is not a .dp model: it is {what}")
    with h5py.File(io.BytesIO(content)) as file:
        if "json" not in file.attrs:
            raise InputError("this is not a .dp model; `jaxops-dp freeze` converts checkpoints")
        tree = json.loads(file.attrs["json"])
        _check_header(tree)
        return _map_variables(lambda name: np.asarray(file[name][()]), tree)


def _parse_yaml(content: bytes) -> Tree:
    def array(stored: Any) -> np.ndarray:
        is_array = isinstance(stored, dict)
        return np.asarray(stored["value"], stored["dtype"]) if is_array else np.asarray(stored)

    tree = parse_yaml(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader), len(content))
    stored = re.search(rb"# jaxops sha256 ([0-9a-f]{64})", content)
    if stored and stored[1].decode() != _digest(tree):
        raise ValueError(
            "it does not match its checksum. If it was edited on purpose, delete the line that "
            "begins '# jaxops sha256'"
        )
    _check_header(tree)
    return _map_variables(array, tree)


def _as_yaml(model: Model) -> bytes:
    def inline(array: np.ndarray) -> Tree:
        head = {"@class": "np.ndarray", "@is_variable": True, "@version": 1}
        return head | {"dtype": array.dtype.name, "value": array.tolist()}

    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    plain = _map_variables(inline, _with_header(model))
    comment = f"# jaxops sha256 {_digest(plain)} (delete this line if you edit the file)\n"
    return (comment + yaml.dump(plain, Dumper=dumper, sort_keys=True)).encode()


def _digest(tree: Any) -> str:
    """It covers a YAML file's values, so any line ends or layout will do."""
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()
