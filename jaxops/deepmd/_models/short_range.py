"""A pair potential from a table, which takes over from the net where atoms come close.

    σ = Σ r·exp(-r/α) / Σ exp(-r/α),    e = (1 - λ(σ))·net + λ(σ)·½ Σ φ(r)

σ is a soft minimum of a centre's distances, and λ falls from 1 at ``sw_rmin`` to 0 at ``sw_rmax``.
The statistic "pair_table" has a row for each r of an even grid: r, and then φ for the pairs of
types 0-0, 0-1, ..., 1-1, .... "table_shift" (T,) is what the table's term lacks of the energy bias.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import softmax
from jaxops._neighbors.bits import take
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.network import Statistics, Tree, read_array
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._models.schema import NotNegative, Positive, Section, Text, key, squeezed
from jaxops.primitives.environment.matrix import switch

if TYPE_CHECKING:
    from jaxops.deepmd._models.model import Architecture

MAX_VALUES = 2**24
SWITCH_KEYS = ("sw_rmin", "sw_rmax", "smin_alpha")
_NEGLIGIBLE = 1e-3  # eV, about what a good model misses an atom's energy by.

_COULOMB = 14.399645  # eV·Å
# The universal screening function of Ziegler, Biersack and Littmark: amplitudes and decay rates.
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_SCREENING_LENGTH = 0.46850  # Å
_ZBL_SPACING = 0.005  # Å
# Within this distance, in Å, a parabola replaces the pole, which no spline could follow.
_ZBL_CORE = 0.03


class ShortRangeKeys(Section):
    """The table's share of the ``model`` section."""

    path = "model"

    use_srtab: Text | None = key(None, '`"zbl"`, or the file of a short-range table', compare=False)
    sw_rmin: NotNegative = key(0.0, "Between these the net takes over", shown="none")
    sw_rmax: NotNegative = key(0.0, "", shown="none")
    smin_alpha: Positive = key(0.1, "The width of the soft minimum of distances", shown="0.1")
    srtab_add_bias: bool = key(True, "Add the energy bias to the table's too", compare=False)

    def faults(self, given: set[str]) -> Iterator[str]:
        if self.use_srtab is None:
            for name in filter(given.__contains__, SWITCH_KEYS):
                yield f'{name} is given, but there is no table: set use_srtab to "zbl" or a file'
        elif not {"sw_rmin", "sw_rmax"} <= given:
            yield "use_srtab needs both model.sw_rmin and model.sw_rmax"
        elif self.sw_rmin >= self.sw_rmax:
            yield f"sw_rmin is {self.sw_rmin}, but it must be below sw_rmax, {self.sw_rmax}"

    def as_json(self, stored: bool = False) -> Tree:
        unused = () if self.use_srtab else ShortRangeKeys.fields()
        return {name: x for name, x in super().as_json(stored).items() if name not in unused}

    @property
    def short_range(self) -> Callable[[Statistics, Pairs], tuple[jax.Array, jax.Array]] | None:
        """If the model has a table, the function that gives λ and the table's term (B, Z)."""
        return self._table_terms if self.use_srtab else None

    def _table_terms(self, statistics: Statistics, pairs: Pairs) -> tuple[jax.Array, jax.Array]:
        """The term is NaN if a pair is closer than the table's start."""
        filled, (x, y, z) = pairs.neighbor_type >= 0, jnp.unstack(pairs.xyz)
        r = jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, 1))
        sigma = (r * softmax(jnp.where(filled, r * (-1 / self.smin_alpha), -np.inf))).sum(axis=-1)
        weight = switch(sigma, rcut=self.sw_rmax, rcut_smth=self.sw_rmin) * filled.any(axis=-1)

        spline, (start, spacing) = statistics["spline"], statistics["spline_grid"]
        pieces, ntypes = spline.shape[1], len(statistics["table_shift"])
        position = (r - start) / spacing
        piece = jnp.floor(jax.lax.stop_gradient(position))
        centre, neighbor = pairs.centre_type[:, None, None], jnp.maximum(pairs.neighbor_type, 0)
        low, high = jnp.minimum(centre, neighbor), jnp.maximum(centre, neighbor)
        column = low * (2 * ntypes - low - 1) // 2 + high
        row = column * pieces + jnp.clip(piece, 0, pieces - 1).astype(np.int32)
        a3, a2, a1, a0 = jnp.unstack(take(spline.reshape(-1, 4), row), axis=-1)
        u = position - piece
        phi = jnp.where(piece < 0, np.nan, ((a3 * u + a2) * u + a1) * u + a0)
        energy = jnp.where(filled & (piece < pieces), phi, 0).sum(axis=-1) / 2
        return weight, energy - take(statistics["table_shift"], pairs.centre_type)[:, None]


