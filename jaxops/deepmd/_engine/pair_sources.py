"""Where a chunk's pairs come from: vectors that are given, or a neighbour list and positions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors import bits
from jaxops._neighbors.atoms import Atoms, Slots, separation


class Rows(NamedTuple):
    """The pairs within the cutoff of C centres, in K slots each."""

    neighbor: Any  # (C, K) int32, -1 in an empty slot
    neighbor_type: Any  # (C, K) int32, likewise
    xyz: Any  # (3, C, K)


class PairSource(Protocol):
    def rows(self, chunk: Any, centres: jax.Array) -> tuple[Rows, jax.Array]:
        """The pairs of a chunk's `centres` (C,), and the most slots that one of them needs."""


class GivenPairs(NamedTuple):
    """`Rows` for all chunks, one after another."""

    all_rows: Rows

    def rows(self, chunk: Any, centres: jax.Array) -> tuple[Rows, jax.Array]:
        axes = 0, 0, 1
        rows = Rows(
            *(_own(x, chunk, centres, axis) for x, axis in zip(self.all_rows, axes, strict=True))
        )
        return rows, (rows.neighbor >= 0).sum(axis=1, dtype=np.int32).max()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ListedPairs:
    """A neighbour list's pairs. Those in its skin are dropped, and the rest packed into rows."""

    atoms: Atoms
    atype: Any
    slots: Slots
    cutoff: float = field(metadata={"static": True})
    capacity: int = field(metadata={"static": True})

    def rows(self, chunk: Any, centres: jax.Array) -> tuple[Rows, jax.Array]:
        slots = Slots(*(_own(array, chunk, centres) for array in self.slots))
        x, y, z = xyz = cpu_barrier(separation(jnp, self.atoms, centres, slots))
        within = (slots.index >= 0) & (x * x + y * y + z * z < self.cutoff**2)
        index, count = slots.index, within.sum(axis=1, dtype=np.int32)
        if self.capacity < index.shape[1]:
            rank = jnp.arange(self.capacity, dtype=np.int32)
            words = bits.pack(within.reshape(len(centres), -1, bits.WORD))
            word, bit, _ = bits.locate(words, rank)
            place = cpu_barrier(word * bits.WORD + bit)
            index, *xyz = (jnp.take_along_axis(x, place, 1, mode="clip") for x in (index, *xyz))
            within = rank < count[:, None]
        index, types = (jnp.where(within, x, -1) for x in (index, bits.take(self.atype, index)))
        # The barriers keep XLA from repeating these lookups in every loop that uses their results.
        return cpu_barrier(Rows(index, types, jnp.stack(xyz))), count.max()


def _own(array: jax.Array, chunk: Any, centres: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, chunk * len(centres), len(centres), axis)
