"""Systems: finding them, and reading their frames."""

import contextlib
import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxops.deepmd._config import LabelKeys
from jaxops.deepmd._data.atom_types import StoredTypes, TypeTranslation, common_type_map
from jaxops.deepmd._data.folders import Folder, holds, is_ase_file, split_location, system_folders
from jaxops.deepmd._data.frame_set import FrameSet
from jaxops.deepmd._data.frames import LABELS, Frames
from jaxops.deepmd._data.shuffle import Shuffle
from jaxops.deepmd._errors import InputError

if TYPE_CHECKING:
    from jaxops.deepmd._data.trajectory import Trajectory, TrajectoryReader, TrajectorySet

_log = logging.getLogger(__name__)

Location = str | os.PathLike[str]

_ATOMS_PER_CHUNK = 2**15


@dataclass(frozen=True, eq=False)
class System:
    """Frames with one atom count. They stay on disk until they are asked for."""

    name: str
    natoms: int
    periodic: bool
    type_map: tuple[str, ...]  # The model's, which numbers the types in every `Frames`.
    sets: "tuple[FrameSet | TrajectorySet, ...]"
    types: np.ndarray | TypeTranslation | None  # An array only if all frames have the same.
    file: "Trajectory | None" = None  # The file that ASE read, which other systems may share.

    @property
    def nframes(self) -> int:
        """Frames in all sets."""
        return sum(frame_set.nframes for frame_set in self.sets)

    @property
    def labels(self) -> frozenset[str]:
        """The labels that at least one set has."""
        return frozenset(label for frame_set in self.sets for label in frame_set.labels)

    @property
    def chunk_size(self) -> int:
        """How many frames are read at once in a pass over the data."""
        return max(1, _ATOMS_PER_CHUNK // self.natoms)

    def read(self, set_index: int, index: np.ndarray) -> Frames:
        """The frames at these positions in one set."""
        return self.sets[set_index].read(index, self.types)

    def chunks(self, limit: int | None = None) -> Iterator[Frames]:
        """The first ``limit`` frames in order, in pieces of bounded size that span no two sets."""
        size = self.chunk_size
        left = self.nframes if limit is None else limit
        for set_index, frame_set in enumerate(self.sets):
            count = min(frame_set.nframes, left)
            left -= count
            for start in range(0, count, size):
                yield self.read(set_index, np.arange(start, min(start + size, count)))

    def shuffled_chunks(
        self, random: np.random.RandomState, limit: int | None = None
    ) -> Iterator[Frames]:
        """Like `chunks`, after shuffling the frames of all sets together, with their copies."""
        size = self.chunk_size
        shuffle = Shuffle(np.concatenate([frame_set.copies for frame_set in self.sets]), random)
        count = shuffle.length if limit is None else min(limit, shuffle.length)
        set_starts = np.cumsum([0, *(frame_set.nframes for frame_set in self.sets)])
        for start in range(0, count, size):
            index = shuffle.take(start, min(size, count - start))
            sets = np.searchsorted(set_starts, index, side="right") - 1
            for set_index in np.unique(sets):
                yield self.read(set_index, index[sets == set_index] - set_starts[set_index])


class _StoredSystem(NamedTuple):
    """A system in one of deepmd-kit's formats, before the model's types are known."""

    types: StoredTypes
    periodic: bool
    sets: tuple[FrameSet, ...]


def find_systems(
    paths: Location | Sequence[Location],
    type_map: Sequence[str] | None = None,
    *,
    ntypes: int | None = None,
    set_prefix: str = "set",
    labels: Collection[str] = LABELS,
    label_keys: LabelKeys = (),
) -> list[System]:
    """Every system at or under each path, with shapes checked and types numbered by ``type_map``.

    Without a ``type_map`` the data's own is used, and data without names gets ``Type_0``, ...
    for ``ntypes`` types. Only the files of ``labels`` are opened.

    A file that ASE reads gives a system for each atom count, periodicity and choice of labels among
    its frames, and ``label_keys`` says where it keeps its labels.
    """
    found: list[_StoredSystem | Trajectory] = []
    listings: dict[Hashable, list[str]] = defaultdict(list)
    reader = None
    with contextlib.ExitStack() as stack:
        for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
            location = os.fspath(given)
            path, group = split_location(location)
            if not group and is_ase_file(path):
                reader = reader or stack.enter_context(_trajectory_reader(labels, label_keys))
                found.append(reader.read(path))
                listings[path.resolve()].append(str(path))
                continue
            before = len(found)
            for folder in system_folders(location):
                found.append(_open(folder, set_prefix, labels))
                listings[folder.identity].append(folder.name)
            if len(found) == before:
                raise InputError(
                    f"{location}: no system found; nothing in it holds a type.raw. Extended XYZ "
                    "and ASE's other files are not searched for, so name each"
                )
    stored = [own.types for own in found if isinstance(own, _StoredSystem)]
    names = tuple(type_map or (common_type_map(stored, ntypes) if stored else ()))
    if reader:
        reader.report()
        # Folders without names leave no way to match their types with the files' elements.
        if not type_map and (not stored or any(own.names for own in stored)):
            names = reader.completed_type_map(names, ntypes)
    systems = [system for own in found for system in _systems(own, names)]
    if unnamed := [own.system for own in stored if own.names is None]:
        others = f" and {len(unnamed) - 1} more" * (len(unnamed) > 1)
        numbering = ", ".join(f"{index}={name}" for index, name in enumerate(names))
        _log.info("no type_map.raw in %s%s; taking %s", unnamed[0], others, numbering)
    _warn_about_repeats(listings.values())
    return systems


def _trajectory_reader(
    labels: Collection[str], label_keys: LabelKeys
) -> "contextlib.closing[TrajectoryReader]":
    from jaxops.deepmd._data.trajectory import TrajectoryReader  # ASE is slow to import.

    return contextlib.closing(TrajectoryReader(labels, label_keys))


def warn_about_unsupported_files(systems: Sequence[System]) -> None:
    """One warning for all the files that only deepmd-kit's other models and losses read."""
    sets = {own.name: own for system in systems for own in system.sets if own.unsupported_files}
    if sets:
        files = sorted({file for own in sets.values() for file in own.unsupported_files})
        others = f" and {len(sets) - 1} more" * (len(sets) > 1)
        warnings.warn(
            f"passing over {', '.join(files)} in {next(iter(sets))}{others}: "
            "neither this model nor its loss uses such data",
            stacklevel=1,
        )


def _warn_about_repeats(listings: Iterable[list[str]]) -> None:
    """Each of ``listings`` holds the names under which one system was found."""
    if repeated := [names for names in listings if len(names) > 1]:
        others = f" (and likewise {len(repeated) - 1} more)" * (len(repeated) > 1)
        warnings.warn(
            f"{' = '.join(dict.fromkeys(repeated[0]))} is listed {len(repeated[0])} times, "
            f"so it counts that often{others}",
            stacklevel=1,
        )


def _open(folder: Folder, set_prefix: str, labels: Collection[str]) -> _StoredSystem:
    stored = StoredTypes.read(folder)
    periodic = not holds(folder, "nopbc")
    layout = (len(stored.indices), periodic, labels)
    # Text files beside sets are what the sets were made from.
    if names := [name for name in folder.folders if name.startswith(f"{set_prefix}.")]:
        sets = [FrameSet(_set_folder(folder, name), ".npy", *layout) for name in names]
    elif holds(folder, "coord.raw"):
        sets = [FrameSet(folder, ".raw", *layout)]
    else:
        raise InputError(f"{folder.name}: has a type.raw, but no {set_prefix}.* and no coord.raw")
    for name in sorted({*folder.folders, *folder.files} - {*names}):
        if re.fullmatch(rf"{re.escape(set_prefix)}[-_. ]?\d+", name, re.IGNORECASE):
            message = f"{folder.name}/{name} is passed over: sets are folders named {set_prefix}.*"
            warnings.warn(message, stacklevel=1)
    filled = tuple(frame_set for frame_set in sets if frame_set.nframes)
    if not filled:
        raise InputError(f"{folder.name}: the system has no frames")
    return _StoredSystem(stored, periodic, filled)


def _set_folder(system: Folder, name: str) -> Folder:
    folder = system.folder(name)
    for file in ("nopbc", "type_map.raw"):
        if file in folder.files and file not in system.files:
            raise InputError(f"{folder.name}/{file}: move it up, beside type.raw")
    return folder


def _systems(found: "_StoredSystem | Trajectory", type_map: tuple[str, ...]) -> list[System]:
    if not isinstance(found, _StoredSystem):
        return [
            System(own.name, own.natoms, own.periodic, type_map, (own,), None, found)
            for own in found.sets(type_map)
        ]
    stored, periodic, sets = found
    translate = TypeTranslation(stored, type_map)
    mixed = any(frame_set.mixed for frame_set in sets)
    if mixed and stored.names is None:
        raise InputError(f"{stored.system}/type_map.raw is missing, and mixed-type data needs it")
    for frame_set in sets:
        if mixed and not frame_set.mixed:
            raise InputError(
                f"{frame_set.name}/real_atom_types.npy is missing, but other sets have one"
            )
    types = translate if mixed else translate(stored.indices, f"{stored.system}/type.raw")
    return [System(stored.system, len(stored.indices), periodic, type_map, sets, types)]
