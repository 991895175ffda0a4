"""Checks that the sequence operators share."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import working_dtype
from jaxops._lod import LoDTensor, checked_lod, rows_of, unchecked_lod_tensor
from jaxops._operands import check_uncut
from jaxops._static import concrete, is_integer, is_traced


def checked_sequences(name: str, argument: str, x: Any) -> LoDTensor:
    if not isinstance(x, LoDTensor):
        raise TypeError(
            f"{name}: {argument} must be a LoDTensor, got {type(x).__name__}; "
            "build one with LoDTensor.from_lengths"
        )
    if not x.lod:
        raise ValueError(f"{name}: {argument} must have a level of offsets, got lod=[]")
    return checked_lod(name, argument, x)


def array_of(name: str, argument: str, x: Any) -> Any:
    """The data of a LoDTensor, an array, or a list of numbers, as something with a shape."""
    x = rows_of(x)
    if isinstance(x, list | tuple):
        try:
            x = jnp.asarray(x) if is_traced(x) else np.asarray(x)
        except (TypeError, ValueError):
            raise TypeError(f"{name}: {argument} must be an array, got {reprlib.repr(x)}") from None
    x = check_uncut(name, argument, x)
    return x if hasattr(x, "shape") else np.asarray(x)


def output_size(name: str, argument: str, size: Any, least: int | None) -> Any:
    """A static size: the one given, or else the least that fits, which is ``None`` if traced."""
    advice = f"pass {argument} as a Python int, which under jit is a static argument"
    if size is None:
        if least is None:
            raise TypeError(f"{name}: the result's size depends on traced values; {advice}")
        size = least
    elif jax.export.is_symbolic_dim(size):
        return size
    elif isinstance(size, jax.core.Tracer):
        raise TypeError(f"{name}: {argument} sets the result's size and cannot be traced; {advice}")
    elif not is_integer(size):
        raise TypeError(f"{name}: {argument} must be an integer, got {reprlib.repr(size)}")
    if size < (least or 0):
        raise ValueError(f"{name}: {argument} must be at least {least or 0}, got {size}")
    if size > np.iinfo(np.int32).max:
        raise ValueError(f"{name}: {argument} must fit in int32, got {size}")
    return int(size)


def checked_pad_value(name: str, pad_value: Any, row_shape: tuple[int, ...], dtype: Any) -> Any:
    """One number or one whole row, in a form that casts to ``dtype`` without loss of meaning."""
    pad = array_of(name, "pad_value", pad_value)
    if pad.shape != row_shape and pad.size != 1:
        raise ValueError(
            f"{name}: pad_value must be one number or a row of shape {row_shape}, "
            f"got shape {pad.shape}"
        )
    if jnp.iscomplexobj(pad) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name}: pad_value must be real, as x is, got dtype {pad.dtype}")
    values = concrete(pad)
    if values is None:
        return pad.reshape(row_shape if pad.shape == row_shape else ())
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact) and (cast != values).any():
        raise ValueError(f"{name}: pad_value must fit x's dtype {dtype}, got {values}")
    return cast.reshape(row_shape if pad.shape == row_shape else ())


def fill(x: jax.Array, where: jax.Array, pad: jax.Array, fits: jax.Array) -> jax.Array:
    """Put ``pad``, or NaN unless the offsets fit, where ``where`` holds on the leading axes."""
    pad = nan_unless(fits, pad.astype(working_dtype(x.dtype)))
    # Broadcasting before the cast to a half dtype lets the transpose sum in float32.
    pad = jnp.broadcast_to(pad, x.shape).astype(x.dtype)
    return jnp.where(jnp.expand_dims(where, range(where.ndim, x.ndim)), pad, x)


def nan_unless(fits: jax.Array, x: jax.Array) -> jax.Array:
    """Traced offsets cannot raise, so where they do not fit, a result is NaN.

    Other dtypes get what ``jnp.take`` gives out of bounds, which passes for no ordinary value.
    """
    if x.dtype == np.bool_:
        return x | ~fits
    if jnp.issubdtype(x.dtype, jnp.integer):
        info = jnp.iinfo(x.dtype)
        return jnp.where(fits, x, np.array(info.min or info.max, x.dtype))
    one_or_zero = fits.astype(np.float32)  # A literal NaN would trip debug_nans on valid input.
    return jnp.where(fits, x, (one_or_zero / one_or_zero).astype(x.dtype))


def with_levels(data: jax.Array, lod: tuple[jax.Array, ...]) -> Any:
    """A LoDTensor, or a plain array if there is no level."""
    return unchecked_lod_tensor(data, lod) if lod else data


def constant(values: np.ndarray, dtype: Any) -> jax.Array:
    """An array that stays concrete under jit, so that later operators can infer sizes from it."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(values.astype(jax.dtypes.canonicalize_dtype(dtype)))
