"""Files of frames of any size, parsed once and sorted into sets of equal shape."""

import logging
import math
import tempfile
import warnings
from array import array
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase.data import chemical_symbols
from tqdm import tqdm

from jaxops.deepmd._config import LabelKeys
from jaxops.deepmd._data.ase_files import NUMBERED_TYPES, read_atoms
from jaxops.deepmd._data.ase_labels import LabelFinder
from jaxops.deepmd._data.atom_types import type_by_name
from jaxops.deepmd._data.frames import ALL_LABELS, Frames
from jaxops.deepmd._errors import InputError

_log = logging.getLogger(__name__)

_HOW_TO_NAME_KEYS = "label_keys in the input's data section, or with --label-keys for a test"

# The name and the shape of each array of a frame, in the order in which they are stored.
_Layout = tuple[tuple[str, tuple[int, ...]], ...]


class ScratchFile:
    """Numbers in a nameless temporary file, so that parsed frames need not fit in memory."""

    values: np.ndarray  # Once the file is finished.

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._count = 0

    def append(self, values: np.ndarray) -> int:
        """Store float64 values, and return the position of the first."""
        try:
            values.tofile(self._file)
        except OSError as error:
            raise InputError(
                f"cannot keep the parsed frames in {tempfile.gettempdir()} ({error}); "
                "TMPDIR names another folder"
            ) from None
        self._count += len(values)
        return self._count - len(values)

    def finish(self) -> None:
        """Map what was stored. The system frees the file when the map goes."""
        with self._file:
            if self._count:
                self.values = np.asarray(np.memmap(self._file, np.float64, "r", 0, (self._count,)))


@dataclass
class _Records:
    positions: array = field(default_factory=lambda: array("q"))  # In the user's file.
    starts: array = field(default_factory=lambda: array("q"))  # In the scratch file.


class TrajectorySet:
    """The frames of a file that agree in their atom count, periodicity and labels."""

    mixed = True  # Each frame has its own types.
    unsupported_files: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        layout: _Layout,
        records: _Records,
        scratch: ScratchFile,
        model_types: dict[int, int],
    ) -> None:
        self.name, self._shapes, self._scratch = name, dict(layout), scratch
        self.positions, self._starts = np.array(records.positions), records.starts
        self.nframes, self.natoms = len(self.positions), self._shapes["atype"][0]
        self.periodic = "box" in self._shapes
        self.labels = frozenset(self._shapes).intersection(ALL_LABELS)
        self._species, self._types = np.array(sorted(model_types.items()), np.int32).T

    @property
    def copies(self) -> np.ndarray:
        """How many times each frame counts in a shuffle."""
        return np.ones(self.nframes, np.int64)

    def read(self, index: np.ndarray, types: object = None) -> Frames:
        """These frames of the set. Their `Frames.index` is their position in the file."""
        arrays: dict[str, Any] = {}
        starts = [self._starts[frame] for frame in index]
        for name, shape in self._shapes.items():
            size = math.prod(shape)
            rows = [self._scratch.values[start : start + size] for start in starts]
            arrays[name] = np.array(rows).reshape(-1, *shape)
            starts = [start + size for start in starts]
        arrays["atype"] = self._types[np.searchsorted(self._species, arrays["atype"])]
        return Frames(source=self.name, index=self.positions[index], **arrays)


class Trajectory:
    """A parsed file. A species is an atomic number, or a dump's type number negated."""

    def __init__(self, path: Path, finder: LabelFinder, scratch: ScratchFile) -> None:
        self.name, self.finder, self._scratch = str(path), finder, scratch
        self._records: dict[_Layout, _Records] = defaultdict(_Records)
        self.species: dict[int, tuple[int, int]] = {}  # With the frame and atom that is the first.
        self.nframes = self.open_frames = 0
        bar: dict[str, Any] = {"unit": "frame", "delay": 2, "leave": False, "disable": None}
        with tqdm(read_atoms(path), f"reading {path.name}", **bar) as frames:
            for atoms in frames:
                try:
                    self._add(atoms)
                except InputError as error:
                    raise InputError(f"{path}, frame {self.nframes}: {error}") from None

    def sets(self, type_map: tuple[str, ...]) -> list[TrajectorySet]:
        """In the order of their first frames, with types numbered by ``type_map``."""
        types = {species: self._model_type(species, type_map) for species in self.species}
        shapes = [dict(layout) for layout in self._records]
        fields = {name for own in shapes for name in own}
        return [
            TrajectorySet(self._set_name(dict(layout), fields), layout, own, self._scratch, types)
            for layout, own in self._records.items()
        ]

    def _add(self, atoms: Any) -> None:
        if not len(atoms):
            raise InputError("it has no atoms")
        is_numbered = atoms.info.get(NUMBERED_TYPES)
        if is_numbered and atoms.numbers.min() < 1:
            raise InputError(f"it has type {atoms.numbers.min()}, but LAMMPS counts types from 1")
        species = -atoms.numbers if is_numbered else atoms.numbers
        for new in sorted(set(species.tolist()) - self.species.keys()):
            self.species[new] = self.nframes, int(np.argmax(species == new))
        arrays = {"atype": species, **self.finder.arrays(atoms)}
        records = self._records[tuple((name, values.shape) for name, values in arrays.items())]
        records.positions.append(self.nframes)
        records.starts.append(self._scratch.append(np.concatenate([*arrays.values()], axis=None)))
        self.nframes += 1
        self.open_frames += "box" not in arrays

    def _set_name(self, shapes: dict[str, tuple[int, ...]], fields: set[str]) -> str:
        if len(self._records) == 1:
            return self.name
        natoms = shapes["atype"][0]
        lacks = [f", no {'cell' if n == 'box' else n}" for n in sorted(fields - shapes.keys())]
        return f"{self.name} ({natoms} atom{'s' * (natoms > 1)}{''.join(lacks)})"

    def _model_type(self, species: int, type_map: tuple[str, ...]) -> int:
        where = "{}, frame {}: atom {}".format(self.name, *self.species[species])
        if species < 0:
            if -species > len(type_map):
                raise InputError(
                    f"{where} has type {-species}, but the model's types are {list(type_map)}, "
                    "which a dump without an element column numbers from 1"
                )
            return -species - 1
        symbol = element_name(species)
        if (found := type_by_name(symbol, (symbol,), type_map)) < 0:
            raise InputError(
                f"{where} is {symbol}, which is not in the model's type_map {list(type_map)}"
            )
        return found


