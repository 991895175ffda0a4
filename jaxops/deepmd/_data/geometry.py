"""Checks and neighbour statistics of frames on the host, in time linear in the atoms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxops._neighbors import lattice
from jaxops._neighbors.slots import MAX_SLOTS
from jaxops.deepmd._data.frames import Frames, name_atoms
from jaxops.deepmd._errors import InputError

# Above float32 rounding, which is all that parts an atom from its copy on the opposite face.
COINCIDENT = 1e-4
MAX_LENGTH = 1e9

_POINTS_PER_TREE = 2**18
_PROBED_ATOMS = 64


@dataclass(frozen=True)
class Survey:
    """Extremes over some frames. ``a | b`` covers the frames of both."""

    max_neighbors: tuple[int, ...]  # Of each type, within the cutoff of one atom.
    max_type_counts: tuple[int, ...]  # Atoms of each type in one frame.
    min_distance: float = math.inf  # Infinite if no pair is within the cutoff.

    @classmethod
    def empty(cls, ntypes: int) -> "Survey":
        """The survey of no frames."""
        return cls((0,) * ntypes, (0,) * ntypes)

    def __or__(self, other: "Survey") -> "Survey":
        return Survey(
            tuple(map(max, self.max_neighbors, other.max_neighbors)),
            tuple(map(max, self.max_type_counts, other.max_type_counts)),
            min(self.min_distance, other.min_distance),
        )


def survey_frames(frames: Frames, rcut: float, ntypes: int) -> Survey:
    """Count neighbours, after `check_frames`. Coincident atoms are an `InputError`."""
    if (frames.atype >= ntypes).any():
        frame, atom = np.argwhere(frames.atype >= ntypes)[0]
        raise InputError(
            f"{frames.where(frame)}: atom {atom} has type {frames.atype[frame, atom]}, "
            f"but the types are numbered from 0 to {ntypes - 1}"
        )
    cells = _checked_cells(frames, rcut)
    copies = 1 if cells is None else (1 + 2 * rcut / cells[1]).prod(axis=1).max(initial=1)
    step = max(1, int(_POINTS_PER_TREE / (copies * max(1, frames.natoms))))
    total = Survey.empty(ntypes)
    for start in range(0, len(frames), step):
        part = slice(start, start + step)
        frame, atom = np.nonzero(frames.atype[part] >= 0)
        if len(atom):
            cloud = _Cloud(frames, frame + start, atom, cells, rcut)
            total |= cloud.survey(ntypes)
    return total


def check_frames(frames: Frames, rcut: float) -> None:
    """Refuse coordinates that are not finite, and cells that are singular or past a limit."""
    _checked_cells(frames, rcut)


def _checked_cells(frames: Frames, rcut: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The dual vectors and face spacings of the cells, with their shear undone."""
    real = frames.atype >= 0
    wrong = real & ~(np.abs(frames.coord) <= MAX_LENGTH).all(axis=-1)
    if wrong.any():
        frame, atom = np.argwhere(wrong)[0]
        raise InputError(
            f"{frames.where(frame)}, {name_atoms(np.flatnonzero(wrong[frame]))}: the coordinates "
            f"{frames.coord[frame, atom].tolist()} must be finite and within {MAX_LENGTH:g} Å"
        )
    if frames.box is None:
        return None
    box = np.asarray(frames.box, np.float64)

    def require(fine: np.ndarray | np.bool, fault: str) -> None:
        if not fine.all():
            frame = int(fine.argmin())
            raise InputError(f"{frames.where(frame)}: the cell {box[frame].tolist()} {fault}")

    bounded = (np.abs(box) <= MAX_LENGTH).all(axis=(1, 2))
    require(bounded, f"must be finite and within {MAX_LENGTH:g} Å")
    with np.errstate(all="ignore"):
        require(
            lattice.is_regular(np, box),
            "is singular: it has no volume. For open boundaries give no cell, "
            "or in data an empty file named nopbc",
        )
        dual, spacing = lattice.reduce_boxes_on_host(box)
        require(
            lattice.images_per_axis(np, spacing, rcut).prod(axis=1) <= lattice.MAX_IMAGES,
            f"is too thin: the cutoff of {rcut:g} Å would need more than the limit of "
            f"{lattice.MAX_IMAGES} periodic images",
        )
    per_sphere = real.sum(axis=1) * np.abs(np.linalg.det(dual)) * (4 / 3 * np.pi * rcut**3)
    require(per_sphere <= MAX_SLOTS, f"is too small for its atoms: {_crowded(rcut)}")
    return dual, spacing


def _crowded(rcut: float) -> str:
    return (
        f"more than the limit of {MAX_SLOTS} neighbours lie within {rcut:g} Å. "
        "Is rcut as meant, and are the lengths in Å?"
    )


