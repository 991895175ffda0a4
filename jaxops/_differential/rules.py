"""Series through linear primitives, products and quotients."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxops._differential.algebra import VALUE, Algebra
from jaxops._differential.dense import dense, dense_p, separately
from jaxops._differential.jaxprs import as_function, is_inexact, of_operands, varying
from jaxops._differential.series import (
    Channels,
    Series,
    channels_of,
    derived,
    order_of,
    over_rows,
    product,
    value_of,
    zeros,
)
from jaxops.define._registry import traits

# Linear in all their floating operands together.
_LINEAR = frozenset({
    lax.add_p, lax.sub_p, lax.neg_p, primitives.add_jaxvals_p, lax.convert_element_type_p,
    lax.copy_p, lax.real_p, lax.imag_p, lax.conj_p, lax.complex_p, lax.select_n_p,
    lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p, lax.rev_p, lax.tile_p,
    lax.slice_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p, lax.pad_p, lax.concatenate_p,
    lax.split_p, lax.stack_p, lax.unstack_p, lax.gather_p, lax.scatter_add_p, lax.scatter_sub_p,
    lax.reduce_sum_p, lax.cumsum_p, lax.reduce_window_sum_p, lax.fft_p, lax.sharding_constraint_p,
})  # fmt: skip
# Linear in each of these operands while the others stay fixed.
_MULTILINEAR: dict[Primitive, tuple[int, ...]] = {
    lax.mul_p: (0, 1),
    lax.dot_general_p: (0, 1),
    lax.conv_general_dilated_p: (0, 1),
    lax.div_p: (0,),
}


def algebraic(algebra: Algebra, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
    """The results, or None if the equation is no sum, product or quotient of its series."""
    primitive, moving = equation.primitive, varying(operands)
    if primitive in _LINEAR or primitive.name == "reshard":  # JAX does not export that one.
        return linear(equation, operands)
    if primitive is dense_p:
        return _nested_dense(algebra, equation, operands)
    if set(moving) <= _factors(primitive):
        if len(moving) == 1:
            return _one_factor(equation, operands, *moving)
        if len(moving) == 2 and not primitive.multiple_results:
            return [_two_factors(algebra, equation, operands, moving)]
    if primitive is lax.div_p:
        return [_quotient(algebra, equation, *operands)]
    return None


def is_linear(primitive: Primitive, moving: Sequence[int]) -> bool:
    """Whether it is known to be so, up to a constant, in these operands together."""
    return primitive in _LINEAR or (len(moving) == 1 and moving[0] in _factors(primitive))


def _factors(primitive: Primitive) -> set[int]:
    return {*(traits[primitive].linear if primitive in traits else _MULTILINEAR.get(primitive, ()))}


def linear(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply the equation's JVP to each channel, which is right for any affine function."""
    function, values = as_function(equation), list(map(value_of, operands))
    floating = [i for i, v in enumerate(equation.invars) if is_inexact(v.aval)]
    # JAX's rule is needed only to leave out constants, such as a bias or a gather's fill value.
    is_own_jvp = equation.primitive in _LINEAR and equation.primitive is not lax.gather_p
    channels = {}
    for block in sorted({block for x in operands for block in channels_of(x)}):
        present = [i for i, x in enumerate(operands) if block in channels_of(x)]
        # The zeros that JAX's rule would stack cannot join points that are explicitly sharded.
        is_stack = equation.primitive is lax.stack_p
        restricted = of_operands(
            function, list(map(zeros, values)) if is_stack else values, present
        )

        def jvp(*tangents: Any, f: Any = restricted, present: Any = present) -> list[Any]:
            results = jax.jvp(f, tuple(values[i] for i in present), tangents)[1]
            return [y if is_inexact(y) else None for y in results]

        apply = restricted if is_stack or (is_own_jvp and present == floating) else jvp
        channels[block] = over_rows(block, apply)(*(operands[i].channels[block] for i in present))
    vanishes = is_own_jvp and all(_vanishes(operands[i]) for i in floating)
    results = [None] * len(equation.outvars) if vanishes else function(*values)
    return _gather_results(equation, results, channels, operands)


