"""Checks of the arguments that the normalisations and losses share."""

import operator
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import Dtypes, check_dtypes, inexact_dtype
from jaxops._operands import check_uncut
from jaxops._static import is_integer


def checked_array(name: str, argument: str, value: Any, dtypes: Dtypes = "float") -> Any:
    value = check_uncut(name, argument, value)
    check_dtypes(name, [argument], [value], dtypes)
    return value


def checked_optional(name: str, argument: str, value: Any) -> Any:
    return None if value is None else checked_array(name, argument, value)


def checked_axis(name: str, axis: Any, rank: int) -> int:
    """The axis, counted from 0. As in Paddle, a 0-d array passes for a vector of one."""
    if not is_integer(axis):
        raise TypeError(f"{name}: axis must be a concrete integer, got {reprlib.repr(axis)}")
    rank, axis = max(rank, 1), operator.index(axis)
    if not -rank <= axis < rank:
        raise ValueError(f"{name}: axis must be from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def checked_axes(name: str, axis: Any, rank: int) -> tuple[int, ...]:
    """The axes in their given order. None and an empty list mean all of them."""
    listed = axis if isinstance(axis, list | tuple) else [] if axis is None else [axis]
    axes = tuple(checked_axis(name, entry, rank) for entry in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis must not name an axis twice, got {axis}")
    return axes if axes and rank else tuple(range(rank))


def checked_flag(name: str, argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: {argument} must be a bool, got {reprlib.repr(value)}")
    return bool(value)


def checked_reduction(name: str, reduction: Any) -> str:
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f"{name}: reduction must be 'mean', 'sum' or 'none', got {reprlib.repr(reduction)}"
        )
    return reduction


def result_dtype(*operands: jax.Array | None) -> np.dtype:
    """The float that the operands which are present promote to."""
    joint = jnp.result_type(*(x for x in operands if x is not None))
    return inexact_dtype(jax.ShapeDtypeStruct((), joint))
