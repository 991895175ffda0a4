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

from jaxops._device import cpu_barrier
from jaxops._neighbors.atoms import Atoms, Slots, Wrapped, of_frame, squared_distance
from jaxops._neighbors.bits import WORD, locate, pack, take
from jaxops._neighbors.candidates import (
    BINS_AT_ONCE,
    Bins,
    Candidates,
    nearby_bins,
    nearby_runs,
    neighbors_among,
    sort_into_bins,
    unravel,
)
from jaxops._neighbors.lattice import images_per_axis

MAX_NEIGHBORS = 100_000
"""The most neighbours of one atom, and the largest sum of ``sel``."""


def just_within(cutoff: Any, dtype: Any) -> Any:
    """A cutoff that leaves out a crystal's shell at exactly this one, whatever the rounding."""
    return cutoff * (1 - float(jnp.finfo(dtype).eps) ** (2 / 3))


def list_neighbors(
    atoms: Atoms, bins: Bins, centres: jax.Array, cutoff: jax.Array | float, capacity: int
) -> tuple[Slots, jax.Array]:
    """Up to `capacity` neighbours of each centre, in no useful order, and how many each has.

    A centre of -1 is padding and has none. Empty slots come last. The search stops once a count
    is past `MAX_NEIGHBORS`.
    """
    most = min(capacity, BINS_AT_ONCE * WORD)

    def append(state: tuple[Slots, jax.Array], near: Candidates) -> tuple[Slots, jax.Array]:
        rows, count = state
        found, more = neighbors_among(bins, near, jnp.arange(most, dtype=np.int32))
        write = jax.vmap(lambda row, new, at: lax.dynamic_update_slice_in_dim(row, new, at, 0))
        return Slots(*(write(*both, count) for both in zip(rows, found, strict=True))), count + more

    rows = _empty_slots(bins, centres, capacity + most)
    start = rows, jnp.zeros_like(rows.index[:, 0])
    (index, image), count = _fold_candidates(
        atoms, bins, centres, cutoff, append, start, lambda state: state[1].max() > MAX_NEIGHBORS
    )
    return Slots(index[:, :capacity], image[:, :capacity]), count


def list_from_all_pairs(
    atoms: Atoms,
    centres: jax.Array,
    cutoff: jax.Array | float,
    capacity: int,
    frame_atoms: int,
    images: int,
) -> tuple[Slots, jax.Array]:
    """`list_neighbors` for small frames, with no sort and no loop.

    The frames follow one another with no gaps, and have at most `frame_atoms` atoms. A count is
    past the capacity if a cell needs more than so many `images` of an atom.
    """
    frame, dtype = jnp.where(centres >= 0, take(atoms.frame, centres), -1), atoms.position.dtype
    numbers = np.arange(atoms.basis.shape[0] + 1, dtype=np.int32)[:, None]
    starts = ((atoms.frame[None] >= 0) & (atoms.frame[None] < numbers)).sum(1, dtype=np.int32)
    first, end = take(starts, frame), take(starts, frame + 1)
    cutoff = just_within(cutoff, dtype)  # So it finds no more than a cell list, which rounds apart.
    periodic = atoms.periodic[:, None]
    widths = jnp.where(periodic, images_per_axis(jnp, atoms.spacing, cutoff), 1).astype(np.int32)
    steps, in_use = unravel(np.arange(images, dtype=np.int32)[None], widths[:, None])
    # Each image is worked out twice, and must round alike both times.
    fraction, reach = lax.optimization_barrier((atoms.fraction, cutoff / atoms.spacing))
    is_periodic, reach = (of_frame(x, frame) for x in (periodic, reach))

    def first_image(index: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
        """The lowest image of the atoms (C, K) that can be in reach, and its distance in cells."""
        along = fraction[:, axis]
        apart = take(along, index) - take(along, centres)[:, None]
        image = jnp.where(is_periodic, jnp.ceil(-reach[:, axis, None] - apart), 0)
        return image, apart + image

    words = -(-frame_atoms // WORD)
    others = first[:, None] + np.arange(words * WORD, dtype=np.int32)[None]
    lowest = cpu_barrier([first_image(others, axis)[1] for axis in range(3)])
    own_steps, basis = of_frame(steps, frame), of_frame(atoms.basis, frame)[..., None, None]
    cells = [lowest[i][:, None] + own_steps[..., i, None].astype(dtype) for i in range(3)]
    x, y, z = (sum(cells[i] * basis[:, i, axis] for i in range(3)) for axis in range(3))
    square, is_itself = x * x + y * y + z * z, (others == centres[:, None])[:, None]
    exists = (others < end[:, None])[:, None] & of_frame(in_use, frame)[..., None]
    near = exists & (square < cutoff * cutoff) & ~(is_itself & (square == 0))

    rank = jnp.arange(capacity, dtype=np.int32)
    word, lane, count = cpu_barrier(locate(pack(near.reshape(len(centres), -1, WORD)), rank))
    step = lax.div(word, np.int32(words))
    index = first[:, None] + (word - step * words) * WORD + lane
    step = take(steps.reshape(-1, 3), frame[:, None] * images + step)
    image = jnp.stack([first_image(index, axis)[0] for axis in range(3)], axis=-1) + step
    slots = Slots(jnp.where(rank[None] < count[:, None], index, -1), image.astype(np.int16))
    is_complete = of_frame(widths.prod(axis=1) <= images, frame) & (end - first <= frame_atoms)
    return slots, jnp.where(is_complete, count, capacity + 1)


def nearest_by_type(frame: Wrapped, atype: jax.Array, cutoff: float, sel: Sequence[int]) -> Slots:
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

        zero = jnp.zeros_like(bins.frame_start[0])
        start = kept, zero, zero + 1
        return lax.while_loop(lambda state: state[1] < state[2], next_page, start)[0]

    def has_twins(kept: Slots) -> jax.Array:
        return coincident(frame, centres, kept).any()

    start = _empty_slots(bins, centres, size)
    return _fold_candidates(atoms, bins, centres, cutoff, merge, start, has_twins)


def coincident(frame: Wrapped, centres: jax.Array, slots: Slots) -> jax.Array:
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

    def loop(end: jax.Array, stride: int, advance: Callable[..., Any], state: Any) -> Any:
        return lax.while_loop(
            lambda both: (both[0] < end) & ~is_done(both[1]),
            lambda both: (both[0] + stride, advance(*both)),
            (jnp.zeros_like(end), state),
        )[1]

    def over_runs(first_bin: jax.Array, state: Any) -> Any:
        near = nearby_bins(atoms, bins, centres, first_bin)

        def advance(skip: jax.Array, state: Any) -> Any:
            return update(state, nearby_runs(bins, near, cutoff, skip))

        with jax.named_scope("runs"):
            return loop((near.end - near.start).max(), WORD, advance, state)

    return loop(bins.stencil.prod(axis=1, dtype=np.int32).max(), BINS_AT_ONCE, over_runs, state)


def _empty_slots(bins: Bins, centres: jax.Array, size: int) -> Slots:
    # Under shard_map a loop's state has to vary as the atoms do, from the start.
    zero, shape = jnp.zeros_like(bins.frame_start[0]), (centres.shape[0], size)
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
