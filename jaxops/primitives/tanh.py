"""The hyperbolic tangent, with every derivative computed from x and not from the saturated output.

With t = tanh x and S = sech²x, the derivative of order n is 2ⁿ⁻¹·S·∏(1 - cᵢS), times -t if n is
even. Unlike a polynomial in t this does not cancel in the tails, and unlike the expanded
polynomial in S it does not cancel near zero at high orders.
"""

import decimal
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._lod import Tensor
from jaxops.primitives.exponential import decay, power


def tanh(x: Tensor) -> Tensor:
    """Elementwise hyperbolic tangent, as ``paddle.tanh``, differentiable to any order.

        tanh x = (eˣ - e⁻ˣ) / (eˣ + e⁻ˣ)

    ``x`` may be real or complex; integers become floats. The sign of zero and NaN are kept, ±inf
    gives ±1, and every derivative there is 0. Derivatives stay accurate in the tails, where those
    of ``jnp.tanh`` are zero.

    >>> print(f"{jax.grad(tanh)(10.0):.4e}", jax.grad(jnp.tanh)(10.0))
    8.2446e-09 0.0
    """
    return _tanh(x)


def tanh_derivative(x: jax.Array, *, order: int) -> jax.Array:
    """The formula for the derivative of any order from 1, for use in lowerings."""
    if jnp.iscomplexobj(x):
        t, sech2 = _complex_parts(x)
        factors = (1 - factor * sech2 for factor in _factors(order))
        return math.prod(factors, start=2.0 ** (order - 1) * (sech2 if order % 2 else -t * sech2))
    # With e = exp(-2|x|), S is 4e/(1 + e)². Dividing once, and last, keeps XLA to one loop.
    e, complement, scaled = decay(2 * jnp.abs(x), shift=order + 1)
    return scaled * sigmoid_numerator(x, e, complement, order) / power(1 + e, order + 1)


def sigmoid_numerator(x: jax.Array, e: jax.Array, complement: jax.Array, order: int) -> jax.Array:
    """The N in σ⁽ⁿ⁾(x) = e·N/(1 + e)ⁿ⁺¹, given e = exp(-|x|) and an accurate 1 - e.

    tanh x is 2σ(2x) - 1, so this is the module's formula with its denominators cleared.
    """
    result = jnp.ones_like(x) if order % 2 else jnp.where(x > 0, -complement, complement)
    square = power(1 + e, 2)
    for factor in _factors(order):
        result = result * (square - 4 * factor * e)
    return result


def _complex_parts(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """tanh z and sech²z, from sinh and cosh scaled by 2·exp(-|Re z|)."""
    e, complement, _ = decay(2 * jnp.abs(z.real))
    complement = jnp.copysign(complement, z.real)
    # At an infinite real part the limit holds whatever the angle, as in C99 and NumPy.
    angle = jnp.where(jnp.isinf(z.real) & ~jnp.isfinite(z.imag), 0, z.imag)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    cosh_real, cosh_imag = (1 + e) * cos, complement * sin
    # The squares of those two, summed so that a saturated result is exactly ±1.
    norm = complement * complement + 4 * e * cos * cos
    t = lax.complex(complement * (1 + e) / norm, 4 * e * sin * cos / norm)
    inverse = lax.complex(cosh_real / norm, -cosh_imag / norm)
    return t, 4 * e * (inverse * inverse)


def _value(x: jax.Array) -> jax.Array:
    return _complex_parts(x)[0] if jnp.iscomplexobj(x) else lax.tanh(x)


@functools.cache
def _factors(order: int) -> tuple[float, ...]:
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


_tanh = define.smooth("tanh", _value, derivative=tanh_derivative)