class _Cloud:
    """The real atoms of some frames and their images, as points for one k-d tree.

    A fourth coordinate sets the frames apart, so that small ones cost no Python loop.
    """

    def __init__(
        self,
        frames: Frames,
        frame: np.ndarray,
        atom: np.ndarray,
        cells: tuple[np.ndarray, np.ndarray] | None,
        rcut: float,
    ) -> None:
        self._frames, self._frame, self._atom, self._rcut = frames, frame, atom, rcut
        centres = points = np.asarray(frames.coord[frame, atom], np.float64)
        self._owner = np.arange(len(atom))  # For each point, the centre of which it is an image.
        if cells is not None:
            first = frame[0]
            dual, spacing = (array[first : frame[-1] + 1] for array in cells)
            centres, points, self._owner = with_images(centres, frame - first, dual, rcut / spacing)
        level = (frame - frame[0]) * (np.ptp(points) + 2 * rcut)
        self._centres = np.column_stack([centres, level])
        self._points = np.column_stack([points, level[self._owner]])

    def survey(self, ntypes: int) -> Survey:
        everything = _tree(self._points)
        # A heap of atoms makes searches quadratic, and a few probes find one at once.
        probes = np.arange(0, len(self._atom), -(-len(self._atom) // _PROBED_ATOMS))
        self._nearest(everything, probes)
        crowd = self._count(everything, self._centres[probes]) - 1
        if crowd.max() > MAX_SLOTS:
            centre = probes[crowd.argmax()]
            where = f"{self._frames.where(self._frame[centre])}, atom {self._atom[centre]}"
            raise InputError(f"{where}: {_crowded(self._rcut)}")
        min_distance = self._nearest(everything, np.arange(len(self._atom)))

        types = self._frames.atype[self._frame, self._atom]
        point_types = types[self._owner]
        neighbors, atoms = [0] * ntypes, [0] * ntypes
        for kind in np.unique(types):
            is_kind = types == kind
            tree = _tree(self._points[point_types == kind])
            neighbors[kind] = int((self._count(tree, self._centres) - is_kind).max())
            atoms[kind] = int(np.bincount(self._frame[is_kind]).max())
        return Survey(tuple(neighbors), tuple(atoms), min_distance)

    def _count(self, tree: Any, centres: np.ndarray) -> np.ndarray:
        strictly_within = np.nextafter(self._rcut, 0)
        workers = -1 if len(centres) > 4096 else 1
        return tree.query_ball_point(centres, strictly_within, return_length=True, workers=workers)

    def _nearest(self, tree: Any, centres: np.ndarray) -> float:
        """The smallest distance from one of these centres to any other point."""
        distance, point = tree.query(self._centres[centres], k=2, distance_upper_bound=self._rcut)
        clashes = np.flatnonzero(distance[:, 1] < COINCIDENT)
        if len(clashes):
            row = clashes[0]
            one, other = sorted(self._atom[self._owner[point[row]]])
            frame = self._frame[centres[row]]
            apart = math.dist(*self._frames.coord[frame, [one, other]])
            image = " through the periodic boundary" if apart > 2 * COINCIDENT else ""
            raise InputError(
                f"{self._frames.where(frame)}: atoms {one} and {other} coincide{image} "
                f"(they are {distance[row, 1]:.1g} Å apart, and the limit is {COINCIDENT:g})"
            )
        return float(distance[:, 1].min())


def _tree(points: np.ndarray) -> Any:
    from scipy.spatial import KDTree  # Slow to import, and inference seldom comes here.

    return KDTree(points, leafsize=32, balanced_tree=False)


def with_images(
    coord: np.ndarray, cell: np.ndarray, dual: np.ndarray, margin: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Wrapped atoms; these and their images within ``margin`` cells; the atom behind each."""
    basis = np.linalg.inv(dual).swapaxes(1, 2)
    fraction = np.einsum("nij,nj->ni", dual[cell], coord)
    wraps = np.floor(fraction)
    fraction -= wraps
    points = wrapped = coord - np.einsum("ni,nij->nj", wraps, basis[cell])
    owner = np.arange(len(coord))
    for axis in range(3):
        along, reach = fraction[owner, axis], margin[cell[owner], axis] + 1e-9
        lowest = np.ceil(-reach - along).astype(int)
        copies = np.floor(1 + reach - along).astype(int) - lowest + 1
        shift = np.arange(copies.sum()) + np.repeat(lowest - (np.cumsum(copies) - copies), copies)
        owner = np.repeat(owner, copies)
        points = np.repeat(points, copies, axis=0) + shift[:, None] * basis[cell[owner], axis]
    return wrapped, points, owner
