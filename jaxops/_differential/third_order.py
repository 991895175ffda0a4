"""A scalar function's second and third derivatives along many directions.

By Wigner's 2n + 1 theorem the third needs only first-order changes: those of each nonlinear step's
operands x, and of its results' cotangents g. With y the step's function, it is the sum of

    g·y‴(xᵢ, xⱼ, xₖ) + gᵢ·y″(xⱼ, xₖ) + gⱼ·y″(xₖ, xᵢ) + gₖ·y″(xᵢ, xⱼ).

So n directions pass through a net's matrices n times, where nested derivatives take n².
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxops._differential.jaxprs import (
    ArraysFunction,
    as_function,
    inlined,
    is_inexact,
    live_equations,
    of_operands,
    walk,
)
from jaxops._differential.rules import is_linear

_einsum = functools.partial(jnp.einsum, precision="highest")


class Expansion(NamedTuple):
    gradient: jax.Array
    changes: jax.Array  # The gradient's, along each direction.
    third: Callable[[jax.Array], jax.Array]
    """From n weights on the directions, the (n, n) Hessian's change along their sum."""


def expand_nested(f: Callable, x: jax.Array, directions: jax.Array, together: int) -> Expansion:
    """For an f whose steps have many more values than n, with so many directions `together`."""

    def changes(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient, along = jax.linearize(jax.grad(f), x)
        return gradient, jax.lax.map(along, directions, batch_size=together)

    def third(weights: jax.Array) -> jax.Array:
        return _products(jax.jvp(changes, (x,), (_mixed(weights, directions),))[1][1], directions)

    return Expansion(*changes(x), third)


def expand(f: Callable, x: jax.Array, directions: jax.Array) -> Expansion:
    program = inlined(jax.make_jaxpr(f)(x))
    steps = list(_nonlinear_steps(program.jaxpr))
    numbers = {id(equation): number for number, (equation, _) in enumerate(steps)}

    def tapped(x: jax.Array, shifts: list[list[Any]]) -> tuple[jax.Array, list[list[Any]]]:
        """f with `shifts` added to the steps' results, and the steps' operands."""
        seen = []

        def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            results = as_function(equation)(*operands)
            if id(equation) not in numbers:
                return results
            seen.append(operands)
            pairs = zip(results, shifts[numbers[id(equation)]], strict=True)
            return [y if shift is None else y + shift for y, shift in pairs]

        return walk(program, [x], apply)[0], seen

    def sweep(x: jax.Array) -> tuple[Any, list[list[Any]]]:
        avals: Any = [[v.aval for v in equation.outvars] for equation, _ in steps]
        zeros = jax.tree.map(lambda y: jnp.zeros_like(y) if is_inexact(y) else None, avals)
        (gradient, cotangents), seen = jax.grad(tapped, (0, 1), has_aux=True)(x, zeros)
        moving = [[own[i] for i in step[1]] for own, step in zip(seen, steps, strict=True)]
        return (gradient, list(zip(moving, cotangents, strict=True))), seen

    (gradient, values), along, operands = jax.linearize(sweep, x, has_aux=True)
    changes, tangents = jax.vmap(along)(directions)

    def third(weights: jax.Array) -> jax.Array:
        half = jnp.zeros((len(weights),) * 2, x.dtype)
        for (equation, moving), own, *rest in zip(steps, operands, values, tangents, strict=True):
            half += _half(of_operands(as_function(equation), own, moving), weights, *rest)
        return half + half.T

    return Expansion(gradient, changes, third)


def _nonlinear_steps(jaxpr: Any) -> Iterator[tuple[JaxprEqn, list[int]]]:
    """Each with the positions of its operands that depend on the jaxpr's."""
    varying = {*jaxpr.invars}
    for equation in live_equations(jaxpr):
        operands = enumerate(equation.invars)
        moving = [i for i, v in operands if not isinstance(v, Literal) and v in varying]
        if moving and (results := [v for v in equation.outvars if is_inexact(v.aval)]):
            varying.update(results)
            if not is_linear(equation.primitive, moving):
                yield equation, moving


def _half(step: ArraysFunction, weights: jax.Array, values: Any, tangents: Any) -> jax.Array:
    """A matrix that, with its transpose, is one step's share. `values` are its x and g."""

    def pulled_back(x: Sequence[jax.Array], g: Sequence[Any]) -> Any:
        def paired(x: Sequence[jax.Array]) -> Any:
            return sum((y * w).sum() for y, w in zip(step(*x), g, strict=True) if w is not None)

        return jax.grad(paired)(x)

    def change(x: Any, g: Any) -> Any:
        along = jax.tree.map(functools.partial(_mixed, weights), tangents)
        return jax.jvp(pulled_back, (x, g), along)[1]

    def second_change(x: Any, g: Any) -> Any:
        return jax.jvp(change, values, ([y / 2 for y in x], g))[1]

    return functools.reduce(
        jnp.add, map(_products, jax.vmap(second_change)(*tangents), tangents[0])
    )


def _mixed(weights: jax.Array, rows: jax.Array) -> jax.Array:
    return _einsum("i,i...->...", weights, rows)


def _products(left: jax.Array, right: jax.Array) -> jax.Array:
    return _einsum("iu,ju->ij", left.reshape(len(left), -1), right.reshape(len(right), -1))
