"""elu, celu and selu: each is slope·x for x > 0, and depth·(exp(x/width) - 1) elsewhere."""

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops._static import static_number
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.kernels.underflow import through_origin


def elu(x: Like[Tensor], alpha: float = 1.0) -> Tensor:
    """The exponential linear unit, as ``paddle.nn.functional.elu``, differentiable to any order.

        elu x = x if x > 0, else alpha·(eˣ - 1)

    At 0 the derivatives are those of the left piece, so the slope is ``alpha``. -inf gives
    ``-alpha`` and inf gives inf; NaN is kept.

    >>> print(f"{jax.grad(elu)(-40.0):.4e}", jax.grad(elu)(0.0, alpha=0.5))
    4.2484e-18 0.5
    """
    return _elu(x, alpha=static_number("elu", "alpha", alpha))


def celu(x: Like[Tensor], alpha: float = 1.0) -> Tensor:
    """An elu with a continuous slope, as ``paddle.nn.functional.celu``, to any order.

        celu x = x if x > 0, else alpha·(exp(x/alpha) - 1)

    ``alpha`` must not be 0. At 0 the derivatives are those of the left piece, so the slope is 1.
    -inf gives ``-alpha``, or -inf if ``alpha`` is negative; inf and NaN are kept.

    >>> print(f"{celu(-1.0, alpha=2):.5f}", jax.grad(celu)(0.0, alpha=2))
    -0.78694 1.0
    """
    alpha = static_number("celu", "alpha", alpha)
    if alpha == 0:
        raise ValueError(f"celu: alpha must not be zero, got {alpha}")
    return _celu(x, alpha=alpha)


def selu(
    x: Like[Tensor], scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Tensor:
    """The self-normalising elu, as ``paddle.nn.functional.selu``, differentiable to any order.

        selu x = scale·x if x > 0, else scale·alpha·(eˣ - 1)

    ``scale`` must exceed 1 and ``alpha`` must not be negative. At 0 the derivatives are those of
    the left piece. -inf gives ``-scale * alpha``; inf and NaN are kept.

    >>> print(f"{selu(1.0):.4f} {selu(-np.inf):.4f}")
    1.0507 -1.7581
    """
    scale, alpha = static_number("selu", "scale", scale), static_number("selu", "alpha", alpha)
    if scale <= 1:
        raise ValueError(f"selu: scale must be greater than 1, got {scale}")
    if alpha < 0:
        raise ValueError(f"selu: alpha must not be negative, got {alpha}")
    return _selu(x, scale=scale, alpha=alpha)


def _value(x: jax.Array, slope: float, depth: float, width: float) -> jax.Array:
    def left(x: jax.Array) -> jax.Array:
        if width > 0:
            return -depth * decay(x * (-1 / width)).complement
        # A growing exponential, split so that a small depth can keep it from overflowing.
        inverse = decay(x * (0.5 / width))
        half = inverse.complement / inverse.value
        return depth * half * (half + 2)

    return jnp.where(x < 0, left(x) if 0 < width <= 1 else through_origin(left, x), slope * x)


def _derivative(x: jax.Array, order: int, slope: float, depth: float, width: float) -> jax.Array:
    gain = depth / width**order
    if gain == 1:
        left = jnp.exp(x * (1 / width))
    else:  # The gain may bring back into range an exponential that has left it.
        root = jnp.exp(x * (0.5 / width))
        left = gain * root * root
    return jnp.where(x > 0, slope if order == 1 else 0, left)


_elu = define.smooth(
    "elu",
    lambda x, *, alpha: _value(x, 1, alpha, 1),
    derivative=lambda x, *, order, alpha: _derivative(x, order, 1, alpha, 1),
    dtypes="float",
)
_celu = define.smooth(
    "celu",
    lambda x, *, alpha: _value(x, 1, alpha, alpha),
    derivative=lambda x, *, order, alpha: _derivative(x, order, 1, alpha, alpha),
    dtypes="float",
)
_selu = define.smooth(
    "selu",
    lambda x, *, scale, alpha: _value(x, scale, scale * alpha, 1),
    derivative=lambda x, *, order, scale, alpha: _derivative(x, order, scale, scale * alpha, 1),
    dtypes="float",
)
