"""One pass through f: seeds the channels of x, and reads derivatives from those of the result."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._differential.algebra import (
    MOST_SEPARATE,
    VALUE,
    Algebra,
    Block,
    Monomial,
    Polynomial,
    algebra_for,
    passengers,
)
from jaxops._differential.field import Derivative, Directions
from jaxops._differential.interpreter import evaluate_written
from jaxops._differential.jaxprs import is_inexact, within
from jaxops._differential.series import (
    Channels,
    Series,
    channels_of,
    scaled,
    total,
    value_of,
    zeros,
)
from jaxops._differential.variables import Variables
from jaxops._sums import fenced

Pivots = Mapping[Monomial, tuple[Block, int]]
_FIRST = algebra_for([Polynomial({(0,): Fraction(1)})])


class Results(NamedTuple):
    derivatives: list[jax.Array]
    values: list[Any]  # Of all that f returns.


def differentiate(
    f: Any, x: Variables, wanted: Sequence[Derivative], directions: Sequence[Directions]
) -> Results:
    """Derivatives of the results of a closed jaxpr, which takes the leaves of x."""
    gradients = [d for d in wanted if _may_go_in_reverse(f, x, d)]
    operators = [p for d in wanted if not _is_among(d, gradients) for p in d.polynomials.flat]
    slopes = {m for d in gradients for p in d.polynomials.flat for m in p}
    in_reverse = {}
    # They are free where the pass has their channels anyway.
    if slopes and len(slopes - algebra_for(operators).pivots.keys()) > MOST_SEPARATE:
        # JAX cannot transpose a while_loop, for one, which may be hidden in a custom rule.
        with contextlib.suppress(ValueError, NotImplementedError):
            in_reverse = {leaf: _gradient(f, x, leaf) for leaf in {d.leaf for d in gradients}}
    if not in_reverse:
        gradients, operators = [], [p for d in wanted for p in d.polynomials.flat]
    riding = passengers(operators)
    riding = riding if riding and _is_safe(riding, operators, f) else {}

    def without_passengers(p: Polynomial) -> Polynomial:
        return sum((riding[pivot] * -p[pivot] for pivot in riding.keys() & p.keys()), p)

    algebra = algebra_for(map(without_passengers, operators))
    outputs = push(f, algebra, x.leaves, _seeds(algebra, riding, x, directions))

    def read(d: Derivative) -> jax.Array:
        forward = algebra.pivots, outputs[d.leaf]
        pivots, y = in_reverse[d.leaf] if _is_among(d, gradients) else forward
        tensor = _read_all(pivots, list(map(without_passengers, d.polynomials.flat)), y)
        shape = jnp.shape(value_of(y)) + d.polynomials.shape
        return d.finish(tensor if tensor.shape == shape else tensor.reshape(shape))

    return Results(list(map(read, wanted)), list(map(value_of, outputs)))


def push(f: Any, algebra: Algebra, point: Sequence[Any], seeds: Sequence[Channels]) -> list[Any]:
    # vmap leaves NumPy's points as they are, which JAX cannot stage as a custom_jvp's operands.
    inputs = [
        Series(jnp.copy(x), seed, algebra.order) if seed else x
        for x, seed in zip(point, seeds, strict=True)
    ]
    return evaluate_written(algebra, f, inputs)


def read_one(pivots: Pivots, polynomial: Polynomial, y: Any) -> jax.Array:
    """An operator's result. In the basis, its coefficients are those of the pivots."""
    value = jnp.asarray(value_of(y))
    blocks, parts = {VALUE: value, **channels_of(y)}, []
    for monomial, coefficient in polynomial.items():
        block, row = pivots.get(monomial, (None, 0))
        if block in blocks:
            array = blocks[block]
            parts.append(scaled(float(coefficient), array[row] if block.stacked else array))
    return total(parts) if parts else jnp.zeros_like(value)


def _read_all(pivots: Pivots, polynomials: Sequence[Polynomial], y: Any) -> jax.Array:
    """Their results, along a last axis unless there is just one."""
    if 0 < len(polynomials) <= MOST_SEPARATE:
        arrays = [read_one(pivots, polynomial, y) for polynomial in polynomials]
        return jnp.stack(arrays, axis=-1) if len(arrays) > 1 else arrays[0]
    value, parts = jnp.asarray(value_of(y)), []
    for block, array in {VALUE: value, **channels_of(y)}.items():
        rows = [
            {pivots[m][1]: c for m, c in p.items() if m in pivots and pivots[m][0] == block}
            for p in polynomials
        ]
        if any(rows):
            parts.append(_combined(array if block.stacked else array[None], rows))
    stacked = total(parts) if parts else jax.lax.broadcast(zeros(value), (len(polynomials),))
    return jnp.moveaxis(stacked, 0, -1)


def _combined(table: jax.Array, rows: Sequence[Mapping[int, Fraction]]) -> jax.Array:
    """For each mapping from the table's rows to factors, that sum of rows."""
    if len(rows) == len(table) and all(row == {i: 1} for i, row in enumerate(rows)):
        return table
    width = max(map(len, rows))
    padded = np.array([[*row.items(), *[(0, 0)] * (width - len(row))] for row in rows], float)
    weights = np.expand_dims(padded[..., 1], tuple(range(2, table.ndim + 1))).astype(table.dtype)
    # Padding has the weight 0, which must not turn an infinite channel into NaN.
    parts = weights * jnp.where(weights == 0, 0, table[padded[..., 0].astype(np.int32)])
    return fenced(parts).sum(axis=1)


