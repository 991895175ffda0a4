"""The choice of a rule for each equation of a jaxpr."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jaxops._differential import control_flow, rules
from jaxops._differential.algebra import Algebra
from jaxops._differential.composition import closed_form, composed, stand_in
from jaxops._differential.fallback import by_nested_grad, by_nested_jvp, is_adjoint_solver
from jaxops._differential.jaxprs import (
    ArraysFunction,
    as_function,
    is_inexact,
    of_operands,
    varying,
    walk,
)
from jaxops._differential.push_forward import is_no_derivative, push_forward
from jaxops._differential.roots import with_roots_cancelled
from jaxops._differential.series import (
    Series,
    channels_of,
    derived,
    is_in_tangent,
    order_of,
    scaled,
    truncated,
    value_of,
    zeros,
)
from jaxops._static import is_traced


def evaluate(algebra: Algebra, program: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr, open or closed, for operands that are series or constants."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", [])
    whole = functools.partial(jax.core.eval_jaxpr, jaxpr, constants)
    if not varying(operands):
        return whole(*operands)
    if any(isinstance(v.aval, jax.ref.AbstractRef) for e in jaxpr.eqns for v in e.outvars):
        return by_nested_jvp(algebra, whole, operands)  # Mutable state ties the equations together.
    return walk(program, operands, functools.partial(apply, algebra))


def evaluate_written(algebra: Algebra, program: Any, operands: Sequence[Any]) -> list[Any]:
    """`evaluate` for a function or a loop's body as its author wrote it, with roots to cancel."""
    return evaluate(algebra, with_roots_cancelled(program, operands), operands)


def apply(algebra: Algebra, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    function = as_function(equation)
    has_derivative = equation.primitive is not primitives.stop_gradient_p and any(
        is_inexact(v.aval) for v in equation.outvars
    )
    if not varying(operands) or not has_derivative:
        return function(*map(value_of, operands))
    if rule := control_flow.RULES.get(equation.primitive):
        # The roots in a jit were cancelled along with those around it.
        inner = evaluate if equation.primitive is primitives.jit_p else evaluate_written
        return rule(functools.partial(inner, algebra), equation, operands)
    if ours := stand_in(equation):
        return evaluate(algebra, jax.make_jaxpr(ours)(*map(value_of, operands)), operands)
    if (results := rules.algebraic(algebra, equation, operands)) is not None:
        return results
    if derivatives := closed_form(equation):
        value = value_of(x := operands[0])
        channels = composed(algebra, x.order, derivatives, value, x.channels)
        return [derived(function(value)[0], channels, operands)]
    has_only_vjp = equation.primitive is primitives.custom_vjp_call_p
    if has_only_vjp:
        # A jaxpr holds constants as NumPy does, which the rule may not index with a tracer.
        operands = [jnp.asarray(x) if hasattr(x, "__array__") else x for x in operands]
        if is_adjoint_solver(equation, operands):
            return by_nested_grad(algebra, function, operands)
    if not is_in_tangent(operands):
        return by_own_rule(algebra, function, operands, has_only_vjp)
    # This is part of a JVP rule, so going by its own rule might never end.
    if not has_only_vjp and all(operands[i].value is None for i in varying(operands)):
        return rules.linear(equation, operands)
    return by_nested_jvp(algebra, function, operands, has_only_vjp)


def by_own_rule(
    algebra: Algebra, function: ArraysFunction, operands: Sequence[Any], has_only_vjp: bool = False
) -> list[Any]:
    """Interpret the function's first derivative, of which one order less is enough.

    Multiplying each channel by its degree is a derivation D, so D f(u) = f′(u)·Du. As Du has no
    value, the product does not see the highest channels of f′(u).
    """
    values, order = function(*map(value_of, operands)), order_of(operands)
    floating = [i for i, y in enumerate(values) if is_inexact(jax.typeof(y))]
    restricted = of_operands(function, operands, varying(operands))
    moving = [operands[i] for i in varying(operands)]

    def floats(*arrays: Any) -> list[Any]:
        results = restricted(*arrays)
        return [results[i] for i in floating]

    def tangents(point: list[Any], direction: list[Any]) -> list[Any]:
        return push_forward(floats, point, direction, has_only_vjp)

    point = list(map(value_of, moving))
    rates = [
        Series(None, {b: scaled(b.degree, y) for b, y in x.channels.items()}, order, True)
        for x in moving
    ]
    rule = jax.make_jaxpr(tangents)(point, point)
    changes = evaluate(algebra, rule, [*(truncated(x, order - 1) for x in moving), *rates])
    refused = is_no_derivative(floats, point) if has_only_vjp else None
    if refused is not None and not is_traced(refused) and refused:
        raise ValueError(
            "cannot differentiate f: the backward rule of a custom_vjp in it is not linear even in "
            "a small cotangent, so it states no derivative; use a custom_jvp, or leave it out of f"
        )
    for i, change in zip(floating, changes, strict=True):
        channels = {b: scaled(1 / b.degree, y) for b, y in channels_of(change).items()}
        if refused is not None:
            blocks = {b: channels.get(b, zeros(values[i], b)) for b in algebra.blocks(order)}
            channels = {b: jnp.where(refused, jnp.nan, y) for b, y in blocks.items()}
        values[i] = derived(values[i], channels, operands)
    return values
