"""Checks on a distribution's parameters: an error where they are concrete, NaN where traced."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._operands import as_float, check_array, unboxed
from jaxops._static import is_traced

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def require(operator: str, requirement: str, holds: Callable[..., Any], **values: Any) -> None:
    """Raise unless ``holds(*values)`` is true everywhere. Traced values are left to the formula."""
    if known(operator, holds, **values) is not False:
        return
    arrays = np.broadcast_arrays(*(np.asarray(unboxed(x), np.float64) for x in values.values()))
    index = np.unravel_index(np.argmin(holds(*arrays)), arrays[0].shape)
    got = ", ".join(f"{name}={array[index]}" for name, array in zip(values, arrays, strict=True))
    place = f" at index {tuple(map(int, index))}" if index else ""
    raise ValueError(f"{operator}: {requirement}, got {got}{place}")


def require_in_range(
    operator: str, draws: jax.Array, size: Callable[[Any], Any] = abs, /, **values: Any
) -> None:
    """Refuse a finite parameter whose ``size`` the dtype of the draws' computation cannot hold."""

    def fits(x: Any) -> Any:
        return (size(x) <= _LARGEST_FLOAT32) | (abs(x) == math.inf)

    if jnp.finfo(draws.dtype).bits <= 32:
        for name, value in values.items():
            require(operator, f"{name} must fit float32", fits, **{name: value})


def known(operator: str, holds: Callable[..., Any], **values: Any) -> bool | None:
    """Whether ``holds(*values)`` is true everywhere, or None if that cannot be told yet."""
    if all(type(value) in (float, int) for value in values.values()):
        return bool(holds(*(as_float(operator, name, value) for name, value in values.items())))
    values = {name: check_array(operator, name, value) for name, value in values.items()}
    if is_traced(values):
        return None
    # The operator itself reports a wrong dtype or shape.
    if any(_is_not_real(value) for value in values.values()):
        return None
    try:
        np.broadcast_shapes(*map(np.shape, values.values()))
    except ValueError:
        return None
    return bool(np.all(holds(*(np.asarray(value, np.float64) for value in values.values()))))


def _is_not_real(value: Any) -> bool:
    dtype = getattr(value, "dtype", type(value))
    return any(
        jax.dtypes.issubdtype(dtype, kind) for kind in (np.complexfloating, jax.dtypes.extended)
    )
