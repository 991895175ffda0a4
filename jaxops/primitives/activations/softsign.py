"""softsign, whose derivative of order n has the size n!/(1 + |x|)ⁿ⁺¹."""

import math

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import Like, Tensor

# Past this the value rounds to ±1 in every dtype.
_SATURATED = 2.0**60


def softsign(x: Like[Tensor]) -> Tensor:
    """A slowly saturating sign, as ``paddle.nn.functional.softsign``, to any order.

        softsign x = x / (1 + |x|)

    ±inf gives the limit ±1, not NaN; NaN is kept. At 0 the slope is 1, and the even derivatives,
    which jump there from one sign to the other, are 0.

    >>> print(softsign(3.0), softsign(-np.inf), f"{jax.grad(softsign)(1e10):.1e}")
    0.75 -1.0 1.0e-20
    """
    return _softsign(x)


def _value(x: jax.Array) -> jax.Array:
    x = jnp.clip(x, -_SATURATED, _SATURATED)
    return x / (1 + jnp.abs(x))


def _derivative(x: jax.Array, *, order: int) -> jax.Array:
    inverse = 1 / (1 + jnp.abs(x))
    size = float(math.factorial(order))
    # One factor at a time: the power alone would underflow before n! could lift it.
    result = size * inverse if order % 2 else -size * jnp.sign(x) * inverse
    for _ in range(order):
        result = result * inverse
    return result


_softsign = define.smooth("softsign", _value, derivative=_derivative, dtypes="float")
