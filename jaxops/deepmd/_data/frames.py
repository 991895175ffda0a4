"""A batch of frames in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

LABELS = ("energy", "force", "virial", "atom_energy")  # Those that a model predicts.
ALL_LABELS = (*LABELS, "atom_pref")


@dataclass(frozen=True, eq=False)
class Frames:
    """F frames of N atoms from one set, in float64, with the atoms in the order of the files.

    A missing label is None. Padding atoms have type -1 and zero coordinates and labels.
    """

    coord: np.ndarray  # (F, N, 3)
    atype: np.ndarray  # (F, N) int32, numbered as in the model
    box: np.ndarray | None = None  # (F, 3, 3), a lattice vector in each row
    energy: np.ndarray | None = None  # (F,)
    force: np.ndarray | None = None  # (F, N, 3)
    virial: np.ndarray | None = None  # (F, 3, 3)
    atom_energy: np.ndarray | None = None  # (F, N)
    atom_pref: np.ndarray | None = None  # (F, N), the weight of each atom's force error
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
