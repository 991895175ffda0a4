"""Files of frames: their labels, units and weights, parsed once into sets of equal shape."""

import functools
import itertools
import logging
import math
import re
import unicodedata
import warnings
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers, chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress
from tqdm import tqdm

from jaxops.deepmd._config import LabelKeys
from jaxops.deepmd._data.ase_files import NO_VIRIAL, read_atoms
from jaxops.deepmd._data.folders import check_values, type_by_name
from jaxops.deepmd._data.frames import LABELS, PARAMETERS, FrameSet, System, cell_with_open_axes
from jaxops.deepmd._data.outputs import NAMES
from jaxops.deepmd._data.stored_arrays import Scratch, numbers, some
from jaxops.deepmd._errors import InputError

_log = logging.getLogger(__name__)

# Forces are the derivatives of the free energy, where smearing makes it differ from the energy.
_DEFAULT_KEYS = {
    "energy": ("free_energy", "energy", "potential_energy"),
    "force": ("forces", "force"),
    "virial": ("virial", "virials"),
    "atom_energy": ("energies", "atom_ener"),
    **{name: (name,) for name in ("stress", "atom_pref", *PARAMETERS)},
}
_LOOKALIKES = {"energy": "energy", "force": "force", "virial": "virial|stress$"}
_OTHER_KEYS = "name other keys than ASE's with the data section's label_keys, or with --label-keys"
_WEIGHT = re.compile(r"(?i)(?:config_)?(?:(energy|force|virial|stress)s?_)?weight")  # MACE's, NEP's
# ASE writes unit_cell=primitive.
_UNIT = re.compile(r"(?i)(.*?)[-_]?units?|units?[-_](?!cell)(.+)")
_SUBJECT = r"^(?:(energy|force|virial|stress|cell)s?|pos|positions?|coords?|distance|lengths?)$"

# Units as `_plain_unit` spells them.
_ENERGIES = {"ev": 1, "mev": 1e-3, "kcalmol": units.kcal / units.mol, "kjmol": units.kJ / units.mol}
_ENERGIES |= dict.fromkeys(("hartree", "ha", "eh", "au"), units.Ha)
_ENERGIES |= dict.fromkeys(("rydberg", "ry"), units.Ry)
_LENGTHS = dict.fromkeys(("a", "aa", "ang", "angstrom"), 1.0) | {"nm": 10, "pm": 0.01}
_LENGTHS |= dict.fromkeys(("bohr", "a0", "au"), units.Bohr)
_RATIOS = [(e + r, size, over) for e, size in _ENERGIES.items() for r, over in _LENGTHS.items()]
_UNITS = {
    "energy": _ENERGIES,
    "length": _LENGTHS,
    "force": {name: size / over for name, size, over in _RATIOS} | {"au": units.Ha / units.Bohr},
    "stress": {f"{name}3": size / over**3 for name, size, over in _RATIOS}
    | {"au": units.Ha / units.Bohr**3, "gpa": units.GPa, "kbar": units.GPa / 10, "bar": units.bar},
}
_UNIT_SYSTEMS = {"metal": "eV", "ase": "eV", "real": "kcal/mol Å", "au": "hartree bohr"}

_Layout = tuple[tuple[str, tuple[int, ...]], ...]  # The name and shape of each array of a frame.


