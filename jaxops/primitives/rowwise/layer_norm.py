"""Layer normalisation."""

import functools
import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._lod import Like, LoDTensor, Tensor, rows_of
from jaxops._operands import ArrayOperand
from jaxops._static import is_integer, static_number
from jaxops._sums import broadcast_like, total
from jaxops.primitives.kernels.arithmetic import power
from jaxops.primitives.kernels.rows import Rows, UnrolledRows, on_rows, spread, unit_scale
from jaxops.primitives.rowwise import arguments
from jaxops.primitives.rowwise.mapping import map_rows

_NAME = "layer_norm"


def layer_norm(
    x: Like[Tensor],
    normalized_shape: int | Sequence[int],
    weight: ArrayOperand | None = None,
    bias: ArrayOperand | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardise the last axes, as ``paddle.nn.functional.layer_norm``, to any order.

        y = (x - mean) / √(variance + epsilon) · weight + bias

    ``normalized_shape`` is the shape of those axes. ``weight`` and ``bias`` have it too, or are
    flat, as in Paddle. A mean far larger than the spread costs no digits, and derivatives stay
    accurate where one element dwarfs the others. A constant row gives 0, even if ``epsilon`` is 0.
    Nothing overflows, even at the largest floats.

    >>> print(layer_norm(jnp.array([1000, 1000.0625, 1000.125]), 3).round(4))
    [-1.2224  0.      1.2224]
    """
    rows = arguments.checked_array(_NAME, "x", rows_of(x))
    shape = _checked_shape(normalized_shape, jnp.shape(rows))
    epsilon = static_number(_NAME, "epsilon", epsilon)
    if epsilon < 0:
        raise ValueError(f"{_NAME}: epsilon must not be negative, got {epsilon}")
    weight, bias = _checked_affine("weight", weight, shape), _checked_affine("bias", bias, shape)
    result = _over_last_axes(rows, weight, bias, count=len(shape), epsilon=epsilon)
    return cast(Tensor, x.with_data(result) if isinstance(x, LoDTensor) else result)


def _checked_shape(normalized_shape: Any, whole: tuple[int, ...]) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, list | tuple) else [normalized_shape]
    if not all(is_integer(size) or jax.export.is_symbolic_dim(size) for size in sizes):
        raise TypeError(
            f"{_NAME}: normalized_shape must be a concrete integer or a sequence of them, "
            f"got {reprlib.repr(normalized_shape)}"
        )
    if not sizes or tuple(sizes) != whole[-len(sizes) :]:
        raise ValueError(
            f"{_NAME}: normalized_shape must be the last sizes of x's shape {whole}, "
            f"got {normalized_shape}"
        )
    return whole[-len(sizes) :]


def _checked_affine(argument: str, value: Any, shape: tuple[int, ...]) -> Any:
    value = arguments.checked_optional(_NAME, argument, value)
    shapes = dict.fromkeys([shape, (math.prod(shape),)])
    if value is not None and jnp.shape(value) not in shapes:
        raise ValueError(
            f"{_NAME}: {argument} must have shape {' or '.join(map(str, shapes))}, "
            f"got {jnp.shape(value)}"
        )
    return value


@define.composite
def _over_last_axes(x: Any, weight: Any, bias: Any, *, count: int, epsilon: float) -> jax.Array:
    dtype = arguments.result_dtype(x, weight, bias)
    x = jnp.asarray(x, working_dtype(dtype))

    def shaped(affine: Any) -> jax.Array:
        affine = affine.astype(x.dtype).reshape(x.shape[-count:])
        return broadcast_like(lax.broadcast_to_rank(affine, x.ndim), x)

    y = map_rows(functools.partial(_standardize, epsilon=epsilon), range(x.ndim)[-count:], x)
    y = y if weight is None else y * shaped(weight)
    return (y if bias is None else y + shaped(bias)).astype(dtype)


class _Moments(NamedTuple):
    scale: jax.Array
    """A power of two that keeps sums of x·scale from overflowing."""
    high: jax.Array
    low: jax.Array
    """With ``high``, the mean of x·scale to twice the precision."""
    gain: jax.Array
    """r/scale."""
    r: jax.Array
    """1/√(variance + epsilon), or 0 in place of inf."""

    def standardize(self, x: jax.Array) -> jax.Array:
        return ((x * self.scale - self.high) - self.low) * self.gain


def _moments(rows: Rows, x: jax.Array, epsilon: float) -> _Moments:
    n, tiny = x.size, float(jnp.finfo(x.dtype).tiny)
    # With `rows.scales`, a GPU would make one kernel of it all, but take minutes over its rules.
    scale = rows.once(unit_scale(rows.max(x, jnp.abs, max(math.sqrt(epsilon), tiny))))
    # A sample's mean, corrected by that of the deviations from it, has twice the digits.
    sample = rows.sample(x)
    if epsilon < tiny:
        guess = rows.once(rows.sum(sample, of=lambda x: x * scale) / sample.size)
    else:  # What underflows does not count, so a GPU need not wait a pass for the scale.
        share = 0.5 / jnp.asarray(sample.size, x.dtype)
        guess = rows.once(rows.sum(sample, of=lambda x: x * share) * scale * 2)
    correction = rows.once(rows.sum(x, of=lambda x: x * scale - guess) / n)
    high = guess + correction
    minus_scale = rows.once(-scale)  # XLA would share x·scale between the sums, through memory.
    about_high = rows.once(rows.sum(x, of=lambda x: power(x * minus_scale + high, 2)) / n)
    low = jnp.where(about_high == 0, 0, (guess - high) + correction)
    variance = about_high - power(low, 2)
    square = variance + epsilon * scale * scale
    gain = jnp.where(square == 0, 0, lax.rsqrt(square))
    # Scaling can flush epsilon, which matters only if it is all there is.
    r = jnp.where(variance == 0, epsilon and epsilon**-0.5, gain * scale)
    return _Moments(scale, *map(rows.once, (high, low, gain, r)))


# The plain rule, dy = r·(dx - mean dx - y·mean(y·dx)), cancels at an outlier that makes up nearly
# all of the variance. So the rules measure from the mean of the bulk, which is the row without it.


class _Parts(NamedTuple):
    """y is z in the bulk and s at the outlier, less s/n."""

    z: Any
    """r·(x - the bulk's mean) in the bulk, and 0 at the outlier."""
    s: Any
    """The same for the outlier, or 0 if there is none."""
    r: Any
    bulk_share: Any
    """1 - s²·(n - 1)/n², the share of variance + epsilon that is not the outlier's."""
    bulk: Any
    """1 in the bulk and 0 at the outlier."""
    bulk_size: Any


def _parts_formula(rows: Rows, x: jax.Array, *, epsilon: float) -> _Parts:
    moments, n = _moments(rows, x, epsilon), jnp.asarray(x.size, x.dtype)
    scale, high, low, gain, r = moments
    if x.shape == (2,):  # Either element lies as far out as is possible.
        bulk, found, of_outlier = lax.iota(x.dtype, 2), jnp.array(True), moments.standardize(x[0])
    else:
        # An element's y² is below n - 1, and only one can pass n/2. XLA would turn products with
        # a comparison's result into selects, which do not fuse into the CPU's sums.
        bulk = jnp.clip(jnp.ceil(0.75 * n - 0.5 - power(moments.standardize(x), 2)), 0, 1)
        # All of y sums to 0, so the bulk's sum is the outlier's y, negated. Negating high
        # first keeps XLA from sharing x - high through memory.
        minus_high = rows.once(-high)
        bulk_sum = rows.sum(x, bulk, of=lambda x, b: (x * scale + minus_high) * b) - (n - 1) * low
        of_outlier = rows.once(-bulk_sum * gain)
        found = jnp.abs(of_outlier) > 0.5
    others = jnp.maximum(n - 1, 1)
    bulk_mean = rows.sum(x, bulk, of=lambda x, b: x * scale * b) / others
    high, low = (
        rows.once(jnp.where(found, bulk_mean, high)),
        rows.once(jnp.where(found, 0, low)),
    )
    z = bulk * moments._replace(high=high, low=low).standardize(x)
    s = jnp.where(found, of_outlier * (n / others), 0)
    bulk_share = rows.sum(z, of=jnp.square) / n + epsilon * r * r
    return _Parts(z, s, r, rows.once(bulk_share), bulk, jnp.where(found, others, n))


class _Changes(NamedTuple):
    """The numbers that make up each tangent of a row."""

    bulk_mean: jax.Array
    """r times the tangent of the bulk's mean."""
    growth: jax.Array
    """The tangent of -log r."""
    ds: jax.Array


def _changes(dx: jax.Array, parts: _Parts) -> _Changes:
    z, s, r, bulk_share, bulk, bulk_size = parts
    n = jnp.asarray(dx.size, dx.dtype)
    bulk_mean = total(bulk * dx) * (r / bulk_size)
    of_outlier = total((1 - bulk) * dx) * r - (n - bulk_size) * bulk_mean
    along_bulk = total(z * dx) * (r / n)
    growth = along_bulk + s * ((n - 1) / (n * n)) * of_outlier
    return _Changes(bulk_mean, growth, bulk_share * of_outlier - s * along_bulk)


def _parts_jvp(dx: jax.Array, result: Any, x: jax.Array, *, epsilon: float) -> _Parts:
    parts, n = _Parts(*result), jnp.asarray(x.size, x.dtype)
    bulk_mean, growth, ds = _changes(dx, parts)
    dz = None  # A bulk of one element is its own mean.
    if x.shape != (2,):
        r, mean, stretch = (broadcast_like(each, x) for each in (parts.r, bulk_mean, growth))
        dz = parts.bulk * (r * dx - mean) - parts.z * stretch
    return _Parts(dz, ds, -parts.r * growth, parts.s * (2 * (1 - n) / (n * n)) * ds, None, None)


def _jvp(dx: jax.Array, _: jax.Array, x: jax.Array, *, epsilon: float) -> jax.Array:
    parts, n = _Parts(*_parts(x, epsilon=epsilon)), jnp.asarray(x.size, x.dtype)
    bulk_mean, growth, ds = _changes(dx, parts)
    if x.shape == (2,):
        return (0.5 - parts.bulk) * broadcast_like(ds, x)
    # Each number is spread over the row once, since each spreading is a sum in reverse mode.
    in_bulk = broadcast_like(parts.r, x) * dx + spread(-(bulk_mean + ds / n), x)
    at_outlier = spread(ds * ((n - 1) / n), x)
    return parts.bulk * in_bulk + parts.z * spread(-growth, x) + (1 - parts.bulk) * at_outlier


def _infer_parts(x: Any, *, epsilon: float) -> _Parts:
    number = jax.ShapeDtypeStruct((), x.dtype)
    return _Parts(x, number, number, number, x, number)


_parts = define.structured(
    "layer_norm_parts",
    on_rows(_parts_formula, UnrolledRows),
    infer=_infer_parts,
    jvp=_parts_jvp,
    outputs=6,
)
_standardize = define.structured(
    _NAME,
    on_rows(lambda rows, x, *, epsilon: _moments(rows, x, epsilon).standardize(x), UnrolledRows),
    infer=lambda x, *, epsilon: x,
    jvp=_jvp,
)
