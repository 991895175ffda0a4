"""Arguments that must be known while tracing: sizes, axes and an operator's constants."""

import math
import operator
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._operands import as_float, unboxed


def concrete(value: Any) -> np.ndarray | None:
    """The value on the host, or None if it is absent, traced or held by other processes."""
    if value is None or isinstance(value, jax.core.Tracer):
        return None
    is_local = getattr(value, "is_fully_addressable", True) or value.is_fully_replicated
    return np.asarray(value) if is_local else None


def is_traced(tree: Any) -> bool:
    """Whether any leaf of a pytree is traced."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_integer(value: Any) -> bool:
    """Whether the value is one concrete integer, of Python, NumPy or JAX, and no bool."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def static_number(name: str, argument: str, value: Any, *, finite: bool = True) -> float:
    """The value as a Python float, refusing what is traced, not one real number, or NaN."""
    value = unboxed(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name}: {argument} must be a concrete number, got traced {jax.typeof(value)}; "
            "close over it or make it a static argument of jit"
        )
    if type(value) not in (float, int) and not _is_real_scalar(value):
        raise TypeError(f"{name}: {argument} must be a real number, got {reprlib.repr(value)}")
    result = as_float(name, argument, value)
    if math.isnan(result) or (finite and math.isinf(result)):
        requirement = "be finite" if finite else "not be NaN"
        raise ValueError(f"{name}: {argument} must {requirement}, got {result}")
    return result


def static_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A shape from a sequence of integers and 0-d arrays, or from a concrete 1-D array."""

    def refuse(error: type[Exception], requirement: str) -> Exception:
        return error(f"{name}: shape must {requirement}, got {reprlib.repr(shape)}")

    def size(entry: Any) -> Any:
        if type(entry) is int or jax.export.is_symbolic_dim(entry):
            return entry
        if isinstance(entry, jax.core.Tracer):
            raise refuse(TypeError, "be concrete, not traced; make it a static argument of jit")
        is_array = isinstance(entry, jax.Array | np.ndarray | np.generic)
        if not (is_array and entry.size == 1 and entry.ndim <= 1 and _holds_integers(entry)):
            raise refuse(TypeError, "hold integers")
        return int(entry.item())

    entries: list[Any]
    if isinstance(shape, jax.core.Tracer):
        entries = [shape]
    elif isinstance(shape, jax.Array | np.ndarray) and shape.ndim <= 1:
        usable = shape.size == 0 or _holds_integers(shape)
        entries = list(np.asarray(shape).reshape(-1)) if usable else [shape]
    elif isinstance(shape, list | tuple | range):
        entries = list(shape)
    else:
        raise refuse(TypeError, "be a sequence of integers or a 1-D array")
    sizes = tuple(map(size, entries))
    if any(type(n) is int and n < 0 for n in sizes):
        raise refuse(ValueError, "not be negative")
    return sizes


def _holds_integers(array: Any) -> bool:
    return getattr(array.dtype, "kind", None) in ("i", "u")  # A key's dtype has no kind.


def _is_real_scalar(value: Any) -> bool:
    return (
        isinstance(value, jax.Array | np.ndarray | np.generic)
        and value.ndim == 0
        and (_holds_integers(value) or jnp.issubdtype(value.dtype, jnp.floating))
    )
