"""Series through calls, branches and loops, which stay what they are."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxops._differential.series import (
    Series,
    channels_of,
    is_in_tangent,
    order_of,
    value_of,
    zeros,
)

# evaluate(jaxpr, operands) gives the results of a jaxpr, open or closed.
Evaluate = Callable[[Any, Sequence[Any]], list[Any]]


def _jit(evaluate: Evaluate, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    return evaluate(equation.params["jaxpr"], operands)


def _remat(evaluate: Evaluate, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = equation.params
    return jax.checkpoint(
        lambda operands: evaluate(params["jaxpr"], operands),
        prevent_cse=params["prevent_cse"] is not False,
        policy=params["policy"],
    )(operands)


def _cond(evaluate: Evaluate, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    index, *operands = operands
    branches = [
        jax.jit(lambda operands, jaxpr=jaxpr: _with_values(evaluate(jaxpr, operands)), inline=True)
        for jaxpr in equation.params["branches"]
    ]
    layouts = list(map(_union, *(branch.eval_shape(operands) for branch in branches)))
    padded = [lambda xs, f=branch: list(map(_padded, f(xs), layouts)) for branch in branches]
    if platforms := equation.params.get("branches_platforms"):
        pairs = zip(platforms, padded, strict=True)
        by_name = {name: f for names, f in pairs for name in names or ["default"]}
        return lax.platform_dependent(operands, **by_name)
    return lax.switch(index, padded, operands)


def _scan(evaluate: Evaluate, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = equation.params
    body = params["jaxpr"]
    # JAX's versions record these counts in different ways, but only what is scanned changes rank.
    carried = _equal_ranks(equation.outvars, body.out_avals)
    unscanned = _equal_ranks(equation.invars, body.in_avals)
    constants, start = operands[: unscanned - carried], operands[unscanned - carried : unscanned]
    scanned = list(map(_swap_leading_axes, _with_values(operands[unscanned:])))

    @jax.jit
    def step(constants: Any, carry: list[Any], row: list[Any]) -> Any:
        results = _with_values(evaluate(body, [*constants, *carry, *row]))
        return results[:carried], results[carried:]

    def first_step(carry: list[Any]) -> list[Any]:
        found: list[Any] = []

        def look(_: None, row: list[Any]) -> tuple[None, None]:
            found.extend(map(_union, step(constants, carry, row)[0]))
            return None, None

        jax.eval_shape(lambda: lax.scan(look, None, scanned, length=params["length"]))
        return found

    start = _steady(first_step, start)

    def padded_step(carry: list[Any], row: list[Any]) -> Any:
        carry, results = step(constants, carry, row)
        return list(map(_padded, carry, start)), results

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    end, results = lax.scan(padded_step, start, scanned, **options)
    return [*end, *map(_swap_leading_axes, results)]


def _while(evaluate: Evaluate, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return evaluate(params["cond_jaxpr"], list(map(value_of, [*operands[:first], *carry])))[0]

    @jax.jit
    def step(carry: list[Any]) -> list[Any]:
        return _with_values(evaluate(params["body_jaxpr"], [*operands[first:second], *carry]))

    start = _steady(step.eval_shape, operands[second:])
    return lax.while_loop(goes_on, lambda carry: list(map(_padded, step(carry), start)), start)


def _equal_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(v.aval.ndim == aval.ndim for v, aval in zip(outer, inner, strict=True))


def _swap_leading_axes(x: Any) -> Any:
    """Exchange the axis of a scan with that of stacked channels."""
    if not isinstance(x, Series):
        return x
    channels = {b: jnp.swapaxes(y, 0, 1) if b.stacked else y for b, y in x.channels.items()}
    return dataclasses.replace(x, channels=channels)


def _with_values(xs: Sequence[Any]) -> list[Any]:
    return [dataclasses.replace(x, value=value_of(x)) if isinstance(x, Series) else x for x in xs]


def _union(*xs: Any) -> Series | None:
    """A layout, which is a series without arrays, that has every channel of any of these."""
    blocks: Any = {block: None for x in xs for block in channels_of(x)}
    return Series(None, blocks, order_of(xs), is_in_tangent(xs)) if blocks else None


def _padded(x: Any, layout: Any) -> Any:
    if not isinstance(layout, Series):
        return x
    value, known = value_of(x), channels_of(x)
    channels = {b: known[b] if b in known else zeros(value, b) for b in layout.channels}
    return dataclasses.replace(layout, value=value, channels=channels)


def _steady(step: Callable[[list[Any]], list[Any]], start: Sequence[Any]) -> list[Any]:
    """A loop's first carry, with zeros in every channel that a later one has."""
    carry = _with_values(start)
    while True:
        layouts = list(map(_union, carry, step(carry)))
        if layouts == list(map(_union, carry)):
            return carry
        carry = list(map(_padded, carry, layouts))


RULES: dict[Primitive, Callable[[Evaluate, JaxprEqn, Sequence[Any]], list[Any]]] = {
    primitives.jit_p: _jit,
    primitives.remat_p: _remat,
    primitives.cond_p: _cond,
    primitives.scan_p: _scan,
    primitives.while_p: _while,
}
