"""From positions to pairs in compiled code: wrap, sort by type, search, and reuse within a skin."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors import bits
from jaxops._neighbors.atoms import Atoms, Slots, of_frame, separation, wrap_frames
from jaxops._neighbors.bits import take
from jaxops._neighbors.candidates import sort_into_bins
from jaxops._neighbors.lattice import dot, times
from jaxops._neighbors.search import just_within, list_from_all_pairs, list_neighbors
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.plan import Plan
from jaxops.deepmd._models.pairs import Pairs

# In Å. Above float32 rounding, which is all that parts an atom from its copy on the opposite face.
COINCIDENT = 1e-4
MAX_LENGTH = 1e9


class Batch(NamedTuple):
    """The N atoms of F frames, one frame after another, padded to a capacity."""

    coord: Any  # (N, 3)
    atype: Any  # (N,) int32, -1 for padding
    frame: Any  # (N,) int32
    box: Any  # (F, 3, 3)
    periodic: Any  # (F,)
    parameters: Any = None  # (N, P + Q), normalised, for a model that takes any.


class NeighborList(NamedTuple):
    """One part's tiles, and a row of neighbours for each of their centres."""

    centres: Any  # (chunks, B, Z) int32, -1 for padding
    tile_types: Any  # (chunks, B)
    slots: Slots
    counts: Any  # How many slots each centre needs, which may be more than it has.
    atype: Any
    anchor: Any = None  # The `Atoms` as they were searched.
    transform: Any = None  # From the cells to the anchor's bases.


class Graph(NamedTuple):
    atoms: Atoms
    neighbors: NeighborList
    parameters: Any
    resolution: Any  # (N,) another atom that is closer than this coincides with one.
    valid: Any  # Whether the coordinates and the cells are usable.