def compact_table(statistics: Statistics) -> Statistics:
    table, shift = statistics["pair_table"], statistics["table_shift"]
    grid = np.array([table[0, 0], table[1, 0] - table[0, 0]])
    return {"spline": spline_of(table), "spline_grid": grid, "table_shift": shift}


def spline_of(table: np.ndarray) -> np.ndarray:
    """Cubics (pairs, rows - 1, 4) in a piece's own unit, highest power first, with level ends."""
    from scipy.interpolate import CubicSpline  # Slow to import, and few models have a table.

    return CubicSpline(np.arange(len(table)), table[:, 1:], bc_type="clamped").c.T


def load_pair_table(a: "Architecture") -> Statistics:
    """The table that ``use_srtab`` names, out to the cutoff, and the last r that its source has."""
    if a.sw_rmax >= a.rcut:
        raise InputError(f"model.sw_rmax is {a.sw_rmax}, but it must be below rcut, {a.rcut}")
    table = _zbl(a) if squeezed(a.use_srtab) == "zbl" else _read(Path(str(a.use_srtab)), a)
    table[:, 0] = np.linspace(table[0, 0], table[-1, 0], len(table))  # A file's r may be rounded.
    return _extended(table, a, a.rcut)


def find_dropped_table(a: "Architecture", folder: Path, closest: float | None) -> Statistics:
    """deepmd-kit's conversion from TensorFlow keeps only the name of the table's file."""
    if squeezed(name := str(a.use_srtab)) == "zbl":
        return load_pair_table(a)
    places = folder / name, folder / Path(name).name, Path(name)
    found = {path.resolve(): _read(path, a) for path in places if path.is_file()}
    dropped = f"model_def_script.use_srtab is {name!r}, but the conversion dropped that table"
    if not found:
        raise InputError(f"{dropped}, and the model needs it. Put it beside the model")
    path, table = next(iter(found.items()))
    for other in (x for x in found if not np.array_equal(table, found[x])):
        raise InputError(f"{dropped}, and {path} and {other} differ. Keep the right one")
    if closest is not None and table[0, 0] > closest:
        raise InputError(f"{dropped}. It cannot be {path}: the data had a pair at {closest:g} Å")
    advice = "If the model was trained with it, `jaxops-dp compress` makes one that holds it"
    warnings.warn(f"{dropped}, so it is read from {path}. {advice}", stacklevel=1)
    return _extended(table, a, a.sw_rmax)  # Its net was trained with any tail beyond.


def read_table_tree(tree: Tree, a: "Architecture") -> Statistics:
    """From a model file's branch of type "pairtab"."""
    if (tree["rcut"], np.sum(tree["sel"])) != (a.rcut, sum(a.descriptor.sel)):
        raise InputError("a short-range table with its own rcut or sel is not supported")
    shape = int(tree["tab"]["nspline"]) + 1, 1 + a.ntypes * (a.ntypes + 1) // 2
    table = read_array(tree["tab"], "vdata", shape, "the short-range table").astype(float)
    if not table[1, 0] > table[0, 0]:
        raise InputError("r in the short-range table must rise")
    return {"pair_table": table, "table_end": np.array(float(tree["tab"]["rmax"]))}


def table_tree(a: "Architecture", statistics: Statistics) -> Tree:
    """The inverse."""
    table = statistics["pair_table"]
    start, spacing, pieces = float(table[0, 0]), float(table[1, 0] - table[0, 0]), len(table) - 1
    columns = np.zeros((a.ntypes, a.ntypes), int)
    columns[np.triu_indices(a.ntypes)] = np.arange(table.shape[1] - 1)
    tab: Tree = {"@class": "PairTab", "@version": 1, "ntypes": a.ntypes, "rcut": a.rcut}
    tab |= {"rmin": start, "rmax": float(statistics["table_end"]), "hh": spacing, "nspline": pieces}
    info = np.array([start, spacing, pieces, a.ntypes], float)
    cubics = spline_of(table)[np.maximum(columns, columns.T)].ravel()
    tab["@variables"] = {"vdata": table, "tab_info": info, "tab_data": cubics}
    return {"type": "pairtab", "tab": tab, "rcut": a.rcut, "sel": sum(a.descriptor.sel)}