def _is_safe(riding: Mapping[Monomial, Polynomial], operators: list[Polynomial], f: Any) -> bool:
    """Not if a factor uses up the floats' range, as in ∂t - 1e-30·∂x², or if a result would have
    to subtract a first derivative that rides in its channels, which cancels digits."""
    for p in operators:
        shares = (
            (m, c * p[own]) for own in riding.keys() & p.keys() for m, c in riding[own].items()
        )
        sizes = Polynomial.sum_of((m, abs(c)) for m, c in shares)
        if any(size / 2 > abs(p.get(m, Fraction(0))) for m, size in sizes.items()):
            return False
    avals: list[Any] = [
        v.aval for outer in f.eqns for inner in within(outer) for v in inner.outvars
    ]
    dtypes = {aval.dtype for aval in [*f.in_avals, *avals] if is_inexact(aval)}
    limit = min(float(jnp.finfo(dtype).max) ** 0.25 for dtype in dtypes)
    return all(1 / limit < abs(c) < limit for tail in riding.values() for c in tail.values())


def _seeds(
    algebra: Algebra,
    riding: Mapping[Monomial, Polynomial],
    x: Variables,
    directions: Sequence[Directions],
) -> list[Channels]:
    """The channels of x itself, which are the coefficients of the first derivatives in each."""
    slopes = {b: algebra.polynomials[b] for b in algebra.blocks(1)}
    for pivot, polynomial in riding.items():
        block, row = algebra.pivots[pivot]
        slopes.setdefault(block, [Polynomial()] * block.size)[row] = polynomial
    seeds: list[Channels] = [{} for _ in x.leaves]
    for seed, leaf, ends in zip(seeds, x.leaves, itertools.pairwise(x.starts), strict=True):
        elements, shape = range(*ends), leaf.shape[x.batch_ndim :]
        for block, polynomials in slopes.items():
            parts = []
            if any(rows := _within(elements, polynomials)):
                # Scattered, since a constant of d × d elements would bloat the program.
                entries = [(i, j, float(c)) for i, row in enumerate(rows) for j, c in row.items()]
                i, j, values = map(np.array, zip(*entries, strict=True))
                matrix = jnp.zeros((block.size, len(elements)), leaf.dtype)
                parts.append(matrix.at[i, j].set(values.astype(leaf.dtype)))
            for own in directions:
                rows = _within(own.columns, polynomials)
                if any(rows) and (columns := _columns(own, elements, leaf.dtype)) is not None:
                    parts.append(_combined(columns, rows))
            if parts:
                batches = [part.shape[1:-1] or (1,) * x.batch_ndim for part in parts]
                first = (block.size,) * block.stacked
                parts = [y.reshape(first + b + shape) for y, b in zip(parts, batches, strict=True)]
                seed[block] = total([zeros(leaf, block), *parts])  # With the sharding of x.
    return seeds


def _within(variables: range, polynomials: Sequence[Polynomial]) -> list[dict[int, Fraction]]:
    return [
        {v - variables.start: c for (v,), c in p.items() if v in variables} for p in polynomials
    ]


def _columns(directions: Directions, elements: range, dtype: Any) -> jax.Array | None:
    """The directions (columns, ..., elements) of one leaf of x, if they move it."""
    matrix = jnp.moveaxis(directions.matrix, -1, 0).astype(dtype)
    places = directions.elements - elements.start
    if np.array_equal(places, np.arange(len(elements))):
        return matrix
    (own,) = np.nonzero((places >= 0) & (places < len(elements)))
    empty = jnp.zeros((*matrix.shape[:-1], len(elements)), dtype)
    return empty.at[..., places[own]].add(matrix[..., own]) if len(own) else None


def _is_among(derivative: Derivative, others: Sequence[Derivative]) -> bool:
    return any(derivative is other for other in others)


def _may_go_in_reverse(f: Any, x: Variables, derivative: Derivative) -> bool:
    """Whether it is a long gradient of a real scalar, for which one reverse pass is enough."""
    y, polynomials = f.out_avals[derivative.leaf], derivative.polynomials
    is_gradient = all(len(m) == 1 and m[0] < x.size for p in polynomials.flat for m in p)
    if not (is_gradient and polynomials.size > MOST_SEPARATE and not f.effects):
        return False
    batch, point = y.shape[: x.batch_ndim], y.shape[x.batch_ndim :]
    return (
        jnp.issubdtype(y.dtype, jnp.floating)
        and set(point) <= {1}
        and all(leaf.shape[: x.batch_ndim] == batch for leaf in x.leaves)
    )


def _gradient(f: Any, x: Variables, leaf: int) -> tuple[Pivots, Series]:
    """The transpose of a pass along one direction, which has the same rules as any other."""
    (slope,) = _FIRST.blocks(1)

    def along(direction: list[jax.Array]) -> jax.Array:
        y = push(f, _FIRST, x.leaves, [{slope: part} for part in direction])[leaf]
        return read_one(_FIRST.pivots, _FIRST.polynomials[slope][0], y)

    pull_back: Callable[..., Any]
    like, pull_back = jax.vjp(along, list(map(zeros, x.leaves)))
    (parts,) = pull_back(jnp.ones_like(like))
    sizes, batch = np.diff(x.starts), like.shape[: x.batch_ndim]
    rows = jnp.concatenate([y.reshape(*batch, n) for y, n in zip(parts, sizes, strict=True)], -1)
    rows = jnp.moveaxis(rows, -1, 0).reshape(x.size, *like.shape).astype(like.dtype)
    block = Block(1, 0, x.size)
    return {(v,): (block, v) for v in range(x.size)}, Series(like, {block: rows}, 1)
