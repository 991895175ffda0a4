"""Rules for folx, which would otherwise build each operator's whole Hessian."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxops._differential.algebra import algebra_for, laplacian_in
from jaxops._differential.interpreter import evaluate
from jaxops._differential.series import Series, value_of, zeros
from jaxops._sums import fence
from jaxops.define._registry import traits


def register_if_folx_is_loaded(primitive: Primitive) -> None:
    """Called as an operator runs, so that jaxops need not import folx, nor folx come first."""
    if "folx" in sys.modules and primitive in traits:
        _register(primitive)
        _register(fence)


@functools.cache
def _register(primitive: Primitive) -> None:
    folx = sys.modules["folx"]
    if traits[primitive].elementwise and not primitive.multiple_results:
        rule = folx.wrap_forward_laplacian(primitive.bind, in_axes=(), name=primitive.name)
    else:
        rule = functools.partial(_in_one_pass, folx.api, primitive)
    folx.register_function(primitive, rule)


def _in_one_pass(
    api: Any, primitive: Primitive, arguments: Any, params: Any, sparsity_threshold: int
) -> Any:
    """folx's value, Jacobian and Laplacian are the channels of a Laplacian here."""
    carried = {i: x for i, x in enumerate(arguments) if isinstance(x, api.FwdLaplArray)}
    jacobians = {i: x.jacobian.dense_array for i, x in carried.items()}
    size = max(map(len, jacobians.values()))
    algebra = algebra_for([laplacian_in(range(size))])
    *first, second = algebra.blocks(2)
    operands = list(arguments)
    for i, x in carried.items():
        # A sparse Jacobian ends at its last variable.
        rows = jnp.pad(jacobians[i], [(0, size - len(jacobians[i]))] + [(0, 0)] * x.x.ndim)
        channels = {block: rows if block.stacked else rows[block.first] for block in first}
        operands[i] = Series(x.x, {**channels, second: x.laplacian}, 2)

    def for_folx(y: Any) -> Any:
        if not isinstance(y, Series):
            return y
        *rows, laplacian = (y.channels.get(b, zeros(y.value, b)) for b in (*first, second))
        jacobian = rows[0] if first[0].stacked else jnp.stack(rows)
        return api.FwdLaplArray(y.value, api.FwdJacobian.from_dense(jacobian), laplacian)

    jaxpr = jax.make_jaxpr(functools.partial(primitive.bind, **params))(*map(value_of, operands))
    results = list(map(for_folx, evaluate(algebra, jaxpr, operands)))
    return results if primitive.multiple_results else results[0]
