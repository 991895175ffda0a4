"""A pair potential from a table, which takes over from the net where atoms come close.

    σ = Σ r·exp(-r/α) / Σ exp(-r/α),    e = (1 - λ(σ))·net + λ(σ)·½ Σ φ(r)

σ is a soft minimum of a centre's distances, and λ falls from 1 at ``sw_rmin`` to 0 at ``sw_rmax``.
The statistic "pair_table" has a row for each r of an even grid: r, and then φ for the pairs of
types 0-0, 0-1, ..., 1-1, .... "table_shift" (T,) is what the table's term lacks of the energy bias.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import softmax
from jaxops._neighbors.bits import take
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._models.protocols import Statistics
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
