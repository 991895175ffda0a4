"""Polynomials, powers and reciprocals in the forms that XLA keeps within one vectorised loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def polynomial(coefficients: Sequence[float | jax.Array], x: jax.Array) -> jax.Array:
    """Horner's rule, with the constant term first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return jnp.asarray(total, x.dtype)


def power(x: jax.Array, exponent: int) -> jax.Array:
    """A positive power by products, since JAX's ``**`` refuses some shardings."""
    if exponent == 1:
        return x
    half = power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def power_of_two(k: jax.Array, shift: int = 0) -> jax.Array:
    """2**(k + shift) for a whole-valued float k; zero one step below the normal range."""
    info = jnp.finfo(k.dtype)
    # Adding 2**nmant moves the integer into the low bits, with no slow conversion.
    field = k + float(2**info.nmant + info.maxexp - 1 + shift)
    unsigned = np.dtype(f"uint{info.bits}")
    return lax.bitcast_convert_type(
        lax.bitcast_convert_type(field, unsigned) << info.nmant, k.dtype
    )


def reciprocal(x: jax.Array) -> jax.Array:
    """1/x within an ulp, for a normal x > 0 whose reciprocal is normal too."""
    return lax.platform_dependent(x, cuda=lambda x: 1 / x, default=_reciprocal_by_products)


def _reciprocal_by_products(x: jax.Array) -> jax.Array:
    """On the CPU, XLA ends a loop at a division whose result is used twice."""
    info = jnp.finfo(x.dtype)
    integer = np.dtype(f"int{info.bits}")
    # Negating the bits negates the exponent, and this offset leaves the guess within 5%.
    offset = integer.type((2 * (info.maxexp - 1) - 0.1) * 2**info.nmant)
    inverse = lax.bitcast_convert_type(offset - lax.bitcast_convert_type(x, integer), x.dtype)
    for _ in range(2 if info.bits == 32 else 3):  # Each step cubes the error.
        error = 1 - x * inverse
        inverse = inverse + inverse * (error + error * error)
    # The LLVM in JAX 0.11.1 to 0.12.0 follows every path through a loop's arithmetic. These steps
    # multiply the paths by thousands, and `abs` ends them.
    return jnp.abs(inverse)
