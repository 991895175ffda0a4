"""The standard normal distribution's quantiles, accurate at the centre and arbitrarily far out.

A key must give the same bits whatever the shapes around it. XLA's logarithm and error functions
round differently in scalar and vector code, so none is used. XLA also fuses a product into a sum
where it can, so a product for which that could go either way is `_rounded` first.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.exponential import decay, polynomial
from jaxops.primitives.normal_tables import QUANTILE_RATIO, SCALED_MILLS_RATIO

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
    t = 5 / 3 - 40 / (15 - _LN2 * _log2(tails))
    return polynomial(QUANTILE_RATIO[jnp.finfo(tails.dtype).bits], t)


def central_quantile(low: jax.Array, high: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to an interval with low ≤ 0 ≤ high."""
    (erf_low, erfc_low), (erf_high, erfc_high) = (
        _mass_within(jnp.zeros((), bound.dtype), bound) for bound in (-low, high)
    )
    mass = erf_low + erf_high
    below, above = _rounded(u * mass), _rounded(v * mass)
    erf = jnp.where(u < v, below - erf_low, erf_high - above)
    return erf * quantile_ratio((erfc_low + below) * (erfc_high + above))


def tail_quantile(start: jax.Array, width: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to [start, start + width], less ``start`` ≥ 0.

    It solves for H(offset) = -log(Q(start + offset)/Q(start)), which cannot underflow, and the
    offset keeps its digits where start + offset would round them away.
    """
    within, beyond = _mass_within(start, width)
    target = -_rounded(_LN2 * _log2(v + u * beyond, less_one=-u * within))
    # H rises as 1/R, with a curvature between 0.64 and 1.
    slope = 1 / mills(start, jnp.zeros_like(start)).ratio
    offset = 2 * target / (slope + jnp.sqrt(_rounded(slope * slope) + 1.6 * target))
    for _ in range(_HALLEY_STEPS[jnp.finfo(start.dtype).bits]):
        ratio, growth = mills(start, offset)
        excess = offset * (start + 0.5 * offset) + (
            _LN2 * _log2(1 + growth, less_one=growth) - target
        )
        offset = offset - excess * ratio / (1 - 0.5 * excess * (1 - (start + offset) * ratio))
    return offset


class Mills(NamedTuple):
    ratio: jax.Array
    """R = Q/φ at start + offset."""
    growth: jax.Array
    """R(start)/R(start + offset) - 1, accurate however small the offset is."""


def mills(start: jax.Array, offset: jax.Array) -> Mills:
    """Mills' ratio beyond ``start`` ≥ 0, and its change from there."""
    near, far = 1 / (start + 4), 1 / ((start + offset) + 4)
    y_start, y_change = 1 - 8 * near, _rounded(8 * near * (offset * far))
    coefficients = SCALED_MILLS_RATIO[jnp.finfo(start.dtype).bits]
    # Horner's partial sums at the start are the coefficients of the divided difference.
    partial_sums = [jnp.full_like(y_start, coefficients[-1])]
    for coefficient in reversed(coefficients[:-1]):
        partial_sums.append(partial_sums[-1] * y_start + coefficient)
    at_start = partial_sums.pop()
    change = _rounded(y_change * polynomial(partial_sums[::-1], y_start + y_change))
    at_end = at_start + change
    return Mills(at_end * far, (offset * (near * at_start) - change) / at_end)


def _mass_within(start: jax.Array, width: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shares of the tail beyond ``start`` that lie within ``width`` of it, and further out."""
    growth = mills(start, width).growth
    density, complement, _ = decay(width * (start + 0.5 * width))
    return (growth + complement) / (1 + growth), density / (1 + growth)


def _log2(x: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """The binary logarithm of a normal x > 0. Given x - 1 too, it keeps its digits near 1."""
    info, integer = jnp.finfo(x.dtype), np.dtype(f"int{jnp.finfo(x.dtype).bits}")
    bits = lax.bitcast_convert_type(x, integer)
    # x = 2ᵏ·m with m between √½ and √2, and log m = 2·atanh((m - 1)/(m + 1)).
    k = (bits - np.array(0.5**0.5, x.dtype).view(integer)) >> info.nmant
    excess = lax.bitcast_convert_type(bits - (k << info.nmant), x.dtype) - 1
    if less_one is not None:
        excess = jnp.where(k == 0, less_one, excess)
    f = excess / (excess + 2)
    series = polynomial([2 / _LN2 / (2 * n + 1) for n in range(_ATANH_TERMS[info.bits])], f * f)
    return f * series + k.astype(np.int32).astype(x.dtype)


def _rounded(product: jax.Array) -> jax.Array:
    return jnp.where(product == product, product, 0)
