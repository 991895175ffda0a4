"""x·σ(u) for an odd polynomial u(x): silu has u = x, and gelu's tanh form has a cubic.

The derivative of order n is Σₖ pₙₖ(x)·σ⁽ᵏ⁾(u), where p₀₀ = x and pₙ₊₁,ₖ = pₙₖ′ + u′·pₙ,ₖ₋₁. All
the σ⁽ᵏ⁾ share one exponential and one denominator.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Polynomial

from jaxops.primitives.kernels.arithmetic import polynomial, power
from jaxops.primitives.kernels.logistic import sigmoid_numerator
from jaxops.primitives.kernels.underflow import split_decay, through_origin, vanishing_point

Coefficients = tuple[float, ...]


def gated_value(x: jax.Array, inner: Coefficients) -> jax.Array:
    """x·σ(u), where ``inner`` holds the coefficients of u, the constant term first."""
    split = split_decay(jnp.abs(_odd_or_even(inner, x)))
    root = jnp.where(x > 0, 1, split.root)
    return jnp.maximum(x, -_reach(inner, x)) * root * root / (1 + split.value)


def gated_derivative(x: jax.Array, order: int, inner: Coefficients) -> jax.Array:
    """The derivative of `gated_value`, of any order from 1."""

    def evaluate(x: jax.Array) -> jax.Array:
        x = jnp.clip(x, -_reach(inner, x), _reach(inner, x))
        split = split_decay(jnp.abs(_odd_or_even(inner, x)))
        e, d = split.value, 1 + split.value
        terms = [
            _odd_or_even(weight, x) * sigmoid_numerator(x, e, split.complement, k)
            for k, weight in enumerate(_weights(inner, order))
            if k > 0 and any(weight)
        ]
        total = polynomial(terms[::-1], d)
        if order == 1:  # The only order with a term in σ itself.
            return jnp.where(x > 0, d + total * e, split.times(d + total)) / (d * d)
        return split.times(total) / power(d, order + 1)

    return through_origin(evaluate, x) if order % 2 and order > 1 else evaluate(x)


def _reach(inner: Coefficients, x: jax.Array) -> float:
    """An x past which the exponential is exactly 0."""
    return (vanishing_point(x) / inner[-1]) ** (1 / (len(inner) - 1))


def _odd_or_even(coefficients: Coefficients, x: jax.Array) -> jax.Array:
    """A polynomial in which every other coefficient is zero."""
    if len(coefficients) % 2:
        return polynomial(coefficients[::2], x * x)
    return x * polynomial(coefficients[1::2], x * x)


@functools.cache
def _weights(inner: Coefficients, order: int) -> list[Coefficients]:
    """The pₙₖ of the module's formula, for k from 0 to n."""
    slope, zero = Polynomial(inner).deriv(), Polynomial([0.0])
    weights = [Polynomial([0.0, 1.0])]
    for _ in range(order):
        pairs = zip([*weights, zero], [zero, *weights], strict=True)
        weights = [same.deriv() + slope * lower for same, lower in pairs]
    return [tuple(np.asarray(weight.trim().coef).tolist()) for weight in weights]
