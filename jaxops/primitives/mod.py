"""Floored division and its remainder, bit for bit as NumPy gives them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops._lod import Like, LoDTensor, Operand, Tensor, rows_of
from jaxops._operands import check_array, unboxed
from jaxops._static import is_integer
from jaxops.primitives.division_checks import shown_to_checkify
from jaxops.primitives.kernels.remainder import small_integer_divmod, wrapped_magnitude

_LITERAL_INTEGERS = (int, np.integer)


def mod(x: Like[Tensor], y: Operand) -> Tensor:
    """Elementwise remainder with the sign of the divisor, as ``paddle.mod``.

        mod(x, y) = x - y·⌊x / y⌋

    Also named ``remainder`` and ``floor_mod``. Operands are integers or floats, and broadcast and
    promote as in ``jax.numpy``; the result has the LoD of ``x``. It equals NumPy's bit for bit,
    the sign of zero included, except that the CPU treats subnormal numbers as zero.

    A float modulo 0 is NaN. An integer modulo 0 is 0, but a literal 0 there raises, as does an
    integer that the result's dtype cannot hold. Only concrete values can be checked: with x64 off,
    ``jax.jit`` and ``jax.vmap`` cut their own 64-bit arguments before any operator sees them.
    ``checkify`` reports what it does for ``jnp.mod``: a NaN, so a zero divisor among floats only.

    The derivative in ``y`` is minus `floor_divide`, so at a jump it belongs to the piece on which
    the returned value lies.

    >>> mod(jnp.array([7, -7]), 3)
    Array([1, 2], dtype=int32)
    >>> [float(d) for d in jax.grad(mod, (0, 1))(1.0, 0.1)]
    [1.0, -9.0]
    """
    _refuse_literal_zero("mod", x, y)
    return shown_to_checkify(_mod(x, y), x, y, divides=False)


def elementwise_mod(x: Like[Tensor], y: Operand, axis: int = -1) -> Tensor:
    """`mod` with the broadcasting rule of Paddle's legacy operator.

    The first dimension of the operand of lower rank is placed at position ``axis`` of the other,
    and it must not overhang; dimensions of size 1 then stretch. ``axis=-1`` aligns the last
    dimensions, as NumPy does.

    >>> elementwise_mod(jnp.full((2, 3), 7), jnp.array([4, 5]), axis=0)
    Array([[3, 3, 3],
           [2, 2, 2]], dtype=int32)
    """
    _refuse_literal_zero("elementwise_mod", x, y)
    if not is_integer(axis):
        raise TypeError(f"elementwise_mod: axis must be a static integer, got {axis!r}")
    if axis != -1:
        x, y = _placed_at(int(axis), unboxed(x), unboxed(y))
    return shown_to_checkify(_elementwise_mod(x, y), x, y, divides=False)


def floor_divide(x: Like[Tensor], y: Operand) -> Tensor:
    """Elementwise quotient that matches `mod`, as ``paddle.floor_divide``.

        floor_divide(x, y) = ⌊x / y⌋, of the exact quotient

    Operands and errors are as for `mod`, and the result equals NumPy's bit for bit. An integer
    array divided by 0 gives 0, and the lowest integer divided by -1 wraps. The derivative is 0.
    ``checkify`` reports a zero divisor of any dtype, as it does for ``jnp.floor_divide``.

    >>> float(floor_divide(1.0, 0.1)), float(jnp.floor(1.0 / 0.1))
    (9.0, 10.0)
    """
    _refuse_literal_zero("floor_divide", x, y)
    return shown_to_checkify(_floor_divide(x, y), x, y, divides=True)


def _refuse_literal_zero(name: str, x: Any, y: Any) -> None:
    if isinstance(y, _LITERAL_INTEGERS) and y == 0:
        check_array(name, "x", x := rows_of(x))
        if not jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact):
            raise ValueError(f"{name}: y must not be {y!r} when x is an integer (division by zero)")


def _placed_at(axis: int, x: Any, y: Any) -> tuple[Any, Any]:
    for argument, operand in (("x", x), ("y", y)):
        check_array("elementwise_mod", argument, rows_of(operand))
    x_shape, y_shape = np.shape(rows_of(x)), np.shape(rows_of(y))
    short, long = sorted((x_shape, y_shape), key=len)
    padding = 0 if x_shape == y_shape else len(long) - len(short) - axis
    if not 0 <= axis < max(len(long), 1) or padding < 0:
        raise ValueError(
            f"elementwise_mod: axis must be -1 or place shape {short} inside {long}, got {axis}"
        )
    covered = long[len(long) - padding - len(short) :]
    if any(1 not in (m, n) and m != n for m, n in zip(short, covered, strict=False)):
        raise ValueError(
            f"elementwise_mod: cannot combine x (shape {x_shape}) and y (shape {y_shape}) "
            f"at axis {axis}"
        )
    if not short or not padding:
        return x, y
    if len(y_shape) < len(x_shape):
        return x, rows_of(y).reshape(short + (1,) * padding)
    if isinstance(x, LoDTensor):
        raise ValueError(
            f"elementwise_mod: broadcasting x from shape {short} to {long} would change the rows "
            "that its LoD describes"
        )
    return x.reshape(short + (1,) * padding), y


def _wrapped_by_library(x: jax.Array, y: jax.Array, negate: jax.Array) -> jax.Array:
    remainder = lax.rem(x, y)
    return jnp.where(negate & (remainder != 0), y - remainder, remainder)


def _integer_divmod(x: jax.Array, y: jax.Array, on_cpu: bool) -> tuple[jax.Array, jax.Array]:
    divisor = jnp.where(y == 0, jnp.ones_like(y), y)
    divmod_ = small_integer_divmod if on_cpu and x.dtype.itemsize <= 4 else jnp.divmod
    quotient, remainder = divmod_(x, divisor)
    return jnp.where(y == 0, y, quotient), remainder


def _remainder(x: jax.Array, y: jax.Array, on_cpu: bool) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _integer_divmod(x, y, on_cpu)[1]
    wrapped = wrapped_magnitude if on_cpu else _wrapped_by_library
    return jnp.copysign(wrapped(jnp.abs(x), jnp.abs(y), jnp.signbit(x) != jnp.signbit(y)), y)


def _quotient(x: jax.Array, y: jax.Array, on_cpu: bool) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _integer_divmod(x, y, on_cpu)[0]
    wrapped = wrapped_magnitude if on_cpu else _wrapped_by_library
    negative, info = jnp.signbit(x) != jnp.signbit(y), jnp.finfo(x.dtype)
    # Scaling tiny operands keeps their remainder from being flushed to zero.
    tiny = (jnp.abs(y) < float(info.tiny) * 2.0**64) & (jnp.abs(x) < float(info.max) * 2.0**-65)
    x, y = (jnp.abs(jnp.where(tiny, value * 2.0**64, value)) for value in (x, y))
    remainder = wrapped(x, y, jnp.zeros_like(negative))
    # A divisor that depends on x also keeps XLA from multiplying by a rounded reciprocal.
    ratio = jnp.where(y == 0, x, x - remainder) / jnp.where(jnp.isnan(remainder), y * 0, y)
    ratio = jnp.where(negative, -ratio, ratio)
    ratio = jnp.where(negative & (remainder > 0), ratio - 1, ratio)
    floor = jnp.floor(ratio)
    return jnp.where(ratio - floor > 0.5, floor + 1, floor)


def _declare(name: str, formula: Callable[..., jax.Array], jvp: Any) -> define.Operator:
    def on(cpu: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
        return lambda x, y: formula(x, y, cpu)

    return define.elementwise(name, {"default": on(False), "cpu": on(True)}, jvp=jvp, dtypes="real")


_floor_divide = _declare("floor_divide", _quotient, jvp=None)
_declare_mod = functools.partial(
    _declare,
    formula=_remainder,
    jvp=(
        lambda dx, x, y: dx,
        # Not floor(x / y): that quotient can round up onto the next piece.
        lambda dy, x, y: -dy * _floor_divide(x, y),
    ),
)
_mod, _elementwise_mod = _declare_mod("mod"), _declare_mod("elementwise_mod")
remainder = floor_mod = mod
