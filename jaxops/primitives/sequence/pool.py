"""Reduce each sequence to one row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._lod import LoDTensor
from jaxops._operands import ArrayOperand
from jaxops.primitives.sequence import arguments, segments

_POOL_TYPES = ("sum", "average", "sqrt", "max", "first", "last")


def sequence_pool(x: LoDTensor, pool_type: str, pad_value: ArrayOperand = 0.0) -> Any:
    """Reduce each innermost sequence to one row, as Paddle's ``sequence_pool``.

        sum: Σ xᵢ    average: Σ xᵢ / n    sqrt: Σ xᵢ / √n    max: max xᵢ    first: x₁    last: xₙ

    ``pool_type`` may be in any letter case. An empty sequence gives ``pad_value``, a number or a
    whole row. The result keeps the outer levels, and is a plain array if there are none.

    ``max`` propagates NaN, and on a tie its whole gradient goes to the first maximum. Integers
    stay integers, except in ``average`` and ``sqrt``. Sums are as accurate as pairwise summation at
    any length, and half precision is summed in float32.

    >>> from jaxops import LoDTensor
    >>> x = LoDTensor.from_lengths(jnp.array([1.0, 2.0, 3.0, 4.0, 5.0]), [[2, 0, 3]])
    >>> sequence_pool(x, "average", pad_value=9)
    Array([1.5, 9. , 4. ], dtype=float32)
    """
    x = arguments.checked_sequences("sequence_pool", "x", x)
    if not isinstance(pool_type, str) or pool_type.lower() not in _POOL_TYPES:
        raise ValueError(
            f"sequence_pool: pool_type must be one of {_POOL_TYPES}, got {pool_type!r}"
        )
    if isinstance(pad_value, bool) and x.dtype != np.bool_:
        raise TypeError(
            f"sequence_pool: pad_value must be a number, got {pad_value}; "
            "Paddle's third argument, is_test, does not exist here"
        )
    pool_type = pool_type.lower()
    dtype = _pooled_dtype(x.dtype, pool_type)
    pad = arguments.checked_pad_value("sequence_pool", pad_value, x.shape[1:], dtype)
    pooled = _pool_and_fill(x.data, x.lod[-1], pad, pool_type=pool_type)
    return arguments.with_levels(pooled, x.lod[:-1])


def sum_over_sequence(x: jax.Array, offsets: jax.Array) -> jax.Array:
    """On each row, the sum of its sequence."""
    total = _pool(x, offsets, pool_type="sum")
    return _pool_grad(total, offsets, pool_type="sum", rows=x.shape[0])


@define.composite
def _pool_and_fill(x: jax.Array, offsets: jax.Array, pad: jax.Array, *, pool_type: str) -> Any:
    # Filling outside the primitive keeps that linear.
    pooled = _pool(x.astype(_pooled_dtype(x.dtype, pool_type)), offsets, pool_type=pool_type)
    fits = segments.fits(offsets, x.shape[0])
    return arguments.fill(pooled, segments.lengths_of(offsets) == 0, pad, fits)


def _pooled_dtype(dtype: np.dtype, pool_type: str) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if pool_type == "max" and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"sequence_pool: x must be real for pool_type 'max', got dtype {dtype}")
    if pool_type in ("average", "sqrt") and not jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    if pool_type == "sum" and not jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize < 4:
        return jax.eval_shape(jnp.sum, np.zeros((), dtype)).dtype
    return dtype


def _end_rows(offsets: jax.Array, pool_type: str) -> jax.Array:
    """Each sequence's first or last row, or -1 if it is empty."""
    row = offsets[:-1] if pool_type == "first" else offsets[1:] - 1
    return jnp.where(segments.lengths_of(offsets) > 0, row, -1)


def _normalised(totals: jax.Array, offsets: jax.Array, pool_type: str) -> jax.Array:
    if pool_type == "sum":
        return totals
    count = jnp.maximum(segments.lengths_of(offsets), 1).astype(jnp.finfo(totals.dtype).dtype)
    return totals / segments.along_rows(jnp.sqrt(count) if pool_type == "sqrt" else count, totals)


def _formula(x: jax.Array, offsets: jax.Array, *, pool_type: str) -> jax.Array:
    return arguments.nan_unless(segments.fits(offsets, x.shape[0]), _reduced(x, offsets, pool_type))


