"""Functions of one operand whose derivative of every order has a closed form."""

import inspect
from typing import Any

import jax

from jaxops._dtypes import Dtypes
from jaxops.define._elementwise import Elementwise
from jaxops.define._operator import Operator
from jaxops.define._platforms import ByPlatform, Formulas, by_platform
from jaxops.define._primitive import Function
from jaxops.define._registry import Traits, traits
from jaxops.define._signature import Signature
from jaxops.define._taylor import compose_series


def smooth(
    name: str,
    formula: Formulas,
    *,
    derivative: Formulas,
    dtypes: Dtypes = "inexact",
    cheap: bool = False,
) -> Operator:
    """Declare a function of one operand from a closed form for its derivative of every order.

    Each order is then one primitive, ``<name>_derivative``, evaluated straight from the operand:
    nothing cancels between the terms of a product rule, and Taylor mode costs little.

    Args:
        name: As for `elementwise`.
        formula: As for `elementwise`, with one operand.
        derivative: ``derivative(x, *, order, **params)`` for any order from 1, with the same
            parameters as the formula. It too is never differentiated, and may be given
            per platform.
        dtypes: As for `elementwise`.
        cheap: Whether each order is only a short polynomial in arrays that all orders share. The
            differential operators then compute it wherever it is used, instead of storing it.

    >>> exp2x = smooth(
    ...     "exp2x",
    ...     lambda x: jnp.exp(2 * x),
    ...     derivative=lambda x, *, order: 2**order * jnp.exp(2 * x),
    ... )
    >>> float(jax.grad(jax.grad(jax.grad(exp2x)))(0.0))
    8.0
    """
    formulas = by_platform(name, "formula", formula)
    derivatives = by_platform(name, "derivative", derivative)
    _check_smooth(name, formulas["default"], derivatives["default"])
    return _Smooth(name, formulas, derivatives, dtypes, cheap)


class _Smooth(Elementwise):
    def __init__(
        self, name: str, formulas: ByPlatform, derivatives: ByPlatform, dtypes: Dtypes, cheap: bool
    ) -> None:
        rules = self._jvp, None, dtypes, 1, self._taylor
        super().__init__(name, formulas, *rules)
        self._higher = Elementwise(f"{name}_derivative", derivatives, *rules)
        for primitive in (self.primitive, self._higher.primitive):
            traits[primitive] = Traits(True, derivative=self._higher.primitive, cheap=cheap)

    def _jvp(self, dx: jax.Array, x: jax.Array, /, *, order: int = 0, **params: Any) -> jax.Array:
        return dx * self._higher(x, order=order + 1, **params)

    def _taylor(self, primals: Any, series: Any, /, *, order: int = 0, **params: Any) -> Any:
        (x,), (inner,) = primals, series
        higher = self._higher.primitive
        derivatives = [higher.bind(x, order=order + k, **params) for k in range(1, len(inner) + 1)]
        if order:
            params = {**params, "order": order}
        result = (higher if order else self.primitive).bind(x, **params)
        return result, compose_series(derivatives, inner)


def _check_smooth(name: str, formula: Function, derivative: Function) -> None:
    given = Signature(name, "formula", formula)
    if len(given.operands) != 1 or "order" in given.params:
        raise TypeError(
            f"{name}: formula must take one operand, then after a * any parameters but order, "
            f"got the signature {inspect.signature(formula)}"
        )
    higher, wanted = Signature(name, "derivative", derivative), ["order", *given.params]
    if len(higher.operands) != 1 or higher.params.keys() != {*wanted}:
        raise TypeError(
            f"{name}: derivative must take ({', '.join([*given.operands, '*', *wanted])}), "
            f"got the signature {inspect.signature(derivative)}"
        )
