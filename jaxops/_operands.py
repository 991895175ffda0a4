"""Checks on the values that a caller passes, made before JAX converts them."""

import functools
import reprlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

_PYTHON_SCALARS = (bool, int, float, complex)
# Even a small Python integer can overflow these.
_SUB_BYTE = frozenset(map(jnp.dtype, ("int2", "uint2", "int4", "uint4")))
# JAX may narrow the others without a word: the first two on entry, the last in a promotion.
_AT_RISK = _SUB_BYTE | frozenset(map(np.dtype, ("int64", "uint64", "uint32")))


class Boxed(Protocol):
    """What stands for an array, such as Flax's ``nnx.Param``."""

    def __jax_array__(self) -> Any: ...


Convertible: TypeAlias = np.ndarray | np.bool_ | np.number | bool | int | float | complex | Boxed
ArrayOperand: TypeAlias = jax.Array | Convertible


def unboxed(value: Any) -> Any:
    """The array behind a value with ``__jax_array__``, such as Flax's ``nnx.Param``."""
    if type(value) in _PYTHON_SCALARS or isinstance(value, jax.Array):
        return value
    return value.__jax_array__() if hasattr(type(value), "__jax_array__") else value


def check_array(operator: str, argument: str, value: Any) -> Any:
    """The value, unboxed, if it is a JAX array, a numeric NumPy array or a Python number."""
    if type(value) in _PYTHON_SCALARS or isinstance(value, jax.Array):
        return value
    if (inside := unboxed(value)) is not value:
        return check_array(operator, argument, inside)
    if isinstance(value, np.ndarray | np.generic):
        if _is_numeric(value.dtype):
            return value
        raise TypeError(
            f"{operator}: {argument} must be an array of a dtype that JAX takes, "
            f"got dtype {value.dtype}; convert it with astype"
        )
    if isinstance(value, _PYTHON_SCALARS):
        # JAX's transformations pass constants on as subclasses, which carry a dtype.
        return jnp.asarray(value) if hasattr(value, "dtype") else value + 0
    hint = "; convert it with jnp.asarray" if isinstance(value, list | tuple) else ""
    if isinstance(value, type | np.dtype):  # As from Flax, which calls init(key, shape, dtype).
        hint = "; if that is the dtype, pass it by keyword"
    raise TypeError(
        f"{operator}: {argument} must be an array or a number, "
        f"got {type(value).__name__} {reprlib.repr(value)}{hint}"
    )


def check_numbers(operator: str, names: Sequence[str], operands: Sequence[Any]) -> list[Any]:
    """Check operands that will be promoted together, refusing integers that would be cut."""
    checked, at_risk = list(operands), []
    for i, x in enumerate(operands):
        checked[i] = x = check_array(operator, names[i], x)
        if type(x) is int:
            if not 0 <= x <= 127:
                at_risk.append(i)
        elif type(x) not in _PYTHON_SCALARS and x.dtype in _AT_RISK:
            at_risk.append(i)
            if x.dtype in _SUB_BYTE:
                at_risk += [j for j, other in enumerate(operands) if type(other) is int]
    if at_risk:
        kinds = tuple(type(x) if type(x) in _PYTHON_SCALARS else x.dtype for x in checked)
        for i in dict.fromkeys(at_risk):
            checked[i] = _fitted(operator, names[i], checked[i], kinds)
    return checked


def check_uncut(operator: str, argument: str, value: Any) -> Any:
    """Check one operand that is promoted with no other."""
    return check_numbers(operator, (argument,), (value,))[0]


@functools.cache
def _is_numeric(dtype: np.dtype) -> bool:
    numeric = dtype.kind != "m" and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)
    return numeric and dtype.isnative and dtype not in (np.longdouble, np.clongdouble)


@functools.cache
def _integer_range(kinds: tuple[Any, ...], x64: bool) -> tuple[np.dtype, int, int] | None:
    """The promoted dtype and its range, or None if it is no integer. ``x64`` keys the cache."""
    if any(jnp.issubdtype(kind, jax.dtypes.extended) for kind in kinds):
        return None
    on_entry = [k if isinstance(k, type) else jax.dtypes.canonicalize_dtype(k) for k in kinds]
    try:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*on_entry)
    except ValueError:  # Left to the promotion itself, whose message names the operands.
        return None
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return dtype, int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def _fitted(operator: str, argument: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    x64 = jax.enable_x64.value
    target = _integer_range(kinds, x64)
    if type(value) is int:
        if target is None:
            return as_float(operator, argument, value)
        extremes = [value]
    else:
        target = target or _integer_range((value.dtype,), x64)
        assert target is not None
        if value.size == 0 or np.can_cast(value.dtype, target[0]):
            return value
        extremes = [int(np.min(np.asarray(value))), int(np.max(np.asarray(value)))]
    dtype, lowest, highest = target
    for extreme in extremes:
        if not lowest <= extreme <= highest:
            hint = "" if x64 or dtype.itemsize < 4 else "; turn on jax_enable_x64 for 64 bits"
            raise ValueError(
                f"{operator}: {argument} holds {extreme}, which does not fit {dtype}{hint}"
            )
    # JAX passes a Python int as a signed one, which the upper half of an unsigned range overflows.
    return dtype.type(value) if type(value) is int and lowest == 0 and dtype.itemsize > 2 else value


def as_int32(index: Any) -> jax.Array:
    """Narrow indices. One that does not fit becomes -2, which is invalid wherever they are used."""
    narrow = index.astype(np.int32)
    if np.can_cast(index.dtype, np.int32):
        return narrow
    fits = (narrow.astype(index.dtype) == index) & ((narrow < 0) == (index < 0))
    return jnp.where(fits, narrow, -2)


def as_float(operator: str, argument: str, value: int | float) -> float:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(
            f"{operator}: {argument} holds an integer of {value.bit_length()} bits, "
            "which does not fit a float"
        )
    return float(value)
