"""Series through any function that JAX can differentiate, at a cost exponential in the order."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._differential.algebra import Algebra, Block, Monomial
from jaxops._differential.equations import (
    ArraysFunction,
    is_inexact,
    of_operands,
    push_forward,
    varying,
)
from jaxops._differential.series import Channels, Series, derived, order_of, value_of


def by_nested_jvp(
    algebra: Algebra, function: ArraysFunction, operands: Sequence[Any], has_only_vjp: bool = False
) -> list[Any]:
    """Differentiate along polynomials that have the operands' channels, monomial by monomial."""
    values, moving = function(*map(value_of, operands)), varying(operands)
    floating = [i for i, y in enumerate(values) if is_inexact(jax.typeof(y))]
    restricted = of_operands(function, operands, moving)

    def nested(*inputs: list[jax.Array]) -> list[jax.Array]:
        if len(inputs) == 1:
            results = restricted(*inputs[0])
            return [results[i] for i in floating]
        half = len(inputs) // 2
        return push_forward(nested, inputs[:half], inputs[half:], has_only_vjp)

    channels: dict[int, Channels] = {i: {} for i in floating}
    for block in algebra.blocks(order_of(operands)):
        polynomials = algebra.polynomials[block]
        entries = [(row, *term) for row, p in enumerate(polynomials) for term in p.items()]
        rows, monomials, weights = zip(*entries, strict=True)
        # One input for each subset of a monomial's derivatives.
        inputs = [
            [_derivatives(algebra, operands[i], monomials, subset) for i in moving]
            for subset in itertools.product((False, True), repeat=block.degree)
            if any(subset)
        ]
        point = [value_of(operands[i]) for i in moving]
        results = jax.vmap(lambda *inputs, point=point: nested(point, *inputs))(*inputs)
        for i, y in zip(floating, results, strict=True):
            channels[i][block] = _combined(y, block, rows, weights)
    return [derived(y, channels.get(i, {}), operands) for i, y in enumerate(values)]


def _derivatives(
    algebra: Algebra, x: Series, monomials: Sequence[Monomial], subset: Sequence[bool]
) -> jax.Array:
    """A derivative of x's polynomial for each monomial. Only those by a pivot are not zero."""
    rows, start = [jnp.zeros_like(value_of(x))[None]], {}
    for block, array in x.channels.items():
        if block.degree == sum(subset):
            start[block] = sum(map(len, rows))
            rows.append(array if block.stacked else array[None])
    places = (algebra.pivots.get(tuple(itertools.compress(m, subset))) for m in monomials)
    indices = [start[place[0]] + place[1] if place and place[0] in start else 0 for place in places]
    return jnp.concatenate(rows)[np.array(indices)]


def _combined(y: jax.Array, block: Block, rows: Sequence[int], weights: Sequence[Any]) -> jax.Array:
    column = np.expand_dims(np.array(weights, float), tuple(range(1, y.ndim))).astype(y.dtype)
    if not block.stacked:
        return (column * y).sum(axis=0)
    return jax.ops.segment_sum(column * y, np.array(rows), block.size, indices_are_sorted=True)
