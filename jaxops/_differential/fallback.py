"""Series through any function that JAX can differentiate, at a cost exponential in the order."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives
from jax.flatten_util import ravel_pytree

from jaxops._differential.algebra import Algebra, Block, Monomial
from jaxops._differential.jaxprs import (
    ArraysFunction,
    as_function,
    is_inexact,
    of_operands,
    varying,
    within,
)
from jaxops._differential.push_forward import paired, push_forward
from jaxops._differential.series import Channels, Series, derived, order_of, value_of, zeros
from jaxops._sums import fenced

# mixed(function, inputs) differentiates a function of arrays once in each of n parameters on which
# those depend. It gets the 2ⁿ derivatives of the arrays by each subset of the parameters.
Inputs = Sequence[Sequence[jax.Array]]
Mixed = Callable[[ArraysFunction, Inputs], list[jax.Array]]


def by_nested_jvp(
    algebra: Algebra, function: ArraysFunction, operands: Sequence[Any], has_only_vjp: bool = False
) -> list[Any]:
    def mixed(function: ArraysFunction, inputs: Inputs) -> list[jax.Array]:
        if not (half := len(inputs) // 2):
            return function(*inputs[0])
        lower, point, direction = lambda *xs: mixed(function, xs), inputs[:half], inputs[half:]
        return push_forward(lower, point, direction, has_only_vjp)

    return _by_monomials(algebra, function, operands, mixed)


def by_nested_grad(
    algebra: Algebra, function: ArraysFunction, operands: Sequence[Any]
) -> list[Any]:
    """By reverse mode alone, which takes a pass for each element of the results."""
    return _by_monomials(algebra, function, operands, _mixed_in_reverse)


def is_adjoint_solver(equation: JaxprEqn, operands: Sequence[Any]) -> bool:
    """Whether a ``custom_vjp`` loops, and its rule calls one that loops too, as with ``odeint``.

    Each reverse pass makes such a program several times as long, and a JVP takes two of them.
    """
    if not _is_solver(equation):
        return False
    function = of_operands(as_function(equation), operands, varying(operands))

    def pulled_back(*point: Any) -> Any:
        results, pull_back = jax.vjp(lambda *xs: _floats(function(*xs)), *point)
        return jax.make_jaxpr(pull_back)(results)

    rules = []
    point = [value_of(operands[i]) for i in varying(operands)]
    jax.eval_shape(lambda: rules.append(pulled_back(*point)))
    return any(_is_solver(inner) for outer in rules[0].eqns for inner in within(outer))


def _is_solver(equation: JaxprEqn) -> bool:
    loops = primitives.while_p, primitives.scan_p
    is_custom = equation.primitive is primitives.custom_vjp_call_p
    return is_custom and any(inner.primitive in loops for inner in within(equation))


def _floats(arrays: Sequence[Any]) -> list[Any]:
    return [y for y in arrays if is_inexact(jax.typeof(y))]


def _mixed_in_reverse(function: ArraysFunction, inputs: Inputs) -> list[jax.Array]:
    def parts(*point: jax.Array) -> list[Any]:
        return [(y.real, y.imag) if jnp.iscomplexobj(y) else y for y in function(*point)]

    def mixed(weights: Any, *inputs: Sequence[jax.Array]) -> jax.Array:
        if not (half := len(inputs) // 2):
            return paired(weights, parts(*inputs[0]))
        return paired(jax.grad(lambda xs: mixed(weights, *xs))(inputs[:half]), inputs[half:])

    flat, unravel = ravel_pytree(parts(*inputs[0]))
    elements = jax.vmap(lambda row: mixed(unravel(row), *inputs))(jnp.diag(jnp.ones_like(flat)))
    results = unravel(elements.astype(flat.dtype))
    return [lax.complex(*y) if isinstance(y, tuple) else y for y in results]


def _by_monomials(
    algebra: Algebra, function: ArraysFunction, operands: Sequence[Any], mixed: Mixed
) -> list[Any]:
    """Differentiate along polynomials that have the operands' channels, monomial by monomial."""
    values, moving = function(*map(value_of, operands)), varying(operands)
    floating = [i for i, y in enumerate(values) if is_inexact(jax.typeof(y))]
    restricted = of_operands(function, operands, moving)
    point = [value_of(operands[i]) for i in moving]

    def nested(*inputs: list[jax.Array]) -> list[jax.Array]:
        return mixed(lambda *xs: _floats(restricted(*xs)), (point, *inputs))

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
        for i, y in zip(floating, jax.vmap(nested)(*inputs), strict=True):
            channels[i][block] = _combined(y, block, rows, weights)
    return [derived(y, channels.get(i, {}), operands) for i, y in enumerate(values)]


def _derivatives(
    algebra: Algebra, x: Series, monomials: Sequence[Monomial], subset: Sequence[bool]
) -> jax.Array:
    """A derivative of x's polynomial for each monomial. Only those by a pivot are not zero."""
    rows, start = [zeros(value_of(x))[None]], {}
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
        return fenced(column * y).sum(axis=0)
    return jax.ops.segment_sum(column * y, np.array(rows), block.size, indices_are_sorted=True)
