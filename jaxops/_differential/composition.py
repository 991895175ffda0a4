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
from jaxops._differential.series import Channels, over_rows, product, total
from jaxops.define._registry import traits
from jaxops.primitives.activations.logistic import _sigmoid
from jaxops.primitives.tanh import _tanh

# derivatives(x, orders) gives one array per order from 1, or None for one that is zero.
Derivatives = Callable[[jax.Array, range], Sequence[jax.Array | None]]


def closed_form(equation: JaxprEqn) -> Derivatives | None:
    primitive, params = equation.primitive, dict(equation.params)
    result: Any = equation.outvars[0].aval
    if primitive is lax.integer_pow_p and params["y"] > 0:
        return functools.partial(_of_power, params["y"])
    if primitive in _CLOSED_FORMS:
        return _CLOSED_FORMS[primitive]
    if primitive is lax.logistic_p and jnp.issubdtype(result.dtype, jnp.floating):
        return functools.partial(_of_smooth, _sigmoid.primitive)
    if primitive in traits and traits[primitive].derivative:
        return functools.partial(_of_smooth, primitive, **params)
    return None


def composed(
    algebra: Algebra, order: int, derivatives: Derivatives, value: jax.Array, channels: Channels
) -> Channels:
    """The channels of f(u), from the value and the channels of u."""
    blocks = algebra.blocks(order)

    def of_derivative(n: int) -> Callable[[jax.Array, Channels], Channels]:
        @jax.custom_jvp
        def update(value: jax.Array, channels: Channels) -> Channels:
            weights = derivatives(value, range(n + 1, n + 1 + order))
            return _weighted(blocks, weights, _powers(algebra, order, channels))

        # The tangent is the product f′(u)·du. Reverse mode then goes through that one product,
        # and not through every power.
        @update.defjvp
        def tangent(primals: Any, tangents: Any) -> tuple[Channels, Channels]:
            result, slope = update(*primals), of_derivative(n + 1)(*primals)
            if (first := derivatives(primals[0], range(n + 1, n + 2))[0]) is not None:
                slope = {VALUE: first, **slope}
            change = product(algebra, slope, {VALUE: tangents[0], **tangents[1]}, result)
            return result, {b: change.get(b, jnp.zeros_like(y)) for b, y in result.items()}

        return update

    return of_derivative(0)(value, channels)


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
            over_rows(block, weight.__mul__)(power[block])
            for weight, power in zip(weights, powers, strict=True)
            if weight is not None and block in power
        ]
        if parts:
            result[block] = total(parts)
    return result


def _of_smooth(
    primitive: Primitive, x: jax.Array, orders: range, /, order: int = 0, **params: Any
) -> list[jax.Array]:
    derivative = traits[primitive].derivative
    assert derivative is not None
    return [derivative.bind(x, order=order + n, **params) for n in orders]


def _of_power(exponent: int, x: jax.Array, orders: range) -> list[jax.Array | None]:
    return [
        float(math.perm(exponent, n)) * x ** (exponent - n) if n <= exponent else None
        for n in orders
    ]


def _of_sine(shift: int, x: jax.Array, orders: range) -> list[jax.Array]:
    sine, cosine = jnp.sin(x), jnp.cos(x)
    cycle = sine, cosine, -sine, -cosine
    return [cycle[(n + shift) % 4] for n in orders]


def _of_exp(x: jax.Array, orders: range) -> list[jax.Array]:
    return [jnp.exp(x)] * len(orders)


# JAX's rules for tanh, logistic and expm1 lose the tails, so their derivatives are ours.
_CLOSED_FORMS: dict[Primitive, Derivatives] = {
    lax.tanh_p: functools.partial(_of_smooth, _tanh.primitive),
    lax.exp_p: _of_exp,
    lax.expm1_p: _of_exp,
    lax.sin_p: functools.partial(_of_sine, 0),
    lax.cos_p: functools.partial(_of_sine, 1),
    lax.square_p: functools.partial(_of_power, 2),
}
