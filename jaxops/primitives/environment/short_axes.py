"""Products of the tiny vectors and matrices in the last axes, with no dot and no reduction.

Unlike a batch of tiny dots, these fuse. Their derivatives hold no reduction either.
"""

import jax
import jax.numpy as jnp


def repeat(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Broadcast along a new axis, counted from the end, such that the transpose adds slices."""
    at = x.ndim + 1 + axis
    # XLA turns this back into a broadcast, which it does not do for `jnp.stack`.
    return jnp.concatenate([x.reshape(*x.shape[:at], 1, *x.shape[at:])] * size, axis=axis)


def outer(u: jax.Array, v: jax.Array) -> jax.Array:
    return repeat(u, v.shape[-1], -1) * repeat(v, u.shape[-1], -2)


def scale_rows(matrix: jax.Array, factors: jax.Array) -> jax.Array:
    return matrix * repeat(factors, matrix.shape[-1], -1)


def vecmat(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    return _add_slices(scale_rows(matrix, vector), -2)


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return _add_slices(matrix * repeat(vector, matrix.shape[-2], -2), -1)


def _add_slices(x: jax.Array, axis: int) -> jax.Array:
    first, *rest = jnp.unstack(x, axis=axis)
    return sum(rest, first)
