"""The walk over a jaxpr, and its equations as ordinary functions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives

from jaxops._differential.series import Series, value_of

ArraysFunction = Callable[..., list[Any]]


def walk(
    program: Any, operands: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], list[Any]]
) -> list[Any]:
    """The results of a jaxpr, open or closed, if ``apply`` gives those of an equation."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", [])
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else known[variable]

    for equation in live_equations(jaxpr):
        # The equations of one jaxpr can differ in their mesh, which all that is bound must share.
        with equation.ctx.manager:
            results = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def inlined(program: Any) -> Any:
    """The jaxpr without its calls of ``jit`` and ``checkpoint``."""

    def apply(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        if equation.primitive in (primitives.jit_p, primitives.remat_p):
            return walk(equation.params["jaxpr"], operands, apply)
        return as_function(equation)(*operands)

    return jax.make_jaxpr(lambda *operands: walk(program, operands, apply))(*program.in_avals)


def live_equations(jaxpr: Any) -> list[JaxprEqn]:
    needed, live = {v for v in jaxpr.outvars if not isinstance(v, Literal)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            live.append(equation)
            needed.update(v for v in equation.invars if not isinstance(v, Literal))
    return live[::-1]


def within(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation and all those in its bodies."""
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from within(inner)


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def as_function(equation: JaxprEqn) -> ArraysFunction:
    def function(*operands: Any) -> list[Any]:
        primitive = equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return list(results) if primitive.multiple_results else [results]

    return function


def varying(operands: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(operands) if isinstance(x, Series)]


def of_operands(
    function: ArraysFunction, operands: Sequence[Any], positions: Sequence[int]
) -> ArraysFunction:
    """The function of some operands, with the others at their values."""

    def restricted(*arrays: Any) -> list[Any]:
        given = dict(zip(positions, arrays, strict=True))
        return function(*(given[i] if i in given else value_of(x) for i, x in enumerate(operands)))

    return restricted
