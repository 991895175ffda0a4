"""Checks on every way of differentiating."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet as taylor_mode

from jaxops.testing._probe import Probe
from jaxops.testing._subject import Arrays, Subject, dot, floats, is_inexact, pattern, replace


def jvp(s: Subject) -> Iterator[Probe]:
    def forward(*leaves: Any) -> Any:
        return jax.jvp(s.of_floats(leaves), (floats(leaves),), (s.direction,))

    def doubled(*leaves: Any) -> Any:
        twice = [v + v for v in s.direction]
        tangents = jax.jvp(s.of_floats(leaves), (floats(leaves),), (twice,))[1]
        return tangents, [t + t for t in forward(*leaves)[1]]

    label = "a rule must be linear in its first argument, the tangent; doubling that"
    yield Probe(label, doubled, s.leaves, order=1)
    yield Probe("jvp", forward, s.leaves, (floats(s.truth.value), s.truth.tangent), order=1)


def grad(s: Subject) -> Iterator[Probe]:
    def pulled_back(*leaves: Any) -> Any:
        return jax.vjp(s.of_floats(leaves), floats(leaves))[1](s.weights)

    def nested(order: int, *leaves: Any) -> Any:
        gradient = jax.grad(s.loss(leaves))
        for _ in range(order - 1):
            gradient = jax.grad(functools.partial(along_direction, gradient))
        return gradient(floats(leaves))

    def along_direction(gradient: Any, xs: Arrays) -> Any:
        return dot(gradient(xs), s.direction)

    yield Probe("vjp", pulled_back, s.leaves, s.truth.gradients[0], order=1)
    for order, expected in enumerate(s.truth.gradients[1:], start=2):
        yield Probe(f"order {order}", functools.partial(nested, order), s.leaves, expected, order)


def jacobians(s: Subject) -> Iterator[Probe]:
    def jacfwd(*leaves: Any) -> Any:
        return jax.jacfwd(s.loss(leaves))(floats(leaves))

    def jacrev(*leaves: Any) -> Any:
        return jax.jacrev(s.loss(leaves))(floats(leaves))

    def hessian(*leaves: Any) -> Any:
        def times(block: Any, v: Any) -> Any:
            return jnp.tensordot(block, v, v.ndim, precision="highest")

        rows = jax.hessian(s.loss(leaves))(floats(leaves))
        return [sum(map(times, row, s.direction)) for row in rows]

    yield Probe("jacrev", jacrev, s.leaves, s.truth.gradients[0], order=1)
    if any(map(jnp.iscomplexobj, s.leaves)):
        return  # JAX has no jacfwd for a real function of complex numbers.
    yield Probe("jacfwd", jacfwd, s.leaves, s.truth.gradients[0], order=1)
    if s.order > 1:
        yield Probe("hessian", hessian, s.leaves, s.truth.gradients[1], order=2)


def transpose(s: Subject) -> Iterator[Probe]:
    def linearized(*leaves: Any) -> Any:
        linear = jax.linearize(s.of_floats(leaves), floats(leaves))[1]
        return linear(s.direction), _transposed_twice(linear, s.direction, s.weights)

    def itself(positions: list[int], *leaves: Any) -> Any:
        def linear(xs: Arrays) -> Any:
            return floats(s.call(*replace(leaves, positions, xs)))

        return _transposed_twice(linear, [leaves[i] for i in positions], s.weights)

    def by_its_rule(position: int, *leaves: Any) -> Any:
        """Once only, as the operator may be linear in several operands together."""

        def affine(x: Any) -> Any:
            return floats(s.call(*replace(leaves, [position], [x])))

        return jax.linear_transpose(affine, leaves[position])(s.weights)

    tangent, gradient = s.truth.tangent, s.truth.gradients[0]
    label = "linearize, then linear_transpose once and twice"
    yield Probe(label, linearized, s.leaves, (tangent, gradient, tangent), order=1)
    for operand, positions in s.linear.items():
        label = f"linear_transpose in operand {operand}, once and twice"
        expected = [gradient[s.moving.index(i)] for i in positions], floats(s.truth.value)
        yield Probe(label, functools.partial(itself, positions), s.leaves, expected, order=1)
    for i in s.transposable:
        rule, label = functools.partial(by_its_rule, i), f"the transpose rule for operand {i}"
        yield Probe(label, rule, s.leaves, [gradient[s.moving.index(i)]], order=1)


def _transposed_twice(linear: Any, xs: Arrays, cotangents: Arrays) -> Any:
    once = jax.linear_transpose(linear, xs)
    return once(cotangents), jax.linear_transpose(once, cotangents)((xs,))


def zeros(s: Subject) -> Iterator[Probe]:
    def operand_by_operand(*leaves: Any) -> Any:
        def alone(i: int) -> Any:
            def loss(x: Any) -> Any:
                return dot(floats(s.call(*replace(leaves, [i], [x]))), s.weights)

            return jax.grad(loss)(leaves[i])

        return [alone(i) for i in s.moving]

    def result_by_result(*leaves: Any) -> Any:
        def alone(i: int) -> Any:
            results = s.of_floats(leaves)
            return jax.grad(lambda xs: dot([results(xs)[i]], [s.weights[i]]))(floats(leaves))

        return jax.tree.map(lambda *terms: sum(terms), *map(alone, range(len(s.weights))))

    def with_float0(*leaves: Any) -> Any:
        directions = iter(pattern(floats(leaves), seed=1))
        tangents = [next(directions) if is_inexact(x) else _no_tangent(x) for x in leaves]
        return floats(jax.jvp(s.call, list(leaves), tangents)[1])

    def integer_operand(whole: Any, *others: Any) -> Any:
        tangents = pattern(others, seed=1)
        as_float = functools.partial(s.call, whole.astype(others[0].dtype))
        got = jax.jvp(s.call, [whole, *others], [_no_tangent(whole), *tangents])[1]
        return floats(got), floats(jax.jvp(as_float, list(others), tangents)[1])

    gradient = s.truth.gradients[0]
    if len(s.moving) > 1:
        yield Probe("one operand at a time", operand_by_operand, s.leaves, gradient, order=1)
    if len(s.weights) > 1:
        yield Probe("one result at a time", result_by_result, s.leaves, gradient, order=1)
    if len(s.moving) < len(s.leaves):
        yield Probe("float0 tangents", with_float0, s.leaves, s.truth.tangent, order=1)
    if s.kind == "elementwise" and len(s.leaves) > 1:
        leaves = [s.in_dtype(np.dtype(np.int32))[0], *s.leaves[1:]]
        yield Probe("a float0 tangent for an integer operand 0", integer_operand, leaves, order=1)


def _no_tangent(x: Any) -> np.ndarray:
    return np.zeros(x.shape, jax.dtypes.float0)


def checkpoint(s: Subject) -> Iterator[Probe]:
    gradient = s.first_order(jax.checkpoint(s.call))
    yield Probe("grad of checkpoint", gradient, s.leaves, s.truth.first_order, order=1)


def custom_vjp(s: Subject) -> Iterator[Probe]:
    @jax.custom_vjp
    def wrapped(*leaves: Any) -> Any:
        return floats(s.call(*leaves))

    def backward(leaves: Arrays, cotangents: Arrays) -> Any:
        (gradient,) = jax.vjp(s.of_floats(leaves), floats(leaves))[1](cotangents)
        return tuple(replace([None] * len(leaves), s.moving, gradient))

    def gradient(*leaves: Any) -> Any:
        return jax.grad(s.loss(leaves, wrapped))(floats(leaves))

    wrapped.defvjp(lambda *leaves: (wrapped(*leaves), leaves), backward)
    yield Probe("inside both rules", gradient, s.leaves, s.truth.gradients[0], order=1)


def jet(s: Subject) -> Iterator[Probe]:
    order = min(s.order, 3)

    def derivatives(*leaves: Any) -> Any:
        def weighted(*xs: Any) -> Any:
            return sum(y * w for y, w in zip(floats(s.call(*xs)), s.weights, strict=True))

        series = [[v, *[np.zeros_like(v)] * (order - 1)] for v in s.direction]
        return [term.real for term in taylor_mode.jet(weighted, leaves, series)[1]]

    expected = [
        sum(g * v for g, v in zip(gradient, s.direction, strict=True)).real
        for gradient in s.truth.gradients[:order]
    ]
    yield Probe(f"orders 1 to {order}", derivatives, s.leaves, expected, order)
