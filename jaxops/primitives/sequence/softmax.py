"""Softmax within each sequence."""

import math

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._dtypes import inexact_dtype, working_dtype
from jaxops._lod import LoDTensor, unchecked_lod_tensor
from jaxops.primitives.sequence import arguments, segments
from jaxops.primitives.sequence.pool import sum_over_sequence

# Above one half by more than any rounding, so that a sequence has at most one such row.
_DOMINANT = 0.75


def sequence_softmax(x: LoDTensor) -> LoDTensor:
    """Normalise each innermost sequence, as Paddle's ``sequence_softmax``, keeping the LoD.

        yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ), for i and j in one sequence

    ``x`` holds one real value per row; integers become floats. Large values do not overflow, and
    derivatives stay accurate where one yᵢ rounds to 1. A row of -inf gives 0. A sequence that
    holds NaN or +inf, or only -inf, gives NaN and leaves the others alone.

    >>> x = LoDTensor.from_lengths(jnp.array([1000.0, 1001.0, 7.0]), [[2, 0, 1]])
    >>> [round(y, 4) for y in sequence_softmax(x).data.tolist()]
    [0.2689, 0.7311, 1.0]
    """
    x = arguments.checked_sequences("sequence_softmax", "x", x)
    if math.prod(x.shape[1:]) != 1:
        raise ValueError(f"sequence_softmax: x must hold one value per row, got shape {x.shape}")
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"sequence_softmax: x must be real, got dtype {x.dtype}")
    return unchecked_lod_tensor(_widened_softmax(x.data, x.lod[-1]), x.lod)


@define.composite
def _widened_softmax(x: jax.Array, offsets: jax.Array) -> jax.Array:
    dtype = inexact_dtype(x)
    flat = x.reshape(x.shape[0]).astype(working_dtype(dtype))
    return _softmax(flat, offsets).astype(dtype).reshape(x.shape)


def _formula(x: jax.Array, offsets: jax.Array) -> jax.Array:
    rows = x.shape[0]
    weights = jnp.exp(x - segments.spread(segments.reduce_rows(x, offsets, "max"), offsets, rows))
    totals = segments.spread(segments.reduce_rows(weights, offsets, "add"), offsets, rows)
    y = jnp.where(segments.row_numbers(rows) < offsets[-1], weights / totals, 0)
    return arguments.nan_unless(segments.fits(offsets, rows), y)


def _jvp(dx: jax.Array, y: jax.Array, x: jax.Array, offsets: jax.Array) -> jax.Array:
    # dy = y·(dx - Σ y·dx) cancels on a row whose y is near 1. A shift of dx changes nothing, so
    # shift that row's to an exact zero.
    dominant = y > _DOMINANT
    shift = sum_over_sequence(jnp.where(dominant, dx, 0), offsets)
    weighted = y * jnp.where(dominant, 0, dx - shift)
    return weighted - y * sum_over_sequence(weighted, offsets)


_softmax = define.structured(
    "sequence_softmax", _formula, infer=lambda x, offsets: x, jvp=(_jvp, None)
)
