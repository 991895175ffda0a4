"""One view of folders on disk and of groups in HDF5 files, and the search for systems in them."""

import os
import re
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np

from jaxops.deepmd._data.raw_text import TextTable, listed_words
from jaxops.deepmd._data.tables import Table, hdf5_table, npy_table, open_hdf5, reading
from jaxops.deepmd._errors import InputError

_LMDB = "it is an LMDB data set, which jaxops cannot read; convert it to deepmd/npy with dpdata"


class Folder(Protocol):
    """A listing of a folder or a group."""

    name: str
    identity: Hashable  # The same for every link to the folder.
    files: list[str]
    folders: list[str]  # In name order.

    def folder(self, name: str) -> "Folder":
        """Enter one of `folders`."""

    def table(self, name: str) -> Table:
        """Open one of `files` as an array."""

    def words(self, name: str) -> list[str]:
        """All the entries in one of `files`, which is small."""


class DiskFolder:
    """A folder of the file system."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)
        with reading(self.name), os.scandir(path) as listing:
            status = path.stat()
            entries = {entry.name: entry.is_dir() for entry in listing}
        self.identity: Hashable = (status.st_dev, status.st_ino)
        self.files = [name for name, is_folder in entries.items() if not is_folder]
        self.folders = sorted(name for name, is_folder in entries.items() if is_folder)

    def folder(self, name: str) -> Folder:
        return DiskFolder(self._path / name)

    def table(self, name: str) -> Table:
        return (npy_table if name.endswith(".npy") else TextTable)(self._path / name)

    def words(self, name: str) -> list[str]:
        with reading(str(self._path / name)):
            return listed_words((self._path / name).read_text(encoding="utf-8-sig"))


class Hdf5Folder:
    """A group of an HDF5 file that is open."""

    def __init__(self, name: str, group: h5py.Group) -> None:
        self._group = group
        self.name = name
        self.identity: Hashable = group.id
        entries = {key: isinstance(group.get(key), h5py.Group) for key in group}
        self.files = [key for key, is_group in entries.items() if not is_group]
        self.folders = sorted(key for key, is_group in entries.items() if is_group)

    def folder(self, name: str) -> Folder:
        return Hdf5Folder(f"{self.name}/{name}", self._group[name])

    def table(self, name: str) -> Table:
        return hdf5_table(f"{self.name}/{name}", self._group[name])

    def words(self, name: str) -> list[str]:
        values = np.ravel(self._group[name][()]).tolist()
        with reading(f"{self.name}/{name}"):
            lines = [v.decode() if isinstance(v, bytes) else str(v) for v in values]
        return [word for line in lines for word in line.split()]


def holds(folder: Folder, name: str) -> bool:
    """Whether a file exists. One that is misnamed by a hair is an error, lest it go unused."""
    if name in folder.files:
        return True
    for other in folder.files:
        if _is_misnamed(other, name):
            raise InputError(f"{folder.name}/{other}: rename it to {name}")
    return False


def _is_misnamed(other: str, name: str) -> bool:
    """By letter case, a separator, a plural, or an editor's ``.txt``.

    >>> [_is_misnamed(other, "energy.npy") for other in ("Energies.npy", "energy.npy.bak")]
    [True, False]
    """

    def essence(file: str) -> tuple[str, str]:
        stem, _, extension = file.lower().removesuffix(".txt").partition(".")
        return re.sub(r"(?<=[a-z])[-_ ](?=[a-z])|(gies|gy|s)$", "", stem), extension

    (stem, extension), (wanted_stem, wanted_extension) = essence(other), essence(name)
    is_bare_text = not extension and name == "type_map.raw"
    return stem == wanted_stem and (extension == wanted_extension or is_bare_text)


def system_folders(location: str) -> Iterator[Folder]:
    """The folders with a ``type.raw`` at or under a folder, an HDF5 file or ``file#/group``.

    Each is valid until the iteration ends. They come in name order, a folder before its contents.
    """
    path, group = split_location(location)
    if not path.exists():
        hint = "" if path.is_absolute() else f" (relative to the working directory {Path.cwd()})"
        raise InputError(f"{location}: no such folder or file{hint}")
    with reading(location):
        is_lmdb_folder = (path / "data.mdb").is_file() and not (path / "type.raw").exists()
    if is_lmdb_folder or (path.is_file() and _is_lmdb_file(path.name)):
        raise InputError(f"{path}: {_LMDB}")
    if path.is_dir():
        yield from _search(DiskFolder(path), set())
        return
    if path.suffix.lower() in (".raw", ".npy"):
        raise InputError(f"{path}: a system is more than this file; name the folder of type.raw")
    with open_hdf5(path) as file:
        root = file.get(f"/{group}")
        if not isinstance(root, h5py.Group):
            raise InputError(
                f"{path}: no group /{group}; the file's top level holds {list(file)[:10]}"
            )
        yield from _search(Hdf5Folder(f"{path}#/{group}".rstrip("/"), root), set())


def split_location(location: str) -> tuple[Path, str]:
    """Split off the group at the # that follows an existing file; a path may hold # too."""
    whole = os.path.expanduser(location)  # noqa: PTH111 (Path's raises for an unknown user)
    with reading(location, "a path"):
        if Path(whole).exists():
            return Path(whole), ""
        for cut, character in enumerate(whole):
            if character == "#" and Path(whole[:cut]).is_file():
                return Path(whole[:cut]), whole[cut + 1 :].strip("/")
    return Path(whole), ""


def _is_lmdb_file(name: str) -> bool:
    return name == "data.mdb" or name.endswith((".lmdb", ".aselmdb"))


def _search(folder: Folder, parents: set[Hashable]) -> Iterator[Folder]:
    if folder.identity in parents:  # A link back to a folder above.
        return
    has_frames = "coord.raw" in folder.files or any(n.startswith("set.") for n in folder.folders)
    near_frames = (re.match(r"(?i)coord|set[-_.]?\d", n) for n in (*folder.files, *folder.folders))
    is_system = "type.raw" in folder.files or (any(near_frames) and holds(folder, "type.raw"))
    if is_system:
        yield folder
    elif has_frames:
        warnings.warn(f"{folder.name} is passed over: it has frames, but no type.raw", stacklevel=1)
    elif lmdb := min(filter(_is_lmdb_file, folder.files), default=None):
        warnings.warn(f"{folder.name}/{lmdb} is passed over: {_LMDB}", stacklevel=1)
    for name in folder.folders:
        # Hidden folders hold editors' and version control's copies; sets hold only arrays.
        if not name.startswith((".", "set.") if is_system else "."):
            yield from _search(folder.folder(name), parents | {folder.identity})
