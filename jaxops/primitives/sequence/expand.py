"""Repeat sequences or rows."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._lod import Like, LoDTensor, Tensor, unchecked_lod_tensor
from jaxops._static import concrete, is_integer
from jaxops.primitives.kernels.summation import add_sorted
from jaxops.primitives.sequence import arguments, segments


def sequence_expand(
    x: Like[Tensor] | Sequence[Any], y: LoDTensor, ref_level: int = -1, *, rows: int | None = None
) -> Tensor:
    """Repeat each sequence of ``x`` by a length of ``y``, as Paddle's ``sequence_expand``.

        result = x₀ repeated n₀ times, x₁ repeated n₁ times, …, for the lengths nᵢ at ref_level

    Each copy is a sequence of the result; with no copy at all, that is one empty sequence. ``x``
    has one level or none. With none, its rows are repeated and the result is a plain array. Only
    the LoD of ``y`` is read; if it has rows to spare, each adds an empty sequence or a zero row.

    ``rows``, the result's row count, must be given if ``x`` has a LoD and either LoD is traced. Any
    rows to spare are zero and belong to no sequence. Too few raise; with traced offsets they make
    the result NaN, or the most extreme integer.

    >>> x = LoDTensor.from_lengths(jnp.array([1, 2, 3]), [[2, 1]])
    >>> y = LoDTensor.from_lengths(jnp.zeros(5), [[2, 3]])
    >>> result = sequence_expand(x, y)
    >>> result.data.tolist(), result.lod[0].tolist()
    ([1, 2, 1, 2, 3, 3, 3], [0, 2, 4, 5, 6, 7])
    """
    data = arguments.array_of("sequence_expand", "x", x)
    levels = x.lod if isinstance(x, LoDTensor) else ()
    if len(levels) > 1:
        raise ValueError(f"sequence_expand: x must have one level or none, got {len(levels)}")
    if levels:
        levels = arguments.checked_sequences("sequence_expand", "x", x).lod
    if data.ndim == 0:
        raise ValueError("sequence_expand: x must have an axis of rows, got a 0-d array")
    repeats, copies = _reference(y, ref_level)
    count, unit = (levels[0].size - 1, "sequences") if levels else (data.shape[0], "rows")
    if count != repeats.size - 1:
        raise ValueError(
            f"sequence_expand: x has {count} {unit}, "
            f"but y has {repeats.size - 1} lengths at ref_level {ref_level}"
        )
    if not levels:
        if rows is None:
            rows = copies
        least = None if jax.export.is_symbolic_dim(copies) else copies
        size = arguments.output_size("sequence_expand", "rows", rows, least)
        return cast(Tensor, _expand_rows(data, repeats, copies=copies, rows=size))

    copies = 1 if copies == 0 else copies  # A LoD cannot have no sequence.
    known = _concrete_offsets(levels[0], repeats, copies)
    total = None if known is None else int(known[-1])
    size = arguments.output_size("sequence_expand", "rows", rows, total)
    expanded = _expand(data, levels[0], repeats, copies=copies, rows=size)
    if known is None:
        offsets = _expand_offsets(levels[0], repeats, copies=copies)
    else:
        offsets = arguments.constant(known, np.int32)
    return cast(Tensor, unchecked_lod_tensor(expanded, [offsets]))


def _reference(y: LoDTensor, ref_level: Any) -> tuple[jax.Array, int]:
    """The offsets at ``ref_level``, and where they end, which the shapes alone tell."""
    y = arguments.checked_sequences("sequence_expand", "y", y)
    depth = len(y.lod)
    if not is_integer(ref_level) or not -depth <= ref_level < depth:
        raise ValueError(
            f"sequence_expand: ref_level must be a static integer from {-depth} to {depth - 1}, "
            f"got {ref_level!r}"
        )
    ends = [level.size - 1 for level in y.lod[1:]] + [y.shape[0]]
    return y.lod[ref_level], ends[ref_level]


@define.composite
def _expand_rows(x: jax.Array, repeats: jax.Array, *, copies: int, rows: int) -> jax.Array:
    # Offsets past the end of y are invalid even if the result has rows to spare for them.
    repeats = jnp.where(repeats > copies, -1, repeats)
    return _expand(x, repeats, repeats, copies=None, rows=rows)


def _concrete_offsets(offsets: jax.Array, repeats: jax.Array, copies: int) -> np.ndarray | None:
    known_offsets, known_repeats = concrete(offsets), concrete(repeats)
    if known_offsets is None or known_repeats is None or jax.export.is_symbolic_dim(copies):
        return None
    lengths = np.repeat(np.diff(known_offsets), np.diff(known_repeats))[:copies]
    lengths = np.pad(lengths, (0, copies - lengths.size))
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def _offsets_formula(offsets: jax.Array, repeats: jax.Array, *, copies: int) -> jax.Array:
    original = segments.owners(repeats, copies)
    return segments.offsets_of(segments.take_rows(segments.lengths_of(offsets), original))


def _copies_fit(offsets: jax.Array, repeats: jax.Array, copies: int, rows: int) -> jax.Array:
    expanded = _offsets_formula(offsets, repeats, copies=copies)
    return segments.fits(repeats, copies) & segments.fits(expanded, rows)


def _sources(offsets: jax.Array, repeats: jax.Array, copies: int, rows: int) -> jax.Array:
    """The row of x behind each row of the result, or else -1."""
    expanded = _offsets_formula(offsets, repeats, copies=copies)
    shift = segments.take_rows(offsets, segments.owners(repeats, copies)) - expanded[:-1]
    row = segments.row_numbers(rows)
    return jnp.where(row < expanded[-1], row + segments.spread(shift, expanded, rows), -1)


def _by_source(offsets: jax.Array, repeats: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The result's rows in the order of the rows of x behind them, and those rows of x, or -1.

    A sequence's copies form a matrix of rows, which is read here by columns.
    """
    lengths, counts = segments.lengths_of(offsets), segments.lengths_of(repeats)
    matrices = segments.offsets_of(lengths * counts)
    owner, row = segments.owners(matrices, rows), segments.row_numbers(rows)
    start, first, length, count = (
        segments.take_rows(values, owner) for values in (matrices, offsets, lengths, counts)
    )
    position = lax.div(row - start, jnp.maximum(count, 1))
    copy = row - start - position * count
    return start + copy * length + position, jnp.where(row < matrices[-1], first + position, -1)