class Trajectory:
    """A parsed file, and what was passed over in it."""

    def __init__(self, path: Path, labels: Collection[str], keys: LabelKeys, scratch: Scratch):
        self.name, self._scratch, self.nframes, self._has_steps = str(path), scratch, 0, True
        self._wanted = [name for name in (*LABELS, "atom_pref", *PARAMETERS) if name in labels]
        tensors = ("virial", "stress") if {"virial", "stress"} & dict(keys).keys() else ()
        self._keys = _DEFAULT_KEYS | dict.fromkeys(tensors, ()) | dict(keys)
        # For each layout, its frames' positions in the user's file and in the scratch file.
        self.records: dict[_Layout, tuple[array, array]] = {}
        # Each name and atomic number, with its code and the first atom that has it.
        self.species: dict[tuple[str, int], tuple[int, str]] = {}
        self.keys: dict[str, str] = {}  # All that were met, each with the quantity that it gave.
        # Frames by what they lack and why. Those that lack "" are left out.
        self.lacking: dict[tuple[str, str], list[int]] = defaultdict(list)
        bar: dict[str, Any] = {"unit": "frame", "delay": 2, "leave": False, "disable": None}
        try:
            for atoms in tqdm(read_atoms(path), f"reading {path.name}", **bar):
                if reason := atoms if isinstance(atoms, str) else self._add(atoms):
                    self.lacking["", reason].append(self.nframes)
                self.nframes += 1
        except Exception as error:  # The libraries' many parsers fail with any type.
            cause = f"it cannot be parsed ({type(error).__name__}: {str(error)[:200]})"
            cause = str(error) if isinstance(error, InputError) else cause
            raise InputError(f"{path}, frame {self.nframes}: {cause}") from None
        if not self.nframes:
            raise InputError(f"{path}: the file has no frames")

    def systems(self, type_map: tuple[str, ...]) -> list[System]:
        """In the order of their first frames, with types numbered by ``type_map``."""
        types = np.array([self._model_type(*own, type_map) for own in self.species], np.int32)
        everything, systems = {name for layout in self.records for name, _ in layout}, []
        for layout, (positions, starts) in self.records.items():
            (natoms,), fields = dict(layout)["atype"], frozenset(dict(layout))
            lacks = "".join(f", no {n.replace('box', 'cell')}" for n in sorted(everything - fields))
            name = self.name + f" ({_counted(natoms, 'atom')}{lacks})" * (len(self.records) > 1)
            load = functools.partial(self._load, layout, np.asarray(starts), types)
            own = FrameSet(name, len(starts), natoms, fields, load, positions=positions)
            systems.append(System(name, type_map, (own,), (self.name, self)))
        return systems

    def _load(self, layout: _Layout, starts: Any, types: Any, index: np.ndarray) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for _, shape in layout])
        records = self._scratch.values()[starts[index, None] + np.arange(ends[-1])]
        parts = zip(layout, np.split(records, ends[:-1], axis=1), strict=True)
        found = {name: part.reshape(-1, *shape).copy() for (name, shape), part in parts}
        step = found["step"].astype(np.int64) if self._has_steps else None
        return found | {"atype": types[found["atype"].astype(int)], "step": step}

    def _add(self, atoms: Atoms) -> str | None:
        """Store a frame, or return the reason for leaving it out."""
        frame, weight = _Frame(atoms, self._keys), np.ones(3)
        found = {name: x for name in self._wanted if (x := frame.label(name)) is not None}
        self.keys |= {key: self.keys.get(key) or frame.used.get(key, "") for key in frame.stored}
        if found.keys() - PARAMETERS:
            kind = re.sub("[-_ ]", "", str(frame.info.get("config_type")).lower())
            if len(atoms) == 1 and kind == "isolatedatom":
                return "an isolated atom is a reference, whose energy fitting_net.atom_ener takes"
            # A label of no weight is a placeholder, which must not reach the bias or a test.
            weight = frame.weights()
            for label in found.keys() & itertools.compress(LABELS, weight == 0):
                del found[label]
                frame.passed_over[label] = "its weight is 0"
            if not weight.any() or not found.keys() - PARAMETERS:
                return "the weight is 0"
        for label in (name for name in self._wanted if name not in (*found, *PARAMETERS)):
            self.lacking[label, frame.why_no(label)].append(self.nframes)
        step = atoms.info.get("Timestep")
        self._has_steps &= isinstance(step, int | np.integer)
        found = {"atype": self._codes(atoms), **frame.geometry(), **found, "weight": weight}
        found["step"] = np.array(step if self._has_steps else 0)
        layout = tuple((name, values.shape) for name, values in found.items())
        positions, starts = self.records.setdefault(layout, (array("q"), array("q")))
        positions.append(self.nframes)
        starts.append(self._scratch.size)
        self._scratch.append(np.concatenate([*found.values()], axis=None))
        return None

    def _codes(self, atoms: Atoms) -> np.ndarray:
        if not len(atoms):
            raise InputError("it has no atoms")
        names = atoms.arrays[NAMES].tolist() if NAMES in atoms.arrays else [""] * len(atoms)
        species = list(zip(names, atoms.numbers.tolist(), strict=True))
        for new in sorted(set(species) - self.species.keys()):
            where = f"{self.name}, frame {self.nframes}: atom {species.index(new)}"
            self.species[new] = len(self.species), where
        return np.array([self.species[own][0] for own in species])

    def _model_type(self, name: str, number: int, type_map: tuple[str, ...]) -> int:
        where, types = self.species[name, number][1], list(type_map)
        if -number > len(types):
            rule = f"the model's types are {types}, which a dump without elements numbers from 1"
            raise InputError(f"{where} has type {-number}, but {rule}")
        if number < 0:
            return -number - 1
        for spelling in (name, _symbol(name, number)):
            if (found := type_by_name(spelling, (), types)) >= 0:
                return found
        raise InputError(f"{where} is {spelling}, which is not in the model's type_map {types}")


