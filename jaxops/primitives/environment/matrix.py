"""The environment matrix of se_a, as a function of the displacement to each neighbour."""

import jax
import jax.numpy as jnp


def switch(r: jax.Array, *, rcut: float, rcut_smth: float) -> jax.Array:
    """The weight w(r): 1 up to ``rcut_smth``, falling smoothly to 0 at ``rcut``."""
    if rcut_smth >= rcut:
        return (r < rcut).astype(r.dtype)
    # 1 - 10u³ + 15u⁴ - 6u⁵ in v = 1 - u, which does not cancel near the cutoff.
    v = (rcut - r) * (1 / (rcut - rcut_smth))
    v = jnp.where(r < rcut_smth, 1, jnp.where(r >= rcut, 0, v))
    return v * v * v * (10 + v * (6 * v - 15))


def environment_matrix(
    rij: jax.Array, filled: jax.Array, *, rcut: float, rcut_smth: float
) -> jax.Array:
    """R = w(r)·(1/r, x/r², y/r², z/r²), of shape (..., 4), from ``rij`` of shape (..., 3).

    Where ``filled`` (...) is false, R and all its derivatives are zero.
    """
    x, y, z = jnp.unstack(rij, axis=-1)
    r = jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, 1))
    inverse = 1 / r
    radial = jnp.where(filled, switch(r, rcut=rcut, rcut_smth=rcut_smth) * inverse, 0)
    angular = radial * inverse
    return jnp.stack([radial, angular * x, angular * y, angular * z], axis=-1)
