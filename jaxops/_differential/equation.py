"""Evaluates a user's equation: finds the derivatives that it uses, and computes them together.

A sum of derivatives with constant factors is one polynomial, which takes fewer channels than its
parts. What else is added to such a sum is computed as written, and joins it at the end.
"""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxops._differential.field import Derivative, Directions, Field, Recorder
from jaxops._differential.jaxprs import as_function, live_equations
from jaxops._differential.series import total
from jaxops._static import concrete

# The derivatives of a sum that cannot be merged, by what sets them apart.
Sum = dict[Any, Derivative]
Differentiate = Callable[[list[Derivative], list[Directions]], list[jax.Array]]


def evaluate_equation(
    program: Any, point: Sequence[jax.Array], recorder: Recorder, differentiate: Differentiate
) -> list[Any]:
    """The results of a jaxpr that has fields among its constants.

    Its last results are the matrices of the recorder's directions. One pass gives all derivatives,
    unless such a matrix itself needs some.
    """
    jaxpr = program.jaxpr
    known: dict[Any, Any] = dict(zip(jaxpr.invars, point, strict=True))
    sums: dict[Any, Sum] = {}
    rests: dict[Any, Any] = {}  # What is to be added to each sum, or None.
    for variable, x in zip(jaxpr.constvars, program.consts, strict=True):
        if isinstance(x, Field) and x._trace is recorder:
            sums[variable], rests[variable] = {_kind(x.derivative): x.derivative}, None
        else:
            known[variable] = x
    waiting = live_equations(jaxpr)
    matrices = jaxpr.outvars[len(jaxpr.outvars) - len(recorder.directions) :]
    _check_directions(recorder, jaxpr, waiting, [*sums], matrices)
    factors = _fold_sums(waiting, sums, known)
    uses = [v for e in waiting for v in e.invars if v not in _summed(e, factors)] + [*jaxpr.outvars]
    wanted = {v: sums[v] for v in uses if not isinstance(v, Literal) and v in sums}
    parts: dict[Any, list[jax.Array]] = {}

    def is_known(v: Any) -> bool:
        return isinstance(v, Literal) or v in known or (v in parts and v in rests)

    def read(v: Any) -> Any:
        if not isinstance(v, Literal) and v not in known:
            known[v] = total([*parts[v], *[rests[v]] * (rests[v] is not None)])
        return v.val if isinstance(v, Literal) else known[v]

    def run(equation: JaxprEqn) -> bool:
        summed = _summed(equation, factors)
        if not all(v in rests if v in summed else is_known(v) for v in equation.invars):
            return False
        operands = [rests[v] if v in summed else read(v) for v in equation.invars]
        with equation.ctx.manager:
            if summed:
                rests[equation.outvars[0]] = _rest(equation, operands)
            else:
                known.update(zip(equation.outvars, as_function(equation)(*operands), strict=True))
        return True

    while True:
        blocked: list[JaxprEqn] = []
        for equation in waiting:
            # Effects keep their order.
            if (equation.effects and any(e.effects for e in blocked)) or not run(equation):
                blocked.append(equation)
        if not wanted:
            return list(map(read, jaxpr.outvars))
        both = list(zip(recorder.directions, matrices, strict=True))
        missing = {column for own, v in both if not is_known(v) for column in own.columns}
        due = [v for v in wanted if not (missing and missing & _variables(wanted[v]))]
        directions = [own._replace(matrix=read(v)) for own, v in both if is_known(v)]
        arrays = iter(differentiate([d for v in due for d in wanted[v].values()], directions))
        parts.update({v: [next(arrays) for _ in wanted.pop(v)] for v in due})
        waiting = blocked


def _kind(derivative: Derivative) -> Any:
    shape = derivative.polynomials.shape
    return (
        derivative.leaf,
        repr(derivative.indices),
        derivative.contracted,
        shape,
        derivative.is_stopped,
    )


def _variables(terms: Sum) -> set[int]:
    return {v for d in terms.values() for p in d.polynomials.flat for term in p for v in term}


def _summed(equation: JaxprEqn, factors: dict[Any, Any]) -> list[Any]:
    """The operands of an equation that enter its result as polynomials."""
    return [v for v, _ in factors.get(id(equation), ())]


