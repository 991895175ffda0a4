"""What a new model measures on the data, and deepmd-kit's ``stat_file``, which stores that."""

import hashlib
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data import BatchStream, Frames
from jaxops.deepmd._engine.parameters import parameter_statistics
from jaxops.deepmd._engine.plan import Plan
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.survey import over_pairs, search
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import Architecture, listed_pairs
from jaxops.deepmd._models.network import Statistics
from jaxops.deepmd._runtime.outputs import write_atomically
from jaxops.deepmd._training.bias import bias_shift, energy_rows, pinned_bias

_log = logging.getLogger(__name__)

# What the statistics follow from, as a ``stat_file`` holds it: the sums (T, 2, 3) of
# `Descriptor.measure` by the centre's type, the bias, and the energies' deviation about that.
Sample = tuple[np.ndarray, np.ndarray, float]


def _batches_by_system(stream: BatchStream, nbatch: int) -> Iterator[list[Frames]]:
    """Each system's first batches, and then single frames of the compositions that those lack.

    Without these, a rare element of a mixed system would get no bias and no statistics.
    """
    ntypes = len(stream.systems[0].type_map)
    seen = np.zeros((ntypes, ntypes))  # Its rows span the compositions so far.

    def fractions(frames: Frames) -> np.ndarray:
        rows = energy_rows(frames, ntypes)
        return rows[:, :-1] * ~np.isnan(rows[:, -1:]) / frames.natoms

    for index in range(len(stream.systems)):
        yield (batches := list(stream.sample(index, nbatch)))
        own = np.concatenate([fractions(frames) for frames in dict.fromkeys(batches)])
        seen += own.T @ own
    unseen = np.eye(ntypes) - np.linalg.pinv(seen, 1e-13, hermitian=True) @ seen
    for system in stream.systems:
        is_mixed = system.file or "atype" in system.sets[0].fields
        for frames in system.chunks() if is_mixed and unseen.trace() > 0.5 else ():
            own = fractions(frames)
            while (novelty := np.linalg.norm(own @ unseen, axis=1)).max() > 1e-6:
                row = int(novelty.argmax())
                yield [frames[row : row + 1]]
                unseen -= np.outer(own[row] @ unseen, own[row] @ unseen) / novelty[row] ** 2


def sample(a: Architecture, stream: BatchStream) -> Iterator[Frames]:
    """The batches on which the bias is fitted and checked."""
    return (x for batches in _batches_by_system(stream, a.data_stat_nbatch) for x in batches)


def _counted_frames(stream: BatchStream, nbatch: int) -> Iterator[Counter[Frames]]:
    """For each system, the single frames of its batches, and how often each is drawn."""
    for batches in _batches_by_system(stream, nbatch):
        drawn = [(x.where(row), x, row) for x in batches for row in range(len(x))]
        places = {name: (x, row) for name, x, row in drawn}
        frames = {name: x[row : row + 1] for name, (x, row) in places.items()}
        yield Counter(frames[name] for name, _, _ in drawn)


def of_parameters(a: Architecture, stream: BatchStream) -> Statistics:
    """The statistics of the frame and atomic parameters."""
    frames = (x for drawn in _counted_frames(stream, a.data_stat_nbatch) for x in drawn)
    return parameter_statistics(a.fitting, frames, a.data_stat_protect)


def measured(a: Architecture, config: TrainingInput, stream: BatchStream) -> Sample:
    """The sums and the bias of ``data_stat_nbatch`` batches from each system."""
    equations = [np.zeros((0, a.ntypes + 1))]

    def weighted_frames() -> Iterator[tuple[int, Frames]]:
        for drawn in _counted_frames(stream, config.model.data_stat_nbatch):
            if a.descriptor.mixes_types:  # As in deepmd-kit's PyTorch back end, no frame repeats.
                drawn = Counter(drawn.keys())
            rows = np.concatenate([energy_rows(x, a.ntypes).repeat(n, 0) for x, n in drawn.items()])
            if len(rows := rows[~np.isnan(rows[:, -1])]):
                equations.append(rows.mean(axis=0, keepdims=True) if config.version == 1 else rows)
            yield from ((times, frame) for frame, times in drawn.items())

    sums, measure = np.zeros((a.ntypes, 2, 3)), programs_for(a).jit(_measure, "plan")
    for times, found in search(weighted_frames(), a.rcut, a.ntypes):
        by_frame, real = np.zeros((len(times), *sums.shape)), found.atype >= 0
        np.add.at(by_frame, (found.frame[real], found.atype[real]), found.per_atom(measure)[real])
        sums += (by_frame * np.reshape(times, (-1, 1, 1, 1))).sum(axis=0)
    rows, bias = np.concatenate(equations), pinned_bias(a, np.zeros(a.ntypes))
    counts, energies = rows[:, :-1], rows[:, -1]
    bias += bias_shift(a, bias, counts, energies - counts @ bias)
    return sums, bias, np.std(energies - counts @ bias) if len(rows) else 0.0


