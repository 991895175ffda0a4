"""deepmd-kit's ``stat_file``: statistics that one run measures and later runs reuse.

It is a folder of NumPy files, or an HDF5 file with the same tree. Each type map has its own
branch, which holds the energy bias, and under it each descriptor has one for its sums.
"""

import hashlib
import io
import json
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import h5py
import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._runtime.outputs import write_atomically
from jaxops.deepmd._training.statistics import Sample

_log = logging.getLogger(__name__)


def cached_sample(
    path: Path, mode: str, architecture: Architecture, measure: Callable[[], Sample], writes: bool
) -> Sample:
    """The sample in the file. What the file lacks is measured, and added if this process writes."""
    ntypes = architecture.ntypes
    sum_shapes, bias_shapes = _entries(architecture)
    stored = _read(path, sum_shapes) | _read(path, bias_shapes)
    _check_pinned(path, architecture, stored.get(next(iter(bias_shapes))))
    shapes = sum_shapes | bias_shapes
    if missing := [name for name in shapes if name not in stored]:
        if mode == "read":
            raise InputError(
                f'training.stat_file_mode is "read", but {path} lacks {missing[0]}, which is for '
                'this type_map, rcut, rcut_smth and sel; use "update" to add it'
            )
        sums, bias, residual = measure()
        arrays = [*sums.reshape(-1, 3), bias[:, None], np.full((ntypes, 1), residual)]
        measured = dict(zip(shapes, arrays, strict=True))
        if writes:
            _write(path, {name: measured[name] for name in missing})
        stored = measured | stored
    for what, names in (("descriptor's statistics", sum_shapes), ("energy bias", bias_shapes)):
        if names.keys().isdisjoint(missing):
            _log.info("took the %s from %s, and not from the data", what, path)
    *rows, bias, residual = (stored[name] for name in shapes)
    return Sample(np.reshape(rows, (ntypes, 2, 3)), bias[:, 0], residual[0, 0])


def _entries(a: Architecture) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """The names and shapes of the arrays for the descriptor, and of those for the energy."""
    descriptor = a.descriptor.sample_key()
    digest = hashlib.sha1(json.dumps(descriptor).encode(), usedforsecurity=False).hexdigest()
    branch = " ".join(a.type_map)
    return (
        {f"{branch}/{digest}/{part}_{kind}": (3,) for kind in range(a.ntypes) for part in "ra"},
        {f"{branch}/{part}_atom_energy": (a.ntypes, 1) for part in ("bias", "std")},
    )


def _read(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """All of these arrays, or none, since a part of them may be from a run that was killed."""
    try:
        if path.is_file():
            with h5py.File(path, locking=False) as file:
                found = {name: file[name][()] for name in shapes if name in file}
        else:
            found = {name: np.load(path / name) for name in shapes if (path / name).is_file()}
        arrays = {name: np.asarray(x, float).reshape(shapes[name]) for name, x in found.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{name} is {array.ravel().tolist()}")
    except (EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"training.stat_file, {path}, is damaged or holds no statistics: {error}. "
            "Name another, and the statistics are measured again"
        ) from error
    return arrays if len(arrays) == len(shapes) else {}


def _check_pinned(path: Path, architecture: Architecture, bias: np.ndarray | None) -> None:
    for kind, energy in enumerate(architecture.fitting.atom_ener):
        if bias is not None and energy is not None and not math.isclose(bias[kind, 0], energy):
            raise InputError(
                f"training.stat_file, {path}, has an energy bias of {bias[kind, 0]} for "
                f"{architecture.type_map[kind]}, but atom_ener gives {energy}; name another file"
            )


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    if path.is_file() or (path.suffix in (".h5", ".hdf5") and not path.is_dir()):
        buffer = io.BytesIO(path.read_bytes() if path.is_file() else b"")
        with h5py.File(buffer, "r+" if path.is_file() else "w") as file:
            for name, array in arrays.items():
                file.pop(name, None)
                file[name] = array
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, buffer.getvalue())
        return
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array)
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path / name, buffer.getvalue())