class _Frame:
    """The values of one `Atoms`, in eV and Å, whatever keys they are under."""

    def __init__(self, atoms: Atoms, keys: dict[str, tuple[str, ...]]) -> None:
        self._atoms, self._keys = atoms, keys
        self.passed_over = {"virial": atoms.info.pop(NO_VIRIAL, "")}  # The reason for each label.
        self.info = {key.lower(): value for key, value in atoms.info.items()}
        # The getters of `Atoms` would zero the forces on atoms that a constraint fixes.
        stored = {**atoms.info, **atoms.arrays, **getattr(atoms.calc, "results", {})}
        stored |= dict.fromkeys(("numbers", "positions", "Timestep", NAMES))
        self.stored = {key: value for key, value in stored.items() if value is not None}
        # The quantity that each key gave.
        self.used = {key: "unit" for key in atoms.info if _UNIT.fullmatch(key)}
        self.used |= {key: "weight" for key in atoms.info if _WEIGHT.fullmatch(key)}
        self._units = _stated_units(self.info)
        self._cell = _checked("the cell", atoms.cell.array) * self._unit("length", "cell")
        self._volume = np.array(abs(np.linalg.det(self._cell)))

    def geometry(self) -> dict[str, np.ndarray]:
        pbc, cell = self._atoms.pbc, self._cell
        coord = _checked("positions", self._atoms.positions, field="coord") * self._unit("length")
        if not cell[pbc].any(axis=1).all():
            raise InputError(f"pbc is {pbc.tolist()}, but the cell is {cell.tolist()}")
        box = cell_with_open_axes(cell, pbc, coord)
        return {"coord": coord, "volume": self._volume} | ({} if box is None else {"box": box})

    def label(self, quantity: str) -> np.ndarray | None:
        """A field of `Frames`, or the stress. It is None if the frame has none."""
        keys, n = self._keys[quantity], len(self._atoms)
        spellings = (s for k in keys for s in (k, *self.stored) if s.lower() == k.lower())
        if (key := next((s for s in spellings if s in self.stored), None)) is None:
            stress = self.label("stress") if quantity == "virial" and self._volume else None
            return None if stress is None else -self._volume * stress
        self.used[key], value = quantity, self.stored[key]
        if quantity in PARAMETERS:
            values, rows = _checked(key, value), (n,) if quantity == "aparam" else ()
            if not values.size or values.size % math.prod(rows):
                raise InputError(f"{key} has {values.size} values, for {n} atoms")
            return values.reshape(*rows, -1)
        shapes: dict[str, Any] = dict.fromkeys(("virial", "stress"), ((3, 3), (9,), (6,)))
        shapes |= {"energy": ((), (1,)), "force": ((n, 3),)}
        values = _checked(key, value, *shapes.get(quantity, ((n,), (n, 1))), field=quantity)
        if quantity == "atom_pref":
            return values
        return values * self._unit(quantity if quantity in _UNITS else "energy", key, quantity)

    def why_no(self, label: str) -> str:
        """Why a label is missing, if the frame seems to hold it."""
        pattern = _LOOKALIKES.get(label, "^$")
        alike = [k for k in self.stored if k not in self.used and re.search(pattern, k.lower())]
        return self.passed_over.get(label) or f"there is {some(alike)}; {_OTHER_KEYS}" * bool(alike)

    def weights(self) -> np.ndarray:
        """The factors on the squared errors of the energy, force and virial."""
        named = ((_WEIGHT.fullmatch(key), value) for key, value in self.info.items())
        stated = {key[1]: _checked(key[0], x, (), (1,), field="weight") for key, x in named if key}
        tensors = ("stress", "virial") if "stress" in self.used.values() else ("virial", "stress")
        tensor = next((stated[name] for name in tensors if name in stated), 1)
        terms = np.array([stated.get("energy", 1), stated.get("force", 1), tensor])
        return stated.get(None, 1.0) * terms

    def _unit(self, dimension: str, *subjects: str) -> float:
        """The size of the unit that is stated for the first of ``subjects``, or for their kind."""
        for subject in (s for s in map(_subject, (*subjects, dimension)) if s in self._units):
            if (size := _UNITS[dimension].get(_plain_unit(self._units[subject]))) is None:
                raise InputError(f"the unit of {subject}, {self._units[subject]!r}, is not known")
            return size
        if dimension in ("energy", "length"):
            return 1.0
        energy, length = self._unit("energy"), self._unit("length")
        if (energy, length) != (1, 1) and not {"energy", "length"} <= self._units.keys():
            remedy = f"that of the {dimension} open; add {dimension}-unit= to its keys"
            raise InputError(f"it states the units {self._units}, which leave {remedy}")
        return energy / length ** (1 if dimension == "force" else 3)


