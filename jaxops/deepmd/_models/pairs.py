"""What a model sees of the atoms: the vectors to each centre's neighbours, and their types."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.bits import take
from jaxops.deepmd._models.schema import TypePairs


class Pairs(NamedTuple):
    """B tiles of Z centre atoms, with a row of K slots each. A tile's centres have one type.

    The slots are in any order, and hold only pairs within the cutoff.
    """

    xyz: Any  # (3, B, Z, K), from the centre to the neighbour.
    neighbor_type: Any  # (B, Z, K) int32, -1 in an empty slot
    centre_type: Any  # (B,) int32. A NumPy array is fixed at compile time.
    parameters: Any = None  # (B, Z, P + Q), a centre's frame and atomic parameters, normalised.
    most_types: int | None = None  # No centre has neighbours of more types than this.
    neighbor: Any = None  # (B, Z, K) int32, the neighbour's index, -1 in an empty slot
    may_overflow: bool = True  # If not, no centre has more neighbours than ``sel``.

    def without(self, dropped: Any) -> "Pairs":
        return self._replace(neighbor_type=jnp.where(dropped, -1, self.neighbor_type))

    def among(self, type_pairs: Sequence[Sequence[int]], ntypes: int) -> jax.Array:
        """Which slots hold a pair of these types, in either order."""
        listed = jnp.asarray(pair_mask(type_pairs, ntypes).ravel())
        pair = self.centre_type[:, None, None] * ntypes + self.neighbor_type
        return take(listed, pair) & (self.neighbor_type >= 0)

    def nearest(self, group: jax.Array, limits: Sequence[int], overflows: jax.Array) -> "Pairs":
        """Only the nearest ``limits[g]`` of each group g. The sort runs only if any `overflows`."""
        if group.shape[-1] <= min(limits) or not self.may_overflow:
            return self
        operands = group, self.squared_distance()
        rank = lax.cond(overflows, rank_in_group, lambda x, _: jnp.zeros_like(x), *operands)
        return self.without(rank >= take(jnp.asarray(limits, np.int32), group))

    def count_by_type(self, ntypes: int) -> jax.Array:
        """Each centre's neighbours of each type, (B, Z, T)."""
        types = np.arange(ntypes, dtype=np.int32)[:, None]
        return (self.neighbor_type[:, :, None] == types).sum(axis=-1, dtype=np.int32)

    def squared_distance(self) -> jax.Array:
        x, y, z = jnp.unstack(lax.stop_gradient(self.xyz))
        return x * x + y * y + z * z


class NeighborCounts(NamedTuple):
    """The most neighbours that any one centre has, of each type and in all."""

    by_type: tuple[int, ...]
    total: int

    @classmethod
    def none(cls, ntypes: int) -> "NeighborCounts":
        return cls((0,) * ntypes, 0)

    @classmethod
    def of(cls, counts: np.ndarray) -> "NeighborCounts":
        """From the T counts by type followed by the total."""
        *by_type, total = np.asarray(counts).tolist()
        return cls(tuple(by_type), total)

    def __or__(self, other: "NeighborCounts") -> "NeighborCounts":
        return NeighborCounts(tuple(map(max, self.by_type, other.by_type)), max(self[1], other[1]))


def pair_mask(type_pairs: Sequence[Sequence[int]], ntypes: int) -> np.ndarray:
    """A symmetric matrix (T, T) that is true for these pairs of types."""
    mask = np.zeros((ntypes, ntypes), bool)
    for one, other in type_pairs:
        mask[one, other] = mask[other, one] = True
    return mask


def renumbered_pairs(type_pairs: TypePairs, earlier: np.ndarray) -> TypePairs:
    """Pairs of types in a new numbering, in which type t was ``earlier[t]``."""
    new = {old: kind for kind, old in enumerate(earlier.tolist())}
    kept = [(new[one], new[other]) for one, other in type_pairs if {one, other} <= new.keys()]
    return tuple(sorted((min(pair), max(pair)) for pair in kept))


def rank_in_group(group: jax.Array, *keys: jax.Array) -> jax.Array:
    """Each entry's place among those of its group along the last axis, ordered by `keys`.

    >>> rank_in_group(jnp.array([1, 0, 1, 1]), jnp.array([5.0, 9.0, 2.0, 7.0])).tolist()
    [1, 0, 0, 2]
    """
    axis = group.ndim - 1
    place = lax.broadcasted_iota(np.int32, group.shape, axis)
    ordered, *_, origin = lax.sort((group, *keys, place), num_keys=2 + len(keys))
    first = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, axis), place, 0), axis)
    return lax.sort((origin, place - first), num_keys=1)[1]


def auto_sel(most_neighbors: Sequence[int], ratio: float = 1.1) -> tuple[int, ...]:
    """The ``sel`` that "auto" gives for these largest neighbour counts.

    >>> auto_sel((38, 72, 0))
    (44, 80, 4)
    """
    # A type that is nobody's neighbour keeps one block, so that the model can still see it.
    return tuple(max(4, -(-int(count * ratio) // 4) * 4) for count in most_neighbors)
