"""Questions about a tensor that are answered on the host, with a Python bool."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._lod import LoDTensor, rows_of
from jaxops._operands import check_array, unboxed


def is_initialized(x: Any) -> bool:
    """Whether ``x`` holds data that can be read.

    False for ``None``, for a ``jax.ShapeDtypeStruct`` and for a deleted or donated array; true for
    any other array, zero-size or traced ones included. A LoDTensor needs its data and its offsets.
    This is no primitive, because the values that it looks for cannot be passed to one.

    >>> x = jnp.ones(3)
    >>> is_initialized(x)
    True
    >>> x.delete()
    >>> is_initialized(x)
    False
    """
    x = unboxed(x)
    if isinstance(x, LoDTensor):
        return all(map(is_initialized, (x.data, *x.lod)))
    if x is None or isinstance(x, jax.ShapeDtypeStruct):
        return False
    check_array("is_initialized", "x", x)
    # A tracer counts as a jax.Array but cannot be asked.
    return isinstance(x, jax.core.Tracer) or not (isinstance(x, jax.Array) and x.is_deleted())


def is_floating_point(x: Any) -> bool:
    """Whether an array, LoDTensor or number is a real float, bfloat16 and float8 included.

    Complex dtypes are not floating. A Python number gets the answer that it would under ``jit``.

    >>> is_floating_point(jnp.ones(2, jnp.bfloat16)), is_floating_point(np.arange(2))
    (True, False)
    """
    x = rows_of(x)
    if not isinstance(x, jax.ShapeDtypeStruct):
        x = check_array("is_floating_point", "x", x)
    return bool(jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.floating))
