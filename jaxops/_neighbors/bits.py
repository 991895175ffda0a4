"""Masks packed into 32-bit words, and the places of their set bits.

Compacting a mask by a sort, a scatter or a long cumulative sum is slow in XLA on a CPU. Here each
output slot finds its own bit, by comparing with the counts before each word and then by bisection.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORD = 32

_LONGEST_SUM_BY_MATRIX = 256

# XLA's CPU compiler writes out the whole operand of a reduction along a longer axis.
_LONGEST_FUSED_REDUCTION = 32


def pack(mask: jax.Array) -> jax.Array:
    """Turn the last axis, of at most 32 booleans, into one word whose lowest bit is the first."""
    place = lax.broadcasted_iota(np.uint32, mask.shape, mask.ndim - 1)
    return lax.reduce(
        mask.astype(np.uint32) << place, np.uint32(0), lax.bitwise_or, [mask.ndim - 1]
    )


def locate(words: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Find the set bits number `rank` (K,), from 0, in each row of `words` (C, W).

    Returns each bit's word and its place in that word (C, K), which are nonsense if there are too
    few, and the bits set in each row (C,).
    """
    size = words.shape[1]
    groups = -(-size // _LONGEST_FUSED_REDUCTION)
    shape = (groups, 8 * -(-size // (8 * groups)) if size > 8 else size)
    before, total = _counts_before(words, shape[0] * shape[1])
    before = before.reshape(words.shape[0], 1, *shape)

    # The last word with no more than `rank` bits before it, and the rank within that word.
    wanted = rank[None, :, None, None]
    first = WORD * np.arange(shape[0] * shape[1], dtype=np.int32).reshape(1, 1, *shape)
    coarse = jnp.where(before <= wanted, first + (wanted - before), 0).max(axis=(-2, -1))
    row = lax.broadcasted_iota(np.int32, coarse.shape, 0)
    word = take(words.reshape(-1), row * size + (coarse >> 5))
    rank = (coarse & 31).astype(np.uint32)

    place = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        trial = place + half
        place = jnp.where(lax.population_count(word << (WORD - trial)) <= rank, trial, place)
    return coarse >> 5, place.astype(np.int32), total


def _counts_before(words: jax.Array, columns: int) -> tuple[jax.Array, jax.Array]:
    """The bits set before each of `columns` words, which may run past the row, and in all."""
    counts = lax.population_count(words)
    size = words.shape[1]
    if size > _LONGEST_SUM_BY_MATRIX:
        before = jnp.cumsum(jnp.pad(counts, ((0, 0), (1, columns - size))), axis=1, dtype=np.int32)
    else:
        triangle = np.triu(np.ones((size, columns + 1), np.float32), 1)
        before = jnp.dot(counts.astype(np.float32), triangle).astype(np.int32)
    return before[:, :columns], before[:, columns]


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """``table[index]`` with indices clamped, the one form that adds no work to XLA's gather."""
    if table.shape[0] == 0 and index.size == 0:  # Here jnp.take gives the wrong shape.
        return jnp.zeros_like(table, shape=index.shape + table.shape[1:])
    return jnp.take(table, index, axis=0, mode="clip")