def _read(path: Path, a: "Architecture") -> np.ndarray:
    if not path.is_file():
        raise InputError(f'use_srtab: there is no file {path}. "zbl" selects the built-in table')
    try:
        text = re.sub('[,;"]', " ", path.read_text(encoding="utf-8-sig"))
        text = re.sub(r"#(?=N/A|[A-Z/0]+[!?])", "", text)  # A spreadsheet's error is no comment.
        with warnings.catch_warnings(action="ignore"):  # That the file is empty.
            table = np.loadtxt(text.splitlines(), ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} may hold only numbers and # comments: {error}") from None
    if table.shape[1] != (columns := 1 + a.ntypes * (a.ntypes + 1) // 2) or len(table) < 2:
        raise InputError(
            f"{path} has {len(table)} rows of {table.shape[1]} numbers, but it needs two or "
            f"more of {columns}: r, and an energy for each pair of the {a.ntypes} types"
        )
    for row in np.flatnonzero(~np.isfinite(table).all(axis=1))[:1]:
        raise InputError(f"{path}, row {row + 1}: {table[row].tolist()} must be finite")
    r = table[:, 0]
    if not 0 <= r[0] < r[1]:
        raise InputError(f"{path}: r must rise from 0 or more, but it starts {r[0]:g}, {r[1]:g}")
    grid = np.linspace(r[0], r[-1], len(r))
    if abs(r - grid)[row := abs(r - grid).argmax()] > (r[1] - r[0]) / 10:
        raise InputError(f"{path}, row {row + 1}: r is {r[row]:g}, which is off the even grid")
    return table


def _extended(table: np.ndarray, a: "Architecture", reach: float) -> Statistics:
    """With deepmd-kit's made-up tail out to the cutoff, which must be negligible within `reach`."""
    start, spacing, last = table[0, 0], table[1, 0] - table[0, 0], table[-1, 1:]
    end, missing = table[-1, 0], math.ceil(a.rcut / spacing - start / spacing) - (len(table) - 1)
    if (size := (len(table) + max(missing, 0)) * table.shape[1]) > MAX_VALUES:
        raise InputError(f"{a.use_srtab} needs {size:,} numbers, but the limit is {MAX_VALUES:,}")
    if end < a.rcut and missing > 0:
        rows = max(missing - 1, 1) if last.any() else missing
        s, slope = np.arange(1, rows + 1)[:, None] / rows, (last - table[-2, 1:]) * last.any()
        tail = (1 - s) ** 2 * (last * (1 + 2 * s) + slope * rows * spacing * s)
        r = start + spacing * (len(table) + np.arange(rows))
        if (abs(tail[r < reach]) > _NEGLIGIBLE).any():
            raise InputError(
                f"{a.use_srtab} ends at {end:g} Å with {abs(last).max():g} eV, but it must reach "
                f"sw_rmax, and go on to {reach:g} Å or until it is level below {_NEGLIGIBLE:g} eV"
            )
        table = np.vstack([table, np.column_stack([r, tail])])
    return {"pair_table": table, "table_end": np.array(end)}


def _atomic_number(name: str) -> int:
    from ase.data import atomic_numbers  # ASE is slow to import.

    symbol = "H" if name in ("D", "T") else name.capitalize()
    if not atomic_numbers.get(symbol):
        raise InputError(f'use_srtab is "zbl", but the type {name!r} is not a chemical symbol')
    if name != symbol and len(name) > 1 and symbol[0] in "HCNOPS":  # CA is a force field's carbon.
        raise InputError(
            f'use_srtab is "zbl", but the type {name!r} could be the element {symbol} or a force '
            f"field's name for {symbol[0]}. Spell an element {symbol!r}, or give a table's file"
        )
    return atomic_numbers[symbol]


def _zbl(a: "Architecture") -> np.ndarray:
    """From ``sw_rmax`` on it fades, so that a pair can cross the cutoff without a jump."""
    charges = np.array([_atomic_number(name) for name in a.type_map], float)
    one, other = (charges[index] for index in np.triu_indices(len(charges)))
    r = _ZBL_SPACING * np.arange(math.ceil(a.rcut / _ZBL_SPACING) + 1)[:, None]
    outside, scale = np.maximum(r, _ZBL_CORE), (one**0.23 + other**0.23) / _SCREENING_LENGTH
    energy, slope = np.zeros((2, len(r), len(one)))
    for amplitude, rate in _SCREENING:
        term = _COULOMB * one * other * amplitude * np.exp(-rate * scale * outside) / outside
        energy, slope = energy + term, slope - term * (rate * scale + 1 / outside)
    energy += slope * (r * r - outside * outside) / (2 * _ZBL_CORE)
    v = np.clip((a.rcut - r) / (a.rcut - a.sw_rmax), 0, 1)
    return np.hstack([r, energy * v**3 * (10 + v * (6 * v - 15))])
