"""The logarithm of a sum of two exponentials."""

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import Like, Operand, Tensor
from jaxops.primitives.activations.logistic import log_sigmoid, sigmoid


def logaddexp(x: Like[Tensor], y: Operand) -> Tensor:
    """log(eˣ + eʸ), as ``paddle.logaddexp``, differentiable to any order.

    Nothing overflows, and derivatives stay accurate where one term dwarfs the other. An operand of
    -inf adds nothing, and every derivative in it is 0, even if both are -inf. NaN is kept.

    >>> curvature = jax.grad(jax.grad(logaddexp))
    >>> print(logaddexp(1000.0, -np.inf), f"{curvature(20.0, 0.0):.4e}")
    1000.0 2.0612e-09
    """
    return _logaddexp(x, y)


def log_odds(x: jax.Array, y: jax.Array) -> jax.Array:
    """x - y, whose sigmoid is x's share of eˣ + eʸ. Two of -inf give -inf, and two of inf 0."""
    same_infinity = (x == y) & (jnp.abs(x) == jnp.inf)
    return jnp.where(same_infinity & (x > 0), 0, x) - jnp.where(same_infinity, 0, y)


def _formula(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(x, y) - log_sigmoid(jnp.where(x == y, 0, jnp.abs(x - y)))


_logaddexp = define.elementwise(
    "logaddexp",
    _formula,
    jvp=(
        lambda dx, x, y: dx * sigmoid(log_odds(x, y)),
        lambda dy, x, y: dy * sigmoid(log_odds(y, x)),
    ),
    dtypes="float",
)
