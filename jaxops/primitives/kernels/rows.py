"""Reductions for formulas and rules. A row runs along axis 0, and any other axes hold more rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops._sums import broadcast_like, fenced, total
from jaxops.primitives.kernels.exponential import decay

Elementwise = Callable[..., jax.Array]

# XLA's CPU reductions cost as much for a few elements as for dozens. Written out, they are
# vectorised across the rows, and share a loop with their neighbours.
_LONGEST_UNROLLED = 16


class Rows:
    """The steps of a formula on rows, in their plain forms.

    On a GPU, XLA makes one kernel of all the passes over a row. It starts where a row meets a
    reduction of itself that has no other use, as in x - max(x), and stops at what Triton lacks.
    """

    def sum(self, *rows: jax.Array, of: Elementwise = jnp.asarray) -> jax.Array:
        """Σᵢ of(xᵢ, yᵢ, …) for the rows x, y, …, as accurate as pairwise summation."""
        return total(of(*rows), 0)

    def max(self, x: jax.Array, of: Elementwise = jnp.asarray, least: float = -jnp.inf) -> Any:
        """The largest of(xᵢ), or ``least``. Each value of that gives a reduction of its own."""
        return lax.reduce(fenced(of(x)), np.asarray(least, x.dtype), lax.max, [0])

    def scales(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`unit_scale` of the largest |xᵢ| twice: once to multiply x, and once for all else."""
        least = float(jnp.finfo(x.dtype).tiny)
        sizes = self.max(x, jnp.abs, least), self.max(x, lambda x: jnp.maximum(x, -x), least)
        return unit_scale(sizes[0]), unit_scale(sizes[1])

    def element(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return self.sum(jnp.where(lax.broadcasted_iota(index.dtype, x.shape, 0) == index, x, 0))

    def sample(self, x: jax.Array) -> jax.Array:
        """Enough of a row for a first guess at its mean."""
        return x

    def once(self, number: jax.Array) -> jax.Array:
        """The number itself, which is not to be computed again for each element of its row."""
        return number

    def exp_below(self, x: jax.Array, top: jax.Array) -> jax.Array:
        """exp(x - top), where no x is above top."""
        return jnp.exp(x - top)


class UnrolledRows(Rows):
    """The reductions of short rows are written out, so that one loop holds them all."""

    def sum(self, *rows: jax.Array, of: Elementwise = jnp.asarray) -> jax.Array:
        return _in_pairs(jnp.add, of, rows) if _is_short(rows[0]) else super().sum(*rows, of=of)

    def max(self, x: jax.Array, of: Elementwise = jnp.asarray, least: float = -jnp.inf) -> Any:
        # Here one reduction serves every `least`.
        largest = _in_pairs(jnp.maximum, of, (x,)) if _is_short(x) else super().max(x, of)
        return largest if least == -jnp.inf else jnp.maximum(largest, least)


class CpuRows(UnrolledRows):
    """The other steps too take the forms that XLA vectorises on a CPU."""

    def scales(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = unit_scale(self.max(x, jnp.abs, float(jnp.finfo(x.dtype).tiny)))
        return scale, scale

    def element(self, x: jax.Array, index: jax.Array) -> jax.Array:
        if _is_short(x):  # A gather would keep the whole loop from being vectorised.
            positions = lax.iota(index.dtype, x.shape[0])
            return self.sum(x, positions, of=lambda x, i: jnp.where(i == index, x, 0))
        return jnp.take_along_axis(x, index[None], 0, mode="clip")[0]

    def sample(self, x: jax.Array) -> jax.Array:
        # A sixteenth saves nearly all of a pass, and its mean is within four deviations.
        return x if _is_short(x) else x[: (x.size + 15) // 16]

    def once(self, number: jax.Array) -> jax.Array:
        # XLA repeats cheap steps for each element, but stops at a division.
        return number / jnp.where(jnp.isnan(number), number, 1)

    def exp_below(self, x: jax.Array, top: jax.Array) -> jax.Array:
        return decay(top - x).value


def on_rows(formula: Callable[..., Any], gpu: type[Rows] = Rows) -> dict[str, Callable[..., Any]]:
    """``formula(rows, *operands)`` for each platform."""
    steps = {"default": CpuRows(), "gpu": gpu()}
    return {platform: functools.partial(formula, rows) for platform, rows in steps.items()}


def spread(number: jax.Array, row: jax.Array) -> jax.Array:
    """A tangent broadcast along a row, such that reverse mode writes a short row's sum out."""
    return _spread(number, size=row.shape[0]) if _is_short(row) else broadcast_like(number, row)


def unit_scale(size: jax.Array) -> jax.Array:
    """A normal power of two that brings a size from normal to inf as near to 1 as it can."""
    info = jnp.finfo(size.dtype)
    # The exponent stays in its place among the bits, because a GPU's fused kernel cannot shift.
    one, bias = 1 << info.nmant, info.maxexp - 1
    exponent = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}")) & (2 * bias + 1) * one
    return lax.bitcast_convert_type(jnp.maximum(2 * bias * one - exponent, one), size.dtype)


def _is_short(x: jax.Array) -> bool:
    return isinstance(x.shape[0], int) and 0 < x.shape[0] <= _LONGEST_UNROLLED


def _in_pairs(combine: Elementwise, of: Elementwise, rows: tuple[jax.Array, ...]) -> jax.Array:
    def over(start: int, stop: int) -> jax.Array:
        middle = (start + stop) // 2
        if middle == start:
            return of(*(lax.index_in_dim(row, start, keepdims=False) for row in rows))
        return combine(over(start, middle), over(middle, stop))

    return over(0, rows[0].shape[0])


# These two are each other's transposes. As operators, they leave the sum's form to the platform.
_spread: define.Operator = define.structured(
    "row_spread",
    lambda number, *, size: lax.broadcast(number, [size]),
    infer=lambda number, *, size: number.update(shape=(size, *number.shape)),
    jvp="linear",
    transpose=lambda ct, number, *, size: _sum(ct),
)
_sum: define.Operator = define.structured(
    "row_sum",
    on_rows(lambda rows, x: rows.sum(x)),
    infer=lambda x: x.update(shape=x.shape[1:]),
    jvp="linear",
    transpose=lambda ct, x: _spread(ct, size=x.shape[0]),
)
