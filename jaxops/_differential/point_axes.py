"""Follows the axes of a batch's points through f, which must keep the points apart.

An axis is followed only where its place is certain, so no pointwise f is taken for one that mixes.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives

from jaxops._differential.jaxprs import is_inexact, live_equations
from jaxops._differential.mixing import is_elementwise
from jaxops._differential.variables import Variables

_CALLS = {
    getattr(primitives, f"{name}_p")
    for name in ("jit", "remat", "custom_jvp_call", "custom_vjp_call")
}
_REDUCTIONS = {lax.reduce_sum_p, lax.reduce_max_p, lax.reduce_min_p, lax.reduce_prod_p}
_CUMULATIVE = {lax.cumsum_p, lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p}
# These leave an axis alone unless they change its length, or that of an earlier one.
_LAYOUTS = {"reshape", "squeeze", "slice", "concatenate", "split", "pad", "copy"}


def point_ranks(program: Any, outputs: int, x: Variables) -> list[int]:
    """For each of a closed jaxpr's first results, how many of its leading axes count points."""
    if not x.batch_ndim:
        return [0] * outputs
    axes = [{k for k in range(x.batch_ndim) if leaf.shape[k] > 1} for leaf in x.leaves]
    found = _follow(program.jaxpr.replace(outvars=program.jaxpr.outvars[:outputs]), axes, x.name)
    return [max(x.batch_ndim, max(own, default=0) + 1) for own in found]


def _follow(jaxpr: Any, operands: Sequence[set[int]], name: str) -> list[set[int]]:
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(variable: Any) -> set[int]:
        return set() if isinstance(variable, Literal) else known.get(variable, set())

    for equation in live_equations(jaxpr):
        if not any(axes := list(map(read, equation.invars))):
            continue
        if equation.primitive in _CALLS:
            results = _follow(next(iter(jaxprs_in_params(equation.params))), axes, name)
        else:
            moved = {_moved(equation, i, k, name) for i, own in enumerate(axes) for k in own}
            results = [{k for k in moved if k is not None}] * len(equation.outvars)
        pairs = zip(equation.outvars, results, strict=True)
        known |= {v: own for v, own in pairs if is_inexact(v.aval)}
    return list(map(read, jaxpr.outvars))


def _moved(equation: JaxprEqn, operand: int, axis: int, name: str) -> int | None:
    """Where an operand's axis is in the results, if that is certain."""
    primitive, params = equation.primitive, equation.params
    avals: list[Any] = [v.aval for v in (equation.invars[operand], *equation.outvars)]
    mixed, place = (), None
    if primitive is lax.dot_general_p:
        summed, batch = params["dimension_numbers"]
        free = [
            (i, k)
            for i, v in enumerate(equation.invars)
            for k in range(v.aval.ndim)  # type: ignore[attr-defined]
            if k not in (*summed[i], *batch[i])
        ]
        kept = [(operand, k) for k in batch[operand]] + free
        mixed, place = summed[operand], {own: k for k, own in enumerate(kept)}.get((operand, axis))
    elif primitive in _REDUCTIONS:
        mixed, place = params["axes"], axis - sum(k < axis for k in params["axes"])
    elif primitive in _CUMULATIVE or primitive is lax.rev_p:
        mixed, place = params.get("dimensions", (params.get("axis"),)), axis
    elif primitive is lax.broadcast_in_dim_p:
        place = params["broadcast_dimensions"][axis]
    elif primitive is lax.transpose_p:
        place = params["permutation"].index(axis)
    elif is_elementwise(primitive):
        place = axis if all(y.ndim == avals[0].ndim for y in avals) else None
    elif primitive.name in _LAYOUTS and (
        primitive is not lax.reshape_p or not params["dimensions"]
    ):
        place = axis if len({y.shape[: axis + 1] for y in avals}) == 1 else None
    if axis in mixed:
        raise ValueError(
            f"{name}: with batch_ndim, f must keep the points apart, but it has a {primitive.name} "
            f"along the {avals[0].shape[axis]} of them, as a batch's statistics do; compute those "
            "outside f, or apply jax.lax.stop_gradient to the array that they are taken of"
        )
    return place
