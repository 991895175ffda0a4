"""Putting neighbours into slots: a block of ``sel[t]`` slots for each type t."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors import bits
from jaxops._neighbors.candidates import Candidates
from jaxops._neighbors.frame import Frame, Slots, separation
from jaxops._neighbors.lattice import dot

MAX_SLOTS = 100_000
"""The largest sum of ``sel``."""


def slot_types(sel: Sequence[int]) -> np.ndarray:
    """The type that owns each slot."""
    return np.repeat(np.arange(len(sel), dtype=np.int32), sel)


def fill(
    candidates: Candidates, sel: Sequence[int], page: jax.Array | int = 0
) -> tuple[Slots, jax.Array]:
    """Each type's ``page``-th blockful of neighbours, in no useful order, and the counts (T, C)."""
    ntypes, count, runs = candidates.words.shape
    owner = slot_types(sel)
    rank = jnp.asarray(_places(sel) + page * np.asarray(sel, np.int32)[owner])[None]
    row = jnp.asarray(owner)[None] * count + jnp.arange(count, dtype=np.int32)[:, None]
    run, place, counts = bits.locate(candidates.words.reshape(ntypes * count, runs), row, rank)
    filled = rank < bits.take(counts, row)
    return candidates.identify(run, place, filled), counts.reshape(ntypes, count)


def keep_nearest(
    frame: Frame, centres: jax.Array, slots: Slots, owner: np.ndarray, sel: Sequence[int]
) -> Slots:
    """The nearest ``sel[t]`` of the slots whose ``owner`` is t, nearest first. Ties keep order."""
    rij = separation(frame, centres, slots)
    distance = jnp.where(slots.index >= 0, dot(rij, rij), np.inf)
    place = lax.broadcasted_iota(np.int32, distance.shape, 1)
    *_, order = lax.sort((jnp.broadcast_to(owner, distance.shape), distance, place), num_keys=3)
    block_start = np.searchsorted(np.sort(owner), slot_types(sel))
    order = order[:, (block_start + _places(sel)).astype(np.int32)]
    return Slots(
        jnp.take_along_axis(slots.index, order, axis=1, mode="clip"),
        jnp.take_along_axis(slots.image, order[..., None], axis=1, mode="clip"),
    )


def _places(sel: Sequence[int]) -> np.ndarray:
    """Each slot's place within its block."""
    return np.concatenate([np.arange(size, dtype=np.int32) for size in sel])
