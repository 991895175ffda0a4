"""The environment matrix of se_a, as a function of the displacement to each neighbour."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops.primitives.environment.short_axes import outer, repeat, scale_rows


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
    columns = environment_columns(jnp.unstack(rij, axis=-1), filled, rcut=rcut, rcut_smth=rcut_smth)
    return jnp.stack(columns, axis=-1)


def environment_columns(
    xyz: Sequence[jax.Array],
    filled: jax.Array,
    *,
    rcut: float,
    rcut_smth: float,
    protection: float = 0.0,
) -> list[jax.Array]:
    """`environment_matrix` on separate components, the form that XLA vectorises.

    `protection` is added to r in the denominators.
    """
    radial, angular = _profiles(_length(xyz, filled), filled, rcut, rcut_smth, protection)
    return [radial, *(angular * component for component in xyz)]


def environment_gradient(
    rij: jax.Array, filled: jax.Array, *, rcut: float, rcut_smth: float
) -> jax.Array:
    """The derivative of `environment_matrix` in ``rij``, of shape (..., 4, 3)."""
    r = _length(jnp.unstack(rij, axis=-1), filled)
    # ∂r/∂rij = rij / r, whose 1 / r goes in as the tangent.
    (_, angular), slopes = jax.jvp(lambda r: _profiles(r, filled, rcut, rcut_smth), (r,), (1 / r,))
    along = jnp.concatenate([slopes[0][..., None], repeat(slopes[1], 3, -1) * rij], axis=-1)
    diagonal = jnp.expand_dims(jnp.eye(4, 3, k=-1, dtype=rij.dtype), range(r.ndim))
    return outer(along, rij) + scale_rows(diagonal, repeat(angular, 4, -1))


def _length(xyz: Sequence[jax.Array], filled: jax.Array) -> jax.Array:
    x, y, z = xyz
    return jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, 1))


def _profiles(
    r: jax.Array, filled: jax.Array, rcut: float, rcut_smth: float, protection: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """w / r and w / r²."""
    inverse = 1 / (r + protection if protection else r)
    radial = jnp.where(filled, switch(r, rcut=rcut, rcut_smth=rcut_smth) * inverse, 0)
    return radial, radial * inverse
