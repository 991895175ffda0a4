"""Masks from lengths."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops import define
from jaxops._lod import Operand
from jaxops._static import concrete, is_integer
from jaxops.primitives.sequence import arguments


def sequence_mask(
    x: Operand | Sequence[Any], maxlen: int | None = None, dtype: DTypeLike = "int64"
) -> jax.Array:
    """Append an axis that marks the positions within each length, as Paddle's ``sequence_mask``.

        mask[..., j] = j < x[...], for j from 0 to maxlen - 1

    ``maxlen`` must be given if ``x`` is traced; ``None`` or -1 is the largest length. Longer
    lengths are cut, and negative ones give zeros. A 64-bit ``dtype`` gives 32 bits without x64.

    >>> sequence_mask(jnp.array([2, 0, 1])).tolist()
    [[1, 1], [0, 0], [1, 0]]
    """
    lengths = arguments.array_of("sequence_mask", "x", x)
    if jnp.iscomplexobj(lengths):
        raise TypeError(f"sequence_mask: x must be real, got dtype {lengths.dtype}")
    if is_integer(maxlen) and maxlen == -1:  # Paddle's other spelling of None.
        maxlen = None
    longest = None
    if maxlen is None and (known := concrete(lengths)) is not None:
        largest = known.astype(np.float64).max(initial=0)
        if not math.isfinite(largest):
            raise ValueError(f"sequence_mask: x must be finite to give maxlen, got {largest}")
        longest = math.ceil(largest)
    maxlen = arguments.output_size("sequence_mask", "maxlen", maxlen, longest)
    return _mask(lengths, maxlen=maxlen, dtype=_checked_dtype(dtype))


def _checked_dtype(dtype: Any) -> np.dtype:
    try:
        if dtype is not None and (
            jnp.issubdtype(dtype, jnp.number) or jnp.dtype(dtype).kind == "b"
        ):
            return jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"sequence_mask: dtype must be numeric or bool, got {dtype!r}")


def _formula(x: jax.Array, *, maxlen: int, dtype: np.dtype) -> jax.Array:
    # Positions need not fit the dtype of the lengths. Casts from floats saturate.
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.ceil(x).astype(np.int32)
    elif x.dtype.itemsize < 4:
        x = x.astype(np.int32)
    return (lax.iota(x.dtype, maxlen) < x[..., None]).astype(dtype)


_mask = define.structured(
    "sequence_mask",
    _formula,
    infer=lambda x, *, maxlen, dtype: jax.ShapeDtypeStruct((*x.shape, maxlen), dtype),
    jvp=None,
)
