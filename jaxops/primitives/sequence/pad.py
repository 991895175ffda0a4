"""Between concatenated sequences and a padded batch. Each direction is the other's transpose."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import define
from jaxops._lod import LoDTensor, unchecked_lod_tensor
from jaxops._operands import ArrayOperand, as_int32
from jaxops._static import concrete
from jaxops.primitives.sequence import arguments, segments


def sequence_pad(
    x: LoDTensor, pad_value: ArrayOperand, maxlen: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Pad each innermost sequence on the right, as Paddle's ``sequence_pad``.

        padded[i, j] = x[startᵢ + j] if j < lengths[i], else pad_value

    Returns ``(padded, lengths)``. ``x`` has rank 2 or more, and ``pad_value`` is a number or a
    whole row. ``maxlen`` defaults to the longest length, and must be given if the offsets are
    traced. One that is too small raises; with traced offsets it makes the rows NaN, or the
    most extreme integer, while ``lengths`` stays true.

    >>> x = LoDTensor.from_lengths(jnp.array([[1], [2], [3], [4], [5]]), [[2, 0, 3]])
    >>> padded, lengths = sequence_pad(x, 0)
    >>> padded[..., 0].tolist(), lengths.tolist()
    ([[1, 2, 0], [0, 0, 0], [3, 4, 5]], [2, 0, 3])
    """
    x = arguments.checked_sequences("sequence_pad", "x", x)
    if len(x.shape) < 2:
        raise ValueError(
            f"sequence_pad: x must have rank 2 or more, got shape {x.shape}; make it a column"
        )
    pad = arguments.checked_pad_value("sequence_pad", pad_value, x.shape[1:], x.dtype)
    offsets = concrete(x.lod[-1])
    if offsets is None:
        lengths, longest = segments.lengths_of(x.lod[-1]).astype(int), None
    else:
        lengths = arguments.constant(np.diff(offsets), int)
        longest = int(np.diff(offsets).max())
    maxlen = arguments.output_size("sequence_pad", "maxlen", maxlen, longest)
    return _pad_and_fill(x.data, x.lod[-1], pad, maxlen=maxlen), lengths


def sequence_unpad(
    padded: ArrayOperand, lengths: ArrayOperand | Sequence[int], *, rows: int | None = None
) -> LoDTensor:
    """Concatenate each sequence's leading rows, as Paddle's ``sequence_unpad``.

        x[startᵢ + j] = padded[i, j], for j < lengths[i]

    This undoes `sequence_pad`. Rank-2 input gives a column, and padding gets a zero gradient.

    ``rows``, the result's row count, defaults to the sum of the lengths, and must be given if they
    are traced. Any rows to spare are zero and belong to no sequence. Too few rows, or a length
    outside ``0`` to ``padded.shape[1]``, raises; with traced lengths it makes the result NaN, or
    the most extreme integer.

    >>> x = sequence_unpad(jnp.array([[1, 2, 0], [0, 0, 0], [3, 4, 5]]), [2, 0, 3])
    >>> x.data.tolist(), x.lod[0].tolist()
    ([[1], [2], [3], [4], [5]], [0, 2, 2, 5])
    """
    batch = arguments.array_of("sequence_unpad", "padded", padded)
    counts = arguments.array_of("sequence_unpad", "lengths", lengths)
    if batch.ndim < 2 or batch.shape[0] == 0:
        raise ValueError(
            "sequence_unpad: padded must have shape [sequences, maxlen, ...] with at least one "
            f"sequence, got shape {batch.shape}"
        )
    if counts.shape != batch.shape[:1]:
        raise ValueError(
            f"sequence_unpad: lengths must have shape {batch.shape[:1]}, got shape {counts.shape}"
        )
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(f"sequence_unpad: lengths must be integers, got dtype {counts.dtype}")
    known = concrete(counts)
    if known is not None:
        _check_lengths(known, batch.shape[1])
    total = None if known is None else int(known.sum())
    rows = arguments.output_size("sequence_unpad", "rows", rows, total)
    data, offsets = _unpad_by_lengths(batch, counts, rows=rows)
    if known is not None:
        offsets = arguments.constant(np.cumulative_sum(known, include_initial=True), np.int32)
    return unchecked_lod_tensor(data, [offsets])


def _check_lengths(lengths: np.ndarray, maxlen: int) -> None:
    shortest, longest = int(lengths.min()), int(lengths.max())
    if shortest < 0 or (not jax.export.is_symbolic_dim(maxlen) and longest > maxlen):
        raise ValueError(
            f"sequence_unpad: lengths must be from 0 to the padded length {maxlen}, "
            f"got {shortest if shortest < 0 else longest}"
        )


@define.composite
def _pad_and_fill(x: jax.Array, offsets: jax.Array, pad: jax.Array, *, maxlen: int) -> jax.Array:
    # Filling outside the primitive keeps that linear.
    fits = segments.fits(offsets, x.shape[0])
    return arguments.fill(_pad(x, offsets, maxlen=maxlen), ~_in_use(offsets, maxlen), pad, fits)


@define.composite
def _unpad_by_lengths(
    padded: jax.Array, lengths: jax.Array, *, rows: int
) -> tuple[jax.Array, jax.Array]:
    offsets = segments.offsets_of(as_int32(lengths))
    return _unpad(padded[..., None] if padded.ndim == 2 else padded, offsets, rows=rows), offsets


def _fits(offsets: jax.Array, rows: int, maxlen: int) -> jax.Array:
    return segments.fits(offsets, rows) & jnp.all(segments.lengths_of(offsets) <= maxlen)


def _in_use(offsets: jax.Array, maxlen: int) -> jax.Array:
    return segments.row_numbers(maxlen)[None] < segments.lengths_of(offsets)[:, None]


def _pad_formula(x: jax.Array, offsets: jax.Array, *, maxlen: int) -> jax.Array:
    source = offsets[:-1, None] + segments.row_numbers(maxlen)
    padded = segments.take_rows(x, jnp.where(_in_use(offsets, maxlen), source, -1))
    return arguments.nan_unless(_fits(offsets, x.shape[0], maxlen), padded)


def _unpad_formula(padded: jax.Array, offsets: jax.Array, *, rows: int) -> jax.Array:
    if padded.shape[1] == 0:
        x = jnp.zeros((rows, *padded.shape[2:]), padded.dtype)
    else:
        owner = segments.owners(offsets, rows)
        position = segments.row_numbers(rows) - segments.take_rows(offsets, owner)
        x = padded.at[owner, position].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return arguments.nan_unless(_fits(offsets, rows, padded.shape[1]), x)


_pad: define.Operator = define.structured(
    "sequence_pad",
    _pad_formula,
    infer=lambda x, offsets, *, maxlen: x.update(shape=(offsets.size - 1, maxlen, *x.shape[1:])),
    jvp=("linear", None),
    transpose=(lambda ct, x, offsets, *, maxlen: _unpad(ct, offsets, rows=x.shape[0]), None),
)
_unpad: define.Operator = define.structured(
    "sequence_unpad",
    _unpad_formula,
    infer=lambda padded, offsets, *, rows: padded.update(shape=(rows, *padded.shape[2:])),
    jvp=("linear", None),
    transpose=(
        lambda ct, padded, offsets, *, rows: _pad(ct, offsets, maxlen=padded.shape[1]),
        None,
    ),
)
