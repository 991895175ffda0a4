"""A pair potential from a table, which takes over from the net where atoms come close.

    σ = Σ r·exp(-r/α) / Σ exp(-r/α),    e = (1 - λ(σ))·net + λ(σ)·½ Σ φ(r)

σ is a soft minimum of a centre's distances, and λ falls from 1 at ``sw_rmin`` to 0 at ``sw_rmax``.
The statistic "pair_table" has a row for each r of an even grid: r, and then φ for the pairs of
types 0-0, 0-1, ..., 1-1, .... "table_shift" (T,) is what the table's term lacks of the energy bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import softmax
from jaxops._neighbors.bits import take
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.network import Statistics
from jaxops.deepmd._models.pairs import Pairs
from jaxops.primitives.environment.matrix import switch

DEFAULT_ALPHA = 0.1


@dataclass(frozen=True)
class ShortRange:
    sw_rmin: float
    sw_rmax: float
    smin_alpha: float

    def __post_init__(self) -> None:
        if not (0 <= self.sw_rmin < self.sw_rmax < np.inf and 0 < self.smin_alpha < np.inf):
            raise InputError(
                f"sw_rmin is {self.sw_rmin}, sw_rmax {self.sw_rmax} and smin_alpha "
                f"{self.smin_alpha}, but sw_rmin must be below sw_rmax, and smin_alpha above 0"
            )

    def __call__(self, statistics: Statistics, pairs: Pairs) -> tuple[jax.Array, jax.Array]:
        """λ and the table's term (B, Z). That is NaN if a pair is closer than the table's start."""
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
    table = statistics["pair_table"]
    grid = np.array([table[0, 0], table[1, 0] - table[0, 0]])
    return {
        "spline": spline_of(table),
        "spline_grid": grid,
        "table_shift": statistics["table_shift"],
    }


def spline_of(table: np.ndarray) -> np.ndarray:
    """Cubics (pairs, rows - 1, 4) in a piece's own unit, highest power first, with level ends."""
    from scipy.interpolate import CubicSpline  # Slow to import, and few models have a table.

    return CubicSpline(np.arange(len(table)), table[:, 1:], bc_type="clamped").c.T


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
    try:
        text = path.read_text(encoding="utf-8-sig").replace(",", " ").replace(";", " ")
        table = np.loadtxt(text.splitlines(), ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} is not a table of numbers: {error}") from None
    columns = 1 + ntypes * (ntypes + 1) // 2
    if len(table) < 2 or table.shape[1] != columns:
        raise InputError(
            f"{path} has {len(table)} rows of {table.shape[1]} numbers, but it needs two or "
            f"more of {columns}: r, and an energy for each pair of the {ntypes} types"
        )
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
