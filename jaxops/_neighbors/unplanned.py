"""The neighbour search with no capacities: its loops run as long as the traced frame needs.

It sorts, so it is slower than a planned search, but it too is linear in the atoms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors import candidates, slots
from jaxops._neighbors.bits import WORD
from jaxops._neighbors.frame import Frame, Slots, coincident, separation

_BINS_AT_ONCE = 27


class _Progress(NamedTuple):
    kept: Slots
    block: jax.Array  # Of candidates: a group of bins, and one run of atoms from each.
    page: jax.Array  # Of the neighbours among them, which may be more than the slots.
    clash: jax.Array


def nearest_neighbors(frame: Frame, *, rcut: float, sel: tuple[int, ...]) -> Slots:
    """The nearest ``sel[t]`` neighbours of each type t around every atom, nearest first.

    The search stops once it has found two coincident atoms, which are then in the result.
    """
    natoms = frame.atype.shape[0]
    centres = jnp.arange(natoms, dtype=np.int32)
    bins = candidates.sort_into_bins(frame, rcut=rcut, ntypes=len(sel))
    groups = -(-candidates.stencil_widths(frame, rcut).prod(dtype=np.int32) // _BINS_AT_ONCE)
    blocks = groups * -(-bins.fullest // WORD)
    owner = np.tile(slots.slot_types(sel), 2)
    sizes = np.array(sel, np.int32)

    def advance(state: _Progress) -> _Progress:
        first_bin, skip = lax.rem(state.block, groups), lax.div(state.block, groups) * WORD
        stencil = first_bin * _BINS_AT_ONCE + np.arange(_BINS_AT_ONCE, dtype=np.int32)
        near = candidates.nearby_bins(
            frame, bins, centres, stencil, skip[None], rcut=rcut, width=WORD
        )
        found, counts = slots.fill(near, sel, state.page)
        both = Slots(*(jnp.concatenate(pair, 1) for pair in zip(state.kept, found, strict=True)))
        kept = slots.keep_nearest(frame, centres, both, owner, sel)
        more = ((counts.max(axis=1) > (state.page + 1) * sizes) & (sizes > 0)).any()
        return _Progress(
            kept,
            block=jnp.where(more, state.block, state.block + 1),
            page=jnp.where(more, state.page + 1, 0),
            clash=coincident(frame, centres, kept.index, separation(frame, centres, kept)).any(),
        )

    # Under shard_map the state has to vary as the frame does, from the start.
    zero = jnp.zeros_like(blocks)
    shape = (natoms, sum(sel))
    empty = Slots(jnp.full(shape, zero - 1), jnp.full((*shape, 3), zero, frame.position.dtype))
    return lax.while_loop(
        lambda state: (state.block < blocks) & ~state.clash,
        advance,
        _Progress(empty, zero, zero, zero > 0),
    ).kept
