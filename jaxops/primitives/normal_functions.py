"""The standard normal distribution's quantiles, accurate at the centre and arbitrarily far out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.exponential import polynomial
from jaxops.primitives.normal_tables import QUANTILE_RATIO, SCALED_MILLS_RATIO

# Each of Halley's steps triples the digits of a start that is within 10%.
_HALLEY_STEPS = {32: 2, 64: 3}


def two_sided_tail(words: tuple[jax.Array, jax.Array], dtype: np.dtype) -> tuple[jax.Array, ...]:
    """A uniform u from 63 bits, as whether u > ½ and as 2·min(u, 1 - u), which is in (0, 1].

    In this form both tails are resolved down to 2⁻⁶⁴, where a plain float32 stops at 2⁻²⁴.
    """
    high, low = (lax.bitcast_convert_type(word, np.int32) for word in words)
    upper = (high & 0x7FFFFFFF).astype(dtype)
    lower = (lax.shift_right_logical(low, np.int32(1)) | 1).astype(dtype)
    return high < 0, upper * 2.0**-31 + lower * 2.0**-62


def quantile_ratio(tails: jax.Array) -> jax.Array:
    """z / erf(z/√2), given ``tails`` = 1 - erf² = 4·Φ(z)·Φ(-z), which must exceed e⁻⁴⁵."""
    t = 5 / 3 - 40 / (15 - jnp.log(tails))
    return polynomial(QUANTILE_RATIO[jnp.finfo(tails.dtype).bits], t)


def central_quantile(low: jax.Array, high: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to an interval with low ≤ 0 ≤ high."""
    low, high = low * 0.5**0.5, high * 0.5**0.5
    erf_low, erf_high = lax.erf(low), lax.erf(high)
    mass = erf_high - erf_low
    tails = (lax.erfc(-low) + u * mass) * (lax.erfc(high) + v * mass)
    return (v * erf_low + u * erf_high) * quantile_ratio(tails)


class Mills(NamedTuple):
    ratio: jax.Array
    """R = Q/φ at start + offset."""
    growth: jax.Array
    """R(start)/R(start + offset) - 1, accurate however small the offset is."""


def mills(start: jax.Array, offset: jax.Array) -> Mills:
    """Mills' ratio beyond ``start`` ≥ 0, and its change from there."""
    near, far = 1 / (start + 4), 1 / ((start + offset) + 4)
    y_start, y_change = 1 - 8 * near, 8 * near * (offset * far)
    coefficients = SCALED_MILLS_RATIO[jnp.finfo(start.dtype).bits]
    # Horner's partial sums at the start are the coefficients of the divided difference.
    partial_sums = [jnp.full_like(y_start, coefficients[-1])]
    for coefficient in reversed(coefficients[:-1]):
        partial_sums.append(partial_sums[-1] * y_start + coefficient)
    at_start = partial_sums.pop()
    change = y_change * polynomial(partial_sums[::-1], y_start + y_change)
    return Mills(
        (at_start + change) * far, (offset * near * at_start - change) / (at_start + change)
    )


def tail_quantile(start: jax.Array, width: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """The quantile u = 1 - v of the normal cut to [start, start + width], less ``start`` ≥ 0.

    It solves for H(offset) = -log(Q(start + offset)/Q(start)), which cannot underflow, and the
    offset keeps its digits where start + offset would round them away.
    """

    def hazard(offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        ratio, growth = mills(start, offset)
        return offset * (start + 0.5 * offset) + jnp.log1p(growth), ratio

    total, _ = hazard(width)
    below = u * -jnp.expm1(-total)
    target = -jnp.where(below < 0.5, jnp.log1p(-below), jnp.log(v + u * jnp.exp(-total)))
    # H rises as 1/R, with a curvature between 0.64 and 1.
    slope = 1 / mills(start, jnp.zeros_like(start)).ratio
    offset = 2 * target / (slope + jnp.sqrt(slope * slope + 1.6 * target))
    for _ in range(_HALLEY_STEPS[jnp.finfo(start.dtype).bits]):
        value, ratio = hazard(offset)
        excess = value - target
        offset = offset - excess * ratio / (1 - 0.5 * excess * (1 - (start + offset) * ratio))
    return offset
