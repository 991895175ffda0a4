"""An operator under test, flattened to a function of arrays, and what it should compute."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.testing._compare import same_values
from jaxops.testing._probe import quick_jit

Function = Callable[..., Any]
Arrays = Sequence[Any]

BATCH = 4


def unwrapped(op: Any) -> Any:
    """The function behind a ``functools.partial``, or else the function itself."""
    return getattr(op, "func", op)


class Truth(NamedTuple):
    """The right answers at one point."""

    value: list[np.ndarray]
    tangent: list[np.ndarray]
    """Of the float results, along `Subject.direction`."""
    gradients: list[list[np.ndarray]]
    """That of `Subject.loss`, then its successive derivatives along `Subject.direction`."""

    @property
    def first_order(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return self.value, self.gradients[0]


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def floats(arrays: Arrays) -> list[Any]:
    """The arrays that have derivatives: real floats and complex ones."""
    return [x for x in arrays if is_inexact(x)]


def pattern(arrays: Arrays, seed: int) -> list[np.ndarray]:
    """Arrays of the same types, with unequal entries near 1 that every float holds exactly."""
    generator = np.random.default_rng(seed)

    def like(x: Any) -> np.ndarray:
        real, imaginary = generator.integers(32, 96, (2, *x.shape)) / 64
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)

    return list(map(like, arrays))


def dot(arrays: Arrays, weights: Arrays) -> jax.Array:
    terms = [jnp.sum(x * w.astype(x.dtype)).real for x, w in zip(arrays, weights, strict=True)]
    return sum((term.astype(terms[0].dtype) for term in terms[1:]), terms[0])


def replace(arrays: Arrays, positions: Sequence[int], values: Arrays) -> list[Any]:
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, x) for i, x in enumerate(arrays)]


def widen(x: np.ndarray) -> np.ndarray:
    if is_inexact(x):
        return x.astype(np.float64 if is_float(x) else np.complex128)
    return x


def cast_like(arrays: Arrays, types: Arrays) -> list[np.ndarray]:
    with np.errstate(over="ignore"):
        return [np.asarray(x).astype(like.dtype) for x, like in zip(arrays, types, strict=True)]


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *members: np.stack(members), *trees)


class Subject:
    """A structured operator; the other kinds refine it.

    Attributes:
        leaves: The example's arrays, as NumPy's.
        moving: The positions of the float leaves, along which derivatives are taken.
        linear: Per operand in which the operator is linear, the positions of its float leaves.
    """

    kind = "structured"

    def __init__(
        self,
        op: Function,
        reference: Any,
        operands: Arrays,
        *,
        dtypes: Sequence[np.dtype],
        order: int,
        linear: Sequence[int],
        tolerance: float,
    ) -> None:
        self.op, self.reference = op, reference
        self.dtypes, self.order, self.tolerance = dtypes, order, tolerance
        self.leaves, self._tree = jax.tree.flatten(tuple(operands))
        self.moving = [i for i, x in enumerate(self.leaves) if is_inexact(x)]
        self.direction = pattern(floats(self.leaves), seed=1)
        positions = self.operands(range(len(self.leaves)))
        self.linear = {
            operand: [i for i in jax.tree.leaves(positions[operand]) if i in self.moving]
            for operand in linear
        }

    @property
    def transposable(self) -> list[int]:
        """The operands outside `linear` for which a declared operator has a transpose rule."""
        declared = unwrapped(self.op)
        rules = () if getattr(self.op, "args", ()) else getattr(declared, "_transposes", ())
        return [i for i in self.moving if i < len(rules) and rules[i] and i not in self.linear]

    def operands(self, leaves: Any) -> tuple[Any, ...]:
        return jax.tree.unflatten(self._tree, leaves)

    def call(self, *leaves: Any) -> list[Any]:
        return jax.tree.leaves(self.op(*self.operands(leaves)))

    def call_reference(self, *leaves: Any) -> Any:
        """Integer leaves stay concrete, so that a reference may loop over offsets."""
        mixed = [
            x if is_inexact(example) else example
            for x, example in zip(leaves, self.leaves, strict=True)
        ]
        return self.reference(*self.operands(mixed))

    def types_for(self, *leaves: Any) -> Any:
        return jax.eval_shape(self.call_reference, *leaves)

    @functools.cached_property
    def types(self) -> list[Any]:
        return jax.tree.leaves(self.types_for(*self.leaves))

    @functools.cached_property
    def weights(self) -> list[np.ndarray]:
        return pattern(floats(self.types), seed=2)

    @property
    def differentiable(self) -> bool:
        return bool(self.moving and self.weights)

    def of_floats(self, leaves: Arrays, call: Function | None = None) -> Function:
        """The float results as a function of the list of float leaves."""
        return lambda xs: floats((call or self.call)(*replace(leaves, self.moving, xs)))

    def loss(self, leaves: Arrays, call: Function | None = None) -> Function:
        return lambda xs: dot(self.of_floats(leaves, call)(xs), self.weights)

    def first_order(self, call: Function | None = None) -> Function:
        """A function of the leaves that gives what `Truth.first_order` holds."""
        call = call or self.call

        def value_and_gradient(*leaves: Any) -> Any:
            if not self.differentiable:
                return call(*leaves), []

            def loss(xs: Arrays) -> Any:
                value = call(*replace(leaves, self.moving, xs))
                return dot(floats(value), self.weights), value

            return jax.grad(loss, has_aux=True)(floats(leaves))[::-1]

        return value_and_gradient

    def jit(self, function: Function) -> Any:
        return quick_jit(function)

    def expect(self, got: Any, expected: Any, order: int = 0) -> None:
        same_values(got, expected, self.tolerance_at(order), order)

    def tolerance_at(self, order: int) -> float | None:
        return self.tolerance

    @functools.cached_property
    def truth(self) -> Truth:
        return self.truth_at(self.leaves)

    def truth_at(self, leaves: Arrays) -> Truth:
        """From the reference in float64, rounded to the types that it has for these leaves."""
        types = jax.tree.leaves(self.types_for(*leaves))
        program = self._reference_program
        with jax.enable_x64(True):
            value, tangent, gradients = program(*map(widen, leaves))
        return Truth(
            cast_like(value, types),
            cast_like(tangent, floats(types)) if tangent else [],
            [cast_like(g, floats(leaves)) if g else [] for g in gradients],
        )

    @functools.cached_property
    def _reference_program(self) -> Function:
        def call(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(self.call_reference(*leaves))

        differentiable = self.differentiable

        def program(*leaves: Any) -> Any:
            if not differentiable:
                return call(*leaves), [], [[]]
            direction = [widen(v) for v in self.direction]

            def tower(xs: Arrays, order: int) -> tuple[Any, list[Any]]:
                if order == 1:
                    return jax.grad(self.loss(leaves, call))(xs), []
                below = functools.partial(tower, order=order - 1)
                last, top, lower = jax.jvp(below, (xs,), (direction,), has_aux=True)
                return top, [*lower, last]

            top, lower = tower(floats(leaves), self.order)
            tangent = jax.jvp(self.of_floats(leaves, call), (floats(leaves),), (direction,))[1]
            return call(*leaves), tangent, [*lower, top]

        return quick_jit(program)

    def member(self, index: int) -> list[np.ndarray]:
        """Another valid point. Only floats can be varied without knowing what they mean."""
        scale = 1 + index / 128
        return [np.asarray(x * scale).astype(x.dtype) if is_float(x) else x for x in self.leaves]

    @functools.cached_property
    def batch(self) -> list[np.ndarray]:
        return stack([self.member(index) for index in range(BATCH)])

    def looped(self, mapped: Sequence[int] | None = None) -> Truth:
        """The truth at each member of the batch, with only the ``mapped`` leaves changing."""
        mapped = range(len(self.leaves)) if mapped is None else mapped
        points = [
            replace(self.leaves, mapped, [self.batch[i][index, ...] for i in mapped])
            for index in range(BATCH)
        ]
        return stack([self.truth_at(point) for point in points])

    def in_dtype(self, dtype: np.dtype) -> list[np.ndarray]:
        """The example with its floats in another dtype."""
        return [convert(x, dtype) if is_float(x) else x for x in self.leaves]


class Elementwise(Subject):
    """Its leaves are vectors of one length and dtype, which together list the points to try."""

    kind = "elementwise"

    def call_reference(self, *leaves: Any) -> Any:
        return self.reference(*leaves)

    def member(self, index: int) -> list[np.ndarray]:
        return [np.roll(x, index) for x in self.leaves]

    def in_dtype(self, dtype: np.dtype) -> list[np.ndarray]:
        return [convert(x, dtype) for x in self.leaves]


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype == dtype:
        return x
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.asarray(x + 0.375j * pattern([x], seed=3)[0]).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        # Away from zero, so that no divisor vanishes.
        whole, info = np.sign(x) * np.ceil(np.abs(np.nan_to_num(x))), jnp.iinfo(dtype)
        x = np.clip(whole if info.min else np.abs(whole), info.min // 2, info.max // 2)
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(dtype)
