"""Rules for Taylor mode. A series is a list of coefficients, already divided by factorials."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive


def series_by_nested_jvp(primitive: Primitive, primals: Any, series: Any, /, **params: Any) -> Any:
    """Differentiate along the polynomial path. Always right, but exponential in the order."""
    moving = [i for i, x in enumerate(primals) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]

    def along_path(time: jax.Array) -> Any:
        operands = list(primals)
        for i in moving:
            step, offset = time.astype(jax.typeof(primals[i]).dtype), 0
            for coefficient in reversed(series[i]):
                offset = (offset + coefficient) * step
            operands[i] = primals[i] + offset
        return primitive.bind(*operands, **params)

    def rate(function: Callable[..., Any]) -> Callable[..., Any]:
        def derivative(time: jax.Array) -> Any:
            values, tangents = jax.jvp(function, (time,), (jnp.ones_like(time),))
            return jax.tree.map(
                lambda value, tangent: tangent if tangent.dtype == value.dtype else value & False,
                values,
                tangents,
            )

        return derivative

    function: Callable[..., Any] = along_path
    terms = []
    for order in range(1, len(series[0]) + 1):
        function = rate(function)
        terms.append(_divide(function(jnp.zeros((), jnp.float32)), math.factorial(order)))
    results = primitive.bind(*primals, **params)
    if primitive.multiple_results:
        return results, [list(coefficients) for coefficients in zip(*terms, strict=True)]
    return results, terms


def _divide(tree: Any, divisor: int) -> Any:
    return jax.tree.map(lambda x: (x / float(divisor)).astype(x.dtype), tree)


def compose_series(derivatives: Sequence[jax.Array], inner: Sequence[jax.Array]) -> list[jax.Array]:
    """The series of f(x + h) from f′(x), f″(x), … and the series of h, which has no constant."""
    order = len(inner)
    power = list(inner)  # The coefficients of hᵏ, from tᵏ on.
    terms = [derivatives[0] * coefficient for coefficient in inner]
    for k in range(2, order + 1):
        power = [
            sum((power[j] * inner[n - j] for j in range(1, n + 1)), power[0] * inner[n])
            for n in range(order - k + 1)
        ]
        weight = derivatives[k - 1] / float(math.factorial(k))
        terms[k - 1 :] = [term + weight * p for term, p in zip(terms[k - 1 :], power, strict=True)]
    return terms
