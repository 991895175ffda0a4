"""Frames of any sizes as one flat array of atoms, checked and wrapped into their cells."""

import copy
import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from jaxops._neighbors.atoms import Atoms
from jaxops._neighbors.checks import BadGeometry, check_coordinates, checked_lattice
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._errors import InputError

# Above float32 rounding, which is all that parts an atom from its copy on the opposite face.
COINCIDENT = 1e-4
MAX_LENGTH = 1e9


class Geometry:
    """The atoms of some `Frames`, numbered through all of them, in float64."""

    def __init__(self, parts: Sequence[Frames], cutoff: float) -> None:
        self._cutoff = cutoff
        self._frames = [(part, row) for part in parts for row in range(len(part))]
        sizes = [part.natoms for part, _ in self._frames]
        self.frame_start = np.cumsum([0, *sizes])
        self.atype = np.concatenate([part.atype.ravel() for part in parts], dtype=np.int32)
        for part in parts:
            try:
                check_coordinates(part.coord, part.atype >= 0, MAX_LENGTH)
            except BadGeometry as fault:
                raise InputError(f"{part.where(fault.frame)}{fault}") from None
        coord = np.concatenate([part.coord.reshape(-1, 3) for part in parts], dtype=np.float64)
        real, frame = self.atype >= 0, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        self._coord = coord = np.where(real[:, None], coord, 0)

        periodic = np.array([part.box is not None for part, _ in self._frames])
        basis, self._transform, inverse = np.tile(np.eye(3), (3, len(sizes), 1, 1))
        spacing = np.ones((len(sizes), 3))
        if boxes := [part.box for part in parts if part.box is not None]:
            try:
                lattice = checked_lattice(np.concatenate(boxes), cutoff, MAX_LENGTH)
            except BadGeometry as fault:
                where = self.where(int(np.flatnonzero(periodic)[fault.frame]))
                raise InputError(f"{where}{fault}") from None
            wholes = basis, self._transform, inverse, spacing
            for whole, values in zip(wholes, lattice, strict=False):
                whole[periodic] = values
        counts = np.bincount(frame[real], minlength=len(sizes))
        self.density = np.where(periodic, counts * np.abs(np.linalg.det(inverse)), 0)
        for crowded in np.flatnonzero(self.density * sphere(cutoff) > MAX_NEIGHBORS)[:1]:
            part, row = self._frames[crowded]
            cell = np.asarray(part.box)[row].tolist()
            self._refuse_crowd(f"{part.where(row)}: the cell {cell} is too small for its atoms")

        fraction = np.einsum("ni,nij->nj", coord, inverse[frame])
        # A frame without a cell is moved to the origin, where float32 keeps the most precision.
        middle = np.add.reduceat(coord, self.frame_start[:-1]) / np.maximum(counts, 1)[:, None]
        self._wraps = (
            np.round(np.where(periodic[frame, None], fraction, middle[frame])) * real[:, None]
        )
        position = coord - np.einsum("ni,nij->nj", self._wraps, basis[frame])
        frame = np.where(real, frame, np.int32(-1))
        self.atoms = Atoms(position, fraction - self._wraps, frame, basis, spacing, periodic)

    def __len__(self) -> int:
        return len(self._frames)

    def where(self, frame: int) -> str:
        part, row = self._frames[frame]
        return part.where(row)

    def moved(self, frames: Frames) -> "tuple[Geometry, float, float] | None":
        """This one frame's atoms in their new places, wrapped as before; None for other atoms.

        A pair that was r apart is now at least ``stretch * r - shortening`` apart. These two
        numbers follow the geometry.
        """
        old = self.atoms
        is_alike = len(self) == 1 and (frames.box is not None) == old.periodic[0]
        if not (is_alike and np.array_equal(frames.atype, self.atype[None])):
            return None
        basis = old.basis if frames.box is None else self._transform @ frames.box
        if not (np.abs(basis).max() < MAX_LENGTH and np.abs(frames.coord).max() < MAX_LENGTH):
            return None
        new, deformation = copy.copy(self), np.linalg.solve(old.basis[0], basis[0])
        position = frames.coord[0] - self._wraps @ basis[0]
        new.atoms = old._replace(position=position, basis=basis)
        farthest = np.linalg.norm(position - old.position @ deformation, axis=1).max()
        return new, float(np.linalg.norm(deformation, -2)), 2 * float(farthest)

    def refuse_coincident(self, atom: int, other: int, distance: float) -> NoReturn:
        frame = self.atoms.frame[atom]
        first, second = sorted(np.array([atom, other]) - self.frame_start[frame])
        apart = math.dist(*self._coord[[atom, other]])
        image = " through the periodic boundary" if apart > 2 * COINCIDENT or atom == other else ""
        raise InputError(
            f"{self.where(frame)}: atoms {first} and {second} coincide{image} "
            f"(they are {distance:.1g} Å apart, and the limit is {COINCIDENT:g})"
        )

    def refuse_crowded(self, atom: int) -> NoReturn:
        frame = self.atoms.frame[atom]
        self._refuse_crowd(f"{self.where(frame)}, atom {atom - self.frame_start[frame]}")

    def _refuse_crowd(self, where: str) -> NoReturn:
        raise InputError(
            f"{where}: more than the limit of {MAX_NEIGHBORS} neighbours lie within "
            f"{self._cutoff:g} Å. Is rcut as meant, and are the lengths in Å?"
        )


def sphere(radius: float) -> float:
    return 4 / 3 * math.pi * radius**3