def _stated_units(info: dict[str, Any]) -> dict[str, str]:
    """The units of keys such as ``energy-unit`` or ``units``, by what they are of."""
    stated = {}
    for named, value in ((_UNIT.fullmatch(key), value) for key, value in info.items()):
        if named and (subject := named[1] or named[2]):
            stated[subject] = value
        elif named and isinstance(value, dict):
            stated |= value
        elif named and isinstance(value, str):
            for word in re.findall(r"[^\s,;]+", _UNIT_SYSTEMS.get(_plain_unit(value), value)):
                subject, _, text = word.replace("=", ":").rpartition(":")
                kinds = (kind for kind, sizes in _UNITS.items() if _plain_unit(text) in sizes)
                stated[subject or next(kinds, "length")] = text  # `_unit` refuses an unknown one.
    return {_subject(key): str(text) for key, text in stated.items()}


def _subject(key: str) -> str:
    key = key.lower().replace("lattice", "cell")
    return re.sub(_SUBJECT, lambda found: found[1] or "length", key)


def _plain_unit(text: str) -> str:
    """Spell eV/Å³ as eva3, and kcal mol-1 as kcalmol."""
    text = unicodedata.normalize("NFKD", text).lower().replace("\N{MINUS SIGN}", "-")
    return re.sub(r"-1|s\b|[^a-z0-9]", "", re.sub(r"atomic.*", "au", text))


