"""The cross-entropy of a yes or no."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._operands import ArrayOperand
from jaxops._sums import broadcast_like, fenced, total
from jaxops.primitives.activations.logistic import log_sigmoid, sigmoid, softplus
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.rowwise import arguments

_NAME = "binary_cross_entropy_with_logits"
_IGNORED_LABEL = -100

_softplus = functools.partial(softplus, threshold=math.inf)


def binary_cross_entropy_with_logits(
    logit: ArrayOperand,
    label: ArrayOperand,
    weight: ArrayOperand | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    pos_weight: ArrayOperand | None = None,
) -> jax.Array:
    """As ``paddle.nn.functional.binary_cross_entropy_with_logits``, to any order.

        loss = -weight·(pos_weight·label·log σ(logit) + (1 - label)·log σ(-logit))

    A small loss and its derivatives keep their digits, and an infinite logit gives the limit.
    ``label`` has the shape of ``logit`` or is one number, and the weights broadcast to that shape.
    As in Paddle, a label of -100 has the loss 0. ``"mean"`` divides by the number of the others.

    >>> curvature = jax.grad(jax.grad(binary_cross_entropy_with_logits))
    >>> print(f"{curvature(20.0, 0.0):.4e}")
    2.0612e-09
    """
    logit = arguments.checked_array(_NAME, "logit", logit)
    label = arguments.checked_array(_NAME, "label", label)
    shape = jnp.shape(logit)
    # Broadcasting a column of logits against a row of labels would pass for a plausible loss.
    if jnp.shape(label) not in (shape, ()):
        raise ValueError(
            f"{_NAME}: label must have the shape of logit, {shape}, got {jnp.shape(label)}"
        )
    return _reduced_loss(
        logit,
        label,
        _checked_weight("weight", weight, shape),
        _checked_weight("pos_weight", pos_weight, shape),
        reduction=arguments.checked_reduction(_NAME, reduction),
    )


def _checked_weight(argument: str, weight: Any, shape: tuple[int, ...]) -> Any:
    weight = arguments.checked_optional(_NAME, argument, weight)
    given = () if weight is None else jnp.shape(weight)
    sizes = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{_NAME}: {argument} must broadcast to the shape of logit, {shape}, got {given}"
        )
    return weight


@define.composite
def _reduced_loss(logit: Any, label: Any, weight: Any, pos_weight: Any, *, reduction: str) -> Any:
    is_float = jnp.issubdtype(jax.typeof(label).dtype, jnp.floating)
    dtype = arguments.result_dtype(logit, label if is_float else None, weight, pos_weight)

    def widened(x: Any) -> jax.Array:
        return jax.lax.broadcast_to_rank(jnp.asarray(x, working_dtype(dtype)), jnp.ndim(logit))

    label = widened(label)
    losses = _loss(widened(logit), label, widened(1.0 if pos_weight is None else pos_weight))
    counted = label != _IGNORED_LABEL
    losses = jnp.where(counted, losses, 0)
    if weight is not None:
        # An element of weight 0 adds nothing even if its loss is infinite.
        weight = broadcast_like(widened(weight), losses)
        losses = weight * jnp.where((weight == 0) & (losses == jnp.inf), 0, losses)
    if reduction == "none":
        return losses.astype(dtype)
    if reduction == "sum":
        return total(losses).astype(dtype)
    # A share and not a count, because one label may stand for all.
    share = jnp.mean(counted, dtype=losses.dtype)
    return (jnp.mean(fenced(losses)) / jnp.where(share == 0, 1, share)).astype(dtype)


def _weights_by_side(x: jax.Array, label: jax.Array, pos_weight: jax.Array) -> tuple[Any, Any]:
    """The weight of the outcome that the logit speaks against, then of the one it speaks for."""
    no, yes = 1 - label, pos_weight * label
    return jnp.where(x > 0, no, yes), jnp.where(x > 0, yes, no)


def _loss_formula(x: jax.Array, label: jax.Array, pos_weight: jax.Array) -> jax.Array:
    wrong, right = _weights_by_side(x, label, pos_weight)
    size = jnp.abs(x)
    return wrong * jnp.where(wrong == 0, 0, size) - (wrong + right) * log_sigmoid(size)


def _slope_formula(x: jax.Array, label: jax.Array, pos_weight: jax.Array) -> jax.Array:
    wrong, right = _weights_by_side(x, label, pos_weight)
    e, complement, _ = decay(jnp.abs(x))
    top = jnp.where(e > 0.5, (wrong - right) + right * complement, wrong - right * e)
    return jnp.where(x > 0, top, -top) / (1 + e)


def _loss_in_label(d: jax.Array, x: jax.Array, label: jax.Array, pos_weight: jax.Array) -> Any:
    # Near 0 the two softpluses cancel, so softplus(x) is written there as x + softplus(-x).
    near = jnp.abs(x) < 1
    factor = jnp.where(near, pos_weight - 1, pos_weight)
    return d * (factor * _softplus(-x) - jnp.where(near, x, _softplus(x)))


def _slope_in_logit(d: jax.Array, x: jax.Array, label: jax.Array, pos_weight: jax.Array) -> Any:
    return jax.jvp(sigmoid, (x,), (d * ((1 - label) + pos_weight * label),))[1]


_slope = define.elementwise(
    "binary_cross_entropy_slope",
    _slope_formula,
    jvp=(
        _slope_in_logit,
        lambda d, x, label, pos_weight: d * -(sigmoid(x) + pos_weight * sigmoid(-x)),
        lambda d, x, label, pos_weight: d * (-label * sigmoid(-x)),
    ),
    dtypes="float",
)
_loss = define.elementwise(
    _NAME,
    _loss_formula,
    jvp=(
        lambda d, x, label, pos_weight: d * _slope(x, label, pos_weight),
        _loss_in_label,
        lambda d, x, label, pos_weight: d * (label * _softplus(-x)),
    ),
    dtypes="float",
)
