"""Draws of 0 or 1."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import define
from jaxops._lod import Like, LoDTensor, Tensor, rows_of, unchecked_lod_tensor
from jaxops.primitives.samplers.parameters import require


def bernoulli(key: ArrayLike, x: Like[Tensor]) -> Tensor:
    """1 with probability ``x`` and otherwise 0, as ``paddle.bernoulli``, from a JAX key.

        draw = 1 if u < x, else 0,  u uniform in [0, 1)

    The result has the shape, dtype and LoD of ``x``; integers become floats. Its gradient is zero.
    ``u`` has 48 bits in every dtype, so rare events keep their rate down to about 1e-13. A
    probability outside [0, 1] or NaN raises ``ValueError`` if it is concrete and gives NaN if it
    is traced. One key gives the same draws eagerly, jitted, mapped and sharded.

    >>> bernoulli(jax.random.key(0), jnp.array([0.0, 1.0]))
    Array([0., 1.], dtype=float32)
    """
    probability = rows_of(x)
    require("bernoulli", "x must be from 0 to 1", is_probability, x=probability)
    draws = _bernoulli(key, np.shape(probability), probability)
    return cast(Tensor, unchecked_lod_tensor(draws, x.lod) if isinstance(x, LoDTensor) else draws)


def is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def happens(words: tuple[jax.Array, jax.Array], p: jax.Array) -> jax.Array:
    """Whether u < p, compared 24 bits at a time so that float32 holds each part exactly."""
    leading, trailing = ((word >> 8).astype(np.int32).astype(p.dtype) for word in words)
    return trailing * 2.0**-24 < p * 2.0**24 - leading


def _formula(bits: Any, x: jax.Array, *, dtype: Any) -> jax.Array:
    return jnp.where(is_probability(x), happens(bits(), x).astype(x.dtype), jnp.nan)


_bernoulli = define.sampler("bernoulli", _formula, jvp=None)
