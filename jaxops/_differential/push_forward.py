"""Tangents of a function, even of a ``custom_vjp``, which JAX refuses: its rule is transposed.

Any cotangent serves to transpose a linear rule. One that clips is linear for small cotangents, and
gives the function's true derivative there. Zero would not do, as clipping by the norm is NaN at it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._differential.series import total
from jaxops._sums import fenced

# Below any usual threshold for clipping, and far above the terms that guard a division.
_SMALL = 2.0**-14
# Loose, as the rule may be an iterative solver.
_TOLERANCE = 0.05


def push_forward(
    function: Callable[..., Any], point: Sequence[Any], direction: Sequence[Any], has_only_vjp: bool
) -> Any:
    if not has_only_vjp:
        return jax.jvp(function, point, direction)[1]
    results, pull_back = jax.vjp(function, *point)
    return jax.vjp(pull_back, jax.tree.map(_small, results))[1](tuple(direction))[0]


def is_no_derivative(function: Callable[..., Any], point: Sequence[Any]) -> jax.Array | None:
    """Whether a backward rule is not linear even for small cotangents; None if it plainly is."""

    def transposed(*point: Any) -> Any:
        results, pull_back = jax.vjp(function, *point)
        return jax.linear_transpose(pull_back, results)(point)

    try:
        jax.eval_shape(transposed, *point)
    except Exception:  # JAX has no error of its own for a function that it cannot transpose.
        pass
    else:
        return None
    results, pull_back = jax.vjp(function, *lax.stop_gradient(point))
    small = jax.tree.map(_small, results)
    pulled, transpose = jax.vjp(pull_back, small)
    # A linear rule A has ⟨Ac, v⟩ = ⟨c, Aᵀv⟩, and is not zero at c unless it is at its multiples.
    probe = jax.tree.map(lambda y: jnp.sign(y).conj(), pulled)
    (pushed,) = transpose(probe)
    left, right = paired(pulled, probe), paired(small, pushed)
    size = left + paired(small, jax.tree.map(jnp.abs, pushed))  # Both sides may be only rounding.
    at_one = pull_back(jax.tree.map(jnp.ones_like, results))
    is_lost = (left == 0) & (paired(at_one, jax.tree.map(jnp.conj, at_one)) > 0)
    return is_lost | (jnp.abs(left - right) > _TOLERANCE * size)


def paired(cotangents: Any, tangents: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(cotangents), jax.tree.leaves(tangents), strict=True)
    return total([jnp.sum(fenced(a * b)).real for a, b in pairs])


def _small(y: jax.Array) -> jax.Array:
    return jnp.full_like(y, max(_SMALL, float(jnp.finfo(y.dtype).eps)))
