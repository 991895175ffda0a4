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
# Padé's approximant 2·tanh r = r·P(r²)/Q(r²), of the lowest degree that will do for |r| ≤ ln(2)/4.
_TANH = {
    32: ((2, 2 / 15), (1, 2 / 5)),
    64: ((2, 8 / 33, 2 / 495), (1, 5 / 11, 2 / 99, 1 / 10395)),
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
    r, scale = _reduced(y, shift, rate=1)
    expm1_r = r + r * r * polynomial(_EXPM1[jnp.finfo(y.dtype).bits], r)
    scaled, unscaled = scale * (1 + expm1_r), scale * 2.0**-shift
    return Decay(scaled * 2.0**-shift, (1 - unscaled) - unscaled * expm1_r, scaled)


class Hyperbolic(NamedTuple):
    """Functions of y with a factor g that keeps them in range, and that their ratios lose."""

    sinh: jax.Array
    """g·sinh y."""
    cosh: jax.Array
    """g·cosh y."""
    one: jax.Array
    """2**shift·g²."""
    cosh_squared: jax.Array
    """From sinh² + 1, so that the rounding of ``one`` cancels near 0 and sech² never passes 1."""


def hyperbolic(y: jax.Array, shift: int) -> Hyperbolic:
    """For y ≥ 0 or NaN. A caller divides anyway, so a fraction can stand for the exponential.

    That has half the steps of the polynomial in `decay`.
    """
    r, scale = _reduced(y, shift + 2, rate=2)
    # Just below a power of two, numbers round best: this takes an ulp off tanh's second derivative.
    top, bottom = ([15 / 16 * c for c in part] for part in _TANH[jnp.finfo(y.dtype).bits])
    # exp(2r) = up/down, and their difference is known without cancellation.
    difference = r * polynomial(top, r * r)
    up = polynomial(bottom, r * r) + 0.5 * difference
    down, scaled = up - difference, scale * up
    # Written with a constant of each sign, these products fuse into their additions.
    unit, one = 2.0 ** -(shift + 2), scaled * down
    sinh, cosh = (up + scaled * -unit) - difference, down + scaled * unit
    rough_sinh = down + scaled * -unit  # It cancels only where its square does not count.
    return Hyperbolic(sinh, cosh, one, rough_sinh * rough_sinh + 4 * unit * one)


def _reduced(y: jax.Array, shift: int, rate: int) -> tuple[jax.Array, jax.Array]:
    """The small r, and 2**(k + shift), for which -rate·y = k·ln 2 + rate·r."""
    info = jnp.finfo(y.dtype)
    ln2_high, ln2_low = (part / rate for part in _LN2[info.bits])
    # The cap puts 0 in the exponent field below, which makes the scale exactly zero.
    cap = (info.maxexp - 1 + shift) * math.log(2) / rate
    y = jnp.where(y > cap, cap, y)  # One instruction, where `minimum` takes three.
    if in_pallas_kernel():  # Triton cannot round, and this cast is slow on a CPU.
        k = -(y * (rate * math.log2(math.e)) + 0.5).astype(jnp.int32).astype(y.dtype)
    else:
        k = jnp.rint(y * -(rate * math.log2(math.e)))
    return (k * -ln2_high - y) - k * ln2_low, power_of_two(k, shift)
