"""The frames of a file that ASE reads, one at a time.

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
from ase import Atoms
from ase.io import extxyz, formats, lammpsrun

from jaxops.deepmd._data.raw_text import check_last_number
from jaxops.deepmd._data.stored_arrays import reading
from jaxops.deepmd._errors import InputError

# An entry of `Atoms.info`: the frame's ``numbers`` are LAMMPS's types, and not elements.
NUMBERED_TYPES = "jaxops_numbered_types"

_XYZ_KEYS = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "stress", "virial")}
_TRUTH = {"t": True, "true": True, "f": False, "false": False}

_Lines = Iterator[tuple[int, str]]  # With their numbers, from 1.


def read_atoms(path: Path) -> Iterator[Atoms]:
    """Every frame, in order. A fault is an `InputError` that names the file and the frame."""
    frames, count = _frames(path, _format(path)), 0
    while True:
        try:
            atoms = next(frames, None)
        except InputError as error:
            raise InputError(f"{path}, frame {count}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # ASE's many parsers fail with any type.
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise InputError(f"{path}, frame {count}: ASE cannot read it ({cause})") from None
        if atoms is None:
            break
        count += 1
        yield atoms
    if not count:
        raise InputError(f"{path}: the file has no frames")


def _format(path: Path) -> str:
    name = str(path.absolute())  # ASE takes a name that starts with "mysql" for a server's.
    # ASE goes by the name's start first, and would take OUTCAR.xyz for VASP's output.
    if formats.get_compression(name)[0].lower().endswith((".xyz", ".extxyz")):
        return "extxyz"
    with reading(str(path), "a whole file"):
        if not path.stat().st_size:
            raise InputError(f"{path}: the file is empty")
        try:
            found = formats.get_ioformat(formats.filetype(name)).name
        except formats.UnknownFileTypeError:
            with formats.open_with_compression(name, "rb") as file:
                if b"ITEM: TIMESTEP" in file.read(1024):  # ASE misses it in Windows's line ends.
                    return "lammps-dump-text"
            raise InputError(
                f"{path}: it is neither an HDF5 file nor in a format that ASE knows by its name "
                "or content; extended XYZ is named *.xyz"
            ) from None
    if found == "lammps-dump-binary":
        raise InputError(f"{path}: a binary dump of LAMMPS cannot be read; write a text dump")
    return found


def _frames(path: Path, file_format: str) -> Iterator[Atoms]:
    name = str(path.absolute())
    split = {"extxyz": _xyz_frames, "lammps-dump-text": _dump_frames}.get(file_format)
    if split is None:
        yield from formats.iread(name, ":", file_format, False, do_not_split_by_at_sign=True)
        return
    stored: Any = formats.open_with_compression(name, "rb")
    with io.TextIOWrapper(stored, "utf-8-sig", errors="replace") as file:
        # Old Windows tools end a file with Ctrl-Z.
        yield from split(enumerate((line.rstrip("\x1a") for line in file), 1))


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
        text = io.StringIO(f"{count}\nparsed\n" + "".join(row for _, row in rows))
        yield next(extxyz.read_xyz(text, 0, properties_parser=lambda _, info=info: info))


def _xyz_info(comment: str) -> dict[str, Any]:
    """The keys of a comment line, with those that ASE knows in any letter case."""
    # Under their own names, ASE refuses the six numbers of Voigt's notation.
    comment = re.sub(r"(?<!\S)(stress|virial|Lattice)\b(?!-)", lambda key: key[0].upper(), comment)
    parsed = extxyz.key_val_str_to_dict(comment) if comment.strip() else {}
    info = {_XYZ_KEYS.get(key.lower(), key): value for key, value in parsed.items()}
    for key in ("Lattice", "Properties"):
        if key not in info and re.search(rf"(?i)\b{key}\s*=", comment):
            raise InputError(f"{key} is inside quotes or part of another key in the comment line")
    for key in ("Lattice", "stress", "virial"):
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
        fields[::3] = [n.lower() if n.lower() in ("species", "pos") else n for n in fields[::3]]
        info["Properties"] = ":".join(fields)
        if {"pos", "positions"}.isdisjoint(fields):
            raise InputError(f"Properties is {info['Properties'][:200]!r}, which has no pos")
    return info


def _dump_frames(lines: _Lines) -> Iterator[Atoms]:
    filled = ((number, line) for number, line in lines if line.strip())
    header: list[str] = []
    units, count = "metal", 0
    for number, line in filled:
        item = header[-1].strip() if header else ""
        line = " ".join(line.split()) + "\n"
        if item == "ITEM: UNITS":
            units = line.strip()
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
        is_numbered = "element" not in columns and "type" in columns
        if is_numbered:  # ASE would guess elements from the masses.
            columns = ["v_mass" if column == "mass" else column for column in columns]
        text = [*header, f"ITEM: ATOMS {' '.join(columns)}\n", *(row for _, row in rows)]
        atoms = lammpsrun.read_lammps_dump_text(io.StringIO("".join(text)), 0, units=units)
        if atoms.calc:
            del atoms.calc.results["energy"]  # ASE makes up an energy of 0.
        atoms.info[NUMBERED_TYPES] = is_numbered
        yield atoms
        header, count = [], 0
    if header:
        raise InputError("the file is cut short before the frame's atoms")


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
            raise InputError(
                f"line {number} has {found} entries, but each of the {count} atoms needs {width}, "
                "separated by spaces"
            )
    if len(rows) < count:
        raise InputError(f"the file is cut short, after {len(rows)} of the frame's {count} atoms")
