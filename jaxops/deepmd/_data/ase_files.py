"""The frames of a file, one at a time, as ASE's `Atoms`.

Extended XYZ files and LAMMPS dumps are cut into frames here, and ASE parses each. Left to itself,
it ends an XYZ file at a blank line and shortens a dump's cut frame, both without a word.
"""

import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.io import extxyz, formats, lammpsrun

from jaxops.deepmd._data.outputs import NAMES, Steps, opened, program_of
from jaxops.deepmd._data.stored_arrays import check_last_number
from jaxops.deepmd._errors import InputError

NO_VIRIAL = "jaxops_no_virial"  # An entry of `Atoms.info`: why the frame's stress gives no virial.

_XYZ_KEYS = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "stress", "virial")}
_TRUTH = {"t": True, "true": True, "f": False, "false": False}
# A whole quoted value, or else a character with which ASE would swallow the keys that follow.
_QUOTING = re.compile(
    r"""(?<![^\s=])("(?:\\.|[^"\\])*"|'[^']*'|\{.*?\}|\[.*?\])(?![^\s=,])|["'{[\\]"""
)

_Lines = Iterator[tuple[int, str]]  # With their numbers, from 1.


def read_atoms(path: Path) -> Steps:
    """Every frame in order. The ``numbers`` of LAMMPS's types are negative, and 0 is unknown."""
    name = str(path.absolute())  # ASE takes a name that starts with "mysql" for a server's.
    # ASE goes by the name's start first, and would take OUTCAR.xyz for VASP's output.
    is_xyz = formats.get_compression(name)[0].lower().endswith((".xyz", ".extxyz"))
    with opened(path) as file:
        if not is_xyz and (read_steps := program_of(path)):
            yield from read_steps(file, path)
            return
        found = "extxyz" if is_xyz else _format(name, file.read(1024))
        if split := {"extxyz": _xyz_frames, "lammps-dump-text": _dump_frames}.get(found):
            file.seek(0)
            yield from split(enumerate(file, 1))
            return
    yield from formats.iread(name, ":", found, False, do_not_split_by_at_sign=True)


def _format(name: str, start: str) -> str:
    if "ITEM: TIMESTEP" in start:
        return "lammps-dump-text"
    try:
        found = formats.get_ioformat(formats.filetype(name)).name
    except formats.UnknownFileTypeError:
        found = None
    if found == "lammps-dump-binary":
        raise InputError("a binary dump of LAMMPS cannot be read; write a text dump")
    # ASE takes any *.log for Gaussian's and any *.out for Quantum ESPRESSO's.
    if found in (None, "gaussian-out", "espresso-out", "vasp-out", "vasp-xml", "aims-output"):
        raise InputError("its name and its first lines show no known format; XYZ is named *.xyz")
    return str(found)


def _xyz_frames(lines: _Lines) -> Iterator[Atoms]:
    filled = ((number, line) for number, line in lines if line.strip())
    headers = ((number, line) for number, line in filled if not line.lstrip().startswith("#"))
    for number, header in headers:
        count = _atom_count(number, header)
        comment = next(lines, (0, ""))[1]
        rows = list(itertools.islice(filled, 1))
        if rows and not comment.strip() and "=" in rows[0][1]:  # The blank line was no comment.
            comment = rows.pop()[1]
        rows += itertools.islice(filled, count - len(rows))
        info = _xyz_info(comment)
        widths = info["Properties"].split(":")[2::3] if "Properties" in info else None
        _check_rows(rows, count, widths and sum(map(int, widths)))
        if not rows[-1][1][-1].isspace():
            words = [word for _, row in rows[-3:] for word in row.split() if "." in word]
            if words and words[-1] == rows[-1][1].split()[-1]:
                check_last_number(words, f"line {rows[-1][0]}")
        layout = {key: info.pop(key) for key in ("Lattice", "Properties", "pbc") if key in info}
        layout.setdefault("Properties", f"{NAMES}:S:1:pos:R:3")
        text = io.StringIO(f"{count}\nparsed\n" + "".join(row for _, row in rows))
        atoms = next(extxyz.read_xyz(text, 0, properties_parser=lambda _, keys=layout: keys))
        atoms.info = info
        if "Stress" in info and ("Timestep" in info or "Potential_energy" in info):
            _convert_lammps_stress(atoms)
        elif "Stress" in info:
            info.setdefault("stress", info.pop("Stress"))
        yield atoms


