"""What a new model measures on the data, and deepmd-kit's ``stat_file``, which stores that."""

import hashlib
import io
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from jaxops.deepmd._models.fitting import Fitting
from jaxops.deepmd._models.model import Architecture, listed_pairs
from jaxops.deepmd._models.network import Statistics
from jaxops.deepmd._runtime.outputs import write_atomically
from jaxops.deepmd._training.bias import bias_shift, energy_rows, pinned_bias

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """What the statistics follow from, in the form of deepmd-kit's ``stat_file``."""

    sums: np.ndarray  # (T, 2, 3), of `Descriptor.measure` by the centre's type.
    bias: np.ndarray
    residual: np.ndarray  # The standard deviation of the energies about the bias.


def sampled_batches(stream: BatchStream, nbatch: int) -> Iterator[list[Frames]]:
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
        is_mixed = not isinstance(system.types, np.ndarray)
        for frames in system.chunks() if is_mixed and unseen.trace() > 0.5 else ():
            own = fractions(frames)
            while (novelty := np.linalg.norm(own @ unseen, axis=1)).max() > 1e-6:
                row = int(novelty.argmax())
                yield [frames[row : row + 1]]
                unseen -= np.outer(own[row] @ unseen, own[row] @ unseen) / novelty[row] ** 2


def sample_data(architecture: Architecture, config: TrainingInput, stream: BatchStream) -> Sample:
    """Measure ``data_stat_nbatch`` batches from each system."""
    a = architecture
    equations = [np.zeros((0, a.ntypes + 1))]

    def distinct_frames() -> Iterator[tuple[int, Frames]]:
        for batches in sampled_batches(stream, config.model.data_stat_nbatch):
            drawn = _single_frames(batches)
            if a.descriptor.mixes_types:  # As in deepmd-kit's PyTorch back end, no frame repeats.
                drawn = list(dict.fromkeys(drawn))
            own = {frame: energy_rows(frame, a.ntypes) for frame in dict.fromkeys(drawn)}
            if rows := [own[frame] for frame in drawn if not np.isnan(own[frame][0, -1])]:
                equations.extend([np.mean(rows, axis=0)] if config.version == 1 else rows)
            yield from _counted(drawn)

    sums, measure = np.zeros((a.ntypes, 2, 3)), programs_for(a).jit(_measure, "plan")
    for times, found in search(distinct_frames(), a.rcut, a.ntypes):
        weights = np.take(times, found.frame) * (found.atype >= 0)
        np.add.at(sums, found.atype, found.per_atom(measure) * weights[:, None, None])
    rows, bias = np.concatenate(equations), pinned_bias(a, np.zeros(a.ntypes))
    counts, energies = rows[:, :-1], rows[:, -1]
    bias += bias_shift(a, bias, counts, energies - counts @ bias, config.model.fitting.rcond)
    return Sample(sums, bias, np.asarray(np.std(energies - counts @ bias) if len(rows) else 0.0))


def sample_parameters(fitting: Fitting, section: Architecture, stream: BatchStream) -> Statistics:
    """The statistics of the frame and atomic parameters, on the same batches."""
    sample = map(_single_frames, sampled_batches(stream, section.data_stat_nbatch))
    frames = (frame for drawn in sample for frame in dict.fromkeys(drawn))
    return parameter_statistics(fitting, frames, section.data_stat_protect)


def _single_frames(batches: Sequence[Frames]) -> list[Frames]:
    """The frames of some batches. One that is drawn again is the same object."""
    known: dict[str, Frames] = {}
    return [
        known.get(key := frames.where(row)) or known.setdefault(key, frames[row : row + 1])
        for frames in batches
        for row in range(len(frames))
    ]


def _counted(frames: Sequence[Frames]) -> Iterator[tuple[int, Frames]]:
    """Each geometry once, with the times that it occurs, however the data repeats it."""
    alike: dict[bytes, list[Frames]] = {}
    for frame in frames:
        arrays = (x.tobytes() for x in (frame.coord, frame.atype, frame.box) if x is not None)
        alike.setdefault(b"".join(arrays), []).append(frame)
    return ((len(each), each[0]) for each in alike.values())


def _measure(a: Architecture, source: Any, plan: Plan) -> jax.Array:
    return over_pairs(lambda pairs: a.descriptor.measure(listed_pairs(a, pairs)), plan, source)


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
