"""deepmd-kit's systems, in folders and HDF5 files: the search for them, their types and sets."""

import functools
import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from jaxops._neighbors.checks import name_atoms
from jaxops.deepmd._data import stored_arrays
from jaxops.deepmd._data.frames import ALL_LABELS, PARAMETERS, PER_ATOM, FrameSet, System
from jaxops.deepmd._data.stored_arrays import Scratch, StoredArray, numbers, reading, words
from jaxops.deepmd._errors import InputError

_PADDING = -1
_MAX_COPIES = 10**15  # float64 counts exactly up to here.
_LMDB = "it is an LMDB data set, which jaxops cannot read; convert it to deepmd/npy with dpdata"
_LMDB_FILE = re.compile(r"data\.mdb|.*\.(ase)?lmdb")
_FILE_STEMS = {"atom_energy": "atom_ener", "atype": "real_atom_types"}
_PER_FRAME = {"box": (3, 3), "energy": (), "virial": (3, 3), "numb_copy": ()}
# What deepmd-kit reads for other models and losses.
_UNSUPPORTED_STEMS = (
    *(*PARAMETERS, "charge_spin", "spin", "efield"),
    *("force_mag", "hessian", "drdq", "atom_ener_coeff", "energy_dipole", "dos", "atom_dos"),
    *("dipole", "atom_dipole", "atomic_dipole", "atomic_weight", "atomic_population"),
    *("polarizability", "atom_polarizability", "atomic_polarizability"),
)


class Folder:
    """A listing of a folder on disk, or of a group in an open HDF5 file."""

    def __init__(self, name: str, place: str | h5py.Group) -> None:
        self.name, self._place = name, place
        self.identity: Hashable  # The same for every link to the folder.
        if isinstance(place, str):  # Paths are strings, as `Path` costs more than the reads here.
            with reading(name), os.scandir(place) as listing:
                entries = {entry.name: entry.is_dir() for entry in listing}
                self.identity = os.stat(place)[1:3]  # noqa: PTH116 (the inode and the device)
        else:
            # HDF5 slows down with thousands of groups open, so only datasets stay so.
            self._datasets = {k: x for k in place if not isinstance(x := place.get(k), h5py.Group)}
            entries = {key: key not in self._datasets for key in place}
            self.identity = (_file_of(place), h5py.h5o.get_info(place.id).addr)
        self.files = [key for key, is_folder in entries.items() if not is_folder]
        self.folders = sorted(key for key, is_folder in entries.items() if is_folder)

    def folder(self, name: str) -> "Folder":
        place = f"{self._place}/{name}" if isinstance(self._place, str) else self._place[name]
        return Folder(name if self.name == "." else f"{self.name}/{name}", place)

    def holds(self, name: str) -> bool:
        """Whether a file exists. One with nearly that name is an error, or it would go unused."""
        for other in () if name in self.files else self.files:
            if _plain_name(other) == _plain_name(name):
                raise InputError(f"{self.name}/{other}: rename it to {name}")
        return name in self.files

    def array(self, name: str, scratch: Scratch) -> StoredArray:
        shown = f"{self.name}/{name}"
        if isinstance(self._place, h5py.Group):
            dataset = self._dataset(name)
            return stored_arrays.hdf5_array(shown, _file_of(dataset), dataset)
        if name.endswith(".npy"):
            return stored_arrays.npy_array(shown, f"{self._place}/{name}")
        return stored_arrays.text_array(shown, scratch)

    def words(self, name: str) -> list[str]:
        """All the entries of a small file, which may be typed as a Python list."""
        with reading(f"{self.name}/{name}"):
            if isinstance(self._place, h5py.Group):
                values = np.ravel(self._dataset(name)[()]).astype(object)
                return words(" ".join(v.decode() if type(v) is bytes else str(v) for v in values))
            text = " ".join(words(Path(self._place, name).read_text("utf-8-sig")))
        inside = re.fullmatch(r"(?:\w+ ?[=:] ?)?[\[(](.*)[\])]", text)
        return re.sub(r"'(\S+)'", r"\1", inside[1] if inside else text).split()

    def _dataset(self, name: str) -> h5py.Dataset:
        dataset = self._datasets[name]
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise InputError(f"{self.name}/{name}: it is a broken link, or holds no array")
        return dataset


def _file_of(member: h5py.Group | h5py.Dataset) -> str:
    """The member's own file, since an external link leads into another."""
    return os.fsdecode(h5py.h5f.get_name(member.id))


