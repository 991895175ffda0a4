"""Summing an embedding through its table, and an estimate of the error that this causes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._table.table import TERMS, Table
from jaxops.primitives.environment.moments import piece_of, polynomial_moments
from jaxops.primitives.matmul import batched_matmul


class TableError(NamedTuple):
    """Estimates to first order, infinite if an input lies beyond the table."""

    force: Any  # eV/Å, on the worst atom.
    energy: Any  # eV, in the energy and in the virial of all the atoms together.
    largest_input: Any

    @classmethod
    def none(cls, dtype: Any) -> "TableError":
        return cls(*jnp.array([0, 0, -np.inf], dtype))

    def joined(self, other: "TableError", xp: Any = jnp) -> "TableError":
        """The error for the atoms of both."""
        largest_input = xp.maximum(self.largest_input, other.largest_input)
        return TableError(xp.maximum(self.force, other.force), self[1] + other[1], largest_input)


def sum_by_table(
    edges: jax.Array, coefficients: jax.Array, types: jax.Array, entries: jax.Array
) -> jax.Array:
    """A[b, z, c] = Σ_k entries[1 + c, b, z, k]·G(entries[0, b, z, k]), of shape (B, Z, W, M).

    G has the polynomials ``coefficients[b, types[b, z, k]]``, out of (B, T, P, TERMS, M).
    """
    (tiles, ntypes, *_, width), (_, size, slots) = coefficients.shape, types.shape
    flat = types.reshape(-1, slots), entries.reshape(len(entries), -1, slots)
    moments = polynomial_moments(edges, *flat, ntypes=ntypes, terms=TERMS)
    rows = moments.reshape(tiles, size * (len(entries) - 1), -1)
    return batched_matmul(rows, coefficients.reshape(tiles, -1, width)).reshape(
        tiles, size, -1, width
    )


def sum_each_group(
    edges: jax.Array, coefficients: jax.Array, groups: jax.Array, entries: jax.Array, count: int
) -> jax.Array:
    """Like `sum_by_table` for one net (P, TERMS, M), but by group: (B, Z, W, count, M)."""
    slots, width = groups.shape[-1], coefficients.shape[-1]
    flat = groups.reshape(-1, slots), entries.reshape(len(entries), -1, slots)
    moments = polynomial_moments(edges, *flat, ntypes=count, terms=TERMS)
    table = coefficients.reshape(-1, width)
    sums = batched_matmul(moments.reshape(-1, len(table)), table)
    return sums.reshape(*groups.shape[:2], -1, count, width)


def estimate_error(
    table: Table, entries: jax.Array, r: jax.Array, steepness: jax.Array, gain: jax.Array
) -> TableError:
    """Carry each piece's error in `sum_by_table` to the results, through these very pairs.

    `steepness` (B, Z, K) is no less than the norm of the entries' derivative in a pair's vector,
    whose length is `r`. `gain` (B, Z) is the norm of the energy's gradient in the sum. Magnitudes
    are added with no credit for signs, so the estimate is usually hundreds of times the true error.
    """
    s, size = entries[0], jnp.sqrt(sum(weight * weight for weight in entries[1:]))
    piece = cpu_barrier(piece_of(table.edges, s))  # Or the lookups repeat it.
    value_error, slope_error = take(table.value_error, piece), take(table.slope_error, piece)
    pair = jnp.where(steepness > 0, steepness * (slope_error * size + value_error), 0)
    force = 2 * (gain * pair.sum(axis=-1)).max()  # An atom is a centre and a neighbour.
    energy = (gain * (r * pair + value_error * size).sum(axis=-1)).sum()
    covered = (s.min() >= table.edges[0]) & (s.max() <= table.edges[-1])
    force, energy = (jnp.where(covered & (e >= 0), e, jnp.inf) for e in (force, energy))
    return TableError(force, energy, s.max())
