"""mish, whose gate is a rational function of one exponential.

With E = eˣ and D = E² + 2E + 2, the gate tanh(softplus x) is (E² + 2E)/D, so the derivative of
order n is (x·Aₙ(E) + Bₙ(E))/Dⁿ⁺¹ for polynomials A and B. For x > 0 all three are reversed, which
puts e⁻ˣ in the place of E.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops.primitives.kernels.arithmetic import polynomial, power
from jaxops.primitives.kernels.underflow import split_decay, vanishing_point


def mish(x: Like[Tensor]) -> Tensor:
    """A self-gated smooth relu, as ``paddle.nn.functional.mish``, differentiable to any order.

        mish x = x·tanh(log(1 + eˣ))

    -inf gives the limit 0, not NaN, and inf gives inf; NaN is kept. Derivatives stay accurate in
    both tails.

    >>> print(f"{mish(1.0):.5f} {jax.grad(jax.grad(mish))(10.0):.3e}")
    0.86510 -1.484e-07
    """
    return _mish(x)


def _denominator(x: jax.Array, e: jax.Array) -> jax.Array:
    return jnp.where(x > 0, 1 + e * (2 + 2 * e), 2 + e * (2 + e))


def _value(x: jax.Array) -> jax.Array:
    split = split_decay(jnp.abs(x))
    e = split.value
    left = split.times(jnp.maximum(x, -vanishing_point(x)) * (2 + e))
    return jnp.where(x > 0, x * (1 + 2 * e), left) / _denominator(x, e)


def _derivative(x: jax.Array, *, order: int) -> jax.Array:
    x = jnp.clip(x, -vanishing_point(x), vanishing_point(x))
    split = split_decay(jnp.abs(x))
    e = split.value
    a, b = _numerators(order)
    # The powers of e that divide a numerator go in last, so that nothing underflows early.
    left = split.times(x * polynomial(a[1:-2], e) + polynomial(np.trim_zeros(b), e))
    slope_part = x * polynomial(a[-3:0:-1], e)
    if order == 1:
        right = slope_part * e * e + polynomial(b[:0:-1], e)
    else:
        right = (slope_part + polynomial(b[-3:0:-1], e)) * e * e
    return jnp.where(x > 0, right, left) / power(_denominator(x, e), order + 1)


@functools.cache
def _numerators(order: int) -> tuple[list[float], list[float]]:
    """The coefficients of E⁰ to E²ⁿ⁺² in Aₙ and Bₙ, worked out in exact integers."""
    d, d_rate = np.array([2, 2, 1], object), np.array([0, 2, 2], object)

    def differentiated(top: np.ndarray, exponent: int) -> np.ndarray:
        rate = top * np.arange(len(top), dtype=object)
        return np.convolve(rate, d) - exponent * np.convolve(top, d_rate)

    a, b = np.array([0, 2, 1], object), np.zeros(3, object)
    for n in range(1, order + 1):
        a, b = differentiated(a, n), differentiated(b, n) + np.convolve(a, d)
    return list(map(float, a)), list(map(float, b))


_mish = define.smooth("mish", _value, derivative=_derivative, dtypes="float")
