"""Zero random elements while training."""

from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops import define
from jaxops._dtypes import check_dtypes, inexact_dtype, working_dtype
from jaxops._lod import Like, LoDTensor, Tensor, rows_of, unchecked_lod_tensor
from jaxops._operands import ArrayOperand, check_array, check_uncut
from jaxops._static import is_integer
from jaxops.primitives.samplers.bernoulli import happens, is_probability
from jaxops.primitives.samplers.parameters import require

Mode = Literal["upscale_in_train", "downscale_in_infer"]
_MODES = get_args(Mode)


def dropout(
    key: ArrayLike | None,
    x: Like[Tensor],
    p: ArrayOperand = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    mode: Mode = "upscale_in_train",
) -> Tensor:
    """Zero each element with probability ``p``, as Paddle's ``dropout``, from a JAX key.

        mode                  training             not training
        upscale_in_train      x·mask / (1 - p)     x
        downscale_in_infer    x·mask               x·(1 - p)

    A dropped inf or NaN is 0, and ``p = 1`` gives zeros. The result keeps the LoD of ``x``;
    integers become floats. One key gives the same mask eagerly, jitted, mapped and sharded, in
    every dtype: an element is dropped where `bernoulli` draws 1 from ``p``.

    Args:
        key: A typed or legacy key. It is not used, and may be ``None``, when not training.
        x: Real values. The result is linear in them.
        p: One number, which may be traced and has no gradient. Outside [0, 1] or NaN, it raises
            ``ValueError`` if it is concrete and gives NaN if it is traced.
        axis: The axes along which the mask varies; the others share it. ``None`` is all.
        training: Static.
        mode: One of the two above.

    >>> dropout(jax.random.key(0), jnp.ones(6))
    Array([0., 0., 2., 2., 2., 0.], dtype=float32)
    """
    rows = check_uncut("dropout", "x", rows_of(x))
    p = check_array("dropout", "p", p)
    if np.shape(p) not in ((), (1,)):
        raise ValueError(f"dropout: p must be one number, got shape {np.shape(p)}")
    require("dropout", "p must be from 0 to 1", is_probability, p=p)
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"dropout: mode must be one of {_MODES}, got {mode!r}")
    if not isinstance(training, bool | np.bool_):
        raise TypeError(f"dropout: training must be a bool, static under jit, got {training!r}")
    axes, upscale = _varying_axes(axis, np.ndim(rows)), mode == "upscale_in_train"
    if not training:
        result = _infer(rows, p, upscale=upscale)
    elif isinstance(key, jax.Array | np.ndarray):
        result = _train(key, rows, p, axes=axes, upscale=upscale)
    else:
        raise TypeError(f"dropout: key must be from jax.random.key while training, got {key!r}")
    return cast(Tensor, unchecked_lod_tensor(result, x.lod) if isinstance(x, LoDTensor) else result)


def _varying_axes(axis: Any, rank: int) -> tuple[bool, ...]:
    if axis is None:
        return (True,) * rank
    given = axis if isinstance(axis, list | tuple) else [axis]
    if not all(map(is_integer, given)):
        raise TypeError(f"dropout: axis must be static integers or None, got {axis!r}")
    axes = list(map(int, given))
    if not all(-rank <= a < rank for a in axes):
        raise ValueError(f"dropout: axis must be within the {rank} axes of x, got {axis}")
    return tuple(a in axes or a - rank in axes for a in range(rank))


def _prepared(x: jax.Array, p: jax.Array) -> tuple[np.dtype, jax.Array, jax.Array]:
    """The result's dtype, and both operands in the dtype to compute in."""
    check_dtypes("dropout", ("x", "p"), (x, p), "float")
    dtype = inexact_dtype(x)
    x, p = (jnp.asarray(operand).astype(working_dtype(dtype)) for operand in (x, p))
    return dtype, x, lax.stop_gradient(p.reshape(()))


@define.composite
def _infer(x: jax.Array, p: Any, *, upscale: bool) -> jax.Array:
    dtype, x, p = _prepared(x, p)
    valid = is_probability(p).astype(p.dtype)
    # 0 / 0 marks an invalid p, where a literal NaN would trip jax_debug_nans on a valid one.
    return (x * ((valid if upscale else valid * (1 - p)) / valid)).astype(dtype)


@define.composite
def _train(key: Any, x: jax.Array, p: Any, *, axes: tuple[bool, ...], upscale: bool) -> jax.Array:
    dtype, x, p = _prepared(x, p)
    shape = [size if varies else 1 for size, varies in zip(x.shape, axes, strict=True)]
    sharding = jax.typeof(x).sharding
    spec = [
        part if varies else None
        for part, varies in zip(sharding.spec.partitions, axes, strict=True)
    ]
    placed = sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    factor = _factor(key, shape, p, dtype=x.dtype, out_sharding=placed, upscale=upscale)
    return (jnp.where(factor == 0, 0, x) * factor).astype(dtype)


def _formula(bits: Any, p: jax.Array, *, dtype: Any, upscale: bool) -> jax.Array:
    """What multiplies each element. An invalid p drops nothing, so that its NaN shows."""
    valid = is_probability(p)
    kept = jnp.where(valid, 1 / (1 - p) if upscale else jnp.ones_like(p), jnp.nan)
    return jnp.where(happens(bits(), jnp.where(valid, p, 0)), 0, kept)


_factor = define.sampler("dropout", _formula, jvp=None)
