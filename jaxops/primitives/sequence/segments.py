"""Moving between rows and sequences in time linear in the rows.

On the CPU, XLA's scatter and cumulative sum are scalar loops that fuse with nothing. So both run
here once per block of rows, and the work per row is elementwise.

Rows past the last offset belong to no sequence. They let batches of different sizes share a shape.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.kernels.summation import add_sorted

Reduction = Literal["add", "max", "min"]

_COMBINE = {"add": lax.add, "max": lax.max, "min": lax.min}
_LARGEST_BLOCK = 16  # Blocks are unrolled, and longer ones mostly add compile time.
_WORD_SHIFT, _WORD_MASK = 5, 31


def lengths_of(offsets: jax.Array) -> jax.Array:
    return offsets[1:] - offsets[:-1]


def fits(offsets: jax.Array, rows: int) -> jax.Array:
    """Whether offsets start at 0, never decrease, and end within the rows."""
    # Compared and not subtracted: where a sum of lengths wrapped round, the difference wraps back.
    return (offsets[0] == 0) & jnp.all(offsets[1:] >= offsets[:-1]) & (offsets[-1] <= rows)


def offsets_of(lengths: jax.Array) -> jax.Array:
    return jnp.pad(lax.cumsum(lengths), (1, 0))


def row_numbers(rows: int) -> jax.Array:
    return lax.iota(np.int32, rows)


def along_rows(values: jax.Array, like: Any) -> jax.Array:
    """``values`` with trailing axes of size 1, up to the rank of ``like``."""
    return lax.expand_dims(values, range(values.ndim, like.ndim))


def take_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """``x[index]``, with zeros where the index is negative or too large."""
    if x.shape[0] == 0:
        return jnp.zeros(index.shape + x.shape[1:], x.dtype)
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def owners(offsets: jax.Array, rows: int) -> jax.Array:
    """The sequence that holds each row, or the number of sequences for a row that none holds."""
    if _mean_length(rows, offsets) < 8:
        return _owners_by_counting(offsets, rows)
    # One bit marks the first row of each sequence that has one, so the count of bits up to a row
    # is its sequence's rank among those.
    occupied = jnp.append(lengths_of(offsets) > 0, True).astype(np.int32)
    ranks = jnp.where(occupied > 0, lax.cumsum(occupied) - 1, offsets.size)
    by_rank = jnp.zeros_like(offsets).at[ranks].set(row_numbers(offsets.size), mode="drop")
    words = jnp.zeros((rows >> _WORD_SHIFT) + 1, np.int32)
    words = words.at[offsets >> _WORD_SHIFT].add(occupied << (offsets & _WORD_MASK), mode="drop")
    rank_at_end = lax.cumsum(lax.population_count(words)) - 1
    later_bits = np.int32(-2) << row_numbers(_WORD_MASK + 1)
    rank = rank_at_end[:, None] - lax.population_count(words[:, None] & later_bits)
    return by_rank.at[rank.reshape(-1)[:rows]].get(mode="clip", wrap_negative_indices=False)


def spread(values: jax.Array, offsets: jax.Array, rows: int) -> jax.Array:
    """Each sequence's value on all of its rows, and zero on rows of no sequence."""
    table = jnp.concatenate([values, jnp.zeros_like(values, shape=(1, *values.shape[1:]))])
    return table.at[owners(offsets, rows)].get(mode="clip", wrap_negative_indices=False)


def reduce_rows(x: jax.Array, offsets: jax.Array, reduction: Reduction) -> jax.Array:
    """Reduce each sequence to one row. An empty one gives the reduction's identity.

    The rows are cut into equal blocks. A sequence is its head, which ends at the first cut, and
    the leading rows of each block that starts inside it.
    """
    rows, identity = x.shape[0], _identity(reduction, x.dtype)
    block = _block_size(rows, offsets)
    if block == 1:
        heads = jnp.full((offsets.size - 1, *x.shape[1:]), identity)
        return _combine_sorted(heads, owners(offsets, rows), x, reduction)

    def reduce_first(count: jax.Array, row: Callable[[int], jax.Array]) -> jax.Array:
        terms = [jnp.where(along_rows(count, x) > j, row(j), identity) for j in range(block)]
        while len(terms) > 1:
            terms = list(map(_COMBINE[reduction], terms[::2], terms[1::2]))
        return terms[0]

    # The last block ends with the rows, so that none needs padding.
    blocks, first_cut = divmod(rows, block)
    next_block = (offsets + (block - 1 - first_cut)) >> (block.bit_length() - 1)
    starts, ends = offsets[:-1], offsets[1:]
    heads = reduce_first(
        jnp.minimum(ends, first_cut + block * next_block[:-1]) - starts,
        lambda j: x.at[starts + j].get(mode="clip", wrap_negative_indices=False),
    )
    owner = _owners_by_counting(next_block, blocks)
    partial = reduce_first(
        take_rows(ends, owner) - (first_cut + block * row_numbers(blocks)),
        lambda j: lax.slice_in_dim(x, first_cut + j, rows, block),
    )
    return _combine_sorted(heads, owner, partial, reduction)


def _combine_sorted(
    heads: jax.Array, owner: jax.Array, terms: jax.Array, reduction: Reduction
) -> jax.Array:
    if reduction == "add":
        return add_sorted(heads, owner, terms)
    return getattr(heads.at[owner], reduction)(terms, mode="drop", indices_are_sorted=True)


def _owners_by_counting(offsets: jax.Array, rows: int) -> jax.Array:
    return lax.cumsum(jnp.zeros(rows, np.int32).at[offsets[1:]].add(1, mode="drop"))


def _mean_length(rows: int, offsets: jax.Array) -> int:
    """Rounded down, and 0 if it is not known before run time."""
    symbolic = jax.export.is_symbolic_dim(rows) or jax.export.is_symbolic_dim(offsets.size)
    return 0 if symbolic else rows // (offsets.size - 1)


def _block_size(rows: int, offsets: jax.Array) -> int:
    """A power of two up to the mean length, so that the heads at most double the reads."""
    mean = _mean_length(rows, offsets)
    best = min(mean, _LARGEST_BLOCK)
    return 1 << max(best.bit_length() - 1, 0)


def _identity(reduction: Reduction, dtype: np.dtype) -> np.ndarray:
    if reduction == "add":
        return np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if reduction == "max" else jnp.iinfo(dtype).max, dtype)
    return np.array(-np.inf if reduction == "max" else np.inf, dtype)
