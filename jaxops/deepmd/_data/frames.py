"""Frames: a batch of them in memory, and the sets and systems that hold them on disk."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxops.deepmd._models.descriptor import MAX_RCUT

LABELS = ("energy", "force", "virial", "atom_energy")  # Those that a model predicts.
ALL_LABELS = (*LABELS, "atom_pref")
PARAMETERS = ("fparam", "aparam")  # Inputs of a model that are read as labels are.
PER_ATOM = ("coord", "atype", "force", "atom_energy", "atom_pref", "aparam")

_ATOMS_PER_CHUNK = 2**15  # About 2 MB of coordinates and forces.
_VACUUM_STEP = 25.0  # Å. An open axis grows in steps, so that moving atoms seldom change the cell.
# Copies are listed up to this many in all, or for each frame. The order of batches depends on both.
_MOST_LISTED, _MOST_LISTED_PER_FRAME = 2**16, 16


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
    weight: np.ndarray | None = None  # (F, 3), on the squared errors of energy, force and virial
    step: np.ndarray | None = None  # (F,) int64, the time steps that a LAMMPS dump states
    volume: np.ndarray | None = None  # (F,), of a file's own cell, whose open axes `box` lengthens
    source: str = ""  # The set that holds the frames.
    index: np.ndarray | None = None  # (F,), each frame's position in that set, or in its file

    def __len__(self) -> int:
        return len(self.coord)

    def __getitem__(self, part: slice) -> "Frames":
        """Some of the frames, which `where` goes on naming as before."""
        fields = {**vars(self), "index": np.arange(len(self)) if self.index is None else self.index}
        cut: dict[str, Any] = {key: x[part] for key, x in fields.items() if hasattr(x, "shape")}
        return replace(self, **cut)

    @property
    def natoms(self) -> int:
        """Atoms per frame, padding included."""
        return self.coord.shape[1]

    def where(self, frame: int) -> str:
        """Name a frame of this batch as the user would look for it."""
        position = f"frame {frame if self.index is None else self.index[frame]}"
        return f"{self.source}, {position}" if self.source else position


@dataclass(frozen=True, eq=False)
class FrameSet:
    """Frames that agree in their atom count, periodicity and labels, on disk until asked for."""

    name: str
    nframes: int
    natoms: int
    fields: frozenset[str]  # The arrays of `Frames` that the set has.
    load: Callable[[np.ndarray], dict[str, Any]]  # Those arrays, for some of its frames.
    numb_copy: np.ndarray | None = None
    positions: Sequence[int] = ()  # Those of its frames in a file that holds others too.
    unsupported_files: Sequence[str] = ()  # What only deepmd-kit's other models and losses read.

    @property
    def labels(self) -> frozenset[str]:
        return self.fields.intersection(ALL_LABELS)

    @property
    def copies(self) -> np.ndarray:
        """How many times each frame counts in a shuffle."""
        return np.ones(self.nframes, np.int64) if self.numb_copy is None else self.numb_copy

    def read(self, index: np.ndarray) -> Frames:
        """The frames at these positions in the set."""
        shown = np.asarray(self.positions)[index] if self.positions else index
        return Frames(source=self.name, index=shown, **self.load(index))


@dataclass(eq=False)
class System:
    """Sets of one atom count and periodicity or, from `system_groups`, all those of a file."""

    name: str
    type_map: tuple[str, ...]  # The model's, which numbers the types in every `Frames`.
    sets: tuple[FrameSet, ...]
    file: tuple[str, Hashable] | None = None  # The name and the reading of a file that was split.

    def __post_init__(self) -> None:
        self.natoms = max(own.natoms for own in self.sets)
        self.periodic = "box" in self.sets[0].fields
        self.labels = frozenset(label for own in self.sets for label in own.labels)
        self._starts = np.cumsum([0, *(own.nframes for own in self.sets)])
        self.nframes = int(self._starts[-1])
        self._chunk_size = max(1, _ATOMS_PER_CHUNK // self.natoms)

    def read(self, set_index: int, index: np.ndarray) -> Frames:
        """The frames at these positions in one set."""
        return self.sets[set_index].read(index)

    def chunks(self, limit: int | None = None) -> Iterator[Frames]:
        """The first ``limit`` frames in order, in pieces of bounded size that span no two sets."""
        return self._chunks(self._order()[:limit])

    def shuffled_chunks(
        self, random: np.random.RandomState, limit: int | None = None
    ) -> Iterator[Frames]:
        """Like `chunks`, after shuffling the frames of all sets together, with their copies."""
        order, size = self._order(), self._chunk_size
        shuffle = Shuffle(np.concatenate([own.copies for own in self.sets]), random)
        count = shuffle.length if limit is None else min(limit, shuffle.length)
        for start in range(0, count, size):
            numbers = order[shuffle.take(start, min(size, count - start))]
            by_set = self._starts.searchsorted(numbers, "right").argsort(kind="stable")
            yield from self._chunks(numbers[by_set])

    def _order(self) -> np.ndarray:
        """The frames in the user's order, as numbers that count through the sets."""
        if self.file is None:
            return np.arange(self.nframes)
        return np.concatenate([own.positions for own in self.sets]).argsort()

    def _chunks(self, numbers: np.ndarray) -> Iterator[Frames]:
        sets, size = self._starts.searchsorted(numbers, "right") - 1, self._chunk_size
        index, changes = numbers - self._starts[sets], np.flatnonzero(sets[1:] != sets[:-1]) + 1
        for first, stop in itertools.pairwise([0, *changes, len(sets)]):
            for start in range(first, stop, size):
                yield self.read(sets[first], index[start : min(start + size, stop)])


