"""Rounding that also compiles inside Pallas kernels, whose GPU compilers each lack some kind."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._pallas import in_pallas_kernel


def floor(x: jax.Array) -> jax.Array:
    if not in_pallas_kernel():
        return jnp.floor(x)
    info = jnp.finfo(x.dtype)
    truncated = x.astype(np.dtype(f"int{info.bits}")).astype(x.dtype)
    is_whole = ~(jnp.abs(x) < 2.0**info.nmant) | (truncated == x)
    return jnp.where(is_whole, x, jnp.where(x < 0, truncated - 1, truncated))


def nearest(x: jax.Array) -> jax.Array:
    """The nearest whole number, or either one near a tie."""
    return floor(x + 0.5) if in_pallas_kernel() else jnp.rint(x)
