"""Elementwise functions whose derivatives of every order have closed forms.

With u = u₀ + n, f(u) = Σₖ f⁽ᵏ⁾(u₀)·nᵏ/k!, and nᵏ has no channel below degree k.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxops._differential.algebra import VALUE, Algebra, Block
from jaxops._differential.power import power
from jaxops._differential.series import Channels, over_rows, product, total
from jaxops.define._registry import traits
from jaxops.primitives.activations.logistic import sigmoid
from jaxops.primitives.tanh import tanh

# derivatives(x, n) gives those of the orders 1 to n. A later one that is zero may be None.
Derivatives = Callable[[jax.Array, int], Sequence[Any]]


def stand_in(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """Our operator for one of JAX's whose rule loses the tails, or is NaN at 0."""
    result: Any = equation.outvars[0].aval
    ours: dict[Primitive, Any] = {lax.tanh_p: tanh, lax.pow_p: power}
    if equation.primitive is lax.logistic_p and jnp.issubdtype(result.dtype, jnp.floating):
        return sigmoid
    return ours.get(equation.primitive)


def closed_form(equation: JaxprEqn) -> Derivatives | None:
    primitive, params = equation.primitive, dict(equation.params)
    if primitive is lax.integer_pow_p and params["y"] > 0:
        return functools.partial(_of_power, params["y"])
    if primitive in _CLOSED_FORMS:
        return _CLOSED_FORMS[primitive]
    if primitive in traits and traits[primitive].derivative:
        return functools.partial(_of_smooth, primitive, **params)
    return None


def composed(
    algebra: Algebra, order: int, derivatives: Derivatives, value: jax.Array, channels: Channels
) -> Channels:
    """The channels of f(u), from the value and the channels of u."""
    blocks = algebra.blocks(order)

    @jax.custom_jvp
    def update(value: jax.Array, channels: Channels) -> Channels:
        return _weighted(blocks, derivatives(value, order), _powers(algebra, order, channels))

    # The tangent is the product f′(u)·du. Reverse mode then goes through that one product, and
    # not through every power.
    @update.defjvp
    def tangent(primals: Any, tangents: Any) -> tuple[Channels, Channels]:
        weights, powers = derivatives(primals[0], order + 1), _powers(algebra, order, primals[1])
        result = _weighted(blocks, weights[:-1], powers)
        slope = {VALUE: weights[0], **_weighted(blocks, weights[1:], powers)}
        return result, product(algebra, slope, {VALUE: tangents[0], **tangents[1]}, result)

    return update(value, channels)


def _powers(algebra: Algebra, order: int, channels: Channels) -> list[Channels]:
    """nᵏ/k! for k from 1 to the order."""
    powers = [channels]
    for k in range(2, order + 1):
        powers.append(product(algebra, powers[-1], channels, algebra.blocks(order), factor=1 / k))
    return powers


def _weighted(blocks: Sequence[Block], weights: Sequence[Any], powers: list[Channels]) -> Channels:
    result = {}
    for block in blocks:
        parts = [
            over_rows(block, weight.__mul__)(nth[block])
            for weight, nth in zip(weights, powers, strict=True)
            if weight is not None and block in nth
        ]
        if parts:
            result[block] = total(parts)
    return result


def _of_smooth(
    primitive: Primitive, x: jax.Array, count: int, /, order: int = 0, **params: Any
) -> list[jax.Array]:
    derivative = traits[primitive].derivative
    assert derivative is not None
    results = [derivative.bind(x, order=order + n, **params) for n in range(1, count + 1)]
    # Without the barrier, XLA computes each again for every channel.
    return results if traits[primitive].cheap else lax.optimization_barrier(results)


def _of_power(exponent: int, x: jax.Array, count: int) -> list[jax.Array | None]:
    return [
        float(math.perm(exponent, n)) * x ** (exponent - n) if n <= exponent else None
        for n in range(1, count + 1)
    ]


def _of_sine(shift: int, x: jax.Array, count: int) -> list[jax.Array]:
    sine, cosine = jnp.sin(x), jnp.cos(x)
    cycle = sine, cosine, -sine, -cosine
    return [cycle[(n + shift) % 4] for n in range(1, count + 1)]


def _of_exp(x: jax.Array, count: int) -> list[jax.Array]:
    return [jnp.exp(x)] * count


_CLOSED_FORMS: dict[Primitive, Derivatives] = {
    lax.exp_p: _of_exp,
    lax.expm1_p: _of_exp,
    lax.sin_p: functools.partial(_of_sine, 0),
    lax.cos_p: functools.partial(_of_sine, 1),
    lax.square_p: functools.partial(_of_power, 2),
}
