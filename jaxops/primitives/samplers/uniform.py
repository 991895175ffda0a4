"""Draws from the uniform distribution."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import define
from jaxops._operands import ArrayOperand
from jaxops.primitives.samplers.parameters import require

_FLOAT32_EXPONENT = np.uint32(0x7F800000)


def uniform_random(
    key: ArrayLike,
    shape: Any,
    min: ArrayOperand = 0.0,
    max: ArrayOperand = 1.0,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """Uniform draws from ``[min, max)``, as ``paddle.uniform``, from a JAX key.

        draw = min + (max - min)·u,  u uniform in [0, 1)

    No draw rounds up to ``max`` in any dtype; only ``min == max`` gives that value. One key gives
    the same draws eagerly, jitted, mapped and sharded; they are not those of ``jax.random``.

    Bounds that are out of order, not finite in the dtype, or too close for it to tell apart raise
    ``ValueError`` if they are concrete and give NaN if they are traced.

    Args:
        key: A typed or legacy key.
        shape: A sequence of integers and 0-d arrays, or a concrete 1-D array.
        min: Broadcasts to ``shape``, and may be traced and differentiated.
        max: Likewise.
        dtype: By default what the bounds promote to. With a complex dtype, the real and imaginary
            parts are independent draws.
        out_sharding: A ``PartitionSpec`` on an explicit mesh, as in ``jax.random``.

    >>> draws = uniform_random(jax.random.key(0), (100_000,), -1.0, 1.0, jnp.bfloat16)
    >>> float(draws.min()), float(draws.max())
    (-1.0, 0.99609375)
    """
    require(
        "uniform_random", "min and max must be finite, with min <= max", _ordered, min=min, max=max
    )
    draws = _uniform_random(key, shape, min, max, dtype=dtype, out_sharding=out_sharding)
    real = jnp.finfo(draws.dtype).dtype

    def resolved(low: Any, high: Any) -> Any:
        with np.errstate(over="ignore"):
            rounded = [np.asarray(x).astype(real).astype(float) for x in (low, high)]
        return _ordered(*rounded) & ((rounded[0] < rounded[1]) | (low == high))

    if type(min) is not float or type(max) is not float or (min, max) != (0, 1):
        requirement = f"min and max must stay finite and apart in {real}"
        require("uniform_random", requirement, resolved, min=min, max=max)
    return draws


def _ordered(low: Any, high: Any) -> Any:
    return (low > -math.inf) & (low <= high) & (high < math.inf)


def _unit_draw(words: tuple[jax.Array, jax.Array], dtype: np.dtype) -> jax.Array:
    """A multiple of 2⁻²⁴ or 2⁻⁵³ in [0, 1). Signed integers convert to floats faster."""
    leading = (words[0] >> 8).astype(np.int32).astype(dtype) * 2.0**-24
    if dtype == np.float32:
        return leading
    return leading + (words[1] >> 3).astype(np.int32).astype(dtype) * 2.0**-53


def _to_grid(x: jax.Array, rounding: Callable[[jax.Array], jax.Array], dtype: Any) -> jax.Array:
    """Round float32 to the values of a narrower dtype. XLA may drop a cast there and back."""
    if x.dtype == dtype:
        return x
    info = jnp.finfo(dtype)
    power = (x.view(np.uint32) & _FLOAT32_EXPONENT).view(np.float32)
    finest = np.maximum(np.float32(info.smallest_subnormal), np.finfo(np.float32).tiny)
    spacing = jnp.maximum(power * float(info.eps), finest)
    return rounding(x / spacing) * spacing


def _place(u: jax.Array, low: jax.Array, high: jax.Array, dtype: Any) -> tuple[jax.Array, ...]:
    """The draw, and how far along the interval it lies."""
    nearest, end = _to_grid(low, jnp.round, dtype), _to_grid(high, jnp.round, dtype)
    above = _to_grid(low, jnp.ceil, dtype)
    start = jnp.where(above < end, above, nearest)
    largest = float(jnp.finfo(dtype).max)
    valid = ((start < end) | (low == high)) & (start >= -largest) & (end <= largest)
    start = jnp.where(valid, start, jnp.nan)
    scale = jnp.where(jnp.isinf(end - start), 2, 1).astype(u.dtype)  # The width can overflow.
    draw = _to_grid(scale * (start / scale + u * (end / scale - start / scale)), jnp.floor, dtype)
    # Rounding to nearest takes from the first value just what it gives to the excluded last.
    wraps = (draw >= end) & (start < end)
    return jnp.where(wraps, start, draw), jnp.where(wraps, 0, u)


def _formula(bits: Any, min: jax.Array, max: jax.Array, *, dtype: Any) -> tuple[jax.Array, ...]:
    """The draw, then the real and imaginary parts of the unit draw behind it."""
    real = jnp.finfo(dtype).dtype
    draw, u = _place(_unit_draw(bits(), min.dtype), min, max, real)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return draw, u, jnp.zeros_like(u)
    imaginary, v = _place(_unit_draw(bits(1), min.dtype), min, max, real)
    return lax.complex(draw, imaginary), u, v


def _scaled(tangent: jax.Array, draw: jax.Array, u: jax.Array, v: jax.Array) -> Any:
    return tangent * (lax.complex(u, v) if jnp.iscomplexobj(draw) else u), None, None


_uniform_random = define.sampler(
    "uniform_random",
    _formula,
    jvp=(
        lambda d_min, result, min, max: _scaled(d_min, result[0], 1 - result[1], 1 - result[2]),
        lambda d_max, result, min, max: _scaled(d_max, *result),
    ),
    outputs=3,
    allow_complex=True,
)