def system_groups(systems: Sequence[System]) -> list[System]:
    """Systems as the user counts them, with those of each file as one."""
    groups = []
    for _, (first, *others) in itertools.groupby(systems, lambda own: own.file or own):
        sets = (*first.sets, *(own.sets[0] for own in others))
        groups.append(replace(first, name=first.file[0], sets=sets) if first.file else first)
    return groups


class Shuffle:
    """A permutation of all frames' copies or, if they are too many to list, independent draws."""

    def __init__(self, copies: np.ndarray, random: np.random.Generator | np.random.RandomState):
        self.length, self._order = int(copies.sum()), None
        if self.length <= max(_MOST_LISTED, _MOST_LISTED_PER_FRAME * len(copies)):
            self._order = random.permutation(np.repeat(np.arange(len(copies)), copies))
        else:
            self._ends, self._seed = np.cumsum(copies), int.from_bytes(random.bytes(16))

    def take(self, first: int, count: int) -> np.ndarray:
        """The frames at up to ``count`` places from ``first`` on. Every call gives the same."""
        if self._order is not None:
            return self._order[first : first + count]
        random = np.random.default_rng([self._seed, first])
        draws = random.integers(self.length, size=min(count, self.length - first))
        return np.searchsorted(self._ends, draws, side="right")


def merged(parts: Sequence[Frames]) -> Frames:
    """Single frames of any sets as one batch, padded to the largest and named after the first."""
    natoms, arrays = max(part.natoms for part in parts), {}
    for name in (*PER_ATOM, "box", "energy", "virial", "fparam", "weight", "index"):
        own = [getattr(part, name) for part in parts]
        if (example := next((x for x in own if x is not None), None)) is None:
            continue
        shape = (natoms, *example.shape[2:]) if name in PER_ATOM else example.shape[1:]
        whole = np.full((len(parts), *shape), -1 if name == "atype" else 0, example.dtype)
        for row, values in enumerate(own):
            if values is not None:
                whole[row : row + 1][tuple(map(slice, values.shape))] = values
            elif name == "box":
                whole[row] = _across_vacuum(np.eye(3), parts[row].coord[0])
            else:
                whole[row] = 1 if name == "weight" else np.nan
        arrays[name] = whole
    return Frames(source=parts[0].source, **arrays)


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
