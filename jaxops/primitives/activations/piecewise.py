"""Activations made of straight or quadratic pieces, with Paddle's choice at each kink.

A flat piece drops the tangent instead of multiplying it by 0, so an infinite one gives no NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._lod import Like, Tensor
from jaxops._static import static_number
from jaxops.primitives.kernels.underflow import scaled


def relu(x: Like[Tensor]) -> Tensor:
    """The rectifier, as ``paddle.nn.functional.relu``.

        relu x = max(x, 0)

    The slope at 0 is 0. NaN is kept, where Paddle gives 0. Integers stay integers.

    >>> print(relu(jnp.array([-1.0, 2.0, np.nan])), jax.grad(relu)(0.0))
    [ 0.  2. nan] 0.0
    """
    return _relu(x)


def relu6(x: Like[Tensor]) -> Tensor:
    """A rectifier capped at 6, as ``paddle.nn.functional.relu6``.

        relu6 x = min(max(x, 0), 6)

    The slope at 0 and at 6 is 0. NaN is kept.

    >>> print(relu6(jnp.array([-1.0, 2.0, 7.0])))
    [0. 2. 6.]
    """
    return _relu6(x)


def leaky_relu(x: Like[Tensor], negative_slope: float = 0.01) -> Tensor:
    """A rectifier with a sloping left half, as ``paddle.nn.functional.leaky_relu``.

        leaky_relu x = x if x ≥ 0, else negative_slope·x

    The slope at 0 is 1. NaN is kept.

    >>> print(leaky_relu(jnp.array([-2.0, 2.0]), negative_slope=0.25))
    [-0.5  2. ]
    """
    negative_slope = static_number("leaky_relu", "negative_slope", negative_slope)
    return _leaky_relu(x, negative_slope=negative_slope)


def thresholded_relu(x: Like[Tensor], threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """x above a threshold and a constant elsewhere, as ``paddle.nn.functional.thresholded_relu``.

        thresholded_relu x = x if x > threshold, else value

    The slope at the threshold is 0. NaN is kept.

    >>> print(thresholded_relu(jnp.array([0.5, 1.0, 1.5])))
    [0.  0.  1.5]
    """
    threshold = static_number("thresholded_relu", "threshold", threshold, finite=False)
    value = static_number("thresholded_relu", "value", value, finite=False)
    return _thresholded_relu(x, threshold=threshold, value=value)


def hardtanh(x: Like[Tensor], min: float = -1.0, max: float = 1.0) -> Tensor:
    """A clip, as ``paddle.nn.functional.hardtanh``.

        hardtanh x = min if x < min, max if x > max, else x

    ``min`` must not exceed ``max``; either may be infinite. The slope at both ends is 0, where
    that of ``jax.nn.hard_tanh`` is 1. NaN is kept.

    >>> print(hardtanh(jnp.array([-3.0, 0.5, 3.0])), jax.grad(hardtanh)(1.0))
    [-1.   0.5  1. ] 0.0
    """
    min = static_number("hardtanh", "min", min, finite=False)
    max = static_number("hardtanh", "max", max, finite=False)
    if min > max:
        raise ValueError(f"hardtanh: min must not exceed max, got min={min} and max={max}")
    return _hardtanh(x, min=min, max=max)


def hardsigmoid(x: Like[Tensor], slope: float = 0.1666667, offset: float = 0.5) -> Tensor:
    """A ramp from 0 to 1, as ``paddle.nn.functional.hardsigmoid``.

        hardsigmoid x = min(max(slope·x + offset, 0), 1)

    The default slope is Paddle's 0.1666667, not exactly 1/6. The derivative at both ends of the
    ramp is 0. NaN is kept.

    >>> print(hardsigmoid(jnp.array([-4.0, 0.0, 4.0])))
    [0.  0.5 1. ]
    """
    slope = static_number("hardsigmoid", "slope", slope)
    offset = static_number("hardsigmoid", "offset", offset)
    return _hardsigmoid(x, slope=slope, offset=offset)


def hardswish(x: Like[Tensor]) -> Tensor:
    """A swish with a ramp for its gate, as ``paddle.nn.functional.hardswish``.

        hardswish x = x·min(max(x + 3, 0), 6) / 6

    The derivatives at ±3 are those of the straight pieces: the slope is 0 at -3 and 1 at 3. -inf
    gives the limit 0; inf and NaN are kept.

    >>> print(hardswish(jnp.array([-1.5, 1.5, 4.0])))
    [-0.375  1.125  4.   ]
    """
    return _hardswish(x)


def softshrink(x: Like[Tensor], threshold: float = 0.5) -> Tensor:
    """x moved towards zero, as ``paddle.nn.functional.softshrink``.

        softshrink x = sign(x)·max(|x| - threshold, 0)

    ``threshold`` must not be negative. The slope at ``±threshold`` is 0. ±inf and NaN are kept.

    >>> print(softshrink(jnp.array([-2.0, 0.25, 2.0])))
    [-1.5  0.   1.5]
    """
    threshold = static_number("softshrink", "threshold", threshold)
    if threshold < 0:
        raise ValueError(f"softshrink: threshold must not be negative, got {threshold}")
    return _softshrink(x, threshold=threshold)


def hardshrink(x: Like[Tensor], threshold: float = 0.5) -> Tensor:
    """x with its small values zeroed, as ``paddle.nn.functional.hardshrink``.

        hardshrink x = x if |x| ≥ threshold, else 0

    ``±threshold`` itself is kept, with slope 1. So are ±inf and NaN.

    >>> print(hardshrink(jnp.array([-0.5, 0.25, 2.0])))
    [-0.5  0.   2. ]
    """
    threshold = static_number("hardshrink", "threshold", threshold, finite=False)
    return _hardshrink(x, threshold=threshold)


def _widened(x: jax.Array) -> jax.Array:
    """x as a formula sees it, so that in half precision a rule picks the same piece."""
    return x.astype(working_dtype(x.dtype))


def _passes_where(on_slope: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The JVP rule of a function whose slope is 1 where ``on_slope`` holds, and 0 elsewhere."""

    def rule(dx: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
        return jnp.where(on_slope(_widened(x), **params), dx, 0)

    return rule


def _leaky_relu_jvp(dx: jax.Array, x: jax.Array, *, negative_slope: float) -> jax.Array:
    if not negative_slope:
        return jnp.where(x < 0, 0, dx)
    return dx * jnp.where(x < 0, negative_slope, jnp.ones_like(x))


def _hardsigmoid_jvp(dx: jax.Array, x: jax.Array, *, slope: float, offset: float) -> jax.Array:
    ramp = scaled(slope, _widened(x)) + offset
    return jnp.where((ramp > 0) & (ramp < 1) & (slope != 0), slope * dx, 0)


def _hardswish_value(x: jax.Array) -> jax.Array:
    floored = jnp.maximum(x, -3)
    return jnp.where(x >= 3, x, floored * ((floored + 3) / 6))


def _hardswish_derivative(x: jax.Array, *, order: int) -> jax.Array:
    if order == 1:
        return jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) / 3))
    return jnp.where(jnp.abs(x) < 3, 1 / 3 if order == 2 else 0, jnp.zeros_like(x))


