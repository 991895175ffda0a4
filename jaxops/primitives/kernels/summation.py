"""Sums by index whose rounding error grows with the logarithm of the number of terms.

A scatter adds its terms one after another, so a million equal float32 values come out 1% off.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_CHUNK_BITS = 3
_CHUNK = 1 << _CHUNK_BITS
_MOST_ROWS = 2**31


def add_sorted(totals: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """``totals.at[index].add(terms)`` where equal indices are adjacent, dropping bad ones.

    In each chunk of rows, the terms that share the first row's index go to a subtotal instead,
    which is a term of the next pass. So a pass adds at most a chunk of terms in any one place.
    """
    size = totals.shape[0]
    subtotals = _subtotals_per_pass(index.size) if jnp.issubdtype(terms.dtype, jnp.inexact) else []
    index = jnp.where(index < size, index, -1)
    # With one scatter into one array, XLA computes the terms once and updates in place.
    sums = jnp.pad(totals, [(0, sum(subtotals))] + [(0, 0)] * (totals.ndim - 1))
    start = size
    for count in subtotals:
        chunk = lax.iota(np.int32, index.size) >> _CHUNK_BITS
        first = _take(index, lax.iota(np.int32, count) << _CHUNK_BITS)
        sums = _scatter(sums, jnp.where(index == _take(first, chunk), start + chunk, index), terms)
        index, terms, start = first, lax.slice_in_dim(sums, start, start + count), start + count
    return lax.slice_in_dim(_scatter(sums, index, terms), 0, size)


def add_unsorted(totals: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """`add_sorted` for an index in any order."""
    index, order = lax.sort_key_val(index, lax.iota(np.int32, index.size))
    return add_sorted(totals, index, _take(terms, order))


def add_in_float64(totals: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """`add_unsorted` of real terms for the CPU, where XLA's sort is slow and float64 is not.

    Terms that are float64 already gain nothing: they are added one after another.
    """
    with jax.enable_x64(True):
        wide = _scatter(totals.astype(np.float64), index, terms.astype(np.float64))
        return wide.astype(totals.dtype)


def _scatter(totals: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    return totals.at[index].add(terms, mode="drop", wrap_negative_indices=False)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _subtotals_per_pass(rows: int) -> list[int]:
    most_rows = _MOST_ROWS if jax.export.is_symbolic_dim(rows) else rows
    counts = []
    while most_rows > _CHUNK:
        rows, most_rows = ((n + _CHUNK - 1) // _CHUNK for n in (rows, most_rows))
        counts.append(rows)
    return counts
