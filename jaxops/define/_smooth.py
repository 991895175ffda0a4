"""Functions of one operand whose derivative of every order has a closed form."""

import inspect
from typing import Any

import jax

from jaxops._dtypes import Dtypes
from jaxops.define._elementwise import Elementwise
from jaxops.define._operator import Operator
from jaxops.define._platforms import ByPlatform, Formulas, by_platform
from jaxops.define._registry import Traits, traits
from jaxops.define._signature import Signature
from jaxops.define._taylor import compose_series


def smooth(
    name: str,
    formula: Formulas,
    *,
    derivative: Formulas,
    dtypes: Dtypes = "inexact",
    shared: Formulas | None = None,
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
        shared: Another form of ``derivative``, in which each order is a short polynomial in arrays
            that all orders share. Taylor mode and the differential operators want all orders and
            take this form. The latter compute it wherever it is used, instead of storing it.

    >>> exp2x = smooth(
    ...     "exp2x",
    ...     lambda x: jnp.exp(2 * x),
    ...     derivative=lambda x, *, order: 2**order * jnp.exp(2 * x),
    ... )
    >>> float(jax.grad(jax.grad(jax.grad(exp2x)))(0.0))
    8.0
    """
    formulas = by_platform(name, "formula", formula)
    derivatives = _checked(name, formulas, "derivative", derivative)
    together = None if shared is None else _checked(name, formulas, "shared", shared)
    return _Smooth(name, formulas, derivatives, dtypes, together)


class _Smooth(Elementwise):
    def __init__(
        self,
        name: str,
        formulas: ByPlatform,
        derivatives: ByPlatform,
        dtypes: Dtypes,
        shared: ByPlatform | None,
    ) -> None:
        rules = self._jvp, None, dtypes, 1, self._taylor
        super().__init__(name, formulas, *rules)
        self._higher = Elementwise(f"{name}_derivative", derivatives, *rules)
        own = Traits(True, derivative=self._higher.primitive)
        if shared is not None:
            twin = _Smooth(f"{name}_shared", formulas, shared, dtypes, None)._higher.primitive
            own = traits[twin] = Traits(True, derivative=twin, cheap=True)
        traits[self.primitive] = traits[self._higher.primitive] = own

    def _jvp(self, dx: jax.Array, x: jax.Array, /, *, order: int = 0, **params: Any) -> jax.Array:
        return dx * self._higher(x, order=order + 1, **params)

    def _taylor(self, primals: Any, series: Any, /, *, order: int = 0, **params: Any) -> Any:
        (x,), (inner,) = primals, series
        higher = traits[self.primitive].derivative
        assert higher is not None
        derivatives = [higher.bind(x, order=order + k, **params) for k in range(1, len(inner) + 1)]
        if order:
            params = {**params, "order": order}
        result = (higher if order else self.primitive).bind(x, **params)
        return result, compose_series(derivatives, inner)


def _checked(name: str, formulas: ByPlatform, role: str, derivative: Formulas) -> ByPlatform:
    """The derivative for each platform, checked beside the formula."""
    derivatives, formula = by_platform(name, role, derivative), formulas["default"]
    given = Signature(name, "formula", formula)
    if len(given.operands) != 1 or "order" in given.params:
        raise TypeError(
            f"{name}: formula must take one operand, then after a * any parameters but order, "
            f"got the signature {inspect.signature(formula)}"
        )
    higher, wanted = Signature(name, role, derivatives["default"]), ["order", *given.params]
    if len(higher.operands) != 1 or higher.params.keys() != {*wanted}:
        raise TypeError(
            f"{name}: {role} must take ({', '.join([*given.operands, '*', *wanted])}), "
            f"got the signature {inspect.signature(derivatives['default'])}"
        )
    return derivatives
