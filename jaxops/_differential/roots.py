"""Rewrites a jaxpr so that powers cancel roots: ‖x‖² becomes Σxᵢ².

A root has no derivative at 0, so the chain rule cannot find that of its square there. Each array
that is a multiple of roots is followed through products and rearrangements, until one cancels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxops._differential.jaxprs import as_function, is_inexact, varying, walk
from jaxops._differential.series import value_of, zeros
from jaxops._dtypes import working_dtype
from jaxops._sums import fenced
from jaxops.primitives.rowwise.norm import norm_p

# These act on a multiple of roots through its coefficient alone, which is their first operand.
_SCALINGS = frozenset({lax.neg_p, lax.abs_p, lax.div_p, lax.convert_element_type_p, lax.copy_p})
_POWERS = frozenset({lax.square_p, lax.integer_pow_p, lax.pow_p})
# These only choose and place the elements of their floating operands.
_MOVES = frozenset({
    lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p, lax.rev_p, lax.tile_p,
    lax.slice_p, lax.dynamic_slice_p, lax.gather_p, lax.split_p, lax.unstack_p, lax.stack_p,
    lax.concatenate_p, lax.pad_p, lax.select_n_p, lax.dynamic_update_slice_p,
})  # fmt: skip


class _Root(NamedTuple):
    """``value`` to the ``power``, where ``value`` is the radicand's root of an even degree."""

    value: Any
    radicand: Any
    degree: int
    power: int = 1


class _Multiple(NamedTuple):
    """An array as a product. The coefficient has its type, and the roots broadcast to it."""

    coefficient: Any
    roots: tuple[_Root, ...] = ()


def with_roots_cancelled(program: Any, operands: Sequence[Any]) -> Any:
    """A jaxpr with the same results. It is the same one if no root of a series cancels."""
    if not _may_have_roots(program):
        return program
    rewriter = _Rewriter()

    def rewritten(*arrays: Any) -> list[Any]:
        rewriter.varying.update(id(arrays[i]) for i in varying(operands))
        return rewriter.run(program, arrays)

    result = jax.make_jaxpr(rewritten)(*map(value_of, operands))
    return result if rewriter.has_cancelled else program


def _may_have_roots(program: Any) -> bool:
    return any(
        _may_be_root(e) or (_is_call(e) and _may_have_roots(e.params["jaxpr"]))
        for e in getattr(program, "jaxpr", program).eqns
    )


def _is_call(equation: JaxprEqn) -> bool:
    return equation.primitive in (primitives.jit_p, primitives.remat_p)


def _is_hypot(equation: JaxprEqn) -> bool:
    """``jnp.hypot`` is no primitive, and another function may share its name."""
    if equation.params["name"] != "hypot" or len(equation.invars) != 2:
        return False
    known = jax.make_jaxpr(jnp.hypot)(*(v.aval for v in equation.invars)).eqns[-1]
    return str(known.params["jaxpr"]) == str(equation.params["jaxpr"])


def _may_be_root(equation: JaxprEqn) -> bool:
    if equation.primitive is primitives.jit_p:
        return _is_hypot(equation)
    if equation.primitive is lax.abs_p:
        return jnp.issubdtype(equation.invars[0].aval.dtype, jnp.complexfloating)  # type: ignore[attr-defined]
    return equation.primitive in (norm_p, lax.sqrt_p, lax.pow_p)