def _checked(key: str, value: Any, *shapes: tuple[int, ...], field: str = "") -> np.ndarray:
    """The numbers under a key, in the first of ``shapes``."""
    values = np.asarray(numbers(value.split(), key) if isinstance(value, str) else value)
    if values.dtype.kind not in "fiu":
        raise InputError(f"{key} is {str(value)[:40]}, but it must hold numbers")
    if shapes and values.shape not in shapes:
        wanted = " or ".join(map(str, shapes)) if shapes[0] else "that of one number"
        raise InputError(f"the shape of {key} is {values.shape}, but it must be {wanted}")
    check_values(field, values[None], key, None)
    if field in ("virial", "stress") and values.size == 6:
        values = voigt_6_to_full_3x3_stress(values)
    return values.astype(np.float64).reshape(shapes[0] if shapes else values.shape)


def _symbol(name: str, number: int) -> str:
    """The element of a species, or else its name."""
    if name and not number:
        return name.capitalize() if name.capitalize() in atomic_numbers else name
    return chemical_symbols[number] if number < len(chemical_symbols) else f"element {number}"


def completed_type_map(
    files: Sequence[Trajectory], names: tuple[str, ...], ntypes: int | None
) -> tuple[str, ...]:
    """``names``, and then the files' other elements by atomic number, and other species by name."""
    species, known = {own for file in files for own in file.species}, {*map(str.lower, names)}
    symbols = {_symbol(*own) for own in species if own[1] >= 0 and own[0].lower() not in known}
    ordered = sorted(symbols, key=lambda symbol: (atomic_numbers.get(symbol, math.inf), symbol))
    names += tuple(symbol for symbol in ordered if symbol.lower() not in known)
    return names or tuple(f"Type_{n}" for n in range(ntypes or -min(own[1] for own in species)))


def report(files: list[Trajectory], labels: Collection[str], keys: LabelKeys, lax: bool) -> None:
    """Say what was read and what was passed over. Unless ``lax``, each file must give a frame."""
    notes: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(dict)
    for file in files:
        for note, frames in file.lacking.items():
            notes[note][file.name] = frames
        if not file.species and not lax:
            reasons = " or ".join(reason for _, reason in file.lacking)
            raise InputError(f"{file.name}: no frame can be used, since {reasons}")
    met = {key.lower() for file in files for key in file.keys}
    for quantity, own in dict(keys).items():
        is_wanted = quantity.replace("stress", "virial") in labels
        if is_wanted and met and met.isdisjoint(map(str.lower, own)):
            found = f"no frame has that key; {files[0].name} has the keys {some([*files[0].keys])}"
            raise InputError(f"the {quantity} is to be under {' or '.join(own)}, but {found}")
    for file in (own for own in files if {*own.keys.values()}.isdisjoint((*LABELS, "stress"))):
        if hidden := " or ".join({n: n for n, reason in file.lacking if _OTHER_KEYS in reason}):
            found = f"{file.name} has the keys {some([*file.keys])}"
            raise InputError(f"{found}, and so no {hidden}; {_OTHER_KEYS}")
    sets = [(dict(key), len(own)) for file in files for key, (own, _) in file.records.items()]
    kept, unbounded = sum(n for _, n in sets), sum(n for fields, n in sets if "box" not in fields)
    used = {key: quantity for file in files for key, quantity in file.keys.items() if quantity}
    unused = list({key: key for file in files for key in file.keys if labels and key not in used})
    facts = [_counted(kept, "frame"), *[f"{unbounded} of them not periodic"] * bool(unbounded)]
    facts += [f"{quantity} from {key}" for key, quantity in used.items()]
    facts += [f"passing over {some(unused)}"] * bool(unused)
    _log.info("%s: %s", some([file.name for file in files], 1), ", ".join(facts))
    for (label, reason), places in notes.items():
        count = _counted(sum(map(len, places.values())), "frame")
        where = some([f"{name}, {_ranges(frames)}" for name, frames in places.items()])
        what = f"no {label} in {count} ({where})" if label else f"left out {count} ({where})"
        if reason:
            warnings.warn(f"{what}, since {reason}", stacklevel=1)
        elif any(label in fields for fields, _ in sets):
            _log.info(what)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _ranges(frames: list[int]) -> str:
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
    named = [f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs]
    return f"frame{'s' * (len(frames) > 1)} {some(named)}"
