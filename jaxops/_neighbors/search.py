"""The neighbour search. Its loop runs as long as the cells need, so no cell makes it recompile.

>>> from jaxops._neighbors.atoms import wrap
>>> coord = jnp.array([[0.5, 0, 0], [9.5, 0, 0], [5, 5, 5]])
>>> atoms = wrap(coord, jnp.zeros(3, int), 10 * jnp.eye(3), cutoff=3.0, ntypes=1).atoms
>>> slots, count = list_neighbors(atoms, sort_into_bins(atoms, 3.0), jnp.arange(3), 3.0, 2)
>>> slots.index.tolist(), count.tolist()
([[1, -1], [0, -1], [-1, -1]], [1, 1, 0])
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.atoms import Atoms, Slots, WrappedFrame, squared_distance
from jaxops._neighbors.bits import WORD, take
from jaxops._neighbors.candidates import (
    BINS_AT_ONCE,
    Bins,
    Candidates,
    nearby_runs,
    neighbors_among,
    sort_into_bins,
)

MAX_NEIGHBORS = 100_000
"""The most neighbours of one atom, and the largest sum of ``sel``."""


def list_neighbors(
    atoms: Atoms, bins: Bins, centres: jax.Array, cutoff: jax.Array | float, capacity: int
) -> tuple[Slots, jax.Array]:
    """Up to `capacity` neighbours of each centre, in no useful order, and how many each has.

    A centre of -1 is padding and has none. Empty slots come last.
    """
    most = min(capacity, BINS_AT_ONCE * WORD)

    def append(state: tuple[Slots, jax.Array], near: Candidates) -> tuple[Slots, jax.Array]:
        rows, count = state
        found, more = neighbors_among(bins, near, jnp.arange(most, dtype=np.int32))
        write = jax.vmap(lambda row, new, at: lax.dynamic_update_slice_in_dim(row, new, at, 0))
        return Slots(*(write(*both, count) for both in zip(rows, found, strict=True))), count + more

    rows = _empty_slots(bins, centres, capacity + most)
    start = rows, jnp.zeros_like(rows.index[:, 0])
    (index, image), count = _fold_candidates(atoms, bins, centres, cutoff, append, start)
    return Slots(index[:, :capacity], image[:, :capacity]), count


def nearest_by_type(
    frame: WrappedFrame, atype: jax.Array, cutoff: float, sel: Sequence[int]
) -> Slots:
    """The nearest ``sel[t]`` neighbours of each type t around every atom, nearest first.

    The search stops once it has found two coincident atoms, which are then in the result.
    """
    atoms, size = frame.atoms, sum(sel)
    bins, centres = sort_into_bins(atoms, cutoff), jnp.arange(atype.shape[0], dtype=np.int32)

    def merge(kept: Slots, near: Candidates) -> Slots:
        def next_page(state: Any) -> Any:
            kept, first, _ = state
            found, count = neighbors_among(bins, near, first + jnp.arange(size, dtype=np.int32))
            both = Slots(*(jnp.concatenate(pair, 1) for pair in zip(kept, found, strict=True)))
            return _keep_nearest(atoms, atype, centres, both, sel), first + size, count.max()

        zero = jnp.zeros_like(bins.fullest)
        return lax.while_loop(lambda state: state[1] < state[2], next_page, (kept, zero, zero + 1))[
            0
        ]

    def has_twins(kept: Slots) -> jax.Array:
        return coincident(frame, centres, kept).any()

    start = _empty_slots(bins, centres, size)
    return _fold_candidates(atoms, bins, centres, cutoff, merge, start, has_twins)


def coincident(frame: WrappedFrame, centres: jax.Array, slots: Slots) -> jax.Array:
    """Which slots (C, K) hold an atom in the same place as their centre."""
    resolution = take(frame.resolution, centres)[:, None]
    return squared_distance(frame.atoms, centres, slots) < resolution * resolution


def _fold_candidates(
    atoms: Atoms,
    bins: Bins,
    centres: jax.Array,
    cutoff: jax.Array | float,
    update: Callable[[Any, Candidates], Any],
    state: Any,
    is_done: Callable[[Any], jax.Array | np.bool] = lambda _: np.False_,
) -> Any:
    """Pass every block of candidates to `update`: 27 bins, and one run of atoms from each."""
    groups = -(-bins.stencil.prod(axis=1, dtype=np.int32).max() // BINS_AT_ONCE)
    blocks = groups * -(-bins.fullest // WORD)

    def advance(loop: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        block, state = loop
        first_bin, skip = lax.rem(block, groups) * BINS_AT_ONCE, lax.div(block, groups) * WORD
        return block + 1, update(state, nearby_runs(atoms, bins, centres, cutoff, first_bin, skip))

    start = jnp.zeros_like(blocks), state
    return lax.while_loop(lambda loop: (loop[0] < blocks) & ~is_done(loop[1]), advance, start)[1]


def _empty_slots(bins: Bins, centres: jax.Array, size: int) -> Slots:
    # Under shard_map a loop's state has to vary as the atoms do, from the start.
    zero, shape = jnp.zeros_like(bins.fullest), (centres.shape[0], size)
    return Slots(jnp.full(shape, zero - 1), jnp.full((*shape, 3), zero, np.int16))


def _keep_nearest(
    atoms: Atoms, atype: jax.Array, centres: jax.Array, slots: Slots, sel: Sequence[int]
) -> Slots:
    """A block of the nearest ``sel[t]`` for each type t. Ties keep their order."""
    kind = jnp.where(slots.index >= 0, take(atype, slots.index), len(sel))
    place = lax.broadcasted_iota(np.int32, kind.shape, 1)
    *_, order = lax.sort((kind, squared_distance(atoms, centres, slots), place), num_keys=3)
    types = np.arange(len(sel) + 1, dtype=np.int32)
    first = (kind[:, None] < types[None, :, None]).sum(axis=2, dtype=np.int32)
    owner = np.repeat(types[:-1], sel)
    wanted = first[:, owner] + np.concatenate([np.arange(n, dtype=np.int32) for n in sel])[None]
    order = jnp.take_along_axis(order, wanted, axis=1, mode="clip")
    index = jnp.take_along_axis(slots.index, order, axis=1, mode="clip")
    return Slots(
        jnp.where(wanted < first[:, owner + 1], index, -1),
        jnp.take_along_axis(slots.image, order[..., None], axis=1, mode="clip"),
    )
