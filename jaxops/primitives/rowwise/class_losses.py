"""The cross-entropy of one row of logits. Each loss has its gradient as a second operator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.kernels.rows import once_per_row, row_element, row_max, row_sum
from jaxops.primitives.rowwise.softmax import (
    exponentials,
    finite_shift,
    row_log_softmax,
    row_softmax,
    softmax_jvp,
)


def _is_label(x: jax.Array, label: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, x.shape, 0) == label


def _against_label(x: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far the label's logit is below the largest, and the other classes' exponentials."""
    shift = finite_shift(row_max(x))
    return shift - row_element(x, label), jnp.where(_is_label(x, label), 0, decay(shift - x).value)


def _hard_loss_formula(x: jax.Array, label: jax.Array) -> jax.Array:
    # The loss is small only where the gap is 0, so one sum without the label's term is enough.
    gap, others = _against_label(x, label)
    return gap + jnp.log1p(jnp.maximum(row_sum(others) - decay(gap).complement, 0))


def _hard_gradient_formula(x: jax.Array, label: jax.Array) -> jax.Array:
    """softmax(x) less the one-hot label, with no cancellation where both are near 1."""
    gap, others = _against_label(x, label)
    rest, own = once_per_row(row_sum(others)), decay(gap).value
    inverse = 1 / jnp.maximum(rest + own, 1)
    at_label = once_per_row(jnp.where(own == 0, -1, -rest * inverse))
    return jnp.where(_is_label(x, label), at_label, others * once_per_row(inverse))


def _unless_unused(logs: jax.Array, target: jax.Array) -> jax.Array:
    """Log-probabilities, with 0 for a masked class whose target is 0."""
    return jnp.where((target == 0) & (logs == -jnp.inf), 0, logs)


def _soft_loss_formula(x: jax.Array, target: jax.Array) -> jax.Array:
    row = exponentials(x)
    excess = once_per_row(jnp.log1p(row.rest))
    return -jnp.sum(target * _unless_unused((x - row.shift) - excess, target), 0)


def _soft_gradient_formula(x: jax.Array, target: jax.Array) -> jax.Array:
    """softmax(x)·Σ target - target. At a lone largest logit, its own target is left out of both."""
    row = exponentials(x)
    mass = row_sum(target)
    # This is t - t·floor(e), but XLA would share that floor with the row's sums, through memory.
    others = row_sum(target, row.terms, of=lambda t, e: t + t * jnp.ceil(-e))
    is_lone = row.terms > jnp.where(row.total < 1.5, 0.5, 1)
    predicted = jnp.where(is_lone, others / row.total, row.terms * (mass / row.total))
    return predicted - jnp.where(is_lone, target * (row.rest / row.total), target)


def _soft_gradient_in_target(dt: jax.Array, _: Any, x: jax.Array, target: jax.Array) -> jax.Array:
    # The result sums to 0, so taking its sum out again recovers what cancelled beside a y near 1.
    y = row_softmax(x)
    rough = y * jnp.sum(dt, 0) - dt
    return rough - y * jnp.sum(rough, 0)


def _per_row(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


_hard_gradient = define.structured(
    "cross_entropy_gradient",
    _hard_gradient_formula,
    infer=lambda x, label: x,
    jvp=(lambda dx, _, x, label: softmax_jvp(dx, row_softmax(x), x), None),
)
hard_loss = define.structured(
    "cross_entropy",
    _hard_loss_formula,
    infer=lambda x, label: _per_row(x),
    jvp=(lambda dx, _, x, label: jnp.sum(_hard_gradient(x, label) * dx, 0), None),
)
_soft_gradient = define.structured(
    "soft_cross_entropy_gradient",
    _soft_gradient_formula,
    infer=lambda x, target: x,
    jvp=(
        lambda dx, _, x, target: jnp.sum(target, 0) * softmax_jvp(dx, row_softmax(x), x),
        _soft_gradient_in_target,
    ),
)
soft_loss = define.structured(
    "soft_cross_entropy",
    _soft_loss_formula,
    infer=lambda x, target: _per_row(x),
    jvp=(
        lambda dx, _, x, target: jnp.sum(_soft_gradient(x, target) * dx, 0),
        lambda dt, _, x, target: -jnp.sum(dt * _unless_unused(row_log_softmax(x), target), 0),
    ),
)
