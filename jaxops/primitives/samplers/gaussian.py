"""Draws from the normal distribution."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import define
from jaxops._operands import ArrayOperand
from jaxops.primitives.samplers.normal_functions import quantile_ratio, rounded, two_sided_tail
from jaxops.primitives.samplers.parameters import require, require_in_range


def gaussian_random(
    key: ArrayLike,
    shape: Any,
    mean: ArrayOperand = 0.0,
    std: ArrayOperand = 1.0,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """Normal draws, as Paddle's ``gaussian``, from a JAX key.

        draw = mean + std·Φ⁻¹(u),  u uniform

    One key gives the same draws eagerly, jitted, mapped and sharded; they are not those of
    ``jax.random.normal``. Every dtype has real tails, out to 8.9 standard deviations.

    Args:
        key: A typed or legacy key.
        shape: A sequence of integers and 0-d arrays, or a concrete 1-D array.
        mean: Broadcasts to ``shape``, and may be traced and differentiated.
        std: Likewise. 0 gives the mean. A negative, infinite or NaN value, or a NaN mean, raises
            ``ValueError`` if it is concrete and gives NaN if it is traced.
        dtype: By default what ``mean`` and ``std`` promote to. A complex dtype splits the variance
            evenly between the real and imaginary parts.
        out_sharding: A ``PartitionSpec`` on an explicit mesh, as in ``jax.random``.

    >>> draws = gaussian_random(jax.random.key(0), (100_000,), mean=1.0, std=2.0)
    >>> round(float(draws.mean()), 1), round(float(draws.std()), 1)
    (1.0, 2.0)
    """
    require("gaussian_random", "mean must not be NaN", lambda x: x == x, mean=mean)
    require("gaussian_random", "std must be finite and not negative", is_valid_std, std=std)
    draws = _gaussian_random(key, shape, mean, std, dtype=dtype, out_sharding=out_sharding)
    require_in_range("gaussian_random", draws, mean=mean, std=std)
    return draws


def is_valid_std(std: Any) -> Any:
    return (std >= 0) & (std < math.inf)


def _formula(
    bits: Callable[..., Any], mean: jax.Array, std: jax.Array, *, dtype: Any
) -> tuple[jax.Array, ...]:
    """The draw, then the real and imaginary parts of the standard draw behind it."""
    mean = jnp.where(is_valid_std(std), mean, jnp.nan)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        standard = _standard(bits(), std.dtype)
        return mean + rounded(std * standard), standard, jnp.zeros_like(standard)
    real, imaginary = (_standard(bits(n), std.dtype) * 0.5**0.5 for n in (0, 1))
    return (
        lax.complex(mean + rounded(std * rounded(real)), std * rounded(imaginary)),
        real,
        imaginary,
    )


def _standard(words: Any, dtype: Any) -> jax.Array:
    upper, tail = two_sided_tail(words, dtype)
    return rounded(jnp.where(upper, 1 - tail, tail - 1) * quantile_ratio(tail * (2 - tail)))


def _std_rule(d_std: jax.Array, result: Any, mean: jax.Array, std: jax.Array) -> Any:
    draw, real, imaginary = result
    return d_std * (lax.complex(real, imaginary) if jnp.iscomplexobj(draw) else real), None, None


def _mean_rule(d_mean: jax.Array, result: Any, mean: jax.Array, std: jax.Array) -> Any:
    # Broadcasting before the cast to a half dtype lets the transpose sum in float32.
    return d_mean * jnp.ones_like(result[1]), None, None


_gaussian_random = define.sampler(
    "gaussian_random", _formula, jvp=(_mean_rule, _std_rule), outputs=3, allow_complex=True
)
