"""Softmax, its logarithm and its normaliser.

Every rule ends in softmax's, so an order adds one softmax of the same logits and no more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops import define
from jaxops._dtypes import checked_float_dtype, working_dtype
from jaxops._lod import Like, LoDTensor, Tensor, rows_of
from jaxops._operands import ArrayOperand
from jaxops._sums import total
from jaxops.primitives.activations.logistic import sigmoid
from jaxops.primitives.kernels.rows import Rows, on_rows, spread
from jaxops.primitives.rowwise import arguments
from jaxops.primitives.rowwise.logaddexp import log_odds
from jaxops.primitives.rowwise.mapping import map_rows


def softmax(x: Like[Tensor], axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """Probabilities from logits, as ``paddle.nn.functional.softmax``, to any order.

        yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ), along ``axis``

    ``x`` is first cast to ``dtype``, if that is given. Derivatives stay accurate where one yᵢ
    rounds to 1. A logit of -inf masks its class, whose probability and derivatives are 0, even in
    a row that is all masked. A logit of inf or NaN makes its row NaN.

    >>> slope = jax.grad(lambda x: softmax(jnp.array([x, 0, -jnp.inf]))[0])
    >>> print(f"{slope(20.0):.4e}")
    2.0612e-09
    """
    return _normalize("softmax", row_softmax, x, axis, dtype)


def log_softmax(x: Like[Tensor], axis: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, as ``paddle.nn.functional.log_softmax``, to any order.

        yᵢ = xᵢ - log Σⱼ exp(xⱼ), along ``axis``

    It is accurate near 0 too. A masked logit, -inf, gives -inf with finite derivatives.

    >>> print(f"{log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
    -2.0612e-09
    """
    return _normalize("log_softmax", row_log_softmax, x, axis, dtype)


def logsumexp(
    x: ArrayOperand, axis: int | Sequence[int] | None = None, keepdim: bool = False
) -> jax.Array:
    """log Σ exp(x) over ``axis``, by default all axes, as ``paddle.logsumexp``, to any order.

    Nothing overflows, and derivatives stay accurate where one term dwarfs the others. Terms of
    -inf add nothing. With no other terms the result is -inf, and its derivatives are 0.

    >>> curvature = jax.grad(jax.grad(lambda x: logsumexp(jnp.array([x, 0, -jnp.inf]))))
    >>> print(f"{curvature(20.0):.4e}")
    2.0612e-09
    """
    x = arguments.checked_array("logsumexp", "x", x)
    axes = arguments.checked_axes("logsumexp", axis, jnp.ndim(x))
    keepdim = arguments.checked_flag("logsumexp", "keepdim", keepdim)
    return _over_axes(x, operator=_row_logsumexp, axes=axes, keepdim=keepdim)


def _normalize(name: str, operator: define.Operator, x: Any, axis: Any, dtype: Any) -> Any:
    logits = arguments.checked_array(name, "x", rows_of(x))
    axes = (arguments.checked_axis(name, axis, jnp.ndim(logits)),)[: jnp.ndim(logits)]
    dtype = None if dtype is None else checked_float_dtype(name, dtype)
    result = _over_axes(logits, operator=operator, axes=axes, dtype=dtype)
    return x.with_data(result) if isinstance(x, LoDTensor) else result


@define.composite
def _over_axes(
    x: Any,
    *,
    operator: Callable[[jax.Array], jax.Array],
    axes: tuple[int, ...],
    keepdim: bool = True,
    dtype: Any = None,
) -> jax.Array:
    x = jnp.asarray(x, dtype)
    dtype = arguments.result_dtype(x)
    result = map_rows(operator, axes, x.astype(working_dtype(dtype))).astype(dtype)
    return result if keepdim else result.squeeze(axes)


class Exponentials(NamedTuple):
    """A row's exponentials, divided by the largest."""

    shift: jax.Array
    """The largest logit, but finite in a row that is all masked."""
    terms: jax.Array
    total: jax.Array
    """The sum of the terms, or 1 if all are masked."""
    rest: jax.Array
    """total - 1, accurate however small."""

    def probabilities(self, rows: Rows) -> jax.Array:
        return self.terms * rows.once(1 / self.total)


def finite_shift(rows: Rows, x: jax.Array) -> jax.Array:
    return rows.once(rows.max(x, least=float(jnp.finfo(x.dtype).min)))


def exponentials(rows: Rows, x: jax.Array) -> Exponentials:
    shift = finite_shift(rows, x)
    # The select also keeps XLA from moving the polynomial into a sum, where it is slow.
    terms = jnp.where(x == -jnp.inf, 0, rows.exp_below(x, shift))
    whole = jnp.maximum(rows.sum(terms), 1)
    # A total below 2 has just one term of 1. Unlike a select, floor fuses into the CPU's sums.
    rest = jnp.where(whole < 1.5, rows.sum(terms, of=lambda e: e - jnp.floor(e)), whole - 1)
    return Exponentials(shift, terms, whole, rest)


def _softmax_formula(rows: Rows, x: jax.Array) -> jax.Array:
    return exponentials(rows, x).probabilities(rows)


def _log_softmax_formula(rows: Rows, x: jax.Array) -> jax.Array:
    row = exponentials(rows, x)
    # XLA would share shift - x with the exponentials, through memory.
    return (x - row.shift) - jnp.log1p(row.rest)


def _logsumexp_formula(rows: Rows, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With its gradient, for which XLA would otherwise compute the exponentials again."""
    row, largest = exponentials(rows, x), rows.max(x)
    excess = jnp.where(largest == jnp.inf, 0, jnp.log1p(row.rest))
    return largest + excess, row.probabilities(rows)


def _row_logsumexp(x: jax.Array) -> jax.Array:
    return _logsumexp(x)[0]


def _logsumexp_jvp(dx: jax.Array, results: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, y = results
    return total(y * dx, 0), softmax_jvp(dx, y, x)


# Both rules take the mean under y out of a tangent, which cancels where one y is near 1. Doing it
# twice changes nothing in exact arithmetic, but the second time recovers what the first one lost.


def softmax_jvp(dx: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    if x.shape[0] == 2:  # The sigmoid's closed forms do not cancel at a tie, where y is 1/2.
        return jax.jvp(sigmoid, (log_odds(x, x[::-1]),), (dx - dx[::-1],))[1]
    weighted = y * dx
    rough = weighted - y * spread(total(weighted, 0), y)
    return rough - y * spread(total(rough, 0), y)


def _log_softmax_jvp(dx: jax.Array, _: jax.Array, x: jax.Array) -> jax.Array:
    y = row_softmax(x)
    if x.shape[0] == 2:  # Linear in y, so that higher orders are the sigmoid's alone.
        return y[::-1] * (dx - dx[::-1])
    rough = dx - spread(total(y * dx, 0), y)
    return rough - spread(total(y * rough, 0), y)


row_softmax = define.structured(
    "softmax", on_rows(_softmax_formula), infer=lambda x: x, jvp=softmax_jvp
)
row_log_softmax = define.structured(
    "log_softmax", on_rows(_log_softmax_formula), infer=lambda x: x, jvp=_log_softmax_jvp
)
_logsumexp = define.structured(
    "logsumexp",
    on_rows(_logsumexp_formula),
    infer=lambda x: (jax.ShapeDtypeStruct(x.shape[1:], x.dtype), x),
    jvp=_logsumexp_jvp,
    outputs=2,
)
