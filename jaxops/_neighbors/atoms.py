"""Atoms made ready for the neighbour search: wrapped into the compact cell of their frame."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops._neighbors.lattice import max_wraps, reduce_box, times

MIN_DISTANCE = 1e-6
"""Atoms closer than this coincide, as do those that only rounding keeps apart."""


class Atoms(NamedTuple):
    """The N atoms of F frames. The basis of a frame with open boundaries is only a unit."""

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


class Wrapped(NamedTuple):
    """Traced frames. If one is invalid no atoms are left, so that searching costs nothing."""

    atoms: Atoms
    resolution: jax.Array  # (N,) the distance below which another atom coincides with this one
    wraps: jax.Array  # (N, 3) the basis vectors taken off each coordinate
    transform: jax.Array  # (F, 3, 3) whole numbers: basis = transform @ box
    valid: jax.Array


def wrap_frames(
    coord: jax.Array,
    frame: jax.Array,
    box: jax.Array,
    periodic: jax.Array,
    cutoff: jax.Array | float,
    *,
    keep_basis: bool = False,
    near: jax.Array | float = 0.0,
) -> Wrapped:
    """Check traced frames, and wrap each atom to the image nearest the fractions `near`.

    The positions and the bases are differentiable in `coord` and `box`. With `keep_basis` the
    cells are taken to be compact, which saves a loop.
    """
    box = jnp.where(periodic[:, None, None], box, 4 * cutoff * jnp.eye(3, dtype=box.dtype)[None])
    lattice = jax.vmap(lambda own: reduce_box(own, cutoff, keep_basis))(box)
    coord = jnp.where(frame[:, None] >= 0, coord, 0)
    fixed, inverse = lax.stop_gradient((coord, lattice.inverse))
    # A fused product could round differently at each of its uses, and an atom on a face would
    # then be wrapped both ways. A dot is computed once, and so is what precedes a barrier.
    if box.shape[0] == 1:
        fraction = jnp.dot(fixed, inverse[0], precision=lax.Precision.HIGHEST)
    else:
        fraction = lax.optimization_barrier(times(fixed, take(inverse, frame)))
    is_periodic = of_frame(periodic, frame)[:, None]
    limit = jnp.where(is_periodic, max_wraps(coord.dtype), np.inf)
    valid = cpu_barrier(lattice.valid.all() & (jnp.abs(fraction) < limit).all())
    coord, fraction = jnp.where(valid, coord, 0), jnp.where(valid, fraction, 0)
    # To the nearest, not down: a cluster at the origin of a huge box then keeps its precision.
    wraps = jnp.where(is_periodic, jnp.round(fraction - near), 0)
    position = coord - times(wraps, of_frame(lattice.basis, frame))
    cells = lattice.basis, lax.stop_gradient(lattice.spacing), periodic
    atoms = Atoms(position, fraction - wraps, jnp.where(valid, frame, -1), *cells)
    size = jnp.abs(fixed)
    rounding = 2 * float(jnp.finfo(coord.dtype).eps) * (size[:, 0] + size[:, 1] + size[:, 2])
    return Wrapped(atoms, jnp.maximum(rounding, MIN_DISTANCE), wraps, lattice.transform, valid)


def wrap(
    coord: jax.Array, atype: jax.Array, box: jax.Array | None, *, cutoff: float, ntypes: int
) -> Wrapped:
    """`wrap_frames` for one frame, whose types must be known. Nothing carries a derivative."""
    is_known = (atype >= -1) & (atype < ntypes)
    coord = jnp.where(is_known[:, None], lax.stop_gradient(coord), np.nan)
    frame = jnp.where(atype == -1, np.int32(-1), np.int32(0))
    cell = jnp.eye(3) if box is None else lax.stop_gradient(box)
    cells, periodic = cell[None].astype(coord.dtype), jnp.full(1, box is not None)
    return wrap_frames(coord, frame, cells, periodic, cutoff, keep_basis=box is None)


def of_frame(table: jax.Array, frame: jax.Array) -> jax.Array:
    """``table[frame]``, but a single frame's row is left to be broadcast."""
    return table if table.shape[0] == 1 else take(table, frame)


def separation(atoms: Atoms, centres: jax.Array, slots: Slots) -> list[jax.Array]:
    """x, y and z (C, K) from each centre to its neighbours. Empty slots hold any finite value."""
    basis = of_frame(atoms.basis, take(atoms.frame, centres))
    image = [slots.image[..., i].astype(basis.dtype) for i in range(3)]
    # An empty slot reads its centre, or a gradient would add them all to one atom, in turn.
    index = jnp.where(slots.index >= 0, slots.index, centres[:, None])
    return [
        take(along, index)
        - take(along, centres)[:, None]
        + sum(image[i] * basis[:, i, axis, None] for i in range(3))
        for axis, along in enumerate(atoms.position.T)
    ]


def squared_distance(atoms: Atoms, centres: jax.Array, slots: Slots) -> jax.Array:
    """Of each slot (C, K) from its centre, and infinite in an empty one."""
    x, y, z = separation(atoms, centres, slots)
    return jnp.where(slots.index >= 0, x * x + y * y + z * z, np.inf)


def box_shift(frame: Wrapped, centres: jax.Array, slots: Slots) -> jax.Array:
    """One frame's images as multiples of the rows of the caller's box, for its coordinates."""
    wraps = take(frame.wraps, slots.index) - take(frame.wraps, centres)[:, None]
    shift = times(slots.image.astype(wraps.dtype) - wraps, frame.transform[0])
    return jnp.where(slots.index[..., None] >= 0, shift, 0)
