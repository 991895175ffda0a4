"""Finding the systems at some paths, and naming their types."""

import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import Any

import h5py

from jaxops.deepmd._config import LabelKeys
from jaxops.deepmd._data.folders import StoredSystem, folders_under, is_system, split_location
from jaxops.deepmd._data.frames import LABELS, System
from jaxops.deepmd._data.stored_arrays import Scratch, reading, some
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import MAX_TYPES

_log = logging.getLogger(__name__)

_DEEPMD_SUFFIXES = (".raw", ".npy", ".h5", ".hdf5", ".lmdb", ".mdb")
# Files that may hold frames, but that are read only if they are named.
_DATA_FILE = re.compile(
    r"(?i).*(OUTCAR|vasprun.*xml|\.(xyz|extxyz|traj|db|h5|hdf5|dump|lammpstrj|pwo|log|out)\b)"
)


def find_systems(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    type_map: Sequence[str] | None = None,
    *,
    ntypes: int | None = None,
    set_prefix: str = "set",
    labels: Collection[str] = LABELS,
    label_keys: LabelKeys = (),
    numbered: bool = False,
) -> list[System]:
    """Every system at or under each path, with shapes checked and types numbered by ``type_map``.

    Without a ``type_map`` the data's own is used, and data without names gets ``Type_0``, ...
    for ``ntypes`` types. Only ``labels`` are read. A file of frames, with its labels under
    ``label_keys``, gives a system for each atom count, periodicity and choice of labels in it.
    If the caller has ``numbered`` the paths, none may drop out for want of usable frames.
    """
    found: list[Any] = []
    listings: dict[Hashable, list[str]] = defaultdict(list)  # The names of each file or folder.
    scratch, unread = Scratch(), list[Path]()
    for location in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path, group = split_location(os.fspath(location))
        if not path.exists():
            hint = f" (relative to the working directory {Path.cwd()})" * (not path.is_absolute())
            raise InputError(f"{location}: no such folder or file{hint}")
        names, before = listings[path.resolve()], len(found)
        if not group and (file := _file_of_frames(path)):
            from jaxops.deepmd._data import trajectory  # ASE is slow to import.

            found.append(trajectory.Trajectory(file, labels, label_keys, scratch))
            names.append(str(path))
            continue
        for folder in folders_under(path, group):
            if is_system(folder):
                found.append(StoredSystem(folder, set_prefix, labels, scratch))
                listings[folder.identity].append(folder.name)
            unread += (Path(folder.name, name) for name in filter(_DATA_FILE.match, folder.files))
        if len(found) == before:
            tip = "Extended XYZ and other files of frames are not searched for, so name each"
            raise InputError(f"{location}: no system found; nothing in it holds a type.raw. {tip}")
    stored = [own for own in found if isinstance(own, StoredSystem)]
    types = tuple(type_map or (_common_type_map(stored, ntypes) if stored else ()))
    if files := [own for own in found if not isinstance(own, StoredSystem)]:
        may_be_empty = not numbered and bool(stored or any(file.species for file in files))
        trajectory.report(files, labels, label_keys, may_be_empty)
        # Folders without names leave no way to match their types with the files' elements.
        if not type_map and (not stored or any(own.names for own in stored)):
            types = trajectory.completed_type_map(files, types, ntypes)
    systems = [system for own in found for system in own.systems(types)]
    if unnamed := [own.name for own in stored if not own.names]:
        numbering = ", ".join(f"{index}={name}" for index, name in enumerate(types))
        _log.info("no type_map.raw in %s; taking %s", some(unnamed, 1), numbering)
    repeated = (own for own in listings.values() if len(own) > 1)
    if repeats := [f"{' = '.join(dict.fromkeys(n))} is listed {len(n)} times" for n in repeated]:
        warnings.warn(f"{some(repeats, 3)}, so it counts that often", stacklevel=1)
    if names := [str(p) for p in sorted(unread) if p.resolve() not in listings and _has_frames(p)]:
        remedy = "a folder is searched only for deepmd-kit's systems, so name each file"
        warnings.warn(f"passing over {some(names)}: {remedy}", stacklevel=1)
    return systems


def _file_of_frames(path: Path) -> Path | None:
    """The path if it is a file in none of deepmd-kit's formats, or the log of an ABACUS job."""
    with reading(str(path)):
        if not path.is_dir():
            return None if path.suffix.lower() in _DEEPMD_SUFFIXES or h5py.is_hdf5(path) else path
        logs = list(path.glob("OUT.*/running_*.log")) if (path / "INPUT").is_file() else []
        return logs[0] if len(logs) == 1 and not (path / "type.raw").exists() else None


def _has_frames(path: Path) -> bool:
    from jaxops.deepmd._data.outputs import program_of  # ASE is slow to import.

    is_log = path.suffix in (".log", ".out") and os.access(path, os.R_OK)
    return not is_log or program_of(path) is not None


def _common_type_map(systems: Sequence[StoredSystem], ntypes: int | None) -> tuple[str, ...]:
    """The type map of a model that gives none: the data's own, if its systems agree on one."""
    longest = max(systems, key=lambda system: len(system.names))
    if not (names := longest.names):
        count = ntypes or 1 + max(int(system.indices.max()) for system in systems)
        return tuple(f"Type_{index}" for index in range(min(count, MAX_TYPES)))
    for system in (own for own in systems if own.names != names[: len(own.names)]):
        fault = f"numbers its types {list(system.names)}, but {longest.name} has {list(names)}"
        raise InputError(f"{system.name} {fault}; give a type_map to choose the order")
    if len(names) > MAX_TYPES or len(set(names)) < len(names):
        rule = f"without the model's type_map, it needs at most {MAX_TYPES} names, all different"
        raise InputError(f"{longest.name}/type_map.raw: {rule}")
    return names


def warn_about_unsupported_files(systems: Sequence[System]) -> None:
    """One warning for all the files that only deepmd-kit's other models and losses read."""
    sets = {own.name: own for system in systems for own in system.sets if own.unsupported_files}
    if files := sorted({file for own in sets.values() for file in own.unsupported_files}):
        where, reason = some(list(sets), 1), "neither this model nor its loss uses such data"
        warnings.warn(f"passing over {', '.join(files)} in {where}: {reason}", stacklevel=1)
