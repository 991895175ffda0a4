"""The cross-entropy of classes, with hard or soft labels."""

import operator
import reprlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops._dtypes import working_dtype
from jaxops._operands import ArrayOperand, as_int32
from jaxops._static import concrete, is_integer, static_number
from jaxops._sums import broadcast_like, fenced, total
from jaxops.primitives.rowwise import arguments
from jaxops.primitives.rowwise.class_losses import hard_loss, soft_loss
from jaxops.primitives.rowwise.mapping import map_rows

_NAME = "cross_entropy"


def cross_entropy(
    input: ArrayOperand,
    label: ArrayOperand,
    weight: ArrayOperand | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> jax.Array:
    """A classifier's loss, as ``paddle.nn.functional.cross_entropy``, to any order.

        loss = -Σⱼ tⱼ·log softmax(input)ⱼ, where t is the label's distribution over the classes

    A small loss and its derivatives keep their digits. A class masked by a logit of -inf adds
    nothing where tⱼ is 0, and makes the loss inf elsewhere; derivatives in ``input`` stay finite.

    Args:
        input: Logits, with the classes along ``axis``.
        label: Integer classes, shaped like ``input`` with ``axis`` left out or of size 1. One that
            is out of range raises if it is concrete, and gives NaN if it is traced. A soft label
            is t itself, shaped like ``input``.
        weight: A weight per class. Each loss is multiplied by Σⱼ tⱼ·weightⱼ.
        ignore_index: A hard label whose loss is 0.
        reduction: ``"mean"`` divides the sum by that of the weights, or without weights by the
            number of labels. Ignored labels count in neither, and if nothing counts the mean is 0.
            ``"none"`` keeps ``axis``, with size 1, if the label has it or is smoothed.
        soft_label: Whether ``label`` is a distribution.
        axis: The axis of the classes.
        use_softmax: If false, ``input`` holds probabilities.
        label_smoothing: The share of t, from 0 to 1, that is spread evenly over the classes. If it
            is not 0, the label's shape tells whether it is soft.

    >>> print(f"{cross_entropy(jnp.array([12.0, 0.0]), 0):.4e}")
    6.1442e-06
    """
    input = arguments.checked_array(_NAME, "input", input)
    label = arguments.checked_array(_NAME, "label", label)
    weight = arguments.checked_optional(_NAME, "weight", weight)
    shape = jnp.shape(input)
    if not shape:
        raise ValueError(f"{_NAME}: input must have an axis of classes, got shape ()")
    axis = arguments.checked_axis(_NAME, axis, len(shape))
    if shape[axis] == 0:
        raise ValueError(f"{_NAME}: input must have a class along axis {axis}, got shape {shape}")
    if weight is not None and jnp.shape(weight) != (shape[axis],):
        raise ValueError(
            f"{_NAME}: weight must have shape ({shape[axis]},), a value per class, "
            f"got {jnp.shape(weight)}"
        )
    if not is_integer(ignore_index) or not -(2**31) <= operator.index(ignore_index) < 2**31:
        raise TypeError(
            f"{_NAME}: ignore_index must be a concrete integer that fits int32, "
            f"got {reprlib.repr(ignore_index)}"
        )
    ignore_index = operator.index(ignore_index)
    smoothing = static_number(_NAME, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{_NAME}: label_smoothing must be from 0 to 1, got {smoothing}")
    soft = arguments.checked_flag(_NAME, "soft_label", soft_label)
    if smoothing:
        soft = jnp.shape(label) == shape and (shape[axis] != 1 or not _holds_integers(label))
    if soft:
        _check_soft_label(label, shape, ignore_index)
    else:
        _check_hard_label(label, shape, axis, ignore_index)
    return _reduced_loss(
        input,
        label,
        weight,
        ignore_index=ignore_index,
        reduction=arguments.checked_reduction(_NAME, reduction),
        soft=soft,
        axis=axis,
        use_softmax=arguments.checked_flag(_NAME, "use_softmax", use_softmax),
        smoothing=smoothing,
    )


def _holds_integers(label: Any) -> bool:
    return jnp.issubdtype(jax.typeof(label).dtype, jnp.integer)


def _check_soft_label(label: Any, shape: tuple[int, ...], ignore_index: int) -> None:
    if jnp.shape(label) != shape:
        raise ValueError(
            f"{_NAME}: a soft label must have the shape of input, {shape}, got {jnp.shape(label)}"
        )
    if ignore_index >= 0:
        raise ValueError(f"{_NAME}: ignore_index needs hard labels, got {ignore_index} with soft")


def _check_hard_label(label: Any, shape: tuple[int, ...], axis: int, ignore_index: int) -> None:
    hint = "; for a distribution, pass soft_label=True" if jnp.shape(label) == shape else ""
    if not _holds_integers(label):
        raise TypeError(
            f"{_NAME}: label must hold integers, got dtype {jax.typeof(label).dtype}{hint}"
        )
    shapes = [(*shape[:axis], *kept, *shape[axis + 1 :]) for kept in ((), (1,))]
    if jnp.shape(label) not in shapes:
        raise ValueError(
            f"{_NAME}: label must have shape {shapes[0]} or {shapes[1]} for input of shape "
            f"{shape}, got {jnp.shape(label)}{hint}"
        )
    if isinstance(shape[axis], int) and (known := concrete(label)) is not None:
        wrong = known[((known < 0) | (known >= shape[axis])) & (known != ignore_index)]
        if wrong.size:
            raise ValueError(
                f"{_NAME}: label must be from 0 to {shape[axis] - 1}, or the ignore_index "
                f"{ignore_index}, got {wrong[0]}"
            )


@define.composite
def _reduced_loss(
    x: Any,
    label: Any,
    weight: Any,
    *,
    ignore_index: int,
    reduction: str,
    soft: bool,
    axis: int,
    use_softmax: bool,
    smoothing: float,
) -> jax.Array:
    x, label = jnp.asarray(x), jnp.asarray(label)
    dtype = arguments.result_dtype(x, weight, None if _holds_integers(label) else label)
    x = x.astype(working_dtype(dtype))
    weight = None if weight is None else jnp.asarray(weight, x.dtype)
    keepdim = label.ndim == x.ndim or smoothing > 0
    if soft:
        counted = None
        losses, weights = _soft_losses(x, label, weight, axis, use_softmax, smoothing)
    else:
        label = as_int32(label if label.ndim == x.ndim else jnp.expand_dims(label, axis))
        counted = label != ignore_index
        label = jnp.where(counted, label, 0)
        losses, weights = _hard_losses(x, label, weight, axis, use_softmax, smoothing)
    if weights is not None:
        # A class of weight 0 adds nothing even if it is masked.
        losses = weights * jnp.where((weights == 0) & (losses == jnp.inf), 0, losses)
    if counted is not None:
        losses = jnp.where(counted, losses, 0)
    if reduction == "none":
        return (losses if keepdim else losses.squeeze(axis)).astype(dtype)
    if reduction == "sum":
        return total(losses).astype(dtype)
    if not x.size or (weights is None and counted is None):
        return jnp.mean(fenced(losses)).astype(dtype)
    weights = jnp.ones((), x.dtype) if weights is None else weights
    divisor = total(weights if counted is None else jnp.where(counted, weights, 0))
    return (total(losses) / jnp.where(divisor == 0, 1, divisor)).astype(dtype)


def _soft_losses(
    x: jax.Array, label: Any, weight: Any, axis: int, use_softmax: bool, smoothing: float
) -> tuple[jax.Array, jax.Array | None]:
    """The losses and their weights, with size 1 along the axis."""
    target = label.astype(x.dtype)
    if smoothing:
        target = (1 - smoothing) * target + smoothing / jnp.asarray(x.shape[axis], x.dtype)

    def loss(x: jax.Array, target: jax.Array) -> jax.Array:
        if not use_softmax:
            return -total(target * jnp.log(jnp.where((target == 0) & (x == 0), 1, x)), 0)
        return soft_loss(x, target)

    losses = map_rows(loss, [axis], x, target)
    if weight is None:
        return losses, None
    others = [i for i in range(x.ndim) if i != axis]
    return losses, total(
        target * broadcast_like(jnp.expand_dims(weight, others), x), axis, keepdims=True
    )


def _hard_losses(
    x: jax.Array, label: jax.Array, weight: Any, axis: int, use_softmax: bool, smoothing: float
) -> tuple[jax.Array, jax.Array | None]:
    """As `_soft_losses`, for labels that also have size 1 along the axis."""
    classes = x.shape[axis]
    # As a factor, NaN reaches the gradient too. A literal one would trip debug_nans on valid input.
    in_range = ((label >= 0) & (label < classes)).astype(x.dtype)
    validity = in_range / in_range
    label = jnp.clip(label, 0, classes - 1)
    if smoothing or not use_softmax:
        others = [i for i in range(x.ndim) if i != axis]
        one_hot = label == jnp.expand_dims(lax.iota(np.int32, classes), others)
        losses, weights = _soft_losses(x, one_hot, weight, axis, use_softmax, smoothing)
        return validity * losses, weights
    losses = validity * map_rows(lambda x, label: hard_loss(x, label[0]), [axis], x, label)
    if weight is None:
        return losses, None
    sharding = jax.typeof(label).sharding
    return losses, weight.at[label].get(out_sharding=None if sharding.mesh.empty else sharding)