@functools.lru_cache(maxsize=1024)  # Every system has the same few names.
def _plain_name(file: str) -> tuple[str, str]:
    """A file's name without letter case, separators, a plural, or an editor's ``.txt``."""
    stem, _, extension = file.lower().removesuffix(".txt").partition(".")
    stem = re.sub(r"(?<=[a-z])[-_ ](?=[a-z])|(gies|gy|s)$", "", stem)
    return stem, extension or "raw" * (stem == "typemap")


def split_location(location: str) -> tuple[Path, str]:
    """Split off the group at the # that follows an existing file; a path may hold # too."""
    whole = os.path.expanduser(location)  # noqa: PTH111 (Path's raises for an unknown user)
    with reading(location, "a path"):
        for cut, character in enumerate("" if Path(whole).exists() else whole):
            if character == "#" and Path(whole[:cut]).is_file():
                return Path(whole[:cut]), whole[cut + 1 :].strip("/")
    return Path(whole), ""


def folders_under(path: Path, group: str) -> Iterator[Folder]:
    """A folder or HDF5 group and all in it but sets, in name order. Each is valid until the end."""
    is_lmdb_folder = (path / "data.mdb").is_file() and not (path / "type.raw").exists()
    if is_lmdb_folder or (path.is_file() and _LMDB_FILE.fullmatch(path.name)):
        raise InputError(f"{path}: {_LMDB}")
    if path.is_dir():
        yield from _walk(Folder(str(path), str(path.absolute())), set())
        return
    if path.suffix.lower() in (".raw", ".npy"):
        raise InputError(f"{path}: a system is more than this file; name the folder of type.raw")
    with reading(str(path), "a whole HDF5 file"), h5py.File(path.resolve()) as file:
        if not isinstance(root := file.get(f"/{group}"), h5py.Group):
            raise InputError(f"{path}: no group /{group}; its top level holds {list(file)[:10]}")
        yield from _walk(Folder(f"{path}#/{group}".rstrip("/"), root), set())


def _walk(folder: Folder, parents: set[Hashable]) -> Iterator[Folder]:
    if folder.identity not in parents:  # Else it is a link back to a folder above.
        yield folder
        for name in folder.folders:
            # Hidden folders hold editors' and version control's copies; sets hold only arrays.
            if not name.startswith((".", "set.") if "type.raw" in folder.files else "."):
                yield from _walk(folder.folder(name), parents | {folder.identity})


def is_system(folder: Folder) -> bool:
    """Whether a folder has a ``type.raw``. It gets a warning if it only looks like a system."""
    near_frames = (re.match(r"(?i)coord|set[-_.]?\d", n) for n in (*folder.files, *folder.folders))
    if "type.raw" in folder.files or (any(near_frames) and folder.holds("type.raw")):
        return True
    if "coord.raw" in folder.files or any(name.startswith("set.") for name in folder.folders):
        _pass_over(folder.name, "it has frames, but no type.raw")
    elif lmdb := min(filter(_LMDB_FILE.fullmatch, folder.files), default=None):
        _pass_over(f"{folder.name}/{lmdb}", _LMDB)
    return False


def _pass_over(name: str, reason: str) -> None:
    warnings.warn(f"{name} is passed over: {reason}", stacklevel=1)


class StoredSystem:
    """A system whose shapes are checked, before the model's types are known."""

    def __init__(
        self, folder: Folder, set_prefix: str, labels: Collection[str], scratch: Scratch
    ) -> None:
        self.name = folder.name
        self.indices, self.names = _read_types(folder)
        # Text files beside sets are what the sets were made from.
        names = [name for name in folder.folders if name.startswith(f"{set_prefix}.")]
        if not names and not folder.holds("coord.raw"):
            raise InputError(f"{self.name}: has a type.raw, but no {set_prefix}.* and no coord.raw")
        for name in sorted({*folder.folders, *folder.files} - {*names}):
            if re.fullmatch(rf"{re.escape(set_prefix)}[-_. ]?\d+", name, re.IGNORECASE):
                _pass_over(f"{self.name}/{name}", f"sets are folders named {set_prefix}.*")
        places = [folder.folder(name) for name in names] or [folder]
        sets = [_StoredSet(place, folder, len(self.indices), labels, scratch) for place in places]
        self._sets = [own for own in sets if own.nframes]
        if not self._sets:
            raise InputError(f"{self.name}: the system has no frames")
        plain = [own.name for own in self._sets if "atype" not in own.arrays]
        if plain and len(plain) < len(self._sets):
            raise InputError(f"{plain[0]}/real_atom_types.npy is missing, but other sets have one")
        if not plain and not self.names:
            raise InputError(f"{self.name}/type_map.raw is missing, and mixed-type data needs it")

    def systems(self, type_map: tuple[str, ...]) -> list[System]:
        """With types numbered by ``type_map``: by name if there are names, or else as they are."""
        names = self.names or type_map
        # The last entry is the one that the index of padding picks.
        table = np.array([*(type_by_name(n, names, type_map) for n in names), _PADDING], np.int32)
        listing = "type_map.raw names" if self.names else "the model's types are"

        def translate(indices: np.ndarray, where: str) -> np.ndarray:
            for atom in np.flatnonzero(indices != indices.round().clip(_PADDING, len(names) - 1)):
                rule = f"{listing} {list(names)}, numbered from 0"
                raise InputError(f"{where}: atom {atom} has type {indices[atom]:g}, but {rule}")
            types = table[indices.astype(int)]
            for atom in np.flatnonzero((types < 0) & (indices >= 0)):
                fault = f"by type_map.raw, which is not in the model's type_map {list(type_map)}"
                raise InputError(f"{where}: atom {atom} is {names[int(indices[atom])]} {fault}")
            if types.max() == _PADDING:
                raise InputError(f"{where}: every atom is padding (type -1)")
            return types

        is_mixed = "atype" in self._sets[0].arrays
        types = translate if is_mixed else translate(self.indices, f"{self.name}/type.raw")
        return [System(self.name, type_map, tuple(own.frame_set(types) for own in self._sets))]


