"""Masks packed into 32-bit words, and the places of their set bits.

Compacting a mask by a sort, a scatter or a long cumulative sum is slow in XLA on a CPU. Here each
output slot finds its own bit, by bisection among the words and then within one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORD = 32

_LONGEST_SUM_BY_MATRIX = 256


def pack(mask: jax.Array) -> jax.Array:
    """Turn the last axis, of at most 32 booleans, into one word whose lowest bit is the first."""
    place = lax.broadcasted_iota(np.uint32, mask.shape, mask.ndim - 1)
    return lax.reduce(
        mask.astype(np.uint32) << place, np.uint32(0), lax.bitwise_or, [mask.ndim - 1]
    )


def lowest(count: jax.Array) -> jax.Array:
    """Words with their lowest ``count`` bits set."""
    return ~(np.uint32(0xFFFFFFFF) << jnp.clip(count, 0, WORD).astype(np.uint32))


def window(words: jax.Array, start: jax.Array) -> jax.Array:
    """The 32 bits from each place ``start`` on, in every row of ``words``: (rows, *start.shape)."""
    first, skip = start >> 5, (start & 31).astype(np.uint32)[None]
    low, high = (jnp.take(words, first + i, axis=1, mode="clip") for i in (0, 1))
    return (low >> skip) | (high << (WORD - skip))


def running_count(words: jax.Array) -> jax.Array:
    """The number of bits set up to and including each word along the last axis."""
    counts = lax.population_count(words)
    size = words.shape[-1]
    if size > _LONGEST_SUM_BY_MATRIX:
        return jnp.cumsum(counts, axis=-1, dtype=np.int32)
    triangle = np.triu(np.ones((size, size), np.float32))
    return jnp.dot(counts.astype(np.float32), triangle).astype(np.int32)


def locate(
    words: jax.Array, running: jax.Array, row: jax.Array, rank: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The word and the place in it of set bit number ``rank`` (from 0) in ``words[row]``.

    ``running`` is ``running_count(words)``. A rank past the last bit gives some place in range.
    """
    size = words.shape[-1]
    first = row * size

    def read(table: jax.Array, column: jax.Array) -> jax.Array:
        return take(table.reshape(-1), first + column)

    column, passed = jnp.zeros_like(first), jnp.zeros_like(first)
    remaining = size
    while remaining > 1:
        half = remaining // 2
        count = read(running, column + (half - 1))
        beyond = count <= rank
        column, passed = jnp.where(beyond, column + half, column), jnp.where(beyond, count, passed)
        remaining -= half

    word, rank = read(words, column), (rank - passed).astype(np.uint32)
    place = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        trial = place + half
        before = lax.population_count(word << (WORD - trial))
        place = jnp.where(before <= rank, trial, place)
    return column, place.astype(np.int32)


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """``table[index]`` with indices clamped, the one form that adds no work to XLA's gather."""
    return jnp.take(table, index, axis=0, mode="clip")
