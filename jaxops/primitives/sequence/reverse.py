"""Flip the rows of each sequence."""

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import LoDTensor, unchecked_lod_tensor
from jaxops.primitives.sequence import arguments, segments


def sequence_reverse(x: LoDTensor) -> LoDTensor:
    """Reverse each innermost sequence, as Paddle's ``sequence_reverse``, keeping the LoD.

        y[start + j] = x[end - 1 - j], for the sequence x[start:end]

    Any dtype works. The operator is its own inverse and its own transpose.

    >>> x = LoDTensor.from_lengths(jnp.array([1, 2, 3, 4, 5]), [[2, 0, 3]])
    >>> sequence_reverse(x).data
    Array([2, 1, 5, 4, 3], dtype=int32)
    """
    x = arguments.checked_sequences("sequence_reverse", "x", x)
    return unchecked_lod_tensor(_reverse(x.data, x.lod[-1]), x.lod)


def _formula(x: jax.Array, offsets: jax.Array) -> jax.Array:
    row = segments.row_numbers(x.shape[0])
    mirrored = segments.spread(offsets[:-1] + offsets[1:] - 1, offsets, x.shape[0]) - row
    y = segments.take_rows(x, jnp.where(row < offsets[-1], mirrored, row))
    return arguments.nan_unless(segments.fits(offsets, x.shape[0]), y)


_reverse: define.Operator = define.structured(
    "sequence_reverse",
    _formula,
    infer=lambda x, offsets: x,
    jvp=("linear", None),
    transpose=(lambda ct, x, offsets: _reverse(ct, offsets), None),
)
