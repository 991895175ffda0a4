"""What a new model measures on the data: davg, dstd and the energy bias.

It runs in NumPy, because compiling a search for each size of system would take longer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jaxops._neighbors.lattice import reduce_boxes_on_host
from jaxops.deepmd._data import BatchStream, Frames
from jaxops.deepmd._data.geometry import with_images
from jaxops.deepmd._energy.layout import count_types
from jaxops.deepmd._input import TrainingInput
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Statistics

_SMALLEST_DEVIATION = 0.01


class Sample(NamedTuple):
    """What the statistics follow from, in the form of deepmd-kit's ``stat_file``."""

    # (T, 2, 3): for each centre type, and for R₀ and then the vector columns, the number of
    # values, their sum and the sum of their squares.
    sums: np.ndarray
    bias: np.ndarray
    residual: np.ndarray  # The standard deviation of the energies about the bias.


def sample_data(architecture: Architecture, config: TrainingInput, stream: BatchStream) -> Sample:
    """Measure ``data_stat_nbatch`` batches from each system."""
    moments = np.zeros((architecture.ntypes, 4))
    equations: list[np.ndarray] = []
    for system in range(len(stream.systems)):
        known: dict[tuple[str, int], np.ndarray] = {}  # A small system repeats its frames.
        rows = []
        for frames in stream.sample(system, config.model.data_stat_nbatch):
            assert frames.index is not None
            for frame, position in enumerate(frames.index):
                if (key := (frames.source, position)) not in known:
                    known[key] = _moments(architecture, frames, frame)
                moments += known[key]
            rows += _energy_equations(frames, architecture.ntypes)
        equations += [np.mean(rows, axis=0)] if rows and config.version == 1 else rows
    bias = _energy_bias(architecture, equations, config.model.fitting.rcond)
    residual = np.std([row[-1] - row[:-1] @ bias for row in equations] or [0.0])
    atoms, radial, square, vector = moments.T
    slots = atoms * sum(architecture.sel)
    # The squares of the three vector columns add up to R₀².
    sums = np.array([[slots, radial, square], [3 * slots, vector, square]])
    return Sample(sums.transpose(2, 0, 1), bias, np.asarray(residual))


def statistics_of(architecture: Architecture, sample: Sample) -> Statistics:
    counts = sample.sums[..., 0]
    mean, square = np.moveaxis(sample.sums[..., 1:], -1, 0) / np.maximum(counts, 1)
    dstd = np.sqrt(np.maximum(square - mean**2, _SMALLEST_DEVIATION**2))
    dstd = np.where(counts > 0, dstd, 1 / architecture.rcut)[:, [0, 1, 1, 1]]
    davg = np.zeros_like(dstd)
    if not architecture.set_davg_zero:
        davg[:, 0] = mean[:, 0]
    davg, dstd = (np.repeat(x[:, None], sum(architecture.sel), axis=1) for x in (davg, dstd))
    return Statistics(davg, dstd, sample.bias)


def _moments(architecture: Architecture, frames: Frames, frame: int) -> np.ndarray:
    """For each centre type: its atoms, and the sums of R₀, of R₀² and of the vector columns."""
    a = architecture
    real = frames.atype[frame] >= 0
    types = frames.atype[frame, real]
    box = None if frames.box is None else frames.box[frame]
    centre, neighbor, rij = _pairs(frames.coord[frame, real], box, a.rcut)
    r = np.linalg.norm(rij, axis=1)
    kept = _fits_in_slots(centre * a.ntypes + types[neighbor], r, np.tile(a.sel, len(types)))
    centre, rij, r = centre[kept], rij[kept], r[kept]

    u = np.clip((r - a.rcut_smth) / max(a.rcut - a.rcut_smth, 1e-300), 0, 1)
    radial = (1 - u**3 * (10 - 15 * u + 6 * u**2)) / r
    terms = (radial, radial**2, radial * rij.sum(axis=1) / r)
    sums = [np.bincount(types[centre], term, a.ntypes) for term in terms]
    return np.column_stack([count_types(types, a.ntypes), *sums])


def _pairs(
    coord: np.ndarray, box: np.ndarray | None, rcut: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre, the neighbour and the displacement of every pair within the cutoff."""
    points, owner = coord, np.arange(len(coord))
    if box is not None:
        dual, spacing = reduce_boxes_on_host(box[None])
        coord, points, owner = with_images(coord, np.zeros_like(owner), dual, rcut / spacing)
    pairs = KDTree(coord).sparse_distance_matrix(KDTree(points), rcut, output_type="ndarray")
    pairs = pairs[(pairs["v"] > 1e-8) & (pairs["v"] < rcut)]  # An atom is not its own neighbour.
    return pairs["i"], owner[pairs["j"]], points[pairs["j"]] - coord[pairs["i"]]


def _fits_in_slots(block: np.ndarray, r: np.ndarray, slots: np.ndarray) -> np.ndarray | slice:
    """Which pairs are among the nearest ``slots[block]`` of their block."""
    counts = np.bincount(block, minlength=len(slots))
    if (counts <= slots).all():
        return slice(None)
    order = np.lexsort((r, block))
    rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    return order[rank < slots[block[order]]]


def _energy_equations(frames: Frames, ntypes: int) -> list[np.ndarray]:
    """For each frame with an energy, the count of each type followed by that energy."""
    energies = frames.energy
    if energies is None and frames.atom_energy is not None:
        energies = frames.atom_energy.sum(axis=1)
    if energies is None:
        return []
    return [
        np.append(count_types(atype, ntypes), energy)
        for atype, energy in zip(frames.atype, energies, strict=True)
    ]


def _energy_bias(
    architecture: Architecture, equations: Sequence[np.ndarray], rcond: float | None
) -> np.ndarray:
    pinned = np.array([architecture.is_pinned(kind) for kind in range(architecture.ntypes)])
    bias = np.zeros(architecture.ntypes)
    bias[pinned] = [energy for energy in architecture.atom_ener if energy is not None]
    if equations and not pinned.all():
        table = np.array(equations)
        counts, energies = table[:, :-1], table[:, -1]
        bias[~pinned] = np.linalg.lstsq(counts[:, ~pinned], energies - counts @ bias, rcond)[0]
    return bias