def type_by_name(name: str, own: Sequence[str], type_map: Sequence[str]) -> int:
    """The model's number for one of the data's ``own`` names, or -1 if there is none."""
    if name in type_map:
        return type_map.index(name)
    # FE is Fe, unless the data tells the two apart.
    alike = [other for other in type_map if other.lower() == name.lower()]
    return type_map.index(alike[0]) if len(alike) == 1 and alike[0] not in own else -1


def _read_types(folder: Folder) -> tuple[np.ndarray, tuple[str, ...]]:
    where = f"{folder.name}/type.raw"
    indices = numbers(folder.words("type.raw"), where)
    if not len(indices):
        raise InputError(f"{where}: the file is empty, but it needs the type of each atom")
    for atom in np.flatnonzero(indices != indices.round().clip(0, 2**31 - 1)):
        rule = "a type is a whole number from 0"
        raise InputError(f"{where}: atom {atom} has type {indices[atom]:g}, but {rule}")
    if not folder.holds("type_map.raw"):
        return indices, ()
    names = tuple(folder.words("type_map.raw"))
    if not names:
        fault = "the file is empty"
    elif names[0] == "0" and not names[-1].isdecimal():
        fault = "it starts with 0, as pandas' header or index does"
    elif names[0].startswith("{"):
        fault = "it starts with {, as a Python dict or set does"
    elif max(len(set(names)), len(set(indices))) < len(names) == len(indices):
        fault = f"it has a name for each of the {len(names)} atoms"
    else:
        return indices, names
    raise InputError(f"{folder.name}/type_map.raw: {fault}, but it must name each index, in order")


