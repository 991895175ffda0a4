"""gelu, whose gate is the normal distribution function Φ or its approximation by tanh."""

import math
import reprlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops.primitives.kernels.arithmetic import polynomial
from jaxops.primitives.kernels.gated import gated_derivative, gated_value
from jaxops.primitives.kernels.underflow import SplitDecay, split_decay, vanishing_point

_PEAK = 1 / math.sqrt(2 * math.pi)
# (1 + tanh v)/2 = σ(2v), so this is twice the argument of the tanh form.
_CUBIC = (0.0, 4 * _PEAK, 0.0, 4 * _PEAK * 0.044715)

# (a + 4)·Φ(-a)·exp(a²/2) as a polynomial in (a - 4)/(a + 4), from mpmath.chebyfit over
# 0 ≤ a ≤ 14 for float32 and 0 ≤ a ≤ 39 for float64. Further out gelu and its slope underflow.
_TAIL = {
    32: (
        0.755285158, -0.607897199, 0.387135055, -0.186509805, 0.0604326042, -0.00759589632,
        -0.00366897213, 0.00163653605, 0.0004497615,
    ),
    64: (
        0.7552851304157515, -0.607896641971891, 0.3871374007422045, -0.1865218579597736,
        0.06039657489137532, -0.00754018896310587, -0.003479692374410255, 0.0016308184055919227,
        0.00013334436347723014, -0.00023109452349699203, -1.9084176255120743e-06,
        3.514272874233549e-05, 7.166154819147747e-07, -5.914380081034766e-06,
        -6.277422341697653e-07, 1.0109156422074605e-06, 2.654359145965975e-07,
        -1.4350074067758307e-07, -7.548408794530701e-08, 7.275819365679484e-09,
        1.1778492581634052e-08, 2.1976330925973466e-09,
    ),
}  # fmt: skip


def gelu(x: Like[Tensor], approximate: bool | str = False) -> Tensor:
    """The Gaussian error linear unit, as ``paddle.nn.functional.gelu``, to any order.

        gelu x = x·Φ(x)                                        approximate=False or "none"
        gelu x = x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³)))      approximate=True or "tanh"

    The default is the exact form, whereas that of ``jax.nn.gelu`` is the tanh form. -inf gives the
    limit 0, not NaN, and inf gives inf; NaN is kept. Both forms stay accurate in the tails.
    Past order 8 the tanh form loses about one digit in every three orders.

    >>> print(f"{gelu(-6.0):.3e} {gelu(-6.0, approximate=True):.3e}")
    -5.920e-09 -8.440e-11
    """
    if isinstance(approximate, str) and approximate in ("none", "tanh"):
        return _gelu(x, approximate=approximate == "tanh")
    if isinstance(approximate, bool | np.bool_):
        return _gelu(x, approximate=bool(approximate))
    error = ValueError if isinstance(approximate, str) else TypeError
    raise error(
        "gelu: approximate must be a static True, False, 'tanh' or 'none', "
        f"got {reprlib.repr(approximate)}"
    )


def _bell(x: jax.Array) -> tuple[jax.Array, SplitDecay]:
    """x, clamped to where it matters, and exp(-x²/2)."""
    reach = math.sqrt(2 * vanishing_point(x))
    x = jnp.clip(x, -reach, reach)
    return x, split_decay(0.5 * (x * x))


def _scaled_tail(x: jax.Array) -> jax.Array:
    """Φ(-|x|)·exp(x²/2)."""
    inverse = 1 / (jnp.abs(x) + 4)
    return inverse * polynomial(_TAIL[jnp.finfo(x.dtype).bits], 1 - 8 * inverse)


def _value(x: jax.Array, *, approximate: bool) -> jax.Array:
    if approximate:
        return gated_value(x, _CUBIC)
    clamped, bell = _bell(x)
    tail = _scaled_tail(clamped)
    return jnp.where(x > 0, x * (1 - tail * bell.value), bell.times(clamped * tail))


def _derivative(x: jax.Array, *, order: int, approximate: bool) -> jax.Array:
    if approximate:
        return gated_derivative(x, order, _CUBIC)
    x, bell = _bell(x)
    if order == 1:
        left = bell.times(_scaled_tail(x) - _PEAK * jnp.abs(x))
        return jnp.where(x > 0, 1 - left, jnp.where(x == 0, 0.5, left))
    # (-1)ⁿ·φ·(Heₙ₋₂ - Heₙ). Half of the exponential rides along, so Hermite's cannot overflow.
    hermite = [bell.root, x * bell.root]
    for k in range(1, order):
        hermite.append(x * hermite[k] - k * hermite[k - 1])
    return (hermite[order - 2] - hermite[order]) * ((-1) ** order * _PEAK * bell.root)


_gelu = define.smooth("gelu", _value, derivative=_derivative, dtypes="float")
