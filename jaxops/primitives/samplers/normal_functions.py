"""The standard normal distribution's quantiles, accurate at the centre and arbitrarily far out.

A key must give the same bits whatever the shapes around it. XLA's logarithm and error functions
round differently in scalar and vector code, so none is used. XLA also fuses a product into a sum
where it can, so a product for which that could go either way is `rounded` first. Nothing divides
per element, because XLA would split the loop there and make the random bits twice.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.kernels.arithmetic import polynomial, reciprocal
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.samplers.normal_tables import QUANTILE_RATIO, SCALED_MILLS_RATIO

# Each of Halley's steps triples the digits of a start that is within 10%.
_HALLEY_STEPS = {32: 2, 64: 3}
_ATANH_TERMS = {32: 5, 64: 10}
_LN2 = math.log(2)


def two_sided_tail(words: tuple[jax.Array, jax.Array], dtype: np.dtype) -> tuple[jax.Array, ...]:
    """A uniform u from 63 bits, as whether u > ½ and as 2·min(u, 1 - u), which is in (0, 1].

    In this form both tails are resolved down to 2⁻⁶³, where a plain float32 stops at 2⁻²⁴.
    """
    high, low = (lax.bitcast_convert_type(word, np.int32) for word in words)
    upper = (high & 0x7FFFFFFF).astype(dtype)
    lower = (lax.shift_right_logical(low, np.int32(1)) | 1).astype(dtype)
    return high < 0, upper * 2.0**-31 + lower * 2.0**-62


def quantile_ratio(tails: jax.Array) -> jax.Array:
    """z / erf(z/√2), given ``tails`` = 1 - erf² = 4·Φ(z)·Φ(-z), which must exceed e⁻⁴⁵."""
    t = 5 / 3 - 40 * reciprocal(15 - _LN2 * _log2(tails))
    return _interleaved(QUANTILE_RATIO[jnp.finfo(tails.dtype).bits], t)


def central_quantile(low: jax.Array, high: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to an interval with low ≤ 0 ≤ high."""
    (erf_low, erfc_low), (erf_high, erfc_high) = (
        _mass_within(jnp.zeros((), bound.dtype), bound) for bound in (-low, high)
    )
    mass = erf_low + erf_high
    below, above = rounded(u * mass), rounded(v * mass)
    erf = jnp.where(u < v, below - erf_low, erf_high - above)
    return erf * quantile_ratio((erfc_low + below) * (erfc_high + above))


def tail_quantile(start: jax.Array, width: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to [start, start + width], less ``start`` ≥ 0.

    It solves for H(offset) = -log(Q(start + offset)/Q(start)), which cannot underflow, and the
    offset keeps its digits where start + offset would round them away.
    """
    within, beyond = _mass_within(start, width)
    target = -rounded(_LN2 * _log2(v + u * beyond, less_one=-u * within))
    # H rises as 1/R, with a curvature between 0.64 and 1.
    slope = 1 / mills(start, jnp.zeros_like(start)).ratio
    root = _rough_sqrt(rounded(slope * slope) + 1.6 * target)
    offset = rounded(2 * target * reciprocal(slope + root))
    for _ in range(_HALLEY_STEPS[jnp.finfo(start.dtype).bits]):
        ratio, growth = mills(start, offset)
        excess = offset * (start + 0.5 * offset) + (
            _LN2 * _log2(1 + growth, less_one=growth) - target
        )
        bend = 1 - 0.5 * excess * (1 - (start + offset) * ratio)
        offset = offset - excess * ratio * reciprocal(bend)
    return offset


class Mills(NamedTuple):
    ratio: jax.Array
    """R = Q/φ at start + offset."""
    growth: jax.Array
    """R(start)/R(start + offset) - 1, accurate however small the offset is."""


def mills(start: jax.Array, offset: jax.Array) -> Mills:
    """Mills' ratio beyond ``start`` ≥ 0, and its change from there."""
    near, far = 1 / (start + 4), reciprocal((start + offset) + 4)
    y_start, y_change = 1 - 8 * near, rounded(8 * near * (offset * far))
    coefficients = SCALED_MILLS_RATIO[jnp.finfo(start.dtype).bits]
    # Horner's partial sums at the start are the coefficients of the divided difference.
    partial_sums = [jnp.full_like(y_start, coefficients[-1])]
    for coefficient in reversed(coefficients[:-1]):
        partial_sums.append(partial_sums[-1] * y_start + coefficient)
    at_start = partial_sums.pop()
    change = rounded(y_change * _interleaved(partial_sums[::-1], y_start + y_change))
    at_end = at_start + change
    growth = (offset * (near * at_start) - change) * reciprocal(at_end)
    return Mills(at_end * far, rounded(growth))


def _mass_within(start: jax.Array, width: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shares of the tail beyond ``start`` that lie within ``width`` of it, and further out."""
    growth = mills(start, width).growth
    density, complement, _ = decay(width * (start + 0.5 * width))
    return (growth + complement) / (1 + growth), density / (1 + growth)


def _interleaved(coefficients: Sequence[Any], x: jax.Array) -> jax.Array:
    """A polynomial as four independent chains, since a single one waits on every step."""
    square = x * x
    return polynomial([polynomial(coefficients[i::4], square * square) for i in range(4)], x)


def _log2(x: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """The binary logarithm of a normal x > 0. Given x - 1 too, it keeps its digits near 1."""
    info, integer = jnp.finfo(x.dtype), np.dtype(f"int{jnp.finfo(x.dtype).bits}")
    bits = lax.bitcast_convert_type(x, integer)
    # x = 2ᵏ·m with m between √½ and √2, and log m = 2·atanh((m - 1)/(m + 1)).
    k = (bits - np.array(0.5**0.5, x.dtype).view(integer)) >> info.nmant
    excess = lax.bitcast_convert_type(bits - (k << info.nmant), x.dtype) - 1
    if less_one is not None:
        excess = jnp.where(k == 0, less_one, excess)
    f = excess * reciprocal(excess + 2)
    series = polynomial([2 / _LN2 / (2 * n + 1) for n in range(_ATANH_TERMS[info.bits])], f * f)
    return f * series + k.astype(np.int32).astype(x.dtype)


def _rough_sqrt(x: jax.Array) -> jax.Array:
    """The square root within 0.1%, by halving the bits and one step of Heron's method."""
    info, integer = jnp.finfo(x.dtype), np.dtype(f"int{jnp.finfo(x.dtype).bits}")
    offset = integer.type((info.maxexp - 1.07) * 2 ** (info.nmant - 1))
    guess = lax.bitcast_convert_type((lax.bitcast_convert_type(x, integer) >> 1) + offset, x.dtype)
    return 0.5 * (guess + x * reciprocal(guess))


def rounded(product: jax.Array) -> jax.Array:
    """The same number, but out of reach of XLA's fusing and reordering of arithmetic."""
    return jnp.where(product == product, product, 0)
