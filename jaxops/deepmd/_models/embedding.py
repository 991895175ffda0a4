"""Summing a net of one scalar over an atom's neighbours: directly, or through a table.

The table holds the nets as piecewise polynomials. The error of each piece is measured, and carried
to the energy and the forces.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._models.network import Layer, Weights, apply_net, select_nets
from jaxops.deepmd._models.pairs import rank_in_group
from jaxops.primitives.environment.moments import piece_of, polynomial_moments
from jaxops.primitives.matmul import batched_matmul

# Even, so that a node lies at the centre. With fewer, training needs more pieces and is slower.
TERMS = 12
MAX_PIECES = 192  # Beyond that, the direct net is about as fast.

# The terms that were never computed are taken to be as large as the two that are dropped.
_TAIL = 2
# Differences within this many epsilons of a net's largest slope are its own rounding.
_ROUNDING = 16
# A unit whose input moves further than this between two samples may hide a feature there...
_LARGEST_STEP = 2.0
# ...unless it stays this far out, where every smooth activation is linear to rounding.
_SATURATED = 40.0
_Units = list[tuple[jax.Array, jax.Array]]  # Each layer's inputs to its units, and their slopes.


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
) -> tuple[jax.Array, jax.Array, _Units]:
    """At `s` (n, P): each net's values and slopes (nets, n, P, M), then its units' inputs'."""

    def run(s: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        inputs: list[jax.Array] = []
        outputs = apply_net(layers, weights, s.reshape(1, -1, 1), inputs.append)
        return jax.tree.map(lambda y: y.reshape(len(y), *s.shape, -1), (outputs, inputs))

    (values, inputs), (slopes, input_slopes) = jax.jvp(run, (s,), (jnp.ones_like(s),))
    return values, slopes, list(zip(inputs, input_slopes, strict=True))


def _slope_error(series: jax.Array, units: _Units, gap: jax.Array) -> jax.Array:
    """From the terms that are dropped. `gap` (P,) is the widest between two nodes."""
    size = jnp.sqrt((series * series).sum(axis=-1))
    rounding = _ROUNDING * float(jnp.finfo(series.dtype).eps) * size.sum(axis=1).max(axis=1)
    error = _TAIL * (size[:, -2] + size[:, -1]) - rounding[:, None]
    for unit_input, unit_slope in units:
        step = jnp.abs(unit_slope) * gap[:, None]
        hidden = (step > _LARGEST_STEP) & (jnp.abs(unit_input) - step < _SATURATED)
        error = jnp.where(hidden.any(axis=1).any(axis=-1), jnp.inf, error)
    return jnp.maximum(error, 0).max(axis=0)


class TableError(NamedTuple):
    """Estimates to first order, infinite if an input lies beyond the table."""

    force: Any  # eV/Å, on the worst atom.
    energy: Any  # eV, in the energy and in the virial of all the atoms together.
    largest_input: Any

    @classmethod
    def none(cls, dtype: Any) -> "TableError":
        return cls(*np.array([0, 0, -np.inf], dtype))

    def joined(self, other: "TableError", xp: Any = jnp) -> "TableError":
        """The error for the atoms of both."""
        largest_input = xp.maximum(self.largest_input, other.largest_input)
        return TableError(xp.maximum(self.force, other.force), self[1] + other[1], largest_input)


def sum_by_table(
    edges: jax.Array, coefficients: jax.Array, types: jax.Array, entries: jax.Array
) -> jax.Array:
    """A[b, z, c] = Σ_k entries[1 + c, b, z, k]·G(entries[0, b, z, k]), of shape (B, Z, W, M).

    G has the polynomials ``coefficients[b, types[b, z, k]]``, out of (B, T, P, TERMS, M).
    """
    (tiles, ntypes, *_, width), (_, size, slots) = coefficients.shape, types.shape
    flat = types.reshape(-1, slots), entries.reshape(len(entries), -1, slots)
    moments = polynomial_moments(edges, *flat, ntypes=ntypes, terms=TERMS)
    rows = moments.reshape(tiles, size * (len(entries) - 1), -1)
    sums = batched_matmul(rows, coefficients.reshape(tiles, -1, width))
    return sums.reshape(tiles, size, -1, width)


def sum_each_group(
    edges: jax.Array, coefficients: jax.Array, groups: jax.Array, entries: jax.Array, count: int
) -> jax.Array:
    """Like `sum_by_table` for one net (P, TERMS, M), but by group: (B, Z, W, count, M)."""
    slots, width = groups.shape[-1], coefficients.shape[-1]
    flat = groups.reshape(-1, slots), entries.reshape(len(entries), -1, slots)
    moments = polynomial_moments(edges, *flat, ntypes=count, terms=TERMS)
    table = coefficients.reshape(-1, width)
    sums = batched_matmul(moments.reshape(-1, len(table)), table)
    return sums.reshape(*groups.shape[:2], -1, count, width)


def estimate_error(
    table: Table, entries: jax.Array, r: jax.Array, steepness: jax.Array, gain: jax.Array
) -> TableError:
    """Carry each piece's error in `sum_by_table` to the results, through these very pairs.

    `steepness` (B, Z, K) is no less than the norm of the entries' derivative in a pair's vector,
    whose length is `r`. `gain` (B, Z) is the norm of the energy's gradient in the sum. Magnitudes
    are added with no credit for signs, so the estimate is usually hundreds of times the true error.
    """
    s, size = entries[0], jnp.sqrt(sum(weight * weight for weight in entries[1:]))
    piece = cpu_barrier(piece_of(table.edges, s))  # Or the lookups repeat it.
    value_error, slope_error = take(table.value_error, piece), take(table.slope_error, piece)
    pair = jnp.where(steepness > 0, steepness * (slope_error * size + value_error), 0)
    force = 2 * (gain * pair.sum(axis=-1)).max()  # An atom is a centre and a neighbour.
    energy = (gain * (r * pair + value_error * size).sum(axis=-1)).sum()
    covered = (s.min() >= table.edges[0]) & (s.max() <= table.edges[-1])
    force, energy = (jnp.where(covered & (e >= 0), e, jnp.inf) for e in (force, energy))
    return TableError(force, energy, s.max())


def embed_directly(
    layers: Sequence[Layer], weights: Sequence[Weights], nets: jax.Array, s: jax.Array, most: int
) -> jax.Array:
    """The output (..., M) of the net ``nets[...]`` at ``s[...]``. At `most` so many nets occur.

    The inputs are sorted into runs of equal length that share a net, so that the work does not
    grow with the number of nets, and which nets occur is data.
    """
    count, net = len(weights[0]["w"]), nets.ravel()
    if count == 1:
        return apply_net(layers, select_nets(weights, 0), s.reshape(-1, 1)).reshape(*s.shape, -1)
    most = min(most, count)
    length = min(256, -(-net.size // (8 * most)))  # At most an eighth of the work is padding.
    runs = (net.size + most * (length - 1)) // length
    own_runs = -(-jnp.zeros(count, np.int32).at[net].add(1) // length)
    ends = jnp.cumsum(own_runs, dtype=np.int32)
    place = take(ends - own_runs, net) * length + rank_in_group(net)
    inputs = jnp.zeros(runs * length, s.dtype).at[place].add(s.ravel(), mode="promise_in_bounds")
    net_of_run = (np.arange(runs, dtype=np.int32)[:, None] >= ends).sum(axis=1, dtype=np.int32)
    outputs = apply_net(layers, select_nets(weights, net_of_run), inputs.reshape(runs, length, 1))
    return take(outputs.reshape(runs * length, -1), place).reshape(*s.shape, -1)
