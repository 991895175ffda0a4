"""Norms of vectors and matrices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops import define
from jaxops._dtypes import checked_float_dtype, working_dtype
from jaxops._operands import ArrayOperand
from jaxops._static import static_number
from jaxops._sums import broadcast_like, total
from jaxops.primitives.kernels.arithmetic import power
from jaxops.primitives.kernels.rows import CpuRows, Rows, on_rows, unit_scale
from jaxops.primitives.rowwise import arguments
from jaxops.primitives.rowwise.mapping import map_rows

# Above one half by more than any rounding, so that at most one element has such a share of a sum.
_DOMINANT = 0.75
_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def norm(
    x: ArrayOperand,
    p: float | Literal["fro", "nuc"] | None = None,
    axis: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """A vector or matrix norm, as ``paddle.norm``, differentiable to any order.

        ‖x‖ = (Σ |xᵢ|ᵖ)^(1/p)

    No step overflows or underflows unless the result does, and derivatives stay accurate where
    one element dwarfs the others. Where the norm is 0, so is every derivative. Derivatives that
    do not exist at an element of 0 are 0 too, and tied extremes share the gradient.

    Args:
        x: Real or complex numbers. With none along ``axis``, the norm is 0.
        p: By default 2. For vectors, any number: ±inf is the largest or smallest \\|xᵢ\\|, and 0
            counts the nonzero ones. For matrices, ``"fro"``; ``"nuc"`` and ±2, the sum and the
            extremes of the singular values, which are ``jax.numpy``'s; or ±1 and ±inf, the extreme
            sums of \\|x\\| in a column and in a row.
        axis: Exactly two axes hold matrices, so that their default is the spectral norm. Any other
            number of axes, by default all, are flattened into vectors.
        keepdim: Whether to keep ``axis`` with size 1.
        dtype: A floating dtype to cast real ``x`` to first.

    >>> print(norm(jnp.array([3e30, 4e30])), jax.grad(norm)(jnp.zeros(3)))
    5e+30 [0. 0. 0.]
    """
    dtype = None if dtype is None else checked_float_dtype("norm", dtype)
    x = arguments.checked_array("norm", "x", x, "inexact" if dtype is None else "float")
    axes = arguments.checked_axes("norm", axis, jnp.ndim(x))
    keepdim = arguments.checked_flag("norm", "keepdim", keepdim)
    if not isinstance(p, str):
        p = 2.0 if p is None else static_number("norm", "p", p, finite=False)
    elif p not in _MATRIX_ORDERS:
        raise ValueError(f"norm: p must be a number, 'fro' or 'nuc', got {p!r}")
    is_matrix = p == "nuc" or (isinstance(axis, list | tuple) and len(axis) == 2)
    if is_matrix and len(axes) != 2:
        raise ValueError(
            f"norm: p={p!r} needs two axes, got axis={axis} for x of shape {jnp.shape(x)}"
        )
    if is_matrix and p not in _MATRIX_ORDERS:
        raise ValueError(f"norm: over two axes, p must be one of {_MATRIX_ORDERS}, got {p}")
    if p == "fro":
        p, is_matrix = 2.0, False
    return _over_axes(x, p=p, axes=axes, is_matrix=is_matrix, keepdim=keepdim, dtype=dtype)


@define.composite
def _over_axes(
    x: Any, *, p: Any, axes: tuple[int, ...], is_matrix: bool, keepdim: bool, dtype: Any
) -> jax.Array:
    x = jnp.asarray(x, dtype)
    dtype = arguments.result_dtype(x)
    shape = [x.shape[axis] for axis in axes]

    def of_row(row: jax.Array) -> jax.Array:
        if row.size == 0:
            return total(row.real, 0)
        return _matrix_norm(row.reshape(shape), p) if is_matrix else _vector_norm(row, p)

    result = map_rows(of_row, axes, x.astype(working_dtype(dtype))).astype(jnp.finfo(dtype).dtype)
    return result if keepdim else result.squeeze(axes)


def _matrix_norm(x: jax.Array, p: Any) -> jax.Array:
    if p in ("nuc", 2, -2):
        candidates = jnp.linalg.svdvals(x)
    else:
        candidates = total(_magnitudes(x), 0 if abs(p) == 1 else 1)
    result = total(candidates) if p == "nuc" else (jnp.max if p > 0 else jnp.min)(candidates)
    return jnp.where(result == 0, 0, result)


def _vector_norm(x: jax.Array, p: float) -> jax.Array:
    if p == 0:
        return jnp.sum(x != 0, 0, dtype=jnp.finfo(x.dtype).dtype)
    if p in (1, math.inf, -math.inf):
        return (total if p == 1 else jnp.max if p > 0 else jnp.min)(_magnitudes(x), 0)
    return _norm(_magnitudes(x) if jnp.iscomplexobj(x) else x, p=p)


def _magnitudes(x: jax.Array) -> jax.Array:
    """|x|, with every derivative 0 at 0."""
    if not jnp.iscomplexobj(x):
        return jnp.where(x == 0, 0, jnp.abs(x))
    parts = jnp.stack([x.real, x.imag], -1)
    return map_rows(functools.partial(_norm, p=2.0), [x.ndim], parts).squeeze(-1)


def _raised(size: jax.Array, exponent: float) -> jax.Array:
    if exponent == 0.5:
        return jnp.sqrt(size)
    return power(size, int(exponent)) if exponent in range(1, 9) else size**exponent


def _scaled_norm(rows: Rows, x: jax.Array, p: float) -> tuple[jax.Array, jax.Array]:
    """A power of two, and the norm of x times it, whose reciprocal is normal too."""
    if p == 2:
        scale, same_scale = rows.scales(x)
        return same_scale, jnp.sqrt(rows.sum(x, of=lambda x: power(x * scale, 2)))
    sizes = jnp.abs(x)
    extreme = rows.max(sizes) if p > 0 else -rows.max(-sizes)
    scale = unit_scale(jnp.maximum(extreme, jnp.finfo(x.dtype).tiny))
    # For a large p, the largest term must be 1 and not merely near it.
    unit = extreme * scale
    length = unit * _raised(rows.sum(_raised(sizes * scale / unit, p)), 1 / p)
    return scale, jnp.where((unit == 0) | (unit == jnp.inf), unit, length)


def _scaled_norm_on_cpu(x: jax.Array, p: float) -> tuple[jax.Array, jax.Array]:
    """Float64 holds the square of any float32, which saves the pass that finds the largest."""
    rows = CpuRows()
    if p != 2 or x.dtype != np.float32:
        return _scaled_norm(rows, x, p)
    with jax.enable_x64(True):
        length = jnp.sqrt(rows.sum(power(x.astype(np.float64), 2)))
        scale = jnp.where(length > 2.0**64, 2.0**-64, 1.0)
        return scale.astype(x.dtype), (length * scale).astype(x.dtype)


def _norm_formula(scaled_norm: Any, x: jax.Array, *, p: float) -> jax.Array:
    scale, length = scaled_norm(x, p)
    return length / scale


def _direction_formula(scaled_norm: Any, x: jax.Array, *, p: float) -> tuple[jax.Array, jax.Array]:
    """x/‖x‖ and 1/‖x‖, both 0 where the norm is."""
    scale, length = scaled_norm(x, p)
    inverse = jnp.where(length == 0, 0, 1 / length)
    return x * scale * inverse, scale * inverse


def _signed_power_derivative(u: jax.Array, *, order: int, exponent: float) -> jax.Array:
    """That of sign(u)·|u|ᵉ, and 0 at 0 where it is infinite or jumps."""
    factor, left = math.prod(exponent - k for k in range(order)), exponent - order
    if factor == 0 or (left == 0 and order % 2):
        return jnp.full_like(u, factor)
    size = jnp.where(u == 0, 0, factor * _raised(jnp.abs(u), left))
    return size if order % 2 else jnp.sign(u) * size


def _gradient(direction: jax.Array, p: float) -> jax.Array:
    return direction if p == 2 else _signed_power(direction, exponent=p - 1)


def _direction_jvp(dx: jax.Array, result: Any, x: jax.Array, *, p: float) -> Any:
    # du = (dx - u·Σ g·dx)/‖x‖ cancels at an element that makes up nearly all of the norm. It
    # ignores any multiple of u in dx, so take out the one that makes that element's dx zero.
    u, inverse = result
    gradient, relative = _gradient(u, p), dx * broadcast_like(inverse, x)
    dominant = u * gradient > _DOMINANT
    pivot = jnp.where(jnp.any(dominant, 0), total(jnp.where(dominant, u, 0), 0), 1)
    multiple = total(jnp.where(dominant, relative, 0), 0) / pivot
    across = jnp.where(dominant, 0, relative - broadcast_like(multiple, u) * u)
    along = broadcast_like(total(gradient * across, 0), u)
    return across - u * along, -inverse * total(gradient * relative, 0)


def _shares_formula(rows: Rows, x: jax.Array, *, p: float) -> jax.Array:
    """‖x‖/x, and 0 where the norm is. For a negative p it is this that lies within ±1."""
    scale, length = _scaled_norm(rows, x, p)
    return jnp.where(length == 0, 0, length / (x * scale))


def _shares_jvp(dx: jax.Array, v: jax.Array, x: jax.Array, *, p: float) -> jax.Array:
    # dv = (d‖x‖ - v·dx)/x cancels at an element that makes up nearly all of the norm. That one
    # follows from the others, since Σ |v|⁻ᵖ = 1.
    gradient, slope = _signed_power(v, exponent=1 - p), _signed_power(v, exponent=-1 - p)
    dominant = v * slope > _DOMINANT
    apart = dominant | (v == 0)
    growth = broadcast_like(total(gradient * dx, 0), x)
    others = jnp.where(apart, 0, (growth - v * dx) / jnp.where(apart, 1, x))
    balance = broadcast_like(-total(slope * others, 0), x)
    return jnp.where(dominant, balance / jnp.where(dominant, slope, 1), others)


def _norm_jvp(dx: jax.Array, _: jax.Array, x: jax.Array, *, p: float) -> jax.Array:
    if p < 0:
        return total(_signed_power(_shares(x, p=p), exponent=1 - p) * dx, 0)
    return total(_gradient(_direction(x, p=p)[0], p) * dx, 0)


def _by_platform(formula: Any) -> dict[str, Any]:
    ways = on_rows(_scaled_norm) | {"cpu": _scaled_norm_on_cpu}
    return {platform: functools.partial(formula, way) for platform, way in ways.items()}


_signed_power = define.smooth(
    "signed_power",
    lambda u, *, exponent: _signed_power_derivative(u, order=0, exponent=exponent),
    derivative=_signed_power_derivative,
    dtypes="float",
)
_direction = define.structured(
    "norm_direction",
    _by_platform(_direction_formula),
    infer=lambda x, *, p: (x, jax.ShapeDtypeStruct(x.shape[1:], x.dtype)),
    jvp=_direction_jvp,
    outputs=2,
)
_shares = define.structured(
    "norm_shares", on_rows(_shares_formula), infer=lambda x, *, p: x, jvp=_shares_jvp
)
_norm = define.structured(
    "norm",
    _by_platform(_norm_formula),
    infer=lambda x, *, p: jax.ShapeDtypeStruct(x.shape[1:], x.dtype),
    jvp=_norm_jvp,
)
norm_p = _norm.primitive  # For the differential operators, in which even powers cancel it.