def _measure(a: Architecture, source: Any, plan: Plan) -> jax.Array:
    return over_pairs(lambda pairs: a.descriptor.measure(listed_pairs(a, pairs)), plan, source)


def stored_or_measured(config: TrainingInput, stream: BatchStream, writes: bool) -> Sample:
    """The sample in any ``stat_file``. What that lacks is measured, and added if one `writes`.

    It is a folder of NumPy files, or an HDF5 file with the same tree. Each type map has a branch
    with the bias, and under it each descriptor has one with its sums.
    """
    a, run = config.model, config.training
    if run.stat_file is None:
        return measured(a, config, stream)
    path, branch, key = Path(run.stat_file), " ".join(a.type_map), a.descriptor.sample_key()
    digest = hashlib.sha1(json.dumps(key).encode(), usedforsecurity=False).hexdigest()
    parts = "ra"[: a.descriptor.ncolumns]  # The radial column, and any angular ones.
    of_sums = [f"{branch}/{digest}/{part}_{kind}" for kind in range(a.ntypes) for part in parts]
    of_bias = [f"{branch}/{part}_atom_energy" for part in ("bias", "std")]
    stored = _read(path, of_sums, (3,)) | _read(path, of_bias, (a.ntypes, 1))
    for kind, given in enumerate(a.fitting.atom_ener if of_bias[0] in stored else ()):
        if given is not None and not np.isclose(energy := stored[of_bias[0]][kind, 0], given, 1e-9):
            raise InputError(
                f"training.stat_file, {path}, has an energy bias of {energy} for {a.type_map[kind]}"
                f", but atom_ener gives {given}; name another file"
            )
    if missing := [name for name in of_sums + of_bias if name not in stored]:
        if run.stat_file_mode == "read":
            raise InputError(
                f'training.stat_file_mode is "read", but {path} lacks {missing[0]}, which is for '
                'this type_map, rcut, rcut_smth and sel; use "update" to add it'
            )
        sums, bias, residual = measured(a, config, stream)
        arrays = [*sums[:, : len(parts)].reshape(-1, 3), bias[:, None]]
        arrays.append(np.full((a.ntypes, 1), residual))
        stored = dict(zip(of_sums + of_bias, arrays, strict=True)) | stored
        if writes:
            _write(path, {name: stored[name] for name in missing})
    for what, names in (("descriptor's statistics", of_sums), ("energy bias", of_bias)):
        if names[0] not in missing:
            _log.info("took the %s from %s, and not from the data", what, path)
    *rows, bias, deviation = (stored[name] for name in of_sums + of_bias)
    return np.reshape(rows, (a.ntypes, -1, 3)), bias[:, 0], deviation[0, 0]


def _read(path: Path, names: list[str], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """All of these arrays, or none, since a part of them may be from a run that was killed."""
    try:
        if path.is_file():
            with h5py.File(path, locking=False) as file:
                found = {name: file[name][()] for name in names if name in file}
        else:
            found = {name: np.load(path / name) for name in names if (path / name).is_file()}
        arrays = {name: np.asarray_chkfinite(x, float).reshape(shape) for name, x in found.items()}
    except (EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        fault = f"training.stat_file, {path}, is damaged or holds no statistics: {error}"
        raise InputError(f"{fault}. Name another, and the statistics are measured again") from error
    return arrays if len(arrays) == len(names) else {}


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    is_hdf5 = path.is_file() or (path.suffix in (".h5", ".hdf5") and not path.is_dir())
    if is_hdf5:
        buffer = io.BytesIO(path.read_bytes() if path.is_file() else b"")
        with h5py.File(buffer, "r+" if path.is_file() else "w") as file:
            for name, array in arrays.items():
                file.pop(name, None)
                file[name] = array
    for name in [""] if is_hdf5 else arrays:
        if not is_hdf5:
            np.save(buffer := io.BytesIO(), arrays[name])
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path / name, buffer.getvalue())
