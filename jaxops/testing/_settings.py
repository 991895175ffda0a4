"""Checks under JAX's debugging and strictness settings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.testing._compare import require, step
from jaxops.testing._subject import Subject, floats, widen


def disable_jit(s: Subject) -> None:
    expected = s.truth.value
    with step("an eager call"), jax.disable_jit():
        s.expect(s.call(*map(jnp.asarray, s.leaves)), expected)
    if s.kind == "elementwise":
        numbers = [x[0].item() for x in s.leaves]
        with step("Python scalars"):
            wanted = [y.weak_type for y in jax.eval_shape(s.call, *numbers)]
            with jax.disable_jit():
                got = [jax.typeof(y).weak_type for y in s.call(*numbers)]
            require(got == wanted, f"got weak_type {got}, but {wanted} under jit")


def debug_nans(s: Subject) -> None:
    """With jit off as well, so that a NaN which is computed and then discarded shows."""
    if not any(np.isnan(widen(x)).any() for x in floats([*s.leaves, *s.truth.value])):
        with step("an eager call"), jax.debug_nans(True), jax.disable_jit():
            s.call(*map(jnp.asarray, s.leaves))


def strict_promotion(s: Subject) -> None:
    with (
        step("strict dtype and rank promotion"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        jax.jit(s.first_order()).lower(*s.leaves)


def enable_checks(s: Subject) -> None:
    def both_modes(*leaves: Any) -> Any:
        forward = jax.jvp(s.of_floats(leaves), (floats(leaves),), (s.direction,))
        return forward, s.first_order()(*leaves)

    with step("tracing and lowering the derivatives"), jax.enable_checks(True):
        jax.jit(both_modes).lower(*s.leaves)


def checking_leaks(s: Subject) -> None:
    with step("tracing the gradient"), jax.checking_leaks():
        jax.eval_shape(s.first_order(), *s.leaves)
