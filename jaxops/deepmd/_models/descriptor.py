"""The environment matrix R as descriptors use it: its statistics, and the features that it gives.

deepmd-kit gives an atom K slots for its neighbours. With R̂ = (R - davg) / dstd a slot's row, and G
its embedding,

    A[c, m] = Σ_k R̂[k, c]·G[k, m] / K,    features[m, p] = Σ_c A[c, m]·A[c, p]

for p below ``axis_neuron``. An empty slot has R = 0. Here the work follows the real neighbours:
like empty slots are one more entry in the sum, weighted by their number.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._device import cpu_barrier
from jaxops.deepmd._models.network import Layer, Statistics
from jaxops.deepmd._models.pairs import Pairs
from jaxops.primitives.environment.matrix import environment_columns, switch

_SMALLEST_DEVIATION = 0.01


@dataclass(frozen=True, kw_only=True)
class EnvironmentDescriptor:
    """davg and dstd are (T, K, 4), by the centre's type."""

    sel: tuple[int, ...]
    rcut: float
    rcut_smth: float
    layers: tuple[Layer, ...]
    axis_neuron: int
    type_one_side: bool = False
    exclude_types: tuple[tuple[int, int], ...] = ()
    set_davg_zero: bool = False
    env_protection: float = 0.0

    def columns(self, xyz: jax.Array, filled: jax.Array) -> list[jax.Array]:
        """The four columns of R."""
        cutoffs = {"rcut": self.rcut, "rcut_smth": self.rcut_smth}
        return environment_columns(
            jnp.unstack(xyz), filled, protection=self.env_protection, **cutoffs
        )

    def switch(self, r: jax.Array) -> jax.Array:
        return switch(r, rcut=self.rcut, rcut_smth=self.rcut_smth)

    def distance(self, xyz: jax.Array, filled: jax.Array) -> jax.Array:
        """The cutoff, where a slot is not filled."""
        x, y, z = jnp.unstack(xyz)
        return jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, self.rcut**2))

    def steepness(self, r: jax.Array) -> tuple[jax.Array, jax.Array]:
        """No less than the norms of the derivatives of R and of the switch in a pair's vector."""
        w, slope = jax.jvp(self.switch, (r,), (jnp.ones_like(r),))
        return 1.5 * (w / r - slope) / r, -slope

    def features(self, sums: jax.Array) -> jax.Array:
        """From K·A, (B, Z, 4, M)."""
        a = sums * (1 / sum(self.sel))
        features = jnp.einsum("bzcm,bzcp->bzmp", a, a[..., : self.axis_neuron], precision="highest")
        return features.reshape(*sums.shape[:2], -1)

    def feature_factors(self, earlier_sel: tuple[int, ...], width: int) -> np.ndarray:
        """How the divisor K scales each of `width` features, of which `features` are the first."""
        is_scaled = np.arange(width) < self.layers[-1].n_out * self.axis_neuron
        return np.where(is_scaled, (sum(earlier_sel) / sum(self.sel)) ** 2, 1.0)

    def input_range(self, statistics: Statistics, nearest: float) -> tuple[float, float]:
        davg, dstd = (statistics[name][..., 0] for name in ("davg", "dstd"))
        return float((-davg / dstd).min()), float(((1 / nearest - davg) / dstd).max())

    def measure(self, pairs: Pairs) -> jax.Array:
        """For R₀ and then the vector columns: the count of values, their sum, that of squares."""
        radial, x, y, z = self.columns(pairs.xyz, pairs.neighbor_type >= 0)
        terms = jnp.stack([radial, radial * radial, x + y + z, x * x + y * y + z * z], 2)
        sums = terms.sum(axis=-1).reshape(*radial.shape[:2], 2, 2)
        counts = jnp.asarray([[sum(self.sel)], [3 * sum(self.sel)]], sums.dtype)
        return jnp.concatenate([jnp.broadcast_to(counts, (*sums.shape[:3], 1)), sums], axis=-1)

    def statistics_from(self, sums: np.ndarray, dstd_if_absent: float) -> Statistics:
        counts = sums[..., 0]
        mean, square = np.moveaxis(sums[..., 1:], -1, 0) / np.maximum(counts, 1)
        dstd = np.sqrt(np.maximum(square - mean**2, _SMALLEST_DEVIATION**2))
        dstd = np.where(counts > 0, dstd, dstd_if_absent)[:, [0, 1, 1, 1]]
        davg = np.zeros_like(dstd)
        if not self.set_davg_zero:
            davg[:, 0] = mean[:, 0]
        davg, dstd = (np.repeat(x[:, None], sum(self.sel), axis=1) for x in (davg, dstd))
        return {"davg": davg, "dstd": dstd}

    def hashed_settings(self, ntypes: int, mixes_types: bool) -> dict[str, Any]:
        return {
            "type": "se_a",
            "ntypes": ntypes,
            "rcut": round(self.rcut, 2),
            "rcut_smth": round(self.rcut_smth, 2),
            "nsel": sum(self.sel),
            "sel": self.sel,
            "mixed_types": mixes_types,
        }


def extended(slots: jax.Array, more: Any, count: int = 1) -> jax.Array:
    """Rows with `count` entries added, for empty slots."""
    more = jnp.broadcast_to(jnp.asarray(more, slots.dtype), (*slots.shape[:-1], count))
    # XLA does not vectorise a loop with a concatenation in it.
    return cpu_barrier(jnp.concatenate([slots, more], axis=-1))
