"""The cross-entropy of one row of logits. Each loss has its gradient as a second operator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import define
from jaxops._sums import broadcast_like, total
from jaxops.primitives.kernels.exponential import decay
from jaxops.primitives.kernels.rows import Rows, on_rows
from jaxops.primitives.rowwise.softmax import (
    exponentials,
    finite_shift,
    row_log_softmax,
    row_softmax,
    softmax_jvp,
)


def _is_label(x: jax.Array, label: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, x.shape, 0) == label


def _against_label(rows: Rows, x: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far the label's logit is below the largest, and the other classes' exponentials."""
    shift = finite_shift(rows, x)
    others = jnp.where(_is_label(x, label), 0, rows.exp_below(x, shift))
    return shift - rows.element(x, label), others


def _hard_loss_formula(rows: Rows, x: jax.Array, label: jax.Array) -> jax.Array:
    # The loss is small only where the gap is 0, so one sum without the label's term is enough.
    gap, others = _against_label(rows, x, label)
    return gap + jnp.log1p(jnp.maximum(rows.sum(others) - decay(gap).complement, 0))


def _hard_gradient_formula(rows: Rows, x: jax.Array, label: jax.Array) -> jax.Array:
    """softmax(x) less the one-hot label, with no cancellation where both are near 1."""
    gap, others = _against_label(rows, x, label)
    rest, own = rows.once(rows.sum(others)), decay(gap).value
    inverse = 1 / jnp.maximum(rest + own, 1)
    at_label = rows.once(jnp.where(own == 0, -1, -rest * inverse))
    return jnp.where(_is_label(x, label), at_label, others * rows.once(inverse))


def _unless_unused(logs: jax.Array, target: jax.Array) -> jax.Array:
    """Log-probabilities, with 0 for a masked class whose target is 0."""
    return jnp.where((target == 0) & (logs == -jnp.inf), 0, logs)


def _soft_loss_formula(rows: Rows, x: jax.Array, target: jax.Array) -> jax.Array:
    row = exponentials(rows, x)
    excess = rows.once(jnp.log1p(row.rest))
    return -total(target * _unless_unused((x - row.shift) - excess, target), 0)


def _soft_gradient_formula(rows: Rows, x: jax.Array, target: jax.Array) -> jax.Array:
    """softmax(x)·Σ target - target. At a lone largest logit, its own target is left out of both."""
    row = exponentials(rows, x)
    mass = rows.sum(target)
    # This is t - t·floor(e), but XLA would share that floor with the row's sums, through memory.
    others = rows.sum(target, row.terms, of=lambda t, e: t + t * jnp.ceil(-e))
    is_lone = row.terms > jnp.where(row.total < 1.5, 0.5, 1)
    predicted = jnp.where(is_lone, others / row.total, row.terms * (mass / row.total))
    return predicted - jnp.where(is_lone, target * (row.rest / row.total), target)


def _soft_gradient_in_logits(dx: jax.Array, _: Any, x: jax.Array, target: jax.Array) -> jax.Array:
    return broadcast_like(total(target, 0), x) * softmax_jvp(dx, row_softmax(x), x)


def _soft_gradient_in_target(dt: jax.Array, _: Any, x: jax.Array, target: jax.Array) -> jax.Array:
    # The result sums to 0, so taking its sum out again recovers what cancelled beside a y near 1.
    y = row_softmax(x)
    rough = y * broadcast_like(total(dt, 0), y) - dt
    return rough - y * broadcast_like(total(rough, 0), y)


def _per_row(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


_hard_gradient = define.structured(
    "cross_entropy_gradient",
    on_rows(_hard_gradient_formula),
    infer=lambda x, label: x,
    jvp=(lambda dx, _, x, label: softmax_jvp(dx, row_softmax(x), x), None),
)
hard_loss = define.structured(
    "cross_entropy",
    on_rows(_hard_loss_formula),
    infer=lambda x, label: _per_row(x),
    jvp=(lambda dx, _, x, label: total(_hard_gradient(x, label) * dx, 0), None),
)
_soft_gradient = define.structured(
    "soft_cross_entropy_gradient",
    on_rows(_soft_gradient_formula),
    infer=lambda x, target: x,
    jvp=(
        _soft_gradient_in_logits,
        _soft_gradient_in_target,
    ),
)
soft_loss = define.structured(
    "soft_cross_entropy",
    on_rows(_soft_loss_formula),
    infer=lambda x, target: _per_row(x),
    jvp=(
        lambda dx, _, x, target: total(_soft_gradient(x, target) * dx, 0),
        lambda dt, _, x, target: -total(dt * _unless_unused(row_log_softmax(x), target), 0),
    ),
)
