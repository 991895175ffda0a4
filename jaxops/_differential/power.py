"""xʸ with derivatives that are exact at x = 0 for a whole y, where JAX's rule gives 0·∞."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """What ``lax.pow`` computes, whose y may be an integer."""
    y = y if y.dtype == x.dtype else y.astype(x.dtype)
    return _derivative(x, y, in_x=0, in_y=0)


def _formula(x: jax.Array, y: jax.Array, *, in_x: int, in_y: int) -> jax.Array:
    """A partial derivative of xʸ. That of order n in x alone is y(y - 1)…(y - n + 1)·xʸ⁻ⁿ."""
    # That factor and its derivatives in y, built up one term at a time.
    factors = [jnp.ones_like(y)] + [jnp.zeros_like(y)] * in_y
    for j in range(in_x):
        lower = [jnp.zeros_like(y), *factors]
        factors = [factor * (y - j) + k * lower[k] for k, factor in enumerate(factors)]
    log = jnp.log(jnp.where(x == 0, 1, x))
    weight = sum(math.comb(in_y, k) * f * log ** (in_y - k) for k, f in enumerate(factors))
    # As in JAX's rule, 0ʸ counts as constant in y, so that a y that stays put adds no 0·∞.
    vanishes = (factors[0] == 0) & ((x == 0) | (in_y == 0))
    return jnp.where(vanishes, 0, weight * lax.pow(x, y - in_x))


_derivative: define.Operator = define.elementwise(
    "pow_derivative",
    _formula,
    jvp=(
        lambda dx, x, y, *, in_x, in_y: dx * _derivative(x, y, in_x=in_x + 1, in_y=in_y),
        lambda dy, x, y, *, in_x, in_y: dy * _derivative(x, y, in_x=in_x, in_y=in_y + 1),
    ),
)
