"""A set: the arrays of some frames, checked for shape when opened and for values when read."""

import math
from collections.abc import Collection

import numpy as np

from jaxops._neighbors.checks import name_atoms
from jaxops.deepmd._data.atom_types import PADDING, TypeTranslation
from jaxops.deepmd._data.folders import Folder, holds
from jaxops.deepmd._data.frames import ALL_LABELS, PARAMETERS, Frames
from jaxops.deepmd._data.raw_text import TextArray
from jaxops.deepmd._data.stored_arrays import FrameRows, StoredArray, frame_count
from jaxops.deepmd._errors import InputError

_FILE_STEMS = {"atom_energy": "atom_ener", "atype": "real_atom_types"}
_PER_ATOM: dict[str, tuple[int, ...]] = {"coord": (3,), "force": (3,)}
_PER_ATOM |= dict.fromkeys(("atom_energy", "atom_pref", "aparam", "atype"), ())
_PER_FRAME = {"box": (3, 3), "energy": (), "virial": (3, 3), "numb_copy": ()}
# What deepmd-kit reads for other models and losses.
_UNSUPPORTED_STEMS = (
    *(*PARAMETERS, "charge_spin", "spin", "efield"),
    *("force_mag", "hessian", "drdq", "atom_ener_coeff", "energy_dipole", "dos", "atom_dos"),
    *("dipole", "atom_dipole", "atomic_dipole", "atomic_weight", "atomic_population"),
    *("polarizability", "atom_polarizability", "atomic_polarizability"),
)
MAX_COPIES = 10**15


