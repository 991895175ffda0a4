"""The neighbour search with static capacities, for callers that can recompile when one is short.

On the host, `plan_search` picks a `Plan`. Under ``jit`` and ``vmap``, `prepare` runs once for a
frame and `find_neighbors` once for each chunk of its atoms. Back on the host,
``plan.grown(needed)`` differs from the plan exactly if a capacity was exceeded, and the call is
then repeated with it.

>>> from jaxops._neighbors.plan import plan_search
>>> coord, atype = jnp.array([[0.5, 0, 0], [9.5, 0, 0], [5, 5, 5]]), jnp.array([0, 1, 1])
>>> box = 10 * jnp.eye(3)
>>> plan = plan_search(3, box, rcut=3.0, sel=(1, 2))
>>> @jax.jit
... def search(coord, atype, box):
...     return find_neighbors(plan, prepare(plan, coord, atype, box), jnp.array([0, 1]))
>>> found = search(coord, atype, box)
>>> found.index.tolist(), found.rij[0, 1].tolist()
([[-1, 1, -1], [0, -1, -1]], [-1.0, 0.0, 0.0])
>>> plan.grown(found.needed) == plan
True
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors import bits, candidates, slots
from jaxops._neighbors.frame import Frame, box_shift, coincident, separation, wrap
from jaxops._neighbors.lattice import times
from jaxops._neighbors.plan import Plan


class Prepared(NamedTuple):
    """The work on a frame that all its chunks share."""

    frame: Frame
    bins: candidates.Bins | None


class Neighbors(NamedTuple):
    """The neighbours of C centre atoms, in K = sum(sel) slots. No field carries a derivative.

    Attributes:
        index: (C, K) int32, the atom in each slot, or -1.
        rij: (C, K, 3), from the centre to the neighbour; zero in empty slots.
        shift: (C, K, 3) whole numbers as floats, the periodic image; see `displacements`.
        counts: (T,) int32, the most neighbours of each type that a centre has, whatever ``sel``.
        valid: False for a non-finite coordinate, an unknown type, coincident atoms, a singular
            box, or one past the limits. No larger plan helps.
        complete: False if the plan was too small, so that neighbours or counts may be missing.
        needed: (2 + T,) int32 for `Plan.grown`. Combine several by their maximum.
    """

    index: jax.Array  # type: ignore[assignment]
    rij: jax.Array
    shift: jax.Array
    counts: jax.Array
    valid: jax.Array
    complete: jax.Array
    needed: jax.Array


def prepare(plan: Plan, coord: jax.Array, atype: jax.Array, box: jax.Array | None) -> Prepared:
    """Check, wrap and bin one frame: ``coord`` (N, 3), ``atype`` (N,), ``box`` (3, 3) or None.

    Atoms of type -1 are padding, and their coordinates are ignored.
    """
    frame = wrap(coord, atype, box, rcut=plan.rcut, ntypes=len(plan.sel))
    if not plan.bin_capacity:
        return Prepared(frame, None)
    return Prepared(frame, candidates.sort_into_bins(frame, rcut=plan.rcut, ntypes=len(plan.sel)))


def find_neighbors(plan: Plan, prepared: Prepared, centres: jax.Array) -> Neighbors:
    """The neighbours of the atoms ``centres`` (C,), in which -1 is padding and has none."""
    frame, bins = prepared
    centres = jnp.asarray(centres, np.int32)
    if bins is None:
        widths, fullest = candidates.image_widths(frame, plan.rcut), jnp.int32(0)
        images = 1 if frame.lattice is None else plan.images
        near = candidates.all_pairs(
            frame, centres, rcut=plan.rcut, ntypes=len(plan.sel), images=images
        )
    else:
        widths, fullest = candidates.stencil_widths(frame, plan.rcut), bins.fullest
        runs = -(-plan.bin_capacity // bits.WORD)
        width = -(-plan.bin_capacity // runs)
        stencil, skips = (jnp.arange(size, dtype=np.int32) for size in (plan.images, runs))
        near = candidates.nearby_bins(
            frame, bins, centres, stencil, skips * width, rcut=plan.rcut, width=width
        )

    found, counts = slots.fill(near, plan.room)
    if plan.ordered or plan.room != plan.sel:
        found = slots.keep_nearest(frame, centres, found, slots.slot_types(plan.room), plan.sel)
    rij = separation(frame, centres, found)
    valid = frame.valid & ~coincident(frame, centres, found.index, rij).any()
    counts = counts.max(axis=1, initial=0)
    sizes = jnp.stack([widths[0] * widths[1] * widths[2], fullest])
    needed = jnp.where(valid, jnp.concatenate([sizes, counts]), 0)
    complete = (needed <= np.array([plan.images, plan.bin_capacity, *plan.room], np.int32)).all()
    shift = box_shift(frame, centres, found)
    return Neighbors(found.index, rij, shift, counts, valid, complete, needed)


def displacements(
    coord: jax.Array, box: jax.Array | None, centres: jax.Array, index: jax.Array, shift: jax.Array
) -> jax.Array:
    """`Neighbors.rij` as a linear, and so differentiable, function of ``coord`` and ``box``."""
    rij = bits.take(coord, index) - bits.take(coord, centres)[:, None]
    if box is not None:
        rij += times(shift, box)
    return jnp.where(index[..., None] >= 0, rij, 0)
