"""Exact remainders in vector arithmetic, for the CPU, where XLA's are scalar library calls.

Nothing here branches: a branch on the data would stop fusion and, under sharding, need a
collective. Every product and difference is exact, so fused multiply-adds change nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.kernels.arithmetic import power_of_two

# The widest gap between float64 exponents that two exact reductions cover.
_FLOAT64_GAP = 50


def wrapped_magnitude(x: jax.Array, y: jax.Array, negate: jax.Array) -> jax.Array:
    """(-x if negate else x) mod y, for x ≥ 0 and y ≥ 0."""
    if x.dtype == np.float64:
        # The library call returns at once unless the quotient is enormous.
        x = lax.rem(x, y * 2.0**_FLOAT64_GAP)
    with jax.enable_x64(True):
        reduce = _float64_residue if x.dtype == np.float64 else _float32_residue
        residue, modulus, unit = reduce(x, y)
        residue = jnp.where(negate, -residue, residue)
        wrapped = (jnp.where(residue < 0, residue + modulus, residue) * unit).astype(x.dtype)
    unreduced = jnp.where(negate & (x != 0), y - x, x)
    return jnp.where((x < np.inf) & (y > 0), jnp.where(x < y, unreduced, wrapped), np.nan)


def small_integer_divmod(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Floored quotient and remainder of integers of up to 32 bits, for y ≠ 0, through floats."""
    with jax.enable_x64(True):
        exact = np.float64 if x.dtype.itemsize == 4 else np.float32
        dividend, divisor = x.astype(exact), y.astype(exact)
        # Rounding and then correcting holds even if XLA divides by way of a reciprocal.
        quotient = jnp.rint(dividend / divisor)
        remainder = dividend - quotient * divisor
        overshot = remainder * divisor < 0
        quotient = jnp.where(overshot, quotient - 1, quotient)
        remainder = jnp.where(overshot, remainder + divisor, remainder)
        return _wrap_to(quotient, x.dtype), _wrap_to(remainder, x.dtype)


def _wrap_to(whole: jax.Array, dtype: np.dtype) -> jax.Array:
    """Convert by reading the low bits after a shift: unlike a cast, this wraps as integers do."""
    info = jnp.finfo(whole.dtype)
    bits = lax.bitcast_convert_type(whole + 1.5 * 2.0**info.nmant, np.dtype(f"int{info.bits}"))
    return bits.astype(dtype)


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A normal x > 0 as its significand in [1, 2), its power of two, and its exponent field."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{info.bits}"))
    fraction = bits & (2**info.nmant - 1)
    significand = lax.bitcast_convert_type(fraction | ((info.maxexp - 1) << info.nmant), x.dtype)
    field = (bits >> info.nmant).astype(np.int32)
    return significand, lax.bitcast_convert_type(bits - fraction, x.dtype), field


def _float32_residue(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With 24-bit significands n, m and exponent gap d: n·2ᵈ mod m by squaring, in float64."""
    x_significand, _, x_field = _split(x)
    y_significand, y_power, y_field = _split(y)
    gap = jnp.maximum(x_field - y_field, 0)
    modulus = (y_significand * 2.0**23).astype(np.float64)
    inverse = 1 / modulus

    def reduce(value: jax.Array) -> jax.Array:
        return value - jnp.rint(value * inverse) * modulus

    def two_to(exponent: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type((exponent + 127) << 23, np.float32)

    # The first quotient has up to 40 bits, so it multiplies the modulus in two halves.
    start = two_to(gap >> 2).astype(np.float64)
    quotient, high = jnp.rint(start * inverse), jnp.rint(modulus * 2.0**-12) * 2.0**12
    power = (start - quotient * high) - quotient * (modulus - high)
    for _ in range(2):
        power = reduce(power * power)
    dividend = (x_significand * two_to((gap & 3) + 23)).astype(np.float64)
    return reduce(dividend * power), modulus, y_power.astype(np.float64) * 2.0**-23


def _float64_residue(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Long division by a modulus in [1, 2), split in halves, in two digits of 26 bits."""
    x_significand, _, x_field = _split(x)
    modulus, y_power, y_field = _split(y)
    gap = jnp.clip(x_field - y_field, 0, _FLOAT64_GAP).astype(np.float64)
    inverse, high = 1 / modulus, jnp.rint(modulus * 2.0**25) * 2.0**-25

    def subtract(value: jax.Array, quotient: jax.Array) -> jax.Array:
        return (value - quotient * high) - quotient * (modulus - high)

    value = x_significand * power_of_two(gap)
    upper_digit = jnp.rint(value * (inverse * 2.0**-26)) * 2.0**26
    value = subtract(value, jnp.where(gap >= 26, upper_digit, 0))
    return subtract(value, jnp.rint(value * inverse)), modulus, y_power
