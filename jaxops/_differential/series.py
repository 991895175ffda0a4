"""An array together with its derivatives, and the arithmetic of those."""

import contextlib
import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._differential.algebra import VALUE, Algebra, Block, Term
from jaxops._sums import fenced

# A block that is absent is zero.
Channels = dict[Block, jax.Array]
Bilinear = Callable[[jax.Array, jax.Array], jax.Array]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["value", "channels"],
    meta_fields=["order", "in_tangent"],
)
@dataclasses.dataclass(frozen=True)
class Series:
    """A value that depends on x. Any other array in a pass is a constant."""

    value: Any
    """None if it is known to be zero."""
    channels: Channels
    order: int
    """The highest derivative that what follows needs of it."""
    in_tangent: bool = False
    """Whether it derives from the tangent that was given to a JVP rule."""

    @property
    def blocks(self) -> Channels:
        return self.channels if self.value is None else {VALUE: self.value, **self.channels}


def value_of(x: Any) -> Any:
    if not isinstance(x, Series):
        return x
    if x.value is not None:
        return x.value
    block, array = next(iter(x.channels.items()))
    # An equation that changes the mesh runs in its result's, and not in that of its operand.
    mesh = jax.typeof(array).sharding.mesh
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        return zeros(array[0] if block.stacked else array)


def channels_of(x: Any) -> Channels:
    return x.channels if isinstance(x, Series) else {}


def order_of(operands: Iterable[Any]) -> int:
    return max((x.order for x in operands if isinstance(x, Series)), default=0)


def is_in_tangent(operands: Iterable[Any]) -> bool:
    return any(isinstance(x, Series) and x.in_tangent for x in operands)


def derived(value: Any, channels: Channels, operands: Sequence[Any]) -> Any:
    """The result of an operation on these operands: a constant, if it has no channel."""
    if not channels:
        return value
    return Series(value, channels, order_of(operands), is_in_tangent(operands))


def truncated(x: Any, order: int) -> Any:
    channels = {block: array for block, array in channels_of(x).items() if block.degree <= order}
    return Series(x.value, channels, order) if channels else value_of(x)


def zeros(value: jax.Array, block: Block = VALUE) -> jax.Array:
    zero = jnp.zeros_like(value)
    if jax.typeof(value).sharding.mesh.explicit_axes:
        # This makes vmap map the zeros too. It cannot index an unmapped array by sharded indices.
        zero = jax.lax.select(False, jax.lax.stop_gradient(value), zero)
    return jax.lax.broadcast(zero, (block.size,)) if block.stacked else zero


def over_rows(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one channel as one of a block."""
    return jax.vmap(function) if block.stacked else function


def scaled(factor: float, x: jax.Array) -> jax.Array:
    return x if factor == 1 else factor * x


def total(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def product(
    algebra: Algebra,
    left: Channels,
    right: Channels,
    blocks: Iterable[Block],
    multiply: Bilinear = operator.mul,
    factor: float = 1,
) -> Channels:
    """Some blocks of factor·left·right, by Leibniz's rule."""
    # A square has each term twice.
    is_square = left is right and multiply is operator.mul
    result = {}
    for block in blocks:
        by_weight = defaultdict(list)
        for term in algebra.terms[block]:
            if term.left in left and term.right in right:
                count = (term.left <= term.right) + (term.left < term.right) if is_square else 1
                if count:
                    weight, part = _contracted(term, left[term.left], right[term.right], multiply)
                    by_weight[count * weight * factor].append(part)
        if by_weight:
            result[block] = total(scaled(w, total(parts)) for w, parts in by_weight.items())
    return result


def _contracted(term: Term, u: Any, v: Any, multiply: Bilinear) -> tuple[float, jax.Array]:
    """The term as a common weight, and the array that it multiplies."""
    rows, width = term.weights.shape
    u, u_axis = _gathered(u, term.left, term.left_rows)
    v, v_axis = _gathered(v, term.right, term.right_rows)
    if u_axis is None and v_axis is None:
        parts = multiply(u, v)
        if rows == 1:
            return float(term.weights.sum()), parts
        parts = jax.lax.broadcast(parts, (rows * width,))
    else:
        parts = jax.vmap(multiply, (u_axis, v_axis))(u, v)
    weight, weights = float(term.weights.flat[0]), term.weights.ravel()
    if (weights != weight).any():
        column = np.expand_dims(weights, tuple(range(1, parts.ndim))).astype(parts.dtype)
        # Padding has the weight 0, which must not turn an infinite channel into NaN.
        weight, parts = 1.0, column * (parts if weights.all() else jnp.where(column == 0, 0, parts))
    if rows == 1:
        return weight, fenced(parts).sum(axis=0)
    if width == 1:
        return weight, parts
    return weight, fenced(parts.reshape(rows, width, *parts.shape[1:])).sum(axis=1)


def _gathered(array: jax.Array, block: Block, rows: np.ndarray) -> tuple[jax.Array, int | None]:
    """The rows of a block and their axis, or a single row and None."""
    rows = rows.ravel()
    if not block.stacked:
        return array, None
    if (rows == rows[0]).all():
        return array[int(rows[0])], None
    return array if np.array_equal(rows, np.arange(block.size)) else array[rows], 0