def _reduced(x: jax.Array, offsets: jax.Array, pool_type: str) -> jax.Array:
    if pool_type in ("first", "last"):
        return segments.take_rows(x, _end_rows(offsets, pool_type))
    wide = x.astype(np.uint8 if x.dtype == np.bool_ else working_dtype(x.dtype))
    if pool_type == "max":
        return segments.reduce_rows(wide, offsets, "max").astype(x.dtype)
    totals = segments.reduce_rows(wide, offsets, "add")
    return _normalised(totals, offsets, pool_type).astype(x.dtype)


def _grad_formula(pooled: jax.Array, offsets: jax.Array, *, pool_type: str, rows: int) -> jax.Array:
    fits = segments.fits(offsets, rows)
    pooled = arguments.nan_unless(fits, pooled)
    if pool_type in ("first", "last"):
        zeros = jnp.zeros((rows, *pooled.shape[1:]), pooled.dtype)
        ends = jnp.where(fits, _end_rows(offsets, pool_type), 0)
        return zeros.at[ends].set(pooled, mode="drop", wrap_negative_indices=False)
    shares = _normalised(pooled.astype(working_dtype(pooled.dtype)), offsets, pool_type)
    return segments.spread(shares.astype(pooled.dtype), offsets, rows)


def _first_maxima(x: jax.Array, maxima: jax.Array, offsets: jax.Array) -> jax.Array:
    """Per sequence and column, the row that ``max`` took; past the rows for an empty sequence."""
    rows = x.shape[0]
    is_maximum = (x == segments.spread(maxima, offsets, rows)) | jnp.isnan(x)
    row = segments.along_rows(segments.row_numbers(rows), x)
    return segments.reduce_rows(jnp.where(is_maximum, row, rows), offsets, "min")


def _jvp(dx: jax.Array, result: Any, x: Any, offsets: jax.Array, *, pool_type: str) -> Any:
    if pool_type != "max":
        return _pool(dx, offsets, pool_type=pool_type)
    if x.shape[0] == 0:
        return None
    # Offsets that do not fit match no row, which would make the gradient zero instead of NaN.
    fits = segments.fits(offsets, x.shape[0])
    taken = jnp.where(fits, _max_index(x, result, offsets), 0)
    return _pick(dx, taken) * arguments.nan_unless(fits, jnp.ones((), dx.dtype))


def _pick_formula(x: jax.Array, taken: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, taken, axis=0, mode="fill", fill_value=0)


def _place_formula(picked: jax.Array, taken: jax.Array, *, rows: int) -> jax.Array:
    x = jax.ShapeDtypeStruct((rows, *picked.shape[1:]), picked.dtype)
    return jax.linear_transpose(lambda x: _pick_formula(x, taken), x)(picked)[0]


def _transpose(ct: jax.Array, x: Any, offsets: jax.Array, *, pool_type: str) -> jax.Array:
    if pool_type == "max":
        raise TypeError("sequence_pool: cannot transpose, as pool_type 'max' is not linear in x")
    return _pool_grad(ct, offsets, pool_type=pool_type, rows=x.shape[0])


_pool = define.structured(
    "sequence_pool",
    _formula,
    infer=lambda x, offsets, **_: x.update(shape=(offsets.size - 1, *x.shape[1:])),
    jvp=(_jvp, None),
    transpose=(_transpose, None),
)
_pool_grad: define.Operator = define.structured(
    "sequence_pool_grad",
    _grad_formula,
    infer=lambda pooled, offsets, *, rows, **_: pooled.update(shape=(rows, *pooled.shape[1:])),
    jvp=("linear", None),
    transpose=(
        lambda ct, pooled, offsets, *, pool_type, rows: _pool(ct, offsets, pool_type=pool_type),
        None,
    ),
)
_max_index = define.structured(
    "sequence_pool_max_index",
    _first_maxima,
    infer=lambda x, maxima, offsets: maxima.update(dtype=np.dtype(np.int32)),
    jvp=None,
)
# These are primitives so that checkify does not take an empty sequence's index for an error.
_pick: define.Operator = define.structured(
    "sequence_pool_max_pick",
    _pick_formula,
    infer=lambda x, taken: x.update(shape=taken.shape),
    jvp=("linear", None),
    transpose=(lambda ct, x, taken: _place(ct, taken, rows=x.shape[0]), None),
)
_place: define.Operator = define.structured(
    "sequence_pool_max_place",
    _place_formula,
    infer=lambda picked, taken, *, rows: picked.update(shape=(rows, *picked.shape[1:])),
    jvp=("linear", None),
    transpose=(lambda ct, picked, taken, *, rows: _pick(ct, taken), None),
)