def _xyz_info(comment: str) -> dict[str, Any]:
    """The keys of a comment line, with those that ASE knows in any letter case."""
    if "CELL(" in comment:
        raise InputError("its cell and units are in i-PI's notation; convert it to extended XYZ")
    # ASE would take the next key for an empty value.
    comment = re.sub(r"""=(""|'')?\s+(?=[\w-]+=)""", "=_ ", comment)
    comment = _QUOTING.sub(lambda found: found[1] or f"\\{found[0]}", comment)
    # Under their own names, ASE refuses the six numbers of Voigt's notation.
    comment = re.sub(r"(?<!\S)(stress|virial|Lattice)\b(?!-)", lambda key: key[0].upper(), comment)
    parsed = extxyz.key_val_str_to_dict(comment) if comment.strip() else {}
    pressure = {"Stress": parsed.pop("Stress")} if "Stress" in parsed else {}  # Maybe LAMMPS's.
    info = {_XYZ_KEYS.get(key.lower(), key): value for key, value in parsed.items()} | pressure
    for key in ("Lattice", "Properties"):
        if key not in info and re.search(rf"(?i)\b{key}\s*=", comment):
            raise InputError(f"{key} is inside quotes or part of another key in the comment line")
    for key in ("Lattice", "stress", "Stress", "virial"):
        if info.get(key) is True:  # A bare word in a free comment.
            del info[key]
        elif np.shape(info.get(key, ())) == (9,):
            info[key] = np.reshape(info[key], (3, 3), order="F")
    if "Lattice" in info and np.shape(info["Lattice"]) != (3, 3):
        raise InputError(f"Lattice is {str(info['Lattice'])[:200]!r}, but it must be nine numbers")
    if isinstance(pbc := info.get("pbc"), str):  # ASE would take any such text as true.
        info["pbc"] = [_TRUTH.get(word) for word in pbc.lower().replace(",", " ").split()]
        if None in info["pbc"]:
            raise InputError(f'pbc is {pbc[:40]!r}, but it must be like "T T F"')
    if "Properties" in info:
        fields = str(info["Properties"]).split(":")
        fields[1::3] = [kind.upper() for kind in fields[1::3]]
        # ASE would refuse a species that is no element, such as D or OW.
        known = {"species": NAMES, "symbols": NAMES, "pos": "pos"}
        fields[::3] = [known.get(name.lower(), name) for name in fields[::3]]
        info["Properties"] = ":".join(fields)
        if {"pos", "positions"}.isdisjoint(fields):
            raise InputError(f"Properties has the columns {fields[3::3]}, and no pos")
    return info


def _convert_lammps_stress(atoms: Atoms) -> None:
    """LAMMPS's ``Stress`` is a pressure in bar, of which the atoms' motion is a part."""
    info, arrays = atoms.info, atoms.arrays
    virial = np.reshape(info.pop("Stress"), (3, 3)) * units.bar * atoms.cell.volume
    velocity = arrays["vel"] / (1000 * units.fs) if "vel" in arrays else None
    if velocity is not None and "mass" in arrays:
        virial -= (arrays["mass"] * velocity.T) @ velocity
    elif info.get("Temperature") != 0 and (velocity is None or velocity.any()):
        info[NO_VIRIAL] = "LAMMPS's Stress has a kinetic part, which needs dump_modify mass yes"
        return
    info.setdefault("stress", -virial / atoms.cell.volume)


