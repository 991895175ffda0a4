"""Convolution along each sequence.

The operator is bilinear in the rows and the filter. Its transpose in the rows is itself with the
filter mirrored, and its transpose in the filter is a second bilinear operator.
"""

import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._dtypes import check_dtypes, inexact_dtype, working_dtype
from jaxops._lod import LoDTensor, unchecked_lod_tensor
from jaxops._operands import ArrayOperand
from jaxops._static import is_integer
from jaxops.primitives.sequence import arguments, segments

# Shifting rows copies them, so the formulas shift the narrower of input and output. Below this
# width, one matrix product for all taps of the filter is faster than one for each.
_WIDE = 16


def sequence_conv(
    x: LoDTensor,
    filter: ArrayOperand | Sequence[Any],
    bias: ArrayOperand | Sequence[Any] | None = None,
    padding_start: int | None = None,
) -> LoDTensor:
    """Convolve each innermost sequence with a filter, as Paddle's ``sequence_conv``.

        y[i] = concatenate(x[i + padding_start + j] for j < filter_size) @ filter + bias

    A row outside the sequence of row i counts as zero, so not even NaN or inf reaches another
    sequence. The result keeps the LoD, and its spare rows are zero. Operands promote as in
    ``jax.numpy``, and integers become floats. ``jax.default_matmul_precision`` applies.

    Args:
        x: Rows of shape ``[rows, columns]``.
        filter: Of shape ``[filter_size * columns, num_filters]``, which gives both sizes.
        bias: Of shape ``[num_filters]``.
        padding_start: Static. Where the window starts, relative to its row. The default,
            ``-(filter_size // 2)``, centres it, and ``1 - filter_size`` makes it causal.

    >>> x = LoDTensor.from_lengths(jnp.array([[1.0], [2.0], [3.0], [4.0]]), [[3, 1]])
    >>> sequence_conv(x, jnp.array([[100.0], [10.0], [1.0]])).data.tolist()
    [[12.0], [123.0], [230.0], [40.0]]
    """
    x = arguments.checked_sequences("sequence_conv", "x", x)
    if x.ndim != 2:
        raise ValueError(f"sequence_conv: x must have shape [rows, columns], got shape {x.shape}")
    weights = arguments.array_of("sequence_conv", "filter", filter)
    size = _filter_size(weights.shape, x.shape[1])
    shift = None if bias is None else arguments.array_of("sequence_conv", "bias", bias)
    if shift is not None and shift.shape != weights.shape[1:]:
        raise ValueError(
            f"sequence_conv: bias must have shape {weights.shape[1:]}, one number per filter, "
            f"got shape {shift.shape}"
        )
    if padding_start is None:
        padding_start = -(size // 2)
    elif not is_integer(padding_start):
        raise TypeError(
            "sequence_conv: padding_start must be a static integer, "
            f"got {reprlib.repr(padding_start)}"
        )
    y = _conv_with_bias(x.data, weights, shift, x.lod[-1], size=size, start=int(padding_start))
    return unchecked_lod_tensor(y, x.lod)


def _filter_size(shape: tuple[int, ...], columns: int) -> int:
    if len(shape) == 2:
        size = shape[0] // columns if columns != 0 else 1
        if size != 0 and size * columns == shape[0]:
            return size
    raise ValueError(
        f"sequence_conv: filter must have shape [filter_size * {columns}, num_filters], as x has "
        f"{columns} columns, got shape {shape}"
    )


@define.composite
def _conv_with_bias(
    x: jax.Array, filter: jax.Array, bias: Any, offsets: jax.Array, *, size: int, start: int
) -> jax.Array:
    operands = [x, filter] if bias is None else [x, filter, bias]
    check_dtypes("sequence_conv", ("x", "filter", "bias")[: len(operands)], operands, "inexact")
    dtype = inexact_dtype(jax.ShapeDtypeStruct((), jnp.result_type(*operands)))
    x, filter = x.astype(working_dtype(dtype)), filter.astype(working_dtype(dtype))
    taps = filter.reshape(size, x.shape[1], filter.shape[1])
    y = _conv(x, taps, offsets, start=start, backward=False)
    if bias is not None:  # Adding it outside the primitive keeps that bilinear.
        every_row = jnp.broadcast_to(bias.astype(y.dtype), y.shape)
        y = y + _without_spare_rows(every_row, offsets)
    return y.astype(dtype)


def _without_spare_rows(x: jax.Array, offsets: jax.Array) -> jax.Array:
    return jnp.where((segments.row_numbers(x.shape[0]) < offsets[-1])[:, None], x, 0)


def _shifted(x: jax.Array, distance: int, fill: int) -> jax.Array:
    """Row i is ``x[i + distance]``, or ``fill`` where there is no such row."""
    if not jax.export.is_symbolic_dim(rows := x.shape[0]):
        distance = max(-rows, min(distance, rows))
    widths = [(-distance, distance, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.array(fill, x.dtype), widths)


def _neighbors(
    arrays: Sequence[jax.Array], distances: Sequence[int], offsets: jax.Array
) -> list[jax.Array]:
    """Each array shifted by its distance, with zeros for the rows of other sequences or of none."""
    owner = segments.owners(offsets, arrays[0].shape[0])
    is_held = owner < offsets.size - 1
    return [
        jnp.where((is_held & (_shifted(owner, d, -1) == owner))[:, None], _shifted(x, d, 0), 0)
        for x, d in zip(arrays, distances, strict=True)
    ]


def _windows(x: jax.Array, distances: Sequence[int], offsets: jax.Array) -> jax.Array:
    return jnp.concatenate(_neighbors([x] * len(distances), distances, offsets), axis=1)


def _formula(
    x: jax.Array, filter: jax.Array, offsets: jax.Array, *, start: int, backward: bool
) -> jax.Array:
    size, columns, filters = filter.shape
    distances = range(start, start + size)
    y: Any
    if columns == 1:  # With nothing to contract, XLA makes one loop of it all.
        y = sum(map(jnp.multiply, _neighbors([x] * size, distances, offsets), filter))
    elif columns >= filters >= _WIDE:
        y = sum(_neighbors([x @ tap for tap in filter], distances, offsets))
    elif columns > filters or (backward and columns == filters):
        # At equal widths only the forward pass makes windows, which the filter's gradient shares.
        products = x @ filter.transpose(1, 0, 2).reshape(columns, size * filters)
        y = sum(_neighbors(jnp.split(products, size, axis=1), distances, offsets))
    else:
        y = _windows(x, distances, offsets) @ filter.reshape(size * columns, filters)
    return arguments.nan_unless(segments.fits(offsets, x.shape[0]), _without_spare_rows(y, offsets))


def _filter_grad_formula(
    x: jax.Array, dy: jax.Array, offsets: jax.Array, *, start: int, size: int
) -> jax.Array:
    columns, filters = x.shape[1], dy.shape[1]
    distances = range(start, start + size)
    if columns > filters:  # The gradient in x has the same windows, and XLA shares them.
        windows = _windows(_without_spare_rows(dy, offsets), [-d for d in distances[::-1]], offsets)
        grad = lax.cond(  # Masking copies x, which is slow beside this product.
            offsets[-1] < x.shape[0],
            lambda: _without_spare_rows(x, offsets).T @ windows,
            lambda: x.T @ windows,
        )
        grad = grad.reshape(columns, size, filters).transpose(1, 0, 2)[::-1]
    elif columns >= _WIDE:
        dy = _without_spare_rows(dy, offsets)
        grad = jnp.stack([rows.T @ dy for rows in _neighbors([x] * size, distances, offsets)])
    else:
        grad = _windows(x, distances, offsets).T @ _without_spare_rows(dy, offsets)
        grad = grad.reshape(size, columns, filters)
    return arguments.nan_unless(segments.fits(offsets, x.shape[0]), grad)


def _conv_transposed(dy: jax.Array, filter: jax.Array, offsets: jax.Array, start: int) -> jax.Array:
    # The filter's gradient masks dy too, so XLA can store it once for both.
    dy = _without_spare_rows(dy, offsets)
    mirrored = lax.rev(filter, (0,)).transpose(0, 2, 1)
    return _conv(dy, mirrored, offsets, start=1 - start - filter.shape[0], backward=True)


_conv: define.Operator = define.structured(
    "sequence_conv",
    _formula,
    infer=lambda x, filter, offsets, **_: x.update(shape=(x.shape[0], filter.shape[2])),
    jvp=("linear", "linear", None),
    transpose=(
        lambda ct, x, filter, offsets, *, start, backward: _conv_transposed(
            ct, filter, offsets, start
        ),
        lambda ct, x, filter, offsets, *, start, backward: _filter_grad(
            x, ct, offsets, start=start, size=filter.shape[0]
        ),
        None,
    ),
)
_filter_grad: define.Operator = define.structured(
    "sequence_conv_filter_grad",
    _filter_grad_formula,
    infer=lambda x, dy, offsets, *, start, size: x.update(shape=(size, x.shape[1], dy.shape[1])),
    jvp=("linear", "linear", None),
    transpose=(
        lambda ct, x, dy, offsets, *, start, size: _conv_transposed(dy, ct, offsets, start),
        lambda ct, x, dy, offsets, *, start, size: _conv(
            x, ct, offsets, start=start, backward=False
        ),
        None,
    ),
)
