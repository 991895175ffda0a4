"""A decaying exponential in plain arithmetic, for the lowerings of tanh and its relatives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# ln 2 as a short leading part, whose multiples are exact, and the rest.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
# Taylor terms that bring expm1 within a fraction of an ulp for |r| ≤ ln(2)/2.
_TERMS = {32: 7, 64: 13}


class Decay(NamedTuple):
    value: jax.Array
    """exp(-y)."""
    complement: jax.Array
    """1 - exp(-y), accurate for small y."""
    scaled: jax.Array
    """2**shift * exp(-y), accurate even where exp(-y) has underflowed."""


def decay(y: jax.Array, shift: int = 0) -> Decay:
    """exp(-y) for y ≥ 0 or NaN, in three forms from one range reduction, -y = k·ln 2 + r."""
    info = jnp.finfo(y.dtype)
    bias = info.maxexp - 1
    ln2_high, ln2_low = _LN2[info.bits]
    # The cap puts 0 in the exponent field below, which makes the scale exactly zero.
    y = jnp.minimum(y, (bias + shift) * math.log(2))
    k = lax.round(y * -math.log2(math.e), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = (k * -ln2_high - y) - k * ln2_low
    series = [1 / math.factorial(n) for n in range(2, _TERMS[info.bits] + 1)]
    expm1_r = r + r * r * polynomial(series, r)
    scale = power_of_two(k, shift)
    unscaled = scale * 2.0**-shift
    return Decay(
        value=unscaled * (1 + expm1_r),
        complement=(1 - unscaled) - unscaled * expm1_r,
        scaled=scale * (1 + expm1_r),
    )


def power_of_two(k: jax.Array, shift: int = 0) -> jax.Array:
    """2**(k + shift) for a whole-valued float k; zero one step below the normal range."""
    info = jnp.finfo(k.dtype)
    # Adding 2**nmant moves the integer into the low bits, with no slow conversion.
    field = k + float(2**info.nmant + info.maxexp - 1 + shift)
    unsigned = np.dtype(f"uint{info.bits}")
    return lax.bitcast_convert_type(
        lax.bitcast_convert_type(field, unsigned) << info.nmant, k.dtype
    )


def polynomial(coefficients: Sequence[float | jax.Array], x: jax.Array) -> jax.Array:
    """Horner's rule, with the constant term first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return jnp.asarray(total, x.dtype)
