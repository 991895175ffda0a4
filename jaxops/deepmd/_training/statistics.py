"""What a new model measures on the data: the descriptor's statistics and the energy bias."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxops.deepmd._config import ModelInput, TrainingInput
from jaxops.deepmd._data import BatchStream, Frames
from jaxops.deepmd._engine.neighbor_list import NeighborSearch, pad
from jaxops.deepmd._engine.parameters import parameter_statistics
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._models.atom_energies import listed_pairs
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._models.protocols import Fitting, Statistics


class Sample(NamedTuple):
    """What the statistics follow from, in the form of deepmd-kit's ``stat_file``."""

    sums: np.ndarray  # (T, 2, 3), of `Descriptor.measure` by the centre's type.
    bias: np.ndarray
    residual: np.ndarray  # The standard deviation of the energies about the bias.


def sample_data(architecture: Architecture, config: TrainingInput, stream: BatchStream) -> Sample:
    """Measure ``data_stat_nbatch`` batches from each system."""
    a = architecture
    equations: list[np.ndarray] = []

    def distinct_frames() -> Iterator[tuple[int, Frames]]:
        for system in range(len(stream.systems)):
            drawn = _drawn_frames(stream, system, config.model.data_stat_nbatch)
            if a.descriptor.mixes_types:  # As in deepmd-kit's PyTorch back end, no frame repeats.
                drawn = list(dict.fromkeys(drawn))
            own = {frame: energy_equations(frame, a.ntypes) for frame in dict.fromkeys(drawn)}
            rows = [row for frame in drawn for row in own[frame]]
            equations.extend([np.mean(rows, axis=0)] if rows and config.version == 1 else rows)
            yield from _counted(drawn)

    sums, measure = np.zeros((a.ntypes, 2, 3)), programs_for(a).jit(_measure)
    for times, found in NeighborSearch(a.rcut).over(distinct_frames()):
        atype, (size, capacity) = found.geometry.atype, found.slots.index.shape
        _, kinds, xyz = found.rows(len(atype), capacity)
        centre_type, kinds = pad(np.maximum(atype, 0), size), pad(kinds, size, -1)[:, None]
        with jax.enable_x64(a.can_use_float64):
            terms = measure(
                Pairs(np.stack([pad(x, size)[:, None] for x in xyz]), kinds, centre_type)
            )
        weights = np.repeat(times, np.diff(found.geometry.frame_start)) * (atype >= 0)
        np.add.at(sums, atype, np.asarray(terms)[: len(atype), 0] * weights[:, None, None])
    bias = _energy_bias(a, equations, config.model.fitting.rcond)
    residual = np.std([row[-1] - row[:-1] @ bias for row in equations] or [0.0])
    return Sample(sums, bias, np.asarray(residual))


def sample_parameters(fitting: Fitting, section: ModelInput, stream: BatchStream) -> Statistics:
    """The statistics of the frame and atomic parameters, on the same batches."""
    systems, batches = range(len(stream.systems)), section.data_stat_nbatch
    frames = (
        x for system in systems for x in dict.fromkeys(_drawn_frames(stream, system, batches))
    )
    return parameter_statistics(fitting, frames, section.data_stat_protect)


def _drawn_frames(stream: BatchStream, system: int, batches: int) -> list[Frames]:
    """The frames of a system's first batches. One that is drawn again is the same object."""
    known, drawn = {}, []
    for frames in stream.sample(system, batches):
        assert frames.index is not None
        for row, position in enumerate(frames.index):
            if (key := (frames.source, position)) not in known:
                known[key] = frames[row : row + 1]
            drawn.append(known[key])
    return drawn


def _counted(frames: Sequence[Frames]) -> Iterator[tuple[int, Frames]]:
    """Each geometry once, with the times that it occurs, however the data repeats it."""
    alike: dict[bytes, list[Frames]] = {}
    for frame in frames:
        arrays = (x.tobytes() for x in (frame.coord, frame.atype, frame.box) if x is not None)
        alike.setdefault(b"".join(arrays), []).append(frame)
    return ((len(each), each[0]) for each in alike.values())


def _measure(architecture: Architecture, pairs: Pairs) -> jax.Array:
    return architecture.descriptor.measure(listed_pairs(architecture, pairs))


def energy_equations(frames: Frames, ntypes: int) -> list[np.ndarray]:
    """For each frame with an energy, the count of each type followed by that energy."""
    energies = frames.energy
    if energies is None and frames.atom_energy is not None:
        energies = frames.atom_energy.sum(axis=1)
    if energies is None:
        return []
    return [
        np.append(np.bincount(atype[atype >= 0], minlength=ntypes), energy)
        for atype, energy in zip(frames.atype, energies, strict=True)
    ]


def _energy_bias(
    architecture: Architecture, equations: Sequence[np.ndarray], rcond: float | None
) -> np.ndarray:
    a, is_free, bias = architecture, architecture.has_free_bias, np.zeros(architecture.ntypes)
    bias[list(a.pinned_types)] = [energy for energy in a.fitting.atom_ener if energy is not None]
    bias[list(a.atom_exclude_types)] = 0
    if equations and is_free.any():
        table = np.array(equations)
        counts, energies = table[:, :-1], table[:, -1]
        bias[is_free] = np.linalg.lstsq(counts[:, is_free], energies - counts @ bias, rcond)[0]
    return bias