def _dump_frames(lines: _Lines) -> Iterator[Atoms]:
    filled = ((number, line) for number, line in lines if line.strip())
    header: list[str] = []
    style, count = "metal", 0
    carbon_types: set[str] = set()
    for number, line in filled:
        item = header[-1].strip() if header else ""
        line = " ".join(line.split()) + "\n"
        if item == "ITEM: UNITS":
            style = line.strip()
        elif item == "ITEM: NUMBER OF ATOMS":
            count = _atom_count(number, line)
        elif line.startswith("ITEM: BOX BOUNDS") and not re.search(r"( [pfsm]{2}){3}$", line):
            raise InputError(f"line {number} must end in the three boundaries, such as pp pp pp")
        elif not header and not line.startswith("ITEM:"):
            raise InputError(f"line {number} is {line.strip()[:40]!r}, but it must start an ITEM")
        if not line.startswith("ITEM: ATOMS"):
            header.append(line)
            continue
        columns = line.split()[2:]
        rows = list(itertools.islice(filled, count))
        _check_rows(rows, count, len(columns))
        if rows and not rows[-1][1].endswith("\n"):
            raise InputError(f"the file is cut short in line {rows[-1][0]}, which has no line end")
        cells = zip(*(row.split() for _, row in rows), strict=True)
        table = dict(zip(columns, cells, strict=False))
        names = table.pop("element", None)
        if names and set(names) == {"C"}:
            _check_carbon(table, carbon_types)
        is_numbered = "type" in table and not names
        if names or is_numbered:  # ASE would guess elements from the masses.
            table.pop("mass", None)
            table.setdefault("type", ("1",) * count)
        table["i_row"] = tuple(map(str, range(count)))  # ASE sorts the atoms by id.
        text = [*header, f"ITEM: ATOMS {' '.join(table)}\n"]
        text += (" ".join(row) + "\n" for row in zip(*table.values(), strict=True))
        atoms = lammpsrun.read_lammps_dump_text(io.StringIO("".join(text)), 0, units=style)
        order, atoms.info = atoms.arrays.pop("i_row"), {"Timestep": atoms.info["timestep"]}
        if atoms.calc:
            del atoms.calc.results["energy"]  # ASE makes up an energy of 0.
        if names:
            atoms.arrays[NAMES], atoms.numbers[:] = np.array(names)[order], 0
        elif is_numbered:
            if atoms.numbers.min() < 1:
                raise InputError(f"it has type {atoms.numbers.min()}, but LAMMPS counts from 1")
            atoms.numbers *= -1
        yield atoms
        header, count = [], 0
    if header:
        raise InputError("the file is cut short before the frame's atoms")


def _check_carbon(table: dict[str, tuple[str, ...]], types: set[str]) -> None:
    """LAMMPS calls every atom C unless it is told the elements. ``types`` holds those met."""
    types.update(table.get("type", ()))
    masses = np.array(table.get("mass", ()), float)
    if (abs(masses - 12.5) > 1.6).any() if len(masses) else len(types) > 1:  # From 11 to 14.
        raise InputError(
            "its element column calls atoms of several types or of other masses C, as LAMMPS does "
            "without dump_modify element. Give that command, or dump type and no element; if all "
            "atoms are carbon, dump mass too"
        )


def _atom_count(number: int, line: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,9}", line.strip()):
        raise InputError(
            f"line {number} is {line.strip()[:40]!r}, but it must be the number of atoms, from 1. "
            "The file must be UTF-8 text, in which a title starts with #"
        )
    return int(line)


def _check_rows(rows: list[tuple[int, str]], count: int, width: int | None) -> None:
    """Require a row for each atom, of ``width`` entries or else of as many as the first has."""
    for number, row in rows:
        found = len(row.split())
        width = width or max(found, 4)
        if found != width:
            rule = f"each of the {count} atoms needs {width}, separated by spaces"
            raise InputError(f"line {number} has {found} entries, but {rule}")
    if len(rows) < count:
        raise InputError(f"the file is cut short, after {len(rows)} of the frame's {count} atoms")
