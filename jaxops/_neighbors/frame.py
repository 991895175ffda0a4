"""One frame made ready for the neighbour search: checked, and wrapped into a compact cell."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors import bits
from jaxops._neighbors.lattice import Lattice, dot, max_wraps, reduce_box, times

MIN_DISTANCE = 1e-6
"""Atoms closer than this coincide, as do those that only rounding keeps apart."""


class Frame(NamedTuple):
    """The atoms of one frame. An invalid frame has none left, so searching it costs nothing."""

    position: jax.Array  # (N, 3) in the cell that is centred on the origin
    atype: jax.Array  # (N,) int32, -1 for an atom that takes no part
    resolution: jax.Array  # (N,) the distance below which another atom coincides with this one
    lattice: Lattice | None
    fraction: jax.Array | None  # (N, 3) the position in the lattice's basis, within ±1/2
    wraps: jax.Array | None  # (N, 3) the lattice vectors taken off each coordinate
    valid: jax.Array


class Slots(NamedTuple):
    """Neighbours of each centre atom, as images of the wrapped atoms."""

    index: jax.Array  # type: ignore[assignment]  # (C, K) int32, -1 in an empty slot
    image: jax.Array  # (C, K, 3) whole numbers, in the lattice's basis


def wrap(
    coord: jax.Array, atype: jax.Array, box: jax.Array | None, *, rcut: float, ntypes: int
) -> Frame:
    """Check a frame and wrap its atoms. Nothing in the result carries a derivative."""
    atype = atype.astype(np.int32)
    coord = jnp.where(atype[:, None] >= 0, lax.stop_gradient(coord), 0)
    sound = jnp.isfinite(coord) & ((atype >= -1) & (atype < ntypes))[:, None]
    size = jnp.abs(coord)
    rounding = 2 * float(jnp.finfo(coord.dtype).eps) * (size[:, 0] + size[:, 1] + size[:, 2])
    resolution = jnp.maximum(rounding, MIN_DISTANCE)
    if box is None:
        valid = sound.all()
        position, atype = jnp.where(valid, coord, 0), jnp.where(valid, atype, -1)
        return Frame(position, atype, resolution, None, None, None, valid)

    lattice = reduce_box(lax.stop_gradient(box).astype(coord.dtype), rcut)
    # A dot is computed once. A fused product could round differently at each of its uses, and an
    # atom on a face would then be wrapped both ways.
    fraction = jnp.dot(coord, lattice.inverse, precision=lax.Precision.HIGHEST)
    valid = lattice.valid & (sound & (jnp.abs(fraction) <= max_wraps(coord.dtype))).all()
    coord, fraction = jnp.where(valid, coord, 0), jnp.where(valid, fraction, 0)
    # To the nearest, not down: a cluster at the origin of a huge box then keeps its precision.
    wraps = jnp.round(fraction)
    position = coord - times(wraps, lattice.basis)
    atype = jnp.where(valid, atype, -1)
    return Frame(position, atype, resolution, lattice, fraction - wraps, wraps, valid)


def separation(frame: Frame, centres: jax.Array, slots: Slots) -> jax.Array:
    """The vectors (C, K, 3) from each centre to its neighbours, zero in empty slots."""
    rij = bits.take(frame.position, slots.index) - bits.take(frame.position, centres)[:, None]
    if frame.lattice is not None:
        rij += times(slots.image, frame.lattice.basis)
    return jnp.where(slots.index[..., None] >= 0, rij, 0)


def box_shift(frame: Frame, centres: jax.Array, slots: Slots) -> jax.Array:
    """The images as multiples of the rows of the caller's box, for the caller's coordinates."""
    if frame.lattice is None or frame.wraps is None:
        return jnp.zeros_like(slots.image)
    wraps = bits.take(frame.wraps, slots.index) - bits.take(frame.wraps, centres)[:, None]
    shift = times(slots.image - wraps, frame.lattice.transform)
    return jnp.where(slots.index[..., None] >= 0, shift, 0)


def coincident(frame: Frame, centres: jax.Array, index: jax.Array, rij: jax.Array) -> jax.Array:
    """Which slots (C, K) hold an atom in the same place as their centre."""
    resolution = bits.take(frame.resolution, centres)[:, None]
    return (index >= 0) & (dot(rij, rij) < resolution * resolution)
