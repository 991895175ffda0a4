"""Reductions for formulas and rules. A row runs along axis 0, and any other axes hold more rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Elementwise = Callable[..., jax.Array]

# XLA's CPU reductions cost as much for a few elements as for dozens. Written out, they are
# vectorised across the rows, and share a loop with their neighbours.
_LONGEST_UNROLLED = 16


def is_short(x: jax.Array) -> bool:
    return isinstance(x.shape[0], int) and 0 < x.shape[0] <= _LONGEST_UNROLLED


def row_sum(*rows: jax.Array, of: Elementwise = jnp.asarray) -> jax.Array:
    """Σᵢ of(xᵢ, yᵢ, …) for the rows x, y, …, as accurate as pairwise summation."""
    return _in_pairs(jnp.add, of, rows) if is_short(rows[0]) else jnp.sum(of(*rows), 0)


def row_max(x: jax.Array, of: Elementwise = jnp.asarray) -> jax.Array:
    return _in_pairs(jnp.maximum, of, (x,)) if is_short(x) else jnp.max(of(x), 0, initial=-jnp.inf)


def row_element(x: jax.Array, index: jax.Array) -> jax.Array:
    if is_short(x):  # A gather would keep the whole loop from being vectorised.
        positions = lax.iota(index.dtype, x.shape[0])
        return row_sum(x, positions, of=lambda x, i: jnp.where(i == index, x, 0))
    return jnp.take_along_axis(x, index[None], 0, mode="clip")[0]


def spread(number: jax.Array, row: jax.Array) -> jax.Array:
    """A tangent broadcast along a row, such that reverse mode writes a short row's sum out."""
    return lax.concatenate([number[None]] * row.shape[0], 0) if is_short(row) else number


def once_per_row(number: jax.Array) -> jax.Array:
    """The number itself. XLA repeats cheap steps for each element, but stops at a division."""
    return number / jnp.where(jnp.isnan(number), number, 1)


def unit_scale(size: jax.Array) -> jax.Array:
    """A normal power of two that brings a size from 0 to inf as near to 1 as it can."""
    info = jnp.finfo(size.dtype)
    exponent = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}")) >> info.nmant
    negated = jnp.clip(2 * (info.maxexp - 1) - exponent, 1, 2 * info.maxexp - 3)
    return lax.bitcast_convert_type(negated << info.nmant, size.dtype)


def _in_pairs(combine: Elementwise, of: Elementwise, rows: tuple[jax.Array, ...]) -> jax.Array:
    def over(start: int, stop: int) -> jax.Array:
        middle = (start + stop) // 2
        if middle == start:
            return of(*(lax.index_in_dim(row, start, keepdims=False) for row in rows))
        return combine(over(start, middle), over(middle, stop))

    return over(0, rows[0].shape[0])
