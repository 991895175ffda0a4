"""The check on an activation's static parameters."""

import math
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def number(operator: str, argument: str, value: Any, *, finite: bool = True) -> float:
    """The value as a Python float, refusing what is traced, not one real number, or NaN."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{operator}: {argument} must be a concrete number, got traced {jax.typeof(value)}; "
            "close over it or make it a static argument of jit"
        )
    if type(value) not in (float, int) and not _is_real_scalar(value):
        raise TypeError(f"{operator}: {argument} must be a real number, got {reprlib.repr(value)}")
    result = float(value)
    if math.isnan(result) or (finite and math.isinf(result)):
        requirement = "be finite" if finite else "not be NaN"
        raise ValueError(f"{operator}: {argument} must {requirement}, got {result}")
    return result


def _is_real_scalar(value: Any) -> bool:
    return (
        isinstance(value, jax.Array | np.ndarray | np.generic)
        and value.ndim == 0
        and (value.dtype.kind in "iu" or jnp.issubdtype(value.dtype, jnp.floating))
    )
