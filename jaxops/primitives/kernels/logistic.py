"""The derivatives of any order that tanh and the sigmoid share, as tanh x = 2σ(2x) - 1.

With t = tanh x and S = sech²x, tanh's derivative of order n is 2ⁿ⁻¹·S·∏(1 - cᵢS), times -t if n is
even. Unlike a polynomial in t this does not cancel in the tails, and unlike the expanded
polynomial in S it does not cancel near zero at high orders.
"""

import decimal
import functools
import math

import jax
import jax.numpy as jnp

from jaxops.primitives.kernels.arithmetic import power
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.kernels.underflow import split_decay

_LARGEST_SHIFT = 64


def sigmoid_derivative(x: jax.Array, *, order: int, gain: float = 1.0) -> jax.Array:
    """gain·σ⁽ⁿ⁾(x) for any order n from 1."""
    shift = max(math.frexp(gain)[1], 0)
    if shift <= _LARGEST_SHIFT:  # The gain's power of two goes in before e can underflow.
        e, complement, scaled = decay(jnp.abs(x), shift)
        top = gain * 2.0**-shift * scaled * sigmoid_numerator(x, e, complement, order)
    else:
        split = split_decay(jnp.abs(x))
        e = split.value
        top = split.times(gain * sigmoid_numerator(x, e, split.complement, order))
    return top / power(1 + e, order + 1)


def sigmoid_numerator(x: jax.Array, e: jax.Array, complement: jax.Array, order: int) -> jax.Array:
    """The N in σ⁽ⁿ⁾(x) = e·N/(1 + e)ⁿ⁺¹, given e = exp(-|x|) and an accurate 1 - e.

    This is the module's formula with its denominators cleared.
    """
    result = jnp.ones_like(x) if order % 2 else jnp.where(x > 0, -complement, complement)
    square = power(1 + e, 2)
    for factor in tanh_factors(order):
        result = result * (square - 4 * factor * e)
    return result


@functools.cache
def tanh_factors(order: int) -> tuple[float, ...]:
    """The cᵢ of the module's formula: reciprocals of the roots in S, which are all real."""
    # Exact coefficients of S, S², …, from S′ = -2tS and t′ = S.
    coefficients = [1]
    for n in range(2, order + 1):
        if n % 2 == 0:
            coefficients = [-2 * (k + 1) * c for k, c in enumerate(coefficients)]
        else:
            pairs = zip([*coefficients, 0], [0, *coefficients], strict=True)
            coefficients = [
                -2 * (k + 1) * c + (2 * k + 1) * low for k, (c, low) in enumerate(pairs)
            ]
    factors = []
    with decimal.localcontext(prec=40 + 2 * order):
        remaining = [decimal.Decimal(c) for c in reversed(coefficients)]
        root = decimal.Decimal(0)
        while len(remaining) > 1:
            root, remaining = _divide_out_smallest_root(remaining, root)
            factors.append(float(1 / root))
    return tuple(factors)


def _divide_out_smallest_root(
    coefficients: list[decimal.Decimal], below: decimal.Decimal
) -> tuple[decimal.Decimal, list[decimal.Decimal]]:
    """Newton's method, which rises steadily from below the roots if all of them are real."""
    root, tolerance = below, decimal.Decimal(10) ** (-decimal.getcontext().prec // 2)
    while True:
        quotient, value, slope = [], decimal.Decimal(0), decimal.Decimal(0)
        for coefficient in coefficients:
            value, slope = value * root + coefficient, slope * root + value
            quotient.append(value)
        if abs(value / slope) <= tolerance * root:
            return root, quotient[:-1]
        root -= value / slope