class _Rewriter:
    """Binds each equation again. Arrays are known by their ids, and `_results` keeps them alive."""

    def __init__(self) -> None:
        self.varying: set[int] = set()
        self.has_cancelled = False
        self._multiples: dict[int, _Multiple] = {}
        self._numbers: dict[int, Any] = {}
        self._results: dict[Any, tuple[Sequence[Any], list[Any]]] = {}

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        return walk(program, operands, self._apply)

    def _call(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.run(jax.make_jaxpr(function)(*operands), operands)[0]

    def _once(
        self, function: Callable[..., list[Any]], equation: JaxprEqn, operands: Sequence[Any]
    ) -> list[Any]:
        """Equal expressions give the same arrays, so that ‖x‖·‖x‖ is seen to be a square."""
        types = (*map(jax.typeof, operands), *(v.aval for v in equation.outvars))
        arrays = tuple(np.asarray(x).tobytes() if _is_literal(x) else id(x) for x in operands)
        key: Any = function, equation.primitive, tuple(equation.params.items()), types, arrays
        try:
            hash(key)
        except TypeError:
            key = object()
        if equation.effects:
            key = object()
        if key not in self._results:
            self._results[key] = operands, function(equation, operands)
        return self._results[key][1]

    def _apply(self, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        if equation.primitive is primitives.jit_p and not _is_hypot(equation):
            return self.run(equation.params["jaxpr"], operands)
        results = self._once(self._rewritten, equation, operands)
        if self.varying.intersection(map(id, operands)):
            self.varying.update(map(id, results))
        return results

    def _rewritten(self, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        multiples = [self._multiples.get(id(x), _Multiple(x)) for x in operands]
        has_roots = any(multiple.roots for multiple in multiples)
        if primitive is primitives.remat_p and not equation.effects:
            # A checkpoint is given up only if a root goes in or comes out.
            inside = self.run(params["jaxpr"], operands)
            if has_roots or any(id(y) in self._multiples for y in inside):
                return inside
        if has_roots and primitive is lax.mul_p:
            return [self._product(equation, operands, *multiples)]
        if primitive is lax.dot_general_p and _is_inner_product(equation, multiples):
            return [self._call(lambda a, b: jnp.sum(fenced(a * b)), *operands)]
        if primitive in _POWERS and multiples[0].roots:
            x, exponent = (*operands, params.get("y", 2))[:2]
            # An array of exponents may have more elements than x.
            number: Any = None if jnp.ndim(exponent) else self._number(exponent)
            if _is_whole(number):
                return [self._whole_power(x, int(number))]
            if number is None and not jnp.iscomplexobj(exponent):
                return [self._traced_power(equation, x, exponent)]
        results = _bind(equation, operands)
        if not equation.outvars or not is_inexact(equation.outvars[0].aval):
            return results
        if primitive in (lax.convert_element_type_p, lax.broadcast_in_dim_p):
            self._numbers[id(results[0])] = self._number(operands[0])
        if _may_be_root(equation):
            varies = self.varying.intersection(map(id, operands))
            if varies and (root := self._root(equation, operands, *results)):
                self._multiples[id(results[0])] = root
        elif primitive in _SCALINGS and multiples[0].roots:
            (coefficient,) = _bind(equation, [multiples[0].coefficient, *operands[1:]])
            self._multiples[id(results[0])] = _Multiple(coefficient, multiples[0].roots)
        elif primitive in _MOVES and has_roots:
            self._multiples.update(
                zip(map(id, results), self._moved(equation, multiples), strict=False)
            )
        return results

    def _number(self, x: Any) -> Any:
        """The value that every element has, if it is known."""
        return np.asarray(x).item() if _is_literal(x) else self._numbers.get(id(x))

    def _root(self, equation: JaxprEqn, operands: Sequence[Any], y: jax.Array) -> _Multiple | None:
        x, one = operands[0], zeros(y) + 1
        if equation.primitive in (lax.abs_p, primitives.jit_p):
            a, b = (x.real, x.imag) if len(operands) == 1 else (one * x, one * operands[1])
            return _Multiple(one, (_Root(y, _widened(a) ** 2 + _widened(b) ** 2, 2),))
        if equation.primitive is not norm_p:
            is_square_root = equation.primitive is lax.sqrt_p or self._number(operands[1]) == 0.5
            if not is_square_root or jnp.iscomplexobj(x):
                return None
            return _Multiple(one, (_Root(y, x * jnp.where(x < 0, jnp.nan, 1).astype(x.dtype), 2),))
        p, axis = equation.params["p"], len(equation.params.get("mapped", ()))
        if not _is_whole(p / 2):
            return None
        # Higher powers than squares would leave the range of floats at everyday sizes.
        scale = one if p == 2 else lax.stop_gradient(jnp.where(y == 0, 1, y))

        def sum_of_powers(x: jax.Array, scale: jax.Array) -> jax.Array:
            return jnp.sum(fenced((x / jnp.expand_dims(scale, axis)) ** int(p)), axis)

        radicand = self._call(sum_of_powers, x, scale)
        return _Multiple(scale, (_Root(y / scale, radicand, int(p)),))

    def _moved(self, equation: JaxprEqn, multiples: Sequence[_Multiple]) -> list[_Multiple]:
        """Coefficients and roots move alike. An operand that has no roots gets some that are 1."""
        kinds = {tuple(root[2:] for root in m.roots) for m in multiples if m.roots}
        fill = equation.params.get("fill_value")  # Only NaN is the same for all the factors.
        if len(kinds) > 1 or not (fill is None or np.isnan(fill)):
            return []

        def move(index: int, field: str) -> list[Any]:
            parts = {i: getattr(m.roots[index], field) for i, m in enumerate(multiples) if m.roots}
            dtype = jnp.result_type(*parts.values())
            arrays = [m.coefficient for m in multiples]
            for i, like in enumerate(arrays):
                if not is_inexact(jax.typeof(like)):
                    continue
                ones = (zeros(like) + 1).astype(dtype)
                is_ready = i in parts and (parts[i].shape, parts[i].dtype) == (ones.shape, dtype)
                arrays[i] = parts[i] if is_ready else parts.get(i, 1) * ones
            return self._once(_bind, equation, arrays)

        roots = [
            [
                _Root(*pair, *kind)
                for pair in zip(move(i, "value"), move(i, "radicand"), strict=True)
            ]
            for i, kind in enumerate(kinds.pop())
        ]
        coefficients = _bind(equation, [m.coefficient for m in multiples])
        return [_Multiple(c, tuple(rest)) for c, *rest in zip(coefficients, *roots, strict=True)]

    def _product(
        self, equation: JaxprEqn, operands: Sequence[Any], left: _Multiple, right: _Multiple
    ) -> jax.Array:
        roots: dict[int, _Root] = {}
        for root in (*left.roots, *right.roots):
            earlier = roots.get(id(root.radicand), root._replace(power=0))
            roots[id(root.radicand)] = root._replace(power=earlier.power + root.power)
        radicands = [root.radicand for root in roots.values() if root.power >= root.degree]
        rest = [root._replace(power=root.power % root.degree) for root in roots.values()]
        rest = [root for root in rest if root.power]
        (result,) = _bind(equation, operands)
        if radicands:
            self.has_cancelled = True
            # In this order no partial product leaves the range where the result does not.
            factors = [left.coefficient, *radicands, right.coefficient]
            coefficient = _cast(functools.reduce(jnp.multiply, factors), result)
            result = _cast(math.prod((r.value**r.power for r in rest), start=coefficient), result)
        else:
            (coefficient,) = _bind(equation, [left.coefficient, right.coefficient])
        if rest:
            self._multiples[id(result)] = _Multiple(coefficient, tuple(rest))
        return result

    def _period(self, x: jax.Array) -> int:
        """The least power of x in which no root is left."""
        roots = self._multiples[id(x)].roots
        return math.lcm(*(root.degree // math.gcd(root.degree, root.power) for root in roots))

    def _whole_power(self, x: jax.Array, exponent: int) -> jax.Array:
        period = self._period(x)
        periods, rest = divmod(exponent, period)

        def by_products(x: jax.Array) -> jax.Array:
            whole = [functools.reduce(lax.mul, [x] * period) ** periods] if periods else []
            return functools.reduce(lax.mul, whole + [x] * rest)

        return self._call(by_products, x)

    def _traced_power(self, equation: JaxprEqn, x: jax.Array, exponent: Any) -> jax.Array:
        period = self._period(x)
        cancels = jnp.remainder(exponent, period) == 0
        periods = jnp.where(cancels, exponent / period, 1).astype(x.dtype)
        cancelled = lax.pow(self._whole_power(x, period), periods)
        return jnp.where(cancels, cancelled, *_bind(equation, [x, exponent]))


def _is_inner_product(equation: JaxprEqn, multiples: Sequence[_Multiple]) -> bool:
    result: Any = equation.outvars[0].aval
    return result.shape == () and all(
        m.roots and m.coefficient.ndim == 1 and m.coefficient.dtype == result.dtype
        for m in multiples
    )


def _bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    return as_function(equation)(*operands)


def _cast(x: jax.Array, like: jax.Array) -> jax.Array:
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(working_dtype(x.dtype))


def _is_literal(x: Any) -> bool:
    return not isinstance(x, jax.Array | jax.Ref) and getattr(x, "shape", ()) == ()


def _is_whole(number: Any) -> bool:
    return isinstance(number, int | float) and number >= 1 and float(number).is_integer()
