"""Whether a tensor has elements, as a value that compiled code can use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import define
from jaxops._lod import Operand, rows_of


def has_data(x: Operand) -> jax.Array:
    """Whether an array or LoDTensor has any element: a bool of shape ``[1]``, never with a LoD.

        has_data(x) = [x.size > 0]

    A 0-d array has one element.

    >>> has_data(jnp.ones((2, 0)))
    Array([False], dtype=bool)
    """
    return _has_data(_shaped(x))


def is_empty(x: Operand) -> jax.Array:
    """Whether an array or LoDTensor has no element: a 0-d bool, as ``paddle.is_empty``.

        is_empty(x) = (x.size == 0)

    A 0-d array has one element.

    >>> is_empty(jnp.ones((2, 0)))
    Array(True, dtype=bool)
    """
    return _is_empty(_shaped(x))


def _shaped(x: Any) -> Any:
    """Only the shape matters, so a NumPy integer too wide for JAX is no reason to refuse."""
    x = rows_of(x)
    if isinstance(x, int) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu"):
        return np.zeros(np.shape(x), bool)
    return x


def _empty(x: jax.Array) -> jax.Array:
    return jnp.any(jnp.array([*x.shape, 1]) == 0)  # Sizes may be symbolic.


_has_data = define.structured(
    "has_data",
    lambda x: ~_empty(x)[None],
    infer=lambda x: jax.ShapeDtypeStruct((1,), bool),
    jvp=None,
)
_is_empty = define.structured(
    "is_empty", _empty, infer=lambda x: jax.ShapeDtypeStruct((), bool), jvp=None
)