_relu = define.elementwise(
    "relu", lambda x: jnp.maximum(x, 0), jvp=_passes_where(lambda x: x > 0), dtypes="real"
)
_relu6 = define.elementwise(
    "relu6",
    lambda x: jnp.clip(x, 0, 6),
    jvp=_passes_where(lambda x: (x > 0) & (x < 6)),
    dtypes="float",
)
_leaky_relu = define.elementwise(
    "leaky_relu",
    lambda x, *, negative_slope: jnp.where(x < 0, scaled(negative_slope, x), x),
    jvp=_leaky_relu_jvp,
    dtypes="float",
)
_thresholded_relu = define.elementwise(
    "thresholded_relu",
    lambda x, *, threshold, value: jnp.where(x <= threshold, value, x),
    jvp=_passes_where(lambda x, *, threshold, value: x > threshold),
    dtypes="float",
)
_hardtanh = define.elementwise(
    "hardtanh",
    lambda x, *, min, max: jnp.clip(x, min, max),
    jvp=_passes_where(lambda x, *, min, max: (x > min) & (x < max)),
    dtypes="float",
)
_hardsigmoid = define.elementwise(
    "hardsigmoid",
    lambda x, *, slope, offset: jnp.clip(scaled(slope, x) + offset, 0, 1),
    jvp=_hardsigmoid_jvp,
    dtypes="float",
)
_hardswish = define.smooth(
    "hardswish", _hardswish_value, derivative=_hardswish_derivative, dtypes="float"
)
_softshrink = define.elementwise(
    "softshrink",
    lambda x, *, threshold: x - jnp.clip(x, -threshold, threshold),
    jvp=_passes_where(lambda x, *, threshold: jnp.abs(x) > threshold),
    dtypes="float",
)
_hardshrink = define.elementwise(
    "hardshrink",
    lambda x, *, threshold: jnp.where(jnp.abs(x) < threshold, 0, x),
    jvp=_passes_where(lambda x, *, threshold: jnp.abs(x) >= threshold),
    dtypes="float",
)
