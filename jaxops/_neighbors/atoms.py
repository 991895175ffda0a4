"""Atoms made ready for the neighbour search: wrapped into the compact cell of their frame."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.bits import take
from jaxops._neighbors.lattice import max_wraps, reduce_box, times

MIN_DISTANCE = 1e-6
"""Atoms closer than this coincide, as do those that only rounding keeps apart."""


class Atoms(NamedTuple):
    """The N atoms of F frames. A frame with open boundaries has the identity for its basis."""

    position: Any  # (N, 3) in the cell that is centred on the origin
    fraction: Any  # (N, 3) the position in the cell's basis
    frame: Any  # (N,) int32, -1 for an atom that takes no part
    basis: Any  # (F, 3, 3)
    spacing: Any  # (F, 3) between opposite faces
    periodic: Any  # (F,)


class Slots(NamedTuple):
    """Neighbours of C centre atoms, as images of the wrapped atoms."""

    index: Any  # type: ignore[assignment]  # (C, K) int32, -1 in an empty slot
    image: Any  # (C, K, 3) int16, in the cell's basis


class WrappedFrame(NamedTuple):
    """One traced frame. An invalid one has no atoms left, so searching it costs nothing."""

    atoms: Atoms
    resolution: jax.Array  # (N,) the distance below which another atom coincides with this one
    wraps: jax.Array  # (N, 3) the basis vectors taken off each coordinate
    transform: jax.Array  # (3, 3) whole numbers: basis = transform @ box
    valid: jax.Array


def wrap(
    coord: jax.Array, atype: jax.Array, box: jax.Array | None, *, cutoff: float, ntypes: int
) -> WrappedFrame:
    """Check a traced frame and wrap its atoms. Nothing in the result carries a derivative."""
    coord = jnp.where(atype[:, None] >= 0, lax.stop_gradient(coord), 0)
    sound = jnp.isfinite(coord) & ((atype >= -1) & (atype < ntypes))[:, None]
    size = jnp.abs(coord)
    rounding = 2 * float(jnp.finfo(coord.dtype).eps) * (size[:, 0] + size[:, 1] + size[:, 2])
    if box is None:
        valid = sound.all()
        position = fraction = jnp.where(valid, coord, 0)
        basis = transform = jnp.eye(3, dtype=coord.dtype)
        wraps, spacing = jnp.zeros_like(coord), jnp.ones(3, coord.dtype)
    else:
        basis, transform, inverse, spacing, valid = reduce_box(
            lax.stop_gradient(box).astype(coord.dtype), cutoff
        )
        # A dot is computed once. A fused product could round differently at each of its uses, and
        # an atom on a face would then be wrapped both ways.
        fraction = jnp.dot(coord, inverse, precision=lax.Precision.HIGHEST)
        valid &= (sound & (jnp.abs(fraction) <= max_wraps(coord.dtype))).all()
        coord, fraction = jnp.where(valid, coord, 0), jnp.where(valid, fraction, 0)
        # To the nearest, not down: a cluster at the origin of a huge box then keeps its precision.
        wraps = jnp.round(fraction)
        position, fraction = coord - times(wraps, basis), fraction - wraps
    frame = jnp.where(valid & (atype >= 0), np.int32(0), np.int32(-1))
    atoms = Atoms(
        position, fraction, frame, basis[None], spacing[None], jnp.full(1, box is not None)
    )
    return WrappedFrame(atoms, jnp.maximum(rounding, MIN_DISTANCE), wraps, transform, valid)


def separation(xp: ModuleType, atoms: Atoms, centres: Any, slots: Slots) -> list[Any]:
    """x, y and z (C, K) from each centre to its neighbours. Empty slots hold any finite value."""
    basis = xp.take(atoms.basis, xp.take(atoms.frame, centres, mode="clip"), axis=0, mode="clip")
    image = [slots.image[..., i].astype(basis.dtype) for i in range(3)]
    return [
        xp.take(along, slots.index, mode="clip")
        - xp.take(along, centres, mode="clip")[:, None]
        + sum(image[i] * basis[:, i, axis, None] for i in range(3))
        for axis, along in enumerate(atoms.position.T)
    ]


def squared_distance(atoms: Atoms, centres: jax.Array, slots: Slots) -> jax.Array:
    """Of each slot (C, K) from its centre, and infinite in an empty one."""
    x, y, z = separation(jnp, atoms, centres, slots)
    return jnp.where(slots.index >= 0, x * x + y * y + z * z, np.inf)


def box_shift(frame: WrappedFrame, centres: jax.Array, slots: Slots) -> jax.Array:
    """The images as multiples of the rows of the caller's box, for the caller's coordinates."""
    wraps = take(frame.wraps, slots.index) - take(frame.wraps, centres)[:, None]
    shift = times(slots.image.astype(wraps.dtype) - wraps, frame.transform)
    return jnp.where(slots.index[..., None] >= 0, shift, 0)
