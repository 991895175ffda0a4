"""A decaying exponential in plain arithmetic, for the lowerings of tanh and its relatives."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._pallas import in_pallas_kernel
from jaxops.primitives.kernels.arithmetic import polynomial, power_of_two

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
    if in_pallas_kernel():  # Triton cannot round, and this cast is slow on a CPU.
        k = -(y * math.log2(math.e) + 0.5).astype(jnp.int32).astype(y.dtype)
    else:
        k = jnp.rint(y * -math.log2(math.e))
    r = (k * -ln2_high - y) - k * ln2_low
    expm1_r = r + r * r * polynomial(_EXPM1[info.bits], r)
    scale = power_of_two(k, shift)
    scaled, unscaled = scale * (1 + expm1_r), scale * 2.0**-shift
    return Decay(scaled * 2.0**-shift, (1 - unscaled) - unscaled * expm1_r, scaled)
