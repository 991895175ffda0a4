"""Checks on the kinds of input that an operator takes."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.testing._compare import require, same_types, step
from jaxops.testing._probe import Probe, judge, quick_jit, run_together
from jaxops.testing._subject import Subject, cast_like, dot, floats, pattern, replace, widen


def values(s: Subject) -> Iterator[Probe]:
    expected = s.types_for(*s.leaves)
    with step("eval_shape"):
        types = jax.eval_shape(lambda *leaves: s.op(*s.operands(leaves)), *s.leaves)
        trees: list[Any] = [
            jax.tree.structure(_lists_as_tuples(tree)) for tree in (types, expected)
        ]
        require(trees[0] == trees[1], "got the structure {}, expected {}".format(*trees))
        same_types(types, expected)
    on_device = s.operands(map(jnp.asarray, s.leaves))
    # Containers such as LoDTensor hold JAX arrays, whatever they were made from.
    on_host = [np.asarray(x) if isinstance(x, jax.Array) else x for x in on_device]
    for label, operands in [("an eager call", on_device), ("NumPy operands", on_host)]:
        with step(label):
            results = jax.tree.leaves(s.op(*operands))
            for result in results:
                require(isinstance(result, jax.Array), f"got a {type(result).__name__}")
            s.expect(results, s.truth.value)
    yield Probe("jit", s.call, s.leaves, s.truth.value)


def _lists_as_tuples(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results


def scalars(s: Subject) -> None:
    numbers = [x[0].item() for x in s.leaves]
    with step("Python scalars"):
        expected = jax.tree.leaves(s.types_for(*numbers))
        results = s.call(*numbers)
        same_types(results, expected)
        traced = jax.eval_shape(s.call, *numbers)
        for result, reference in zip([*results, *traced], expected * 2, strict=True):
            weak = jax.typeof(result).weak_type
            require(weak or not reference.weak_type, "got a strong type, expected a weak one")
        if jax.typeof(numbers[0]).dtype == s.dtypes[0]:
            # Among the other points, which set the scale of the tolerance.
            whole = zip(results, s.truth.value, strict=True)
            s.expect([np.concatenate([np.ravel(y), rest[1:]]) for y, rest in whole], s.truth.value)
    narrowest = s.in_dtype(min(s.dtypes, key=lambda dtype: dtype.itemsize))
    for i in range(len(numbers)) if len(numbers) > 1 else ():
        with step(f"a Python scalar as operand {i}"):
            _same_types_as_reference(s, replace(narrowest, [i], [numbers[i]]))
    with step("arrays"):
        weak = any(result.weak_type for result in jax.eval_shape(s.call, *s.leaves))
        require(not weak, "got a weak type from strong operands")


def _same_types_as_reference(s: Subject, leaves: Any) -> None:
    same_types(jax.eval_shape(s.call, *leaves), s.types_for(*leaves))


def dtypes(s: Subject) -> Iterator[Probe]:
    available = [d for d in s.dtypes if jax.dtypes.canonicalize_dtype(d) == d]
    for dtype in available:
        with step(dtype.name):
            probe = _in_dtype(s, dtype)
        yield probe
    with jax.enable_x64(True):
        for dtype in s.dtypes:
            if dtype not in available:
                with step(dtype.name):
                    probe = _in_dtype(s, dtype)
                    (result,) = run_together([probe])
                judge(probe, result, s.tolerance)
    if s.kind == "elementwise" and len(s.leaves) > 1:
        for first, rest in itertools.permutations(available, 2):
            with step(f"{first} mixed with {rest}"):
                _same_types_as_reference(s, [s.in_dtype(first)[0], *s.in_dtype(rest)[1:]])


def _in_dtype(s: Subject, dtype: np.dtype) -> Probe:
    leaves = s.in_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return Probe(dtype.name, s.first_order(), leaves, s.truth_at(leaves).first_order, order=1)
    moving = [i for i, x in enumerate(leaves) if jnp.iscomplexobj(x)]

    def with_derivatives(call: Any) -> Any:
        def function(*leaves: Any) -> Any:
            xs = [leaves[i] for i in moving]
            if not xs:
                return jax.tree.leaves(call(*leaves))

            def results(xs: Any) -> Any:
                value = jax.tree.leaves(call(*replace(leaves, moving, xs)))
                return floats(value), value

            ys, linear, value = jax.linearize(results, xs, has_aux=True)
            (gradient,) = jax.linear_transpose(linear, xs)(pattern(ys, seed=2))
            return [*value, *linear(pattern(xs, seed=1)), *gradient]

        return function

    reference = with_derivatives(s.call_reference)
    types = jax.eval_shape(reference, *leaves)
    with jax.enable_x64(True):
        expected = cast_like(quick_jit(reference)(*map(widen, leaves)), types)
    return Probe(dtype.name, with_derivatives(s.call), leaves, expected, order=1)


def shapes(s: Subject) -> Iterator[Probe]:
    def reshaped(select: Any) -> Any:
        return lambda *leaves: (s.call(*map(select, leaves)), list(map(select, s.call(*leaves))))

    yield Probe("0-d operands", reshaped(lambda x: x[1]), s.leaves)
    yield Probe("zero-size operands", reshaped(lambda x: x[:0].reshape(3, 0)), s.leaves)
    yield Probe("operands of rank 3", reshaped(lambda x: x.reshape(2, -1, 2)), s.leaves)


def broadcasting(s: Subject) -> Iterator[Probe]:
    if len(s.leaves) < 2:
        return

    def outcome(call: Any, leaves: Any) -> Any:
        def loss(xs: Any) -> Any:
            results = floats(s.of_floats(leaves, call)(xs))
            return dot(results, pattern(results, seed=2))

        return call(*leaves), jax.grad(loss)(floats(leaves)) if s.differentiable else []

    def both_ways(*leaves: Any) -> Any:
        first, second, *others = leaves
        leaves = (first[:3, None], second[:4], *(x[0] for x in others))
        by_hand = outcome(lambda *xs: s.call(*jnp.broadcast_arrays(*xs)), leaves)
        return outcome(s.call, leaves), by_hand

    yield Probe("shapes (3, 1) and (4,), with gradients", both_ways, s.leaves, order=1)
