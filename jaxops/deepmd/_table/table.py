"""The embedding nets as piecewise polynomials, with the error of each piece measured."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev

from jaxops._device import cpu_barrier
from jaxops.deepmd._models.network import Layer, Weights, apply_net
from jaxops.primitives.matmul import batched_matmul

# Even, so that a node lies at the centre. With fewer, training needs more pieces and is slower.
TERMS = 12

# The terms that were never computed are taken to be as large as the two that are dropped.
_TAIL = 2
# Differences within this many epsilons of a net's largest slope are its own rounding.
_ROUNDING = 16
# A unit whose input moves further than this between two samples may hide a feature there...
_LARGEST_STEP = 2.0
# ...unless it stays this far out, where every smooth activation is linear to rounding.
_SATURATED = 40.0


class Table(NamedTuple):
    """Errors are 2-norms over the net's outputs, and the largest over all nets."""

    edges: jax.Array  # (P + 1,)
    coefficients: jax.Array  # (nets, P, TERMS, M)
    value_error: jax.Array  # (P,)
    slope_error: jax.Array  # (P,)


def make_table(layers: Sequence[Layer], weights: Sequence[Weights], edges: jax.Array) -> Table:
    """Expand the stacked nets between `edges`, differentiably in `weights`.

    It is the slope that is expanded, and then integrated, because forces depend on the slope and
    differentiating an interpolant would amplify both its error and its rounding. The Chebyshev
    series has two terms more than the table keeps, and these measure its error.
    """
    nodes, to_chebyshev, integrate = _rules(edges.dtype)
    centre, radius = (edges[1:] + edges[:-1]) / 2, jnp.diff(edges) / 2
    values, slopes, units = _sample(layers, weights, centre + radius * nodes[:, None])
    # In two steps, because the monomials' matrix would cancel on the raw samples.
    series = _combine(to_chebyshev, slopes)
    rising = _combine(integrate, series) * radius[:, None]
    coefficients = jnp.concatenate([values[:, len(nodes) // 2, None], rising], axis=1)
    frozen = lax.stop_gradient((series, units))
    slope_error = _slope_error(*frozen, radius * np.diff(nodes).max())
    # The value's error is the integral of the slope's, which oscillates.
    errors = cpu_barrier((slope_error * radius * (2 / TERMS), slope_error))
    return Table(edges, cpu_barrier(coefficients).swapaxes(1, 2), *errors)


@functools.cache
def _rules(dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """The nodes, and matrices from slopes there to a Chebyshev series and on to its integral."""
    nodes = np.sin(np.pi * np.arange(-TERMS // 2, TERMS // 2 + 1) / TERMS)
    to_chebyshev = np.linalg.inv(chebyshev.chebvander(nodes, TERMS))
    integrate = np.zeros((TERMS - 1, TERMS + 1))
    for n, unit in enumerate(np.eye(TERMS - 1)):
        integrate[: n + 1, n] = chebyshev.cheb2poly(unit) / np.arange(1, n + 2)
    return tuple(array.astype(dtype) for array in (nodes, to_chebyshev, integrate))


def _combine(matrix: np.ndarray, samples: jax.Array) -> jax.Array:
    """Apply a matrix along the second axis of (nets, n, P, M)."""
    nets, _, *rest = samples.shape
    matrices = np.broadcast_to(matrix, (nets, *matrix.shape))
    product = batched_matmul(matrices, samples.reshape(*samples.shape[:2], -1))
    return product.reshape(nets, -1, *rest)


def _sample(
    layers: Sequence[Layer], weights: Sequence[Weights], s: jax.Array
) -> tuple[jax.Array, jax.Array, list[tuple[jax.Array, jax.Array]]]:
    """At `s` (n, P): each net's values and slopes (nets, n, P, M), then its units' inputs'."""

    def run(s: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        inputs: list[jax.Array] = []
        outputs = apply_net(layers, weights, s.reshape(1, -1, 1), inputs.append)
        return jax.tree.map(lambda y: y.reshape(len(y), *s.shape, -1), (outputs, inputs))

    (values, inputs), (slopes, input_slopes) = jax.jvp(run, (s,), (jnp.ones_like(s),))
    return values, slopes, list(zip(inputs, input_slopes, strict=True))


def _slope_error(
    series: jax.Array, units: list[tuple[jax.Array, jax.Array]], gap: jax.Array
) -> jax.Array:
    """From the terms that are dropped. `gap` (P,) is the widest between two nodes."""
    size = jnp.sqrt((series * series).sum(axis=-1))
    rounding = _ROUNDING * float(jnp.finfo(series.dtype).eps) * size.sum(axis=1).max(axis=1)
    error = _TAIL * (size[:, -2] + size[:, -1]) - rounding[:, None]
    for unit_input, unit_slope in units:
        step = jnp.abs(unit_slope) * gap[:, None]
        hidden = (step > _LARGEST_STEP) & (jnp.abs(unit_input) - step < _SATURATED)
        error = jnp.where(hidden.any(axis=1).any(axis=-1), jnp.inf, error)
    return jnp.maximum(error, 0).max(axis=0)
