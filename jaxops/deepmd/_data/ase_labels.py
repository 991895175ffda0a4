"""From ASE's `Atoms` to the arrays of one frame, whatever keys its labels are under."""

import math
import re
from collections.abc import Collection
from typing import Any, cast

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from jaxops._neighbors.checks import name_atoms
from jaxops.deepmd._config import LabelKeys
from jaxops.deepmd._data.ase_files import NUMBERED_TYPES
from jaxops.deepmd._data.frames import ALL_LABELS, PARAMETERS, cell_with_open_axes
from jaxops.deepmd._data.raw_text import numbers
from jaxops.deepmd._errors import InputError

# Forces are the derivatives of the free energy, where smearing makes it differ from the energy.
_DEFAULT_KEYS = {
    "energy": ("free_energy", "energy"),
    "force": ("forces", "force"),
    "virial": ("virial", "virials"),
    "stress": ("stress",),
    "atom_energy": ("energies", "atom_ener"),
    **{name: (name,) for name in ("atom_pref", *PARAMETERS)},
}
_LOOKALIKES = {"energy": "energy", "force": "force", "virial": "virial|stress$"}
_NOT_LABELS = ("numbers", "positions", NUMBERED_TYPES)


class LabelFinder:
    """Reads the wanted labels of one file's frames, and notes the keys that it meets."""

    def __init__(self, labels: Collection[str], label_keys: LabelKeys) -> None:
        keys = _DEFAULT_KEYS | dict(label_keys)
        if not {"virial", "stress"}.isdisjoint(dict(label_keys)):
            keys |= {"virial": (), "stress": ()} | dict(label_keys)
        self._labels = [label for label in ALL_LABELS if label in labels]
        self._parameters = [name for name in PARAMETERS if name in labels]
        wanted = {*self._labels, *self._parameters, *["stress"] * ("virial" in labels)}
        self._keys = {quantity: names for quantity, names in keys.items() if quantity in wanted}
        self.found_keys: dict[str, None] = {}  # In the order in which they were met.
        self.used_keys: dict[tuple[str, str], None] = {}  # Each with its quantity before it.

    def arrays(self, atoms: Atoms) -> dict[str, np.ndarray]:
        """The fields of `Frames` that this frame has, but for the types."""
        # The getters of `Atoms` would zero the forces on atoms that a constraint fixes.
        stored = {**atoms.info, **atoms.arrays, **getattr(atoms.calc, "results", {})}
        self.found_keys.update((key, None) for key in stored if key not in _NOT_LABELS)
        arrays = {"coord": _checked("positions", atoms.positions, [(len(atoms), 3)], True)}
        if atoms.pbc.any():
            arrays["box"] = _periodic_cell(atoms)
        for label in self._labels:
            is_virial = label == "virial"
            value = self._virial(stored, atoms) if is_virial else self._find(label, stored, atoms)
            if value is not None:
                arrays[label] = value
        for name in self._parameters:
            if key := _first_present(self._keys[name], stored):
                rows = (len(atoms),) if name == "aparam" else ()
                values = _checked(key, stored[key], None, bool(rows) and key in atoms.arrays)
                if not values.size or values.size % math.prod(rows):
                    raise InputError(f"{key} has {values.size} values, for {len(atoms)} atoms")
                arrays[name] = values.reshape(*rows, -1)
        return arrays

    def missing_labels(self) -> list[str]:
        """The wanted labels that no frame had."""
        used = {"virial" if quantity == "stress" else quantity for quantity, _ in self.used_keys}
        return [label for label in self._labels if label not in used]

    def lookalikes(self) -> dict[str, str]:
        """For missing labels, a key that may hold them."""
        return {
            label: key
            for label in self.missing_labels()
            for key in reversed(self.found_keys)
            if label in _LOOKALIKES and re.search(_LOOKALIKES[label], key, re.IGNORECASE)
        }

    def _virial(self, stored: dict[str, Any], atoms: Atoms) -> np.ndarray | None:
        virial = self._find("virial", stored, atoms)
        if virial is not None or not atoms.cell.volume:
            return virial
        stress = self._find("stress", stored, atoms)
        return None if stress is None else -atoms.cell.volume * stress

    def _find(self, quantity: str, stored: dict[str, Any], atoms: Atoms) -> np.ndarray | None:
        key = _first_present(self._keys[quantity], stored)
        if key is None:
            return None
        self.used_keys[quantity, key] = None
        if quantity == "energy":
            return _checked(key, stored[key], [(), (1,)]).reshape(())
        if quantity == "force":
            return _checked(key, stored[key], [(len(atoms), 3)], True)
        if quantity in ("virial", "stress"):
            tensor = _checked(key, stored[key], [(3, 3), (9,), (6,)])
            return voigt_6_to_full_3x3_stress(tensor) if tensor.size == 6 else tensor.reshape(3, 3)
        values = _checked(key, stored[key], [(len(atoms),), (len(atoms), 1)], True).ravel()
        if quantity == "atom_pref" and values.min() < 0:
            raise InputError(f"{key} of atom {values.argmin()} is {values.min()}, which is below 0")
        return values


def _first_present(keys: tuple[str, ...], stored: dict[str, Any]) -> str | None:
    """The stored spelling of the first key that has a value, in any letter case."""
    for key in keys:
        for spelling in (key, *(other for other in stored if other.lower() == key.lower())):
            if stored.get(spelling) is not None:
                return spelling
    return None


def _checked(
    key: str, value: Any, shapes: list[tuple[int, ...]] | None, per_atom: bool = False
) -> np.ndarray:
    array = np.asarray(numbers(value.split(), key) if isinstance(value, str) else value)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{key} is {str(value)[:40]}, but it must hold numbers")
    if shapes and array.shape not in shapes:
        wanted = " or ".join(map(str, shapes)) if shapes[0] else "that of one number"
        raise InputError(f"the shape of {key} is {array.shape}, but it must be {wanted}")
    if (wrong := ~np.isfinite(array)).any():
        atoms = f" of {name_atoms(np.unique(np.nonzero(wrong)[0]))}" if per_atom else ""
        raise InputError(f"{key}{atoms}: {array[wrong][0]} is not a finite number")
    return array.astype(np.float64)


def _periodic_cell(atoms: Atoms) -> np.ndarray:
    """The cell, with so much vacuum along any open axis that no cutoff reaches across."""
    cell = _checked("the cell", atoms.cell.array, [(3, 3)])
    if not cell[atoms.pbc].any(axis=1).all():
        raise InputError(f"pbc is {atoms.pbc.tolist()}, but the cell is {cell.tolist()}")
    return cast(np.ndarray, cell_with_open_axes(cell, atoms.pbc, atoms.positions))
