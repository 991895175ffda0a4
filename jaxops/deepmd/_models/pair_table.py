"""The short-range table of ``use_srtab``: from a text file, or ZBL's from the types' names."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxops.deepmd._data.raw_text import TextArray
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.protocols import Statistics

MAX_VALUES = 2**24

_COULOMB = 14.399645  # eV·Å
# The universal screening function of Ziegler, Biersack and Littmark: amplitudes and decay rates.
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_SCREENING_LENGTH = 0.46850  # Å
_ZBL_SPACING = 0.005  # Å
# Within this distance, in Å, a parabola replaces the pole, which no spline could follow.
_ZBL_CORE = 0.03


def is_zbl(source: str) -> bool:
    return source.strip().lower() == "zbl"


def load_pair_table(
    source: str, type_map: Sequence[str], ntypes: int, rcut: float, sw_rmax: float
) -> Statistics:
    """The table out to the cutoff, and the last r that its source has."""
    table = _zbl(type_map, rcut, sw_rmax) if is_zbl(source) else _read(Path(source), ntypes)
    return {"pair_table": _extended(table, rcut, source), "table_end": np.array(table[-1, 0])}


def _read(path: Path, ntypes: int) -> np.ndarray:
    if not path.is_file():
        raise InputError(f'use_srtab: there is no file {path}. "zbl" selects the built-in table')
    text, columns = TextArray(path), 1 + ntypes * (ntypes + 1) // 2
    _check_size(math.prod(text.shape), str(path))
    if text.shape[0] < 2 or text.shape[1] != columns:
        raise InputError(
            f"{path} has {text.shape[0]} rows of {text.shape[1]} numbers, but it needs two or "
            f"more of {columns}: r, and an energy for each pair of the {ntypes} types"
            + text.hint(columns)
        )
    table = text.rows(np.arange(text.shape[0]))
    for row in np.flatnonzero(~np.isfinite(table).all(axis=1))[:1]:
        raise InputError(f"{path}, row {row + 1}: {table[row].tolist()} must be finite")
    r, spacing = table[:, 0], table[1, 0] - table[0, 0]
    if r[0] < 0 or spacing <= 0:
        raise InputError(f"{path}: r must rise from 0 or more, but it starts {r[0]:g}, {r[1]:g}")
    for row in np.flatnonzero(np.abs(r - r[0] - spacing * np.arange(len(r))) > spacing / 10)[:1]:
        raise InputError(
            f"{path}, row {row + 1}: r is {r[row]:g}, but the first two rows set an even grid, on "
            f"which it is {r[0] + row * spacing:g}. If r is rounded, write it with more digits"
        )
    return table


def _extended(table: np.ndarray, rcut: float, source: str) -> np.ndarray:
    """A table that ends short of the cutoff gets a tail that falls to 0, as in deepmd-kit."""
    start, spacing, last = table[0, 0], table[1, 0] - table[0, 0], table[-1, 1:]
    missing = math.ceil(rcut / spacing - start / spacing) - (len(table) - 1)
    if table[-1, 0] >= rcut or missing <= 0:
        return table
    _check_size((len(table) + missing) * table.shape[1], source)
    tail = np.zeros((missing, len(last)))
    if last.any():
        rows = max(missing - 1, 1)
        s = np.arange(1, rows + 1)[:, None] / rows
        tail = (1 - s) ** 2 * (last * (1 + 2 * s) + (last - table[-2, 1:]) * rows * spacing * s)
    r = start + spacing * (len(table) + np.arange(len(tail)))
    return np.vstack([table, np.column_stack([r, tail])])


def _check_size(values: int, source: str) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"the table {source} would hold {values:,} numbers out to the cutoff, but the limit is "
            f"{MAX_VALUES:,}"
        )


def _zbl(type_map: Sequence[str], rcut: float, sw_rmax: float) -> np.ndarray:
    """From `sw_rmax` on it fades, so that a pair can cross the cutoff without a jump."""
    from ase.data import atomic_numbers  # ASE is slow to import.

    for name in type_map:
        if not atomic_numbers.get(name.capitalize()):
            raise InputError(f'use_srtab is "zbl", but the type {name!r} is not a chemical symbol')
    if sw_rmax >= rcut:
        raise InputError(f'with use_srtab "zbl", sw_rmax ({sw_rmax}) must be below rcut ({rcut})')
    charges = np.array([atomic_numbers[name.capitalize()] for name in type_map], float)
    one, other = (charges[index] for index in np.triu_indices(len(charges)))
    r = _ZBL_SPACING * np.arange(math.ceil(rcut / _ZBL_SPACING) + 1)[:, None]
    _check_size(len(r) * len(one), "zbl")

    outside, inverse_length = (
        np.maximum(r, _ZBL_CORE),
        (one**0.23 + other**0.23) / _SCREENING_LENGTH,
    )
    energy, slope = np.zeros((2, len(r), len(one)))
    for amplitude, rate in _SCREENING:
        term = (
            _COULOMB * one * other * amplitude * np.exp(-rate * inverse_length * outside) / outside
        )
        energy, slope = energy + term, slope - term * (rate * inverse_length + 1 / outside)
    energy += slope * (r * r - outside * outside) / (2 * _ZBL_CORE)
    v = np.clip((rcut - r) / (rcut - sw_rmax), 0, 1)
    return np.hstack([r, energy * v**3 * (10 + v * (6 * v - 15))])