class FrameSet:
    """The ``.npy`` arrays of one ``set.*`` folder, or the ``.raw`` files of a system."""

    def __init__(
        self, folder: Folder, suffix: str, natoms: int, periodic: bool, labels: Collection[str]
    ) -> None:
        self.name = folder.name
        self._natoms = natoms
        self._arrays: dict[str, StoredArray] = {}
        required = ("coord", "box") if periodic else ("coord",)
        for field in (
            *required,
            "atype",
            "numb_copy",
            *(label for label in (*ALL_LABELS, *PARAMETERS) if label in labels),
        ):
            file = _FILE_STEMS.get(field, field) + suffix
            if holds(folder, file):
                self._arrays[field] = folder.array(file)
            elif field in required:
                hint = "; for open boundaries, put an empty file named nopbc beside type.raw"
                raise InputError(f"{folder.name}/{file} is missing{hint if field == 'box' else ''}")
        self.nframes = self._count_frames()
        self.labels = frozenset(self._arrays).intersection(ALL_LABELS)
        self.mixed = "atype" in self._arrays
        self.unsupported_files = [
            stem + suffix
            for stem in _UNSUPPORTED_STEMS
            if stem + suffix in folder.files and stem not in labels
        ]
        self._copies = self._read_copies() if "numb_copy" in self._arrays else None
        self._arrays.pop("numb_copy", None)

    @property
    def copies(self) -> np.ndarray:
        """How many times each frame counts in a shuffle, by ``numb_copy``."""
        return np.ones(self.nframes, np.int64) if self._copies is None else self._copies

    @property
    def positions(self) -> np.ndarray:
        """The `Frames.index` of each frame."""
        return np.arange(self.nframes)

    def read(self, index: np.ndarray, types: np.ndarray | TypeTranslation | None) -> Frames:
        """These frames. ``types`` is the system's, or the translation of each frame's own."""
        arrays = {field: self._rows(field, index) for field in self._arrays}
        if isinstance(types, np.ndarray):
            atype = types[None].repeat(len(index), axis=0)
        else:
            assert types is not None
            atype = self._own_types(arrays.pop("atype"), index, types)
            for field in arrays.keys() & _PER_ATOM.keys():
                arrays[field][atype == PADDING] = 0
        for field, values in arrays.items():
            self._check_finite(field, values, index)
        if "atom_pref" in arrays:
            arrays["atom_pref"] = self._atom_weights(arrays["atom_pref"], index)
        return Frames(atype=atype, source=self.name, index=index, **arrays)

    def _shape(self, field: str) -> tuple[int, ...]:
        if field == "atom_pref":
            # deepmd-kit's PyTorch back end needs each weight repeated for x, y and z.
            repeated = math.prod(self._arrays[field].shape) == math.prod(
                self._arrays["coord"].shape
            )
            return (self._natoms, 3 if repeated else 1)
        if field in PARAMETERS:  # The file's size tells their number, which the model checks.
            inner = (self._natoms,) if field == "aparam" else ()
            frames = max(1, math.prod(self._arrays["coord"].shape) // (3 * self._natoms))
            count = math.prod(self._arrays[field].shape) // (frames * math.prod(inner))
            return (*inner, max(1, count))
        return _PER_FRAME[field] if field in _PER_FRAME else (self._natoms, *_PER_ATOM[field])

    def _count_frames(self) -> int:
        counts = {}
        for field, array in self._arrays.items():
            width = math.prod(self._shape(field))
            count = frame_count(array.shape, self._shape(field))
            hint = array.hint(width) if isinstance(array, TextArray) else ""
            if count is None:
                reason = f" for the {self._natoms} atoms in type.raw" if field in _PER_ATOM else ""
                if field == "coord" and math.prod(array.shape[1:]) == width - 3:
                    hint = hint or " (if that starts with pandas' header, a lone 0, delete it)"
                raise InputError(
                    f"{array.name}: its shape is {array.shape}, but it needs one row for each "
                    f"frame, of length {width}{reason}{hint}"
                )
            if (
                _PER_ATOM.get(field)
                and array.shape[-2:] == (3, self._natoms)
                and self._natoms not in (1, 3)
            ):
                raise InputError(
                    f"{array.name}: its shape is {array.shape}, with x, y and z before the atoms; "
                    "swap the last two axes"
                )
            counts[field] = count
            if count != counts["coord"]:
                raise InputError(
                    f"{array.name} has {count} frames, "
                    f"but {self._arrays['coord'].name} has {counts['coord']}{hint}"
                )
        return counts["coord"]

    def _rows(self, field: str, index: np.ndarray) -> np.ndarray:
        shape = self._shape(field)
        rows = FrameRows(self._arrays[field], math.prod(shape)).rows(index)
        return np.asarray(rows, np.float64).reshape(-1, *shape)

    def _read_copies(self) -> np.ndarray:
        name = self._arrays["numb_copy"].name
        copies = self._rows("numb_copy", np.arange(self.nframes)) if self.nframes else np.zeros(0)
        wrong = ~((copies >= 0) & (copies == np.round(copies)))
        if wrong.any():
            frame = wrong.argmax()
            raise InputError(
                f"{name}, frame {frame}: {copies[frame]:g} is not a whole number from 0"
            )
        if copies.sum() > MAX_COPIES:
            raise InputError(
                f"{name}: it adds up to {copies.sum():g}, past the limit of {MAX_COPIES:g}"
            )
        return copies.astype(np.int64)

    def _own_types(
        self, stored: np.ndarray, index: np.ndarray, translate: TypeTranslation
    ) -> np.ndarray:
        atype = np.empty(stored.shape, np.int32)
        for row, frame in enumerate(index):
            where = f"{self._arrays['atype'].name}, frame {frame}"
            atype[row] = translate(stored[row], where)
            if atype[row].max() == PADDING:
                raise InputError(f"{where}: every atom is padding (type -1)")
        return atype

    def _atom_weights(self, stored: np.ndarray, index: np.ndarray) -> np.ndarray:
        wrong = ((stored != stored[..., :1]) | (stored < 0)).any(axis=2)
        if wrong.any():
            row, atom = np.argwhere(wrong)[0]
            raise InputError(
                f"{self._arrays['atom_pref'].name}, frame {index[row]}, atom {atom}: "
                f"{stored[row, atom].tolist()}, but an atom has one weight, of at least 0"
            )
        return stored[..., 0]

    def _check_finite(self, field: str, values: np.ndarray, index: np.ndarray) -> None:
        if np.isfinite(values).all():
            return
        wrong = ~np.isfinite(values)
        first = tuple(np.argwhere(wrong)[0])
        where = f"{self._arrays[field].name}, frame {index[first[0]]}"
        if field in _PER_ATOM:
            atoms = np.flatnonzero(wrong[first[0]].reshape(self._natoms, -1).any(axis=1))
            where += f", {name_atoms(atoms)}"
        raise InputError(f"{where}: {values[first]} is not a finite number")
