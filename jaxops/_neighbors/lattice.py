"""Periodic cells: their most compact basis, and the images that a cutoff reaches.

A box holds its lattice vectors as rows. Functions that take ``xp`` serve NumPy and JAX alike, so
that the host refuses by the arithmetic of the compiled search.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier

MAX_IMAGES = 32768
"""The most periodic images of one atom that the search examines around another."""

_MAX_REDUCTION_STEPS = 120


class Lattice(NamedTuple):
    """A box in its most compact basis. An unusable box is replaced by a harmless one."""

    basis: Any  # (3, 3)
    transform: Any  # (3, 3) whole numbers: basis = transform @ box
    inverse: Any  # (3, 3) of the basis
    spacing: Any  # (3,) between opposite faces
    valid: Any


def times(rows: Any, matrix: Any) -> Any:
    """``rows @ matrix`` for a 3×3 matrix, or one for each row. It fuses, and is exact on a TPU."""
    matrix = matrix[(None,) * (rows.ndim + 1 - matrix.ndim)]
    x, y, z = (rows[..., i, None] * matrix[..., i, :] for i in range(3))
    return x + y + z


def dot(u: Any, v: Any) -> Any:
    """The scalar product of the first three entries along the last axis."""
    return u[..., 0] * v[..., 0] + u[..., 1] * v[..., 1] + u[..., 2] * v[..., 2]


def is_regular(xp: ModuleType, box: Any) -> Any:
    """Whether each box is finite and has a volume that rounding alone cannot explain."""
    unit = box / xp.sqrt(dot(box, box))[..., None]
    volume = dot(unit[..., 0, :], xp.cross(unit[..., 1, :], unit[..., 2, :]))
    return xp.abs(volume) > 16 * xp.finfo(box.dtype).eps


def images_per_axis(xp: ModuleType, spacing: Any, rcut: Any) -> Any:
    """How many images of one atom along each axis can lie within ``rcut`` of another."""
    return xp.maximum(xp.ceil(2 * rcut / spacing), 1)


def max_wraps(dtype: Any) -> float:
    """How many cells from the origin an atom can be before rounding hides its place in one."""
    return 1 / (16 * float(jnp.finfo(dtype).eps))


def reduce_box(box: jax.Array, rcut: Any, keep_basis: bool = False) -> Lattice:
    """Undo the shear of one traced box, which would otherwise multiply the images needed."""

    def step(state: Any) -> Any:
        rows, idle, steps = state
        rows, shortened = _shorten_last_and_rotate(jnp, rows)
        return rows, jnp.where(shortened, 0, idle + 1), steps + 1

    identity, fixed = jnp.eye(3, dtype=box.dtype), lax.stop_gradient(box)
    basis, transform = box, identity
    if not keep_basis:
        idle = 3 * _is_compact(fixed).astype(np.int32)
        rows, _, _ = lax.while_loop(
            lambda state: (state[1] < 3) & (state[2] < _MAX_REDUCTION_STEPS),
            step,
            (jnp.concatenate([fixed, identity], axis=1), idle, jnp.int32(0)),
        )
        transform = rows[:, 3:]
        basis = times(transform, box)
    dual, spacing = _dual_and_spacing(jnp, basis)
    valid = is_regular(jnp, box) & (images_per_axis(jnp, spacing, rcut).prod() <= MAX_IMAGES)
    valid = cpu_barrier(valid)
    return Lattice(
        basis=jnp.where(valid, basis, identity * (4 * rcut)),
        transform=jnp.where(valid, transform, identity),
        inverse=jnp.where(valid, dual.T, identity / (4 * rcut)),
        spacing=jnp.where(valid, spacing, 4 * rcut),
        valid=valid,
    )


def reduce_boxes_on_host(boxes: np.ndarray, rcut: float) -> Lattice:
    """`reduce_box` for regular boxes (F, 3, 3) in NumPy. An unusable one is only flagged."""
    rows = np.concatenate([boxes, np.broadcast_to(np.eye(3), boxes.shape)], axis=-1)
    idle = 0
    for _ in range(0 if _is_compact(boxes).all() else _MAX_REDUCTION_STEPS):
        rows, shortened = _shorten_last_and_rotate(np, rows)
        idle = 0 if shortened.any() else idle + 1
        if idle == 3:
            break
    transform = rows[..., 3:]
    basis = transform @ boxes
    dual, spacing = _dual_and_spacing(np, basis)
    valid = images_per_axis(np, spacing, rcut).prod(axis=1) <= MAX_IMAGES
    return Lattice(basis, transform, dual.mT, spacing, valid)


def _is_compact(box: Any) -> Any:
    """No row can be shortened in a cell this close to a cuboid, as most are."""
    a, b, c = box[..., 0, :], box[..., 1, :], box[..., 2, :]
    shear = abs(dot(a, b)) + abs(dot(b, c)) + abs(dot(c, a))
    return (4 * shear < dot(a, a)) & (4 * shear < dot(b, b)) & (4 * shear < dot(c, c))


def _shorten_last_and_rotate(xp: ModuleType, rows: Any) -> tuple[Any, Any]:
    """Subtract whole multiples of two rows from the third. Columns past the third follow."""
    a, b, c = rows[..., 0, :], rows[..., 1, :], rows[..., 2, :]
    aa, ab, bb, ac, bc = dot(a, a), dot(a, b), dot(b, b), dot(a, c), dot(b, c)
    area = aa * bb - ab * ab

    def multiple(amount: Any, row: Any) -> Any:
        return xp.round(amount)[..., None] * row

    # One row at a time misses a short a + b + c; both at once fail where they are near parallel.
    both = multiple((ac * bb - bc * ab) / area, a) + multiple((bc * aa - ac * ab) / area, b)
    best = c
    for trial in (c - multiple(ac / aa, a), c - multiple(bc / bb, b), c - both):
        # The margin keeps rounding from cycling among equally short vectors.
        best = xp.where((dot(trial, trial) < 0.999 * dot(best, best))[..., None], trial, best)
    return xp.stack([best, a, b], axis=-2), dot(best, best) < 0.9995 * dot(c, c)


def _dual_and_spacing(xp: ModuleType, basis: Any) -> tuple[Any, Any]:
    normals = xp.cross(xp.roll(basis, -1, axis=-2), xp.roll(basis, -2, axis=-2))
    volume = dot(basis, normals)
    return normals / volume[..., None], xp.abs(volume) / xp.sqrt(dot(normals, normals))