def _one_factor(equation: JaxprEqn, operands: Sequence[Any], position: int) -> list[Any]:
    factor = operands[position]
    if (matrix := _dense_matrix(equation, operands, position)) is not None:
        products = dense(matrix, [*factor.blocks.values()], equation.params["precision"])
        blocks = dict(zip(factor.blocks, products, strict=True))
        return [derived(blocks.pop(VALUE, None), blocks, operands)]
    function = of_operands(as_function(equation), operands, [position])
    channels = {block: over_rows(block, function)(x) for block, x in factor.channels.items()}
    vanishes = factor.value is None and len(equation.outvars) == 1
    results = [None] if vanishes else function(value_of(factor))
    return _gather_results(equation, results, channels, operands)


def _dense_matrix(equation: JaxprEqn, operands: Sequence[Any], position: int) -> jax.Array | None:
    """The other operand as (k, n), if it is a matrix that contracts the series' last axis."""
    if equation.primitive is not lax.dot_general_p:
        return None
    avals: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
    x, w = avals[position], avals[1 - position]
    contracted, (batch, _) = equation.params["dimension_numbers"]
    if (
        w.ndim == 2
        and tuple(contracted[position]) == (x.ndim - 1,)
        and (position == 0 or x.ndim == 1)
        and not batch
        and len({aval.dtype for aval in avals}) == 1
        and equation.params.get("out_sharding") is None
    ):
        return jnp.moveaxis(operands[1 - position], contracted[1 - position][0], 0)
    return None


def _nested_dense(algebra: Algebra, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The products that an inner operator made, each as an equation of its own."""
    (w, *arrays), results = operands, list[Any]()
    product_of = functools.partial(separately, precision=equation.params["precision"])
    for x in arrays:
        (*_, own) = jax.make_jaxpr(product_of)(value_of(w), value_of(x)).eqns
        results += (varying([x, w]) and algebraic(algebra, own, [x, w])) or product_of(w, x)
    return results


def _two_factors(
    algebra: Algebra, equation: JaxprEqn, operands: Sequence[Any], positions: Sequence[int]
) -> Any:
    function = of_operands(as_function(equation), operands, positions)
    left, right = (operands[i] for i in positions)
    blocks = [VALUE, *algebra.blocks(order_of(operands))]
    if left is right and equation.primitive is lax.mul_p and not any(equation.params.values()):
        result = product(algebra, both := left.blocks, both, blocks, operator.mul)
    else:
        result = product(algebra, left.blocks, right.blocks, blocks, lambda *uv: function(*uv)[0])
    if not result:
        return function(value_of(left), value_of(right))[0]
    return derived(result.pop(VALUE, None), result, operands)


def _quotient(algebra: Algebra, equation: JaxprEqn, top: Any, bottom: Series) -> Any:
    """Solve y·bottom = top degree by degree, which overflows only where y's derivatives do."""
    divide, divisor = as_function(equation), value_of(bottom)
    solved: Channels = {} if _vanishes(top) else {VALUE: divide(value_of(top), divisor)[0]}
    for block in algebra.blocks(order_of([top, bottom])):
        known = product(algebra, solved, bottom.channels, [block])
        if block in channels_of(top) and known:
            rest = over_rows(block, jnp.subtract)(top.channels[block], known[block])
        elif block in channels_of(top) or known:
            rest = -known[block] if known else top.channels[block]
        else:
            continue
        solved[block] = over_rows(block, lambda row: divide(row, divisor)[0])(rest)
    return derived(solved.pop(VALUE, None), solved, [top, bottom])


def _vanishes(x: Any) -> bool:
    return isinstance(x, Series) and x.value is None


def _gather_results(
    equation: JaxprEqn, values: Sequence[Any], channels: dict[Any, Any], operands: Sequence[Any]
) -> list[Any]:
    """From a list of results for each block to a series for each result."""
    return [
        derived(value, {b: ys[i] for b, ys in channels.items()}, operands)
        if is_inexact(v.aval)
        else value
        for i, (v, value) in enumerate(zip(equation.outvars, values, strict=True))
    ]