def pad(array: np.ndarray, length: int, fill: Any = 0) -> np.ndarray:
    if len(array) == length:
        return array
    padded = np.full((length, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def as_batch(parts: Sequence[Frames], atoms: int, frames: int, parameters: Any = None) -> Batch:
    sizes = [part.natoms for part in parts for _ in range(len(part))]
    boxes = [np.zeros((len(part), 3, 3)) if part.box is None else part.box for part in parts]
    return Batch(
        pad(np.concatenate([part.coord.reshape(-1, 3) for part in parts], dtype=float), atoms),
        pad(np.concatenate([part.atype.ravel() for part in parts], dtype=np.int32), atoms, -1),
        pad(np.arange(len(sizes), dtype=np.int32).repeat(sizes), atoms),
        pad(np.concatenate(boxes, dtype=float), frames),
        pad(np.array([part.box is not None for part in parts for _ in range(len(part))]), frames),
        None if parameters is None else pad(parameters, atoms),
    )


@functools.partial(jax.jit, static_argnums=0)  # So that programs share its tracing.
def update(
    plan: Plan, batch: Batch, cutoff: Any, part: Any = 0, skin: Any = 0.0, kept: Any = None
) -> Graph:
    """The graph of one part's centres, differentiable in the batch's coordinates and cells.

    A `NeighborList` that was `kept` serves while it lacks no pair in the cutoff.
    """
    frame, reach = jnp.where(batch.atype >= 0, batch.frame, -1), cutoff + skin
    in_range = (jnp.abs(batch.coord) < MAX_LENGTH) | (frame < 0)[:, None]
    is_in_range = in_range.all() & (jnp.abs(batch.box) < MAX_LENGTH).all()

    def wrapped(box: jax.Array, **options: Any) -> Any:
        return wrap_frames(batch.coord, frame, box, batch.periodic, reach, **options)

    def graph(frames: Any, neighbors: NeighborList) -> Graph:
        resolution = jnp.maximum(frames.resolution, COINCIDENT)
        valid = frames.valid & is_in_range
        return Graph(frames.atoms, neighbors, batch.parameters, resolution, valid)

    def search() -> Graph:
        frames = wrapped(batch.box, keep_basis=plan.all_pairs is not None)
        centres, types = cpu_barrier(sort_into_tiles(plan, batch.atype, part))
        anchor, transform = lax.stop_gradient((frames.atoms, frames.transform))
        found = _search(plan, anchor, centres.ravel(), reach)
        return graph(frames, NeighborList(centres, types, *found, batch.atype, anchor, transform))

    if kept is None:
        return search()
    # Each atom is taken at its image nearest the anchor, as an integrator may have wrapped it.
    old, basis = kept.anchor, times(kept.transform, batch.box[:, None])
    moved = graph(wrapped(basis, keep_basis=True, near=old.fraction), kept)
    now = lax.stop_gradient(moved.atoms)
    shift = times(now.fraction - old.fraction, of_frame(now.basis, frame))
    # By the dual vectors, whose lengths are 1 / spacing, this bounds how much the cell has shrunk.
    change = now.basis - old.basis
    strain = (jnp.sqrt(dot(change, change)) / old.spacing).sum(axis=1).max()
    shortening = 2 * jnp.sqrt(dot(shift, shift).max()) + strain * reach
    is_same = (now.frame == old.frame).all() & (batch.atype == kept.atype).all()
    is_same &= (now.periodic == old.periodic).all()
    # The margin lets unmoved atoms keep a list that has no skin, despite rounding.
    return lax.cond(is_same & (shortening <= skin + 1e-9), lambda: moved, search)


def empty_list(plan: Plan, batch: Batch) -> NeighborList:
    """A list to keep before the first search. Its cells have no size, so it serves no atoms."""
    shapes = update.eval_shape(plan, batch, 1.0).neighbors
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def sort_into_tiles(plan: Plan, atype: jax.Array, part: Any) -> tuple[jax.Array, jax.Array]:
    """One part's centres and tile types. The parts take turns, so that all get as much padding."""
    chunk, place = np.indices((plan.chunks, plan.tiles), np.int32)
    tile = (chunk * plan.parts + part) * plan.tiles + place
    if not plan.sorted_types:
        kind: Any = jnp.take(atype, tile, mode="fill", fill_value=-1)
        return jnp.where(kind >= 0, tile, -1)[..., None], jnp.maximum(kind, 0)
    types = np.arange(plan.sorted_types + 1, dtype=np.int32)
    key = jnp.where(atype >= 0, atype, plan.sorted_types)
    _, order = lax.sort((key, jnp.arange(len(key), dtype=np.int32)), num_keys=1)
    first_atom = (key < types[:, None]).sum(axis=1, dtype=np.int32)
    first_tile: Any
    if plan.fixed_types is None:
        own_tiles = (jnp.diff(first_atom) + plan.size - 1) // plan.size
        first_tile = jnp.where(types[:-1] < types[:-1, None], own_tiles, 0).sum(1, dtype=np.int32)
        kind = (tile[..., None] >= first_tile[1:]).sum(axis=-1, dtype=np.int32)
    else:  # A short batch leaves some tiles of each type empty.
        kind = np.array([plan.fixed_types], np.int32)
        first_tile = np.searchsorted(plan.fixed_types, types).astype(np.int32)
    first = take(first_atom, kind) + (tile - take(first_tile, kind)) * plan.size
    rank = first[..., None] + np.arange(plan.size, dtype=np.int32)
    centres = jnp.where(rank < take(first_atom, kind + 1)[..., None], take(order, rank), -1)
    return centres, jnp.asarray(kind)


def count_used(centres: jax.Array) -> jax.Array:
    """How many entries of the first axis precede those that hold only padding."""
    is_used = (centres >= 0).reshape(len(centres), -1).any(axis=1)
    return jnp.where(is_used, np.arange(1, len(centres) + 1, dtype=np.int32), 0).max()


def _search(plan: Plan, atoms: Atoms, centres: jax.Array, cutoff: Any) -> tuple[Slots, jax.Array]:
    cutoff = just_within(cutoff, atoms.position.dtype)  # Or rounding would decide a row's length.
    if plan.all_pairs:
        return list_from_all_pairs(atoms, centres, cutoff, plan.slots, *plan.all_pairs)
    bins, used = sort_into_bins(atoms, cutoff), count_used(centres)
    if len(centres) <= plan.searched:
        return list_neighbors(atoms, bins, centres, cutoff, plan.slots)

    def advance(state: Any) -> Any:
        first, _, found = state
        own = lax.dynamic_slice_in_dim(centres, first, plan.searched)
        rows = list_neighbors(atoms, bins, own, cutoff, plan.slots)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return first + plan.searched, rows[1].max(), jax.tree.map(write, found, rows)

    def unfinished(state: Any) -> jax.Array:
        # Far too many neighbours end the search, so that a heap of atoms fails quickly.
        return (state[0] < used) & (state[1] <= 2 * plan.slots)

    shape, zero = (len(centres), plan.slots), np.int32(0)
    slots = Slots(jnp.full(shape, -1, np.int32), jnp.zeros((*shape, 3), np.int16))
    return lax.while_loop(unfinished, advance, (zero, zero, (slots, jnp.zeros_like(centres))))[2]


def pairs_of(
    plan: Plan, graph: Graph, chunk: Any, cutoff: Any, dtype: Any
) -> tuple[Pairs, jax.Array, jax.Array]:
    """A chunk's pairs, the most that a centre has in the cutoff, and whether any two coincide."""
    found, shape = graph.neighbors, (plan.tiles, plan.size, -1)
    centres = found.centres[chunk].ravel()
    slots = Slots(*(x.reshape(plan.chunks, -1, *x.shape[1:])[chunk] for x in found.slots))
    x, y, z = xyz = cpu_barrier(separation(graph.atoms, centres, slots))
    square, index = x * x + y * y + z * z, slots.index
    within = (index >= 0) & (square < cutoff * cutoff)
    coincide = (within & (square < take(graph.resolution, centres)[:, None] ** 2)).any()
    count = within.sum(axis=1, dtype=np.int32)
    if plan.neighbors < plan.slots:  # Those in the skin are dropped, and the rest move up.
        rank = jnp.arange(plan.neighbors, dtype=np.int32)
        word, bit, _ = bits.locate(bits.pack(within.reshape(len(centres), -1, bits.WORD)), rank)
        place = cpu_barrier(word * bits.WORD + bit)
        index, *xyz = (jnp.take_along_axis(x, place, 1, mode="clip") for x in (index, *xyz))
        within = rank < count[:, None]
    index, types = (jnp.where(within, x, -1) for x in (index, take(found.atype, index)))
    # The barrier keeps XLA from repeating these lookups in every loop that uses their results.
    index, types, vectors = cpu_barrier((index, types, jnp.stack(xyz).astype(dtype)))
    fixed = plan.fixed_types
    pairs = Pairs(
        vectors.reshape(3, *shape),
        types.reshape(shape),
        found.tile_types[chunk] if fixed is None else np.array(fixed, np.int32),
        None if graph.parameters is None else take(graph.parameters, centres).reshape(shape),
        plan.most_types,
        index.reshape(shape),
        plan.may_overflow,
    )
    return pairs, count.max(), coincide