def _fold_sums(
    equations: Sequence[JaxprEqn], sums: dict[Any, Sum], known: dict[Any, Any]
) -> dict[int, list[tuple[Any, Fraction]]]:
    """Add to `sums` each result that is one. Give the summed operands, by the equation's id."""
    numbers = {v: x for v, x in known.items() if v.aval.shape == ()}
    # f's value costs no channel, so an expression such as u - 1 keeps its rounding.
    foldable = {v for v, terms in sums.items() if _variables(terms)}
    folded = {}
    for equation in equations:
        constants = [v.val if isinstance(v, Literal) else numbers.get(v) for v in equation.invars]
        if equation.primitive is lax.convert_element_type_p and constants[0] is not None:
            if jnp.issubdtype(equation.params["new_dtype"], jnp.inexact):
                numbers[equation.outvars[0]] = constants[0]
            continue
        is_sum = [not isinstance(v, Literal) and v in foldable for v in equation.invars]
        if not any(is_sum) or not (weights := _weights(equation, is_sum, constants)):
            continue
        pairs = zip(equation.invars, weights, is_sum, strict=True)
        folded[id(equation)] = [(v, weight) for v, weight, counts in pairs if counts]
        terms: Sum = {}
        for variable, weight in folded[id(equation)]:
            for kind, derivative in sums[variable].items():
                polynomials = derivative.polynomials * weight
                if kind in terms:
                    polynomials = terms[kind].polynomials + polynomials
                terms[kind] = derivative._replace(polynomials=np.asarray(polynomials, object))
        sums[equation.outvars[0]] = terms
        foldable.add(equation.outvars[0])
    return folded


def _weights(equation: JaxprEqn, is_sum: list[bool], constants: list[Any]) -> list[Fraction] | None:
    """The constant factor of each operand in the result, if the equation is such a sum."""
    one, primitive = Fraction(1), equation.primitive
    avals: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
    if primitive not in _ARITHMETIC or len({aval.dtype for aval in avals}) > 1:
        return None
    if primitive in (lax.mul_p, lax.div_p):
        number = concrete(constants[is_sum[0]])
        factor = complex(number) if number is not None and number.shape == () else 0j
        if factor.imag or not 0 < abs(factor) < np.inf or (primitive is lax.div_p and is_sum[1]):
            return None
        return [Fraction(factor.real) ** (1 if primitive is lax.mul_p else -1)] * 2
    if primitive is lax.convert_element_type_p:  # It only ends a weak type.
        return None if equation.params.get("sharding") else [one]
    return {lax.add_p: [one, one], lax.sub_p: [one, -one], lax.neg_p: [-one]}[primitive]


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    lax.add_p: operator.add,
    lax.sub_p: operator.sub,
    lax.neg_p: operator.neg,
    lax.mul_p: operator.mul,
    lax.div_p: operator.truediv,
    lax.convert_element_type_p: operator.pos,
}


def _rest(equation: JaxprEqn, operands: Sequence[Any]) -> Any:
    """The equation's arithmetic, where None stands for zero."""
    if all(x is not None for x in operands):
        return _ARITHMETIC[equation.primitive](*map(jnp.asarray, operands))
    if equation.primitive is lax.add_p or (equation.primitive is lax.sub_p and operands[1] is None):
        return operands[operands[0] is None]
    return -operands[1] if equation.primitive is lax.sub_p else None


def _check_directions(
    recorder: Recorder, jaxpr: Any, equations: Sequence[JaxprEqn], fields: Any, matrices: Any
) -> None:
    """The pass holds a matrix fixed, so no later derivative may be in a variable that moves it."""
    if not any(own.later for own in recorder.directions):
        return
    sources = {v: {leaf} for leaf, v in enumerate(jaxpr.invars)}
    sources |= {v: set(range(len(jaxpr.invars))) for v in fields}

    def of(v: Any) -> set[int]:
        return set() if isinstance(v, Literal) else sources.get(v, set())

    for equation in equations:
        sources |= dict.fromkeys(equation.outvars, set().union(*map(of, equation.invars)))
    if any(own.later & of(v) for own, v in zip(recorder.directions, matrices, strict=True)):
        raise ValueError(
            f"{recorder.variables.name}: a Laplacian is differentiated in an array of x on which "
            "its `along` depends. Take that derivative first to hold the matrix fixed, or apply "
            "another equation to this one's result to differentiate the matrix too"
        )
