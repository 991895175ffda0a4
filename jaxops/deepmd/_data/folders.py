"""One view of folders on disk and of groups in HDF5 files, and the search for systems in them."""

import functools
import os
import re
import warnings
from collections.abc import Hashable, Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5o, h5s

from jaxops.deepmd._data.raw_text import TextArray, listed_words
from jaxops.deepmd._data.stored_arrays import StoredArray, hdf5_array, npy_array, open_hdf5, reading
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

    def array(self, name: str) -> StoredArray:
        """Open one of `files` as an array."""

    def words(self, name: str) -> list[str]:
        """All the entries in one of `files`, which is small."""


class DiskFolder:
    """A folder of the file system. Paths are strings, as `Path` costs more than the reads here."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self._path = name, path
        with reading(name), os.scandir(path) as listing:
            status = os.stat(path)  # noqa: PTH116
            entries = {entry.name: entry.is_dir() for entry in listing}
        self.identity: Hashable = (status.st_dev, status.st_ino)
        self.files = [name for name, is_folder in entries.items() if not is_folder]
        self.folders = sorted(name for name, is_folder in entries.items() if is_folder)

    def folder(self, name: str) -> Folder:
        return DiskFolder(*self._name_and_path(name))

    def array(self, name: str) -> StoredArray:
        shown, path = self._name_and_path(name)
        return npy_array(shown, path) if name.endswith(".npy") else TextArray(Path(shown))

    def words(self, name: str) -> list[str]:
        shown, path = self._name_and_path(name)
        with reading(shown), FileIO(path) as file:
            return listed_words(file.readall().decode("utf-8-sig"))

    def _name_and_path(self, entry: str) -> tuple[str, str]:
        parent = "" if self.name == "." else self.name.rstrip(os.sep) + os.sep
        return parent + entry, self._path + os.sep + entry


class Hdf5Folder:
    """A group of an open HDF5 file, through h5py's low-level API, which is several times faster."""

    def __init__(self, name: str, group: h5g.GroupID, file: "_Hdf5File") -> None:
        self.name, self._group = name, group
        info = h5o.get_info(group)
        # An external link leads into another file.
        self._file = file if info.fileno == file.number else _Hdf5File.of(group)
        self.identity: Hashable = (self._file.identity, info.addr)
        keys: list[bytes] = []
        group.links.iterate(keys.append)
        self._members = {os.fsdecode(key): _member(group, key) for key in keys}
        entries = {key: isinstance(member, h5g.GroupID) for key, member in self._members.items()}
        self.files = [key for key, is_group in entries.items() if not is_group]
        self.folders = sorted(key for key, is_group in entries.items() if is_group)
        for key in self.folders:  # HDF5 slows down with thousands of groups open.
            del self._members[key]

    def folder(self, name: str) -> Folder:
        group = h5g.open(self._group, os.fsencode(name))
        return Hdf5Folder(f"{self.name}/{name}", group, self._file)

    def array(self, name: str) -> StoredArray:
        dataset = self._dataset(name)
        file = self._file if dataset.fileno == self._group.fileno else _Hdf5File.of(dataset)
        return hdf5_array(f"{self.name}/{name}", file.path, dataset)

    def words(self, name: str) -> list[str]:
        dataset = self._dataset(name)
        if dataset.shape is None:  # HDF5's empty dataset.
            return []
        stored = np.empty(dataset.shape, dataset.dtype)
        with reading(f"{self.name}/{name}"):
            dataset.read(h5s.ALL, h5s.ALL, stored)
            values = stored.ravel().tolist()
            lines = [v.decode() if isinstance(v, bytes) else str(v) for v in values]
        return " ".join(lines).split()

    def _dataset(self, name: str) -> h5d.DatasetID:
        if not isinstance(self._members[name], h5d.DatasetID):
            raise InputError(f"{self.name}/{name}: it is a broken link, or not a dataset")
        return self._members[name]


class _Hdf5File(NamedTuple):
    path: str
    identity: Hashable
    number: int  # HDF5's own, which holds only while the file is open.

    @classmethod
    def of(cls, member: h5g.GroupID | h5d.DatasetID) -> "_Hdf5File":
        path = Path(os.fsdecode(h5f.get_name(member))).absolute()
        status = path.stat()
        return cls(str(path), (status.st_dev, status.st_ino), h5o.get_info(member).fileno)


def _member(group: h5g.GroupID, key: bytes) -> object:
    try:
        return h5o.open(group, key)
    except KeyError:  # A broken link.
        return None


def holds(folder: Folder, name: str) -> bool:
    """Whether a file exists. One with nearly that name is an error, or it would go unused."""
    if name in folder.files:
        return True
    for other in folder.files:
        if _is_misnamed(other, name):
            raise InputError(f"{folder.name}/{other}: rename it to {name}")
    return False


@functools.lru_cache(maxsize=1024)  # Every system has the same few names.
def _is_misnamed(other: str, name: str) -> bool:
    """By letter case, a separator, a plural, or an editor's ``.txt``.

    >>> [_is_misnamed(other, "energy.npy") for other in ("Energies.npy", "energy.npy.bak")]
    [True, False]
    """
    (stem, extension), (wanted_stem, wanted_extension) = _plain_name(other), _plain_name(name)
    is_bare_text = not extension and name == "type_map.raw"
    return stem == wanted_stem and (extension == wanted_extension or is_bare_text)


def _plain_name(file: str) -> tuple[str, str]:
    stem, _, extension = file.lower().removesuffix(".txt").partition(".")
    return re.sub(r"(?<=[a-z])[-_ ](?=[a-z])|(gies|gy|s)$", "", stem), extension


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
        yield from _search(DiskFolder(str(path), str(path.absolute())), set())
        return
    if path.suffix.lower() in (".raw", ".npy"):
        raise InputError(f"{path}: a system is more than this file; name the folder of type.raw")
    with open_hdf5(path) as file:
        root = file.get(f"/{group}")
        if not isinstance(root, h5py.Group):
            raise InputError(
                f"{path}: no group /{group}; the file's top level holds {list(file)[:10]}"
            )
        name = f"{path}#/{group}".rstrip("/")
        yield from _search(Hdf5Folder(name, root.id, _Hdf5File.of(root.id)), set())


def is_ase_file(path: Path) -> bool:
    """Whether this is a file, and in none of deepmd-kit's formats."""
    is_deepmd_kits = path.suffix.lower() in (".raw", ".npy", ".h5", ".hdf5", ".lmdb", ".mdb")
    with reading(str(path)):
        return path.is_file() and not is_deepmd_kits and not h5py.is_hdf5(path)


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
