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
# (expm1(r) - r)/r² for |r| ≤ ln(2)/2: interpolated at Chebyshev nodes, and Taylor's series.
_EXPM1 = {
    32: (0.5, 0.16666577, 0.0416665546, 0.00836317905, 0.00139261836),
    64: tuple(1 / math.factorial(n) for n in range(2, 14)),
}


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
    cap = (bias + shift) * math.log(2)
    y = jnp.where(y > cap, cap, y)  # One instruction, where `minimum` takes three.
    k = lax.round(y * -math.log2(math.e), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = (k * -ln2_high - y) - k * ln2_low
    expm1_r = r + r * r * polynomial(_EXPM1[info.bits], r)
    scale = power_of_two(k, shift)
    scaled, unscaled = scale * (1 + expm1_r), scale * 2.0**-shift
    return Decay(scaled * 2.0**-shift, (1 - unscaled) - unscaled * expm1_r, scaled)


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


def reciprocal(x: jax.Array) -> jax.Array:
    """1/x within an ulp, for a normal x > 0 whose reciprocal is normal too.

    On the CPU, XLA ends a loop at a division whose result is used twice, and goes through memory.
    """
    info = jnp.finfo(x.dtype)
    integer = np.dtype(f"int{info.bits}")
    # Negating the bits negates the exponent, and this offset leaves the guess within 5%.
    offset = integer.type((2 * (info.maxexp - 1) - 0.1) * 2**info.nmant)
    inverse = lax.bitcast_convert_type(offset - lax.bitcast_convert_type(x, integer), x.dtype)
    for _ in range(2 if info.bits == 32 else 3):  # Each step cubes the error.
        error = 1 - x * inverse
        inverse = inverse + inverse * (error + error * error)
    return inverse


def power(x: jax.Array, exponent: int) -> jax.Array:
    """A positive power by products, since JAX's ``**`` refuses some shardings."""
    if exponent == 1:
        return x
    half = power(x * x, exponent // 2)
    return half * x if exponent % 2 else half
