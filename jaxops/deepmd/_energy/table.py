"""The embedding nets as piecewise polynomials, with the error of each piece measured."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev

from jaxops.deepmd._model.network import Layer, Weights, apply_net

# Even, so that a node lies at the centre. With fewer, training needs more pieces and is slower.
TERMS = 12

# Differences within this many epsilons of a net's largest value are its own rounding.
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

    It is the slope that is interpolated, and then integrated, because forces depend on the slope
    and differentiating an interpolant would amplify both its error and its rounding.
    """
    nodes, to_chebyshev, integrate = _rules(edges.dtype)
    centre, radius = (edges[1:] + edges[:-1])[:, None] / 2, jnp.diff(edges)[:, None] / 2
    values, slopes, _ = _sample(layers, weights, centre + radius * nodes)
    # In two steps, because the monomials' matrix would cancel on the raw samples.
    rising = _combine(integrate, _combine(to_chebyshev, slopes)) * radius[..., None]
    coefficients = jnp.concatenate([values[:, :, len(nodes) // 2, None], rising], axis=2)
    frozen = lax.stop_gradient((weights, coefficients))
    return Table(edges, coefficients, *_errors(layers, *frozen, centre, radius))


@functools.cache
def _rules(dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Nodes, of which the middle one is 0; and matrices from slopes there to x, x², … in two."""
    nodes = chebyshev.chebpts1(TERMS - 1)
    to_chebyshev = np.linalg.inv(chebyshev.chebvander(nodes, TERMS - 2))
    integrate = np.zeros((TERMS - 1, TERMS - 1))
    for n, unit in enumerate(np.eye(TERMS - 1)):
        integrate[: n + 1, n] = chebyshev.cheb2poly(unit) / np.arange(1, n + 2)
    return tuple(array.astype(dtype) for array in (nodes, to_chebyshev, integrate))


def _combine(matrix: np.ndarray, rows: jax.Array) -> jax.Array:
    return jnp.einsum("jk,npkm->npjm", matrix, rows, precision="highest")


def _sample(
    layers: Sequence[Layer], weights: Sequence[Weights], s: jax.Array
) -> tuple[jax.Array, jax.Array, list[tuple[jax.Array, jax.Array]]]:
    """At `s` (P, n): each net's values and slopes (nets, P, n, M), then its units' inputs'."""

    def run(s: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        inputs: list[jax.Array] = []
        stacked = [{k: v if k == "w" else v[:, None] for k, v in w.items()} for w in weights]
        outputs = apply_net(layers, stacked, s.reshape(1, -1, 1), inputs.append)
        return jax.tree.map(lambda y: y.reshape(len(y), *s.shape, -1), (outputs, inputs))

    (values, inputs), (slopes, input_slopes) = jax.jvp(run, (s,), (jnp.ones_like(s),))
    return values, slopes, list(zip(inputs, input_slopes, strict=True))


def _errors(
    layers: Sequence[Layer],
    weights: Sequence[Weights],
    coefficients: jax.Array,
    centre: jax.Array,
    radius: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Compare with the nets at the ends and between the nodes, where the error peaks."""
    x, exponents = chebyshev.chebpts2(TERMS)[:, None], np.arange(TERMS)
    powers, derivatives = x**exponents, exponents * x ** np.maximum(exponents - 1, 0)
    dtype = coefficients.dtype
    values, slopes, units = _sample(layers, weights, centre + radius * x[:, 0].astype(dtype))
    got_values = _combine(powers.astype(dtype), coefficients)
    got_slopes = _combine(derivatives.astype(dtype), coefficients) / radius[..., None]

    hidden = jnp.zeros(len(centre), bool)
    for unit_input, unit_slope in units:
        step = jnp.abs(unit_slope) * radius[..., None] * float(np.diff(x[:, 0]).max())
        hidden |= ((step > _LARGEST_STEP) & (jnp.abs(unit_input) - step < _SATURATED)).any(
            (0, 2, 3)
        )

    def excess(got: jax.Array, true: jax.Array, at_least: jax.Array | float) -> jax.Array:
        error, size = (jnp.linalg.norm(y, axis=-1).max(axis=2) for y in (got - true, true))
        rounding = _ROUNDING * float(jnp.finfo(dtype).eps) * size.max(axis=1, keepdims=True)
        return jnp.where(hidden, jnp.inf, jnp.maximum(error - rounding, at_least).max(axis=0))

    slope_error = excess(got_slopes, slopes, 0.0)
    # The value's error peaks at the nodes, unsampled, but it is the integral of the slope's.
    return excess(got_values, values, slope_error * radius[:, 0] / (TERMS - 2)), slope_error