def _formula(
    x: jax.Array, offsets: jax.Array, repeats: jax.Array, *, copies: int | None, rows: int
) -> jax.Array:
    """With ``copies=None``, each row of x stands alone and ``offsets`` is not read."""
    if copies is None:
        return arguments.nan_unless(segments.fits(repeats, rows), segments.spread(x, repeats, rows))
    fits = segments.fits(offsets, x.shape[0]) & _copies_fit(offsets, repeats, copies, rows)
    source = _sources(offsets, repeats, copies, rows)
    return arguments.nan_unless(fits, segments.take_rows(x, source))


def _grad_formula(
    ct: jax.Array, offsets: jax.Array, repeats: jax.Array, *, copies: int | None, rows: int
) -> jax.Array:
    wide = ct.astype(working_dtype(ct.dtype))
    if copies is None:
        total = segments.reduce_rows(wide, repeats, "add").astype(ct.dtype)
        return arguments.nan_unless(segments.fits(repeats, ct.shape[0]), total)
    fits = segments.fits(offsets, rows) & _copies_fit(offsets, repeats, copies, ct.shape[0])
    order, source = _by_source(offsets, repeats, ct.shape[0])
    zeros = jnp.zeros((rows, *ct.shape[1:]), wide.dtype)
    total = add_sorted(zeros, source, segments.take_rows(wide, order))
    return arguments.nan_unless(fits, total.astype(ct.dtype))


def _declare(name: str, formula: Any, transposed: Callable[[], define.Operator]) -> define.Operator:
    def transpose(ct: jax.Array, x: Any, *lod: jax.Array, copies: Any, rows: int) -> jax.Array:
        return transposed()(ct, *lod, copies=copies, rows=x.shape[0])

    return define.structured(
        name,
        formula,
        infer=lambda x, *lod, copies, rows: x.update(shape=(rows, *x.shape[1:])),
        jvp=("linear", None, None),
        transpose=(transpose, None, None),
    )


_expand: define.Operator = _declare("sequence_expand", _formula, lambda: _expand_grad)
_expand_grad: define.Operator = _declare("sequence_expand_grad", _grad_formula, lambda: _expand)
_expand_offsets = define.structured(
    "sequence_expand_offsets",
    _offsets_formula,
    infer=lambda offsets, repeats, *, copies: offsets.update(shape=(copies + 1,)),
    jvp=None,
)