class _StoredSet:
    """The ``.npy`` arrays of one ``set.*`` folder, or the ``.raw`` files of a system."""

    def __init__(
        self, folder: Folder, system: Folder, natoms: int, labels: Collection[str], scratch: Scratch
    ) -> None:
        self.name, self._natoms = folder.name, natoms
        suffix = ".raw" if folder is system else ".npy"
        for file in {"nopbc", "type_map.raw"}.intersection(folder.files).difference(system.files):
            raise InputError(f"{folder.name}/{file}: move it up, beside type.raw")
        self.arrays: dict[str, StoredArray] = {}
        required = ("coord",) if system.holds("nopbc") else ("coord", "box")
        wanted = (label for label in (*ALL_LABELS, *PARAMETERS) if label in labels)
        for field in (*required, "atype", "numb_copy", *wanted):
            stem = _FILE_STEMS.get(field, field)
            if folder.holds(stem + suffix):
                self.arrays[field] = folder.array(stem + suffix, scratch)
            elif field in required:
                hint = "; for open boundaries, put an empty file named nopbc beside type.raw"
                raise InputError(f"{self.name}/{stem}{suffix} is missing{hint * (field == 'box')}")
            else:
                for place in dict.fromkeys((folder, system)):
                    for file in {f"{stem}.raw", f"{stem}.npy"}.intersection(place.files):
                        _pass_over(f"{place.name}/{file}", f"{self.name} needs {stem}{suffix}")
        unsupported = (stem + suffix for stem in _UNSUPPORTED_STEMS if stem not in labels)
        self._unsupported = [file for file in unsupported if file in folder.files]
        self.nframes = math.prod(self.arrays["coord"].shape) // (3 * natoms)
        self._shapes = {field: self._frame_shape(field) for field in self.arrays}
        self._copies = self._read_copies() if "numb_copy" in self.arrays and self.nframes else None

    def frame_set(self, types: np.ndarray | Callable) -> FrameSet:
        """``types`` is the system's, or translates each frame's own."""
        load, fields = functools.partial(self._load, types), frozenset(self.arrays)
        sizes = self.nframes, self._natoms
        return FrameSet(self.name, *sizes, fields, load, self._copies, (), self._unsupported)

    def _load(self, types: np.ndarray | Callable, index: np.ndarray) -> dict[str, np.ndarray]:
        found = {name: own.frames(index, self._shapes[name]) for name, own in self.arrays.items()}
        if isinstance(types, np.ndarray):
            atype = types[None].repeat(len(index), axis=0)
        else:
            name, rows = self.arrays["atype"].name, zip(found.pop("atype"), index, strict=True)
            atype = np.array([types(row, f"{name}, frame {frame}") for row, frame in rows])
            for field in found.keys() & PER_ATOM:
                found[field][atype == _PADDING] = 0
        for field, values in found.items():
            check_values(field, values, self.arrays[field].name, index)
        if (weights := found.get("atom_pref")) is not None:
            for row, atom, _ in np.argwhere(weights != weights[..., :1]):
                where = f"{self.arrays['atom_pref'].name}, frame {index[row]}, atom {atom}"
                raise InputError(f"{where}: {weights[row, atom]}, but an atom has one weight")
            found["atom_pref"] = weights[..., 0]
        return found | {"atype": atype}

    def _frame_shape(self, field: str) -> tuple[int, ...]:
        """The shape of one frame, which a row of the array is, or a vector or number of it."""
        array, natoms, coord = self.arrays[field], self._natoms, self.arrays["coord"]
        size = math.prod(array.shape)
        per_frame = size // max(1, self.nframes)
        shape = {
            **_PER_FRAME,
            **dict.fromkeys(("coord", "force"), (natoms, 3)),
            # deepmd-kit's PyTorch back end needs each weight repeated for x, y and z.
            "atom_pref": (natoms, 3 if per_frame == 3 * natoms else 1),
            # The file's size tells the number of parameters, which the model checks.
            "fparam": (max(1, per_frame),),
            "aparam": (natoms, max(1, per_frame // natoms)),
        }.get(field, (natoms,))
        width, row = math.prod(shape), math.prod(array.shape[1:])
        is_one_row = array.shape[:1] == (1,) and field != "coord"  # Only coord counts the frames.
        row_fits = row in (width, *shape[-1:], 1) or is_one_row
        if size not in (0, width) and (size % width or not row_fits):
            hint = "" if field in _PER_FRAME else f" for the {natoms} atoms in type.raw"
            if field == "coord" and row == width - 3:
                hint += " (if that starts with pandas' header, a lone 0, delete it)"
            rule = f"it needs one row for each frame, of length {width}{hint}{array.hint}"
            raise InputError(f"{array.name}: its shape is {array.shape}, but {rule}")
        if field in ("coord", "force") and array.shape[-2:] == (3, natoms) and natoms not in (1, 3):
            fault = "with x, y and z before the atoms; swap the last two axes"
            raise InputError(f"{array.name}: its shape is {array.shape}, {fault}")
        if size != self.nframes * width:
            others = f"{coord.name} has {self.nframes}{array.hint}"
            raise InputError(f"{array.name} has {size // width} frames, but {others}")
        return shape

    def _read_copies(self) -> np.ndarray:
        name = self.arrays["numb_copy"].name
        copies = self.arrays.pop("numb_copy").frames(np.arange(self.nframes), ())
        for row in np.flatnonzero(copies != copies.round().clip(0)):
            raise InputError(f"{name}, frame {row}: {copies[row]:g} is not a whole number from 0")
        if (total := copies.sum()) > _MAX_COPIES:
            raise InputError(f"{name}: it adds up to {total:g}, past the limit of {_MAX_COPIES:g}")
        return copies.astype(np.int64)


def check_values(field: str, values: np.ndarray, name: str, index: np.ndarray | None) -> None:
    """Refuse a number that is not finite, or a negative weight. ``index`` numbers the frames."""
    is_weight = field in ("atom_pref", "weight")
    if not (right := np.isfinite(values) & (values >= 0 if is_weight else True)).all():
        wrong, rule = np.argwhere(~right), "a finite number" + " from 0" * is_weight
        place = [name] if index is None else [name, f"frame {index[wrong[0, 0]]}"]
        if field in PER_ATOM:
            place.append(name_atoms(np.unique(wrong[wrong[:, 0] == wrong[0, 0], 1])))
        raise InputError(f"{', '.join(place)}: {values[*wrong[0]]} is not {rule}")
