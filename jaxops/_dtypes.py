"""The dtypes that operators take, compute in and return."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Dtypes = Literal["inexact", "float", "real"]


def check_dtypes(name: str, names: Sequence[str], operands: Sequence[Any], dtypes: Dtypes) -> None:
    for argument, x in zip(names, operands, strict=True):
        dtype = jax.typeof(x).dtype
        if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            raise TypeError(f"{name}: {argument} must be numeric, got dtype {dtype}")
        if dtypes != "inexact" and jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name}: {argument} must be real, got dtype {dtype}")
        if jax.typeof(x).sharding.spec.unreduced:
            raise ValueError(f"{name}: {argument} must not be unreduced, got {jax.typeof(x)}")


def checked_float_dtype(name: str, dtype: Any, allow_complex: bool = False) -> np.dtype:
    """The dtype that an argument called ``dtype`` names."""
    kinds = "floating or complex" if allow_complex else "floating"
    message = f"{name}: dtype must be {kinds}, got {dtype!r}"
    try:
        dtype = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(message) from None
    if not jnp.issubdtype(dtype, jnp.inexact if allow_complex else jnp.floating):
        raise TypeError(message)
    return dtype


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype to compute in: floats narrower than float32 are widened."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def inexact_dtype(x: Any) -> np.dtype:
    """The dtype of a function such as exp of ``x``: integers become floats."""
    return jax.eval_shape(jnp.exp, x).dtype
