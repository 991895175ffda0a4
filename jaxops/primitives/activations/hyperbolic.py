"""stanh and tanhshrink, whose derivatives are tanh's in disguise."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops._static import static_number
from jaxops.primitives.kernels.arithmetic import polynomial
from jaxops.primitives.kernels.logistic import sigmoid_derivative
from jaxops.primitives.kernels.underflow import scaled, through_origin

# Below this, x - tanh x cancels and its series takes over, with the terms that reach an ulp.
_SERIES_REACH = 0.5
_SERIES_TERMS = {32: 7, 64: 16}


def stanh(x: Like[Tensor], scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    """A scaled tanh, as ``paddle.stanh``, differentiable to any order.

        stanh x = scale_b·tanh(scale_a·x)

    With a positive ``scale_a``, ±inf gives ``±scale_b``, and every derivative there is 0. NaN is
    kept.

    >>> print(f"{stanh(1.0):.5f} {jax.grad(stanh)(20.0):.2e}")
    1.00377 1.06e-11
    """
    scale_a = static_number("stanh", "scale_a", scale_a)
    scale_b = static_number("stanh", "scale_b", scale_b)
    return _stanh(x, scale_a=scale_a, scale_b=scale_b)


def tanhshrink(x: Like[Tensor]) -> Tensor:
    """What tanh takes away, as ``paddle.nn.functional.tanhshrink``, differentiable to any order.

        tanhshrink x = x - tanh x

    Near zero it is x³/3 to full precision, where the subtraction would give 0. ±inf and NaN are
    kept.

    >>> print(f"{tanhshrink(1e-4):.4e}", 1e-4 - jnp.tanh(1e-4))
    3.3333e-13 0.0
    """
    return _tanhshrink(x)


def _stanh_value(x: jax.Array, *, scale_a: float, scale_b: float) -> jax.Array:
    return through_origin(lambda x: scale_b * lax.tanh(scaled(scale_a, x)), x)


def _stanh_derivative(x: jax.Array, *, order: int, scale_a: float, scale_b: float) -> jax.Array:
    def evaluate(x: jax.Array) -> jax.Array:  # tanh v = 2σ(2v) - 1
        rate = 2 * scale_a
        return sigmoid_derivative(scaled(rate, x), order=order, gain=2 * scale_b * rate**order)

    return evaluate(x) if order % 2 else through_origin(evaluate, x)


def _tanhshrink_value(x: jax.Array) -> jax.Array:
    series = _shrink_series(_SERIES_TERMS[jnp.finfo(x.dtype).bits])
    near_zero = x * (x * x * polynomial(series, x * x))
    return jnp.where(jnp.abs(x) < _SERIES_REACH, near_zero, x - lax.tanh(x))


def _tanhshrink_derivative(x: jax.Array, *, order: int) -> jax.Array:
    if order == 1:
        t = lax.tanh(x)
        return jnp.abs(t * -t)  # On a GPU, XLA would give t * t a kernel of its own.
    return sigmoid_derivative(2 * x, order=order, gain=-(2.0 ** (order + 1)))


@functools.cache
def _shrink_series(terms: int) -> list[float]:
    """The coefficients of x³, x⁵, … in x - tanh x, from tanh′ = 1 - tanh²."""
    odd = [Fraction(1)]
    for k in range(1, terms + 1):
        square = sum((odd[j] * odd[k - 1 - j] for j in range(k)), Fraction(0))
        odd.append(-square / (2 * k + 1))
    return [-float(coefficient) for coefficient in odd[1:]]


_stanh = define.smooth("stanh", _stanh_value, derivative=_stanh_derivative, dtypes="float")
_tanhshrink = define.smooth(
    "tanhshrink", _tanhshrink_value, derivative=_tanhshrink_derivative, dtypes="float"
)