class TrajectoryReader:
    """Parses any number of files into one scratch file. Their sets can be read after `close`."""

    def __init__(self, labels: Collection[str], label_keys: LabelKeys) -> None:
        self._labels, self._label_keys = labels, label_keys
        self._scratch = ScratchFile()
        self._files: list[Trajectory] = []

    def read(self, path: Path) -> Trajectory:
        finder = LabelFinder(self._labels, self._label_keys)
        self._files.append(Trajectory(path, finder, self._scratch))
        return self._files[-1]

    def close(self) -> None:
        self._scratch.finish()

    def completed_type_map(self, names: tuple[str, ...], ntypes: int | None) -> tuple[str, ...]:
        """``names``, and then the files' other elements by atomic number."""
        species = sorted({species for file in self._files for species in file.species})
        known = {name.lower() for name in names}
        elements = [element_name(number) for number in species if number >= 0]
        names += tuple(symbol for symbol in elements if symbol.lower() not in known)
        return names or tuple(f"Type_{index}" for index in range(ntypes or -species[0]))

    def report(self) -> None:
        """Say which keys gave the labels, and refuse files whose labels are under other keys."""
        used = dict.fromkeys(pair for file in self._files for pair in file.finder.used_keys)
        met = {key.lower() for file in self._files for key in file.finder.found_keys}
        for quantity, keys in self._label_keys:
            is_wanted = ("virial" if quantity == "stress" else quantity) in self._labels
            if is_wanted and met.isdisjoint(key.lower() for key in keys):
                raise InputError(
                    f"the {quantity} is to be under {' or '.join(keys)}, but no frame has that "
                    f"key; {_keys_of(self._files[0])}"
                )
        self._report_missing_labels()
        others = f" and {len(self._files) - 1} more" * (len(self._files) > 1)
        nframes = sum(file.nframes for file in self._files)
        facts = [f"{nframes} frame{'s' * (nframes > 1)}"]
        if count := sum(file.open_frames for file in self._files):
            facts.append(f"{count} of them not periodic")
        facts += [f"{quantity} from {key}" for quantity, key in used]
        _log.info("%s%s: %s", self._files[0].name, others, ", ".join(facts))

    def _report_missing_labels(self) -> None:
        doubts = []
        for file in self._files:
            lookalikes, is_unlabelled = file.finder.lookalikes(), not file.finder.used_keys
            if lookalikes or (file.finder.missing_labels() and is_unlabelled):
                missing = " or ".join(lookalikes) or "labels"
                doubts.append(
                    f"{_keys_of(file)}, and so no {missing}. Name other keys than ASE's with "
                    f"{_HOW_TO_NAME_KEYS}"
                )
                if lookalikes and is_unlabelled:
                    raise InputError(doubts[-1])
        if doubts:
            others = f" (and likewise {len(doubts) - 1} more)" * (len(doubts) > 1)
            warnings.warn(doubts[0] + others, stacklevel=1)


def element_name(atomic_number: int) -> str:
    is_known = atomic_number < len(chemical_symbols)
    return chemical_symbols[atomic_number] if is_known else f"element {atomic_number}"


def _keys_of(file: Trajectory) -> str:
    keys = list(file.finder.found_keys)
    listed = ", ".join(key[:40] for key in keys[:40]) + ", ..." * (len(keys) > 40)
    return f"{file.name} has " + (f"the keys {listed}" if keys else "only elements and positions")
