"""A batch of frames in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxops.deepmd._config import MAX_RCUT

LABELS = ("energy", "force", "virial", "atom_energy")  # Those that a model predicts.
ALL_LABELS = (*LABELS, "atom_pref")
PARAMETERS = ("fparam", "aparam")  # Inputs of a model that are read as labels are.

# An open axis grows in steps of this many Å, so that moving atoms seldom change the cell.
_VACUUM_STEP = 25.0


@dataclass(frozen=True, eq=False)
class Frames:
    """F frames of N atoms from one set, in float64, with the atoms in the order of the files.

    A missing label is None, or NaN where `merged` frames differ. Padding atoms have type -1 and
    zero coordinates and labels.
    """

    coord: np.ndarray  # (F, N, 3)
    atype: np.ndarray  # (F, N) int32, numbered as in the model
    box: np.ndarray | None = None  # (F, 3, 3), a lattice vector in each row
    energy: np.ndarray | None = None  # (F,)
    force: np.ndarray | None = None  # (F, N, 3)
    virial: np.ndarray | None = None  # (F, 3, 3)
    atom_energy: np.ndarray | None = None  # (F, N)
    atom_pref: np.ndarray | None = None  # (F, N), the weight of each atom's force error
    fparam: np.ndarray | None = None  # (F, P)
    aparam: np.ndarray | None = None  # (F, N, Q)
    # (F, 3), the factors on a frame's squared errors of energy, force and virial; None for all 1.
    weight: np.ndarray | None = None
    step: np.ndarray | None = None  # (F,) int64, the time steps that a LAMMPS dump states
    source: str = ""  # The set that holds the frames.
    index: np.ndarray | None = None  # (F,), each frame's position in that set, or in ASE's file

    def __len__(self) -> int:
        return len(self.coord)

    def __getitem__(self, part: slice) -> "Frames":
        """Some of the frames, which `where` goes on naming as before."""
        index = np.arange(len(self)) if self.index is None else self.index
        fields: dict[str, Any] = {**vars(self), "index": index}
        arrays = {name: x[part] for name, x in fields.items() if isinstance(x, np.ndarray)}
        fields.update(arrays)
        return Frames(**fields)

    @property
    def natoms(self) -> int:
        """Atoms per frame, padding included."""
        return self.coord.shape[1]

    def where(self, frame: int) -> str:
        """Name a frame of this batch as the user would look for it."""
        position = f"frame {frame if self.index is None else self.index[frame]}"
        return f"{self.source}, {position}" if self.source else position


def merged(parts: Sequence[Frames]) -> Frames:
    """Single frames of any sets as one batch, padded to the largest and named after the first."""
    if any(part.box is not None for part in parts):
        parts = [_in_vacuum(part) if part.box is None else part for part in parts]
    natoms, arrays = max(part.natoms for part in parts), {}
    for name in ("coord", "atype", "box", "index", "weight", *ALL_LABELS, *PARAMETERS):
        own = [getattr(part, name) for part in parts]
        if (example := next((x for x in own if x is not None), None)) is None:
            continue
        is_per_atom = name not in ("box", "index", "energy", "virial", "fparam", "weight")
        shape = (natoms, *example.shape[2:]) if is_per_atom else example.shape[1:]
        whole = np.full((len(parts), *shape), -1 if name == "atype" else 0, example.dtype)
        for row, values in enumerate(own):
            if values is None:
                whole[row] = 1 if name == "weight" else np.nan
            else:
                whole[row : row + 1][tuple(map(slice, values.shape))] = values
        arrays[name] = whole
    return Frames(source=parts[0].source, **arrays)


def _in_vacuum(frame: Frames) -> Frames:
    return replace(frame, box=_across_vacuum(np.eye(3), frame.coord[0])[None])


def cell_with_open_axes(cell: ArrayLike, pbc: ArrayLike, coord: np.ndarray) -> np.ndarray | None:
    """A periodic cell in which one frame has the same neighbours, or None if no axis is periodic.

    Each open or missing axis becomes a normal of the others, so long that no cutoff reaches
    across. The volume changes with it, so a stress needs that of the given cell.

    >>> cell_with_open_axes(np.diag([3, 4, 0]), [True, True, False], np.zeros((1, 3))).diagonal()
    array([  3.,   4., 125.])
    """
    box = np.array(cell, np.float64)
    periodic = np.asarray(pbc, bool) & box.any(axis=1)
    if not periodic.any():
        return None
    if not periodic.all():
        normals = np.linalg.qr(box[periodic].T, mode="complete").Q.T[periodic.sum() :]
        box[~periodic] = _across_vacuum(normals, coord)
        box[periodic.argmin()] *= np.copysign(1, np.linalg.det(box))
    return box


def _across_vacuum(directions: np.ndarray, coord: np.ndarray) -> np.ndarray:
    """Unit vectors, lengthened to the atoms' extent along each and more than any cutoff."""
    extent = np.ptp(coord @ directions.T, axis=0) if len(coord) else np.zeros(len(directions))
    return directions * (MAX_RCUT + _VACUUM_STEP * (extent // _VACUUM_STEP + 1))[:, None]
