"""Random operators: the eager draw is the truth, and the checks that only they need."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops.testing import _sharding
from jaxops.testing._compare import Failure, require, same_types, step
from jaxops.testing._probe import Probe
from jaxops.testing._subject import Arrays, Function, Subject, Truth, unwrapped, widen

SHAPE = (4, 6)
_SAMPLE = 2**16
# The chance that a right sampler fails the Kolmogorov-Smirnov test, for a given stream.
_SIGNIFICANCE = 1e-6
# Central differences in float64 with this step are good to about the bound beside it.
_STEP, _DIFFERENCE_ERROR = 2.0**-20, 1e-6


def takes(op: Function, parameter: str) -> bool:
    declared = getattr(unwrapped(op), "kind", None) == "random"
    return declared or parameter in inspect.signature(op).parameters


class Random(Subject):
    """Its first leaf is a key's data, and the others are the distribution's parameters."""

    kind = "random"

    def __init__(self, op: Function, reference: Any, operands: Arrays, **options: Any) -> None:
        self.sampler, self._takes_shape = op, takes(op, "shape")
        key = np.array([0, 2024], np.uint32)
        super().__init__(self._draw_from_data, reference, [key, *operands], **options)
        self.order = 1

    def draw(self, key: Any, shape: Any, operands: Arrays, dtype: Any = None) -> Any:
        dtype = dtype or self.dtypes[0]
        if self._takes_shape:
            return self.sampler(key, shape, *operands, dtype=dtype)
        first = jnp.broadcast_to(jnp.asarray(operands[0]).astype(dtype), shape)
        return self.sampler(key, first, *operands[1:])

    def _draw_from_data(self, data: Any, *operands: Any) -> Any:
        return self.draw(_typed(data), SHAPE, operands)

    def jit(self, function: Function) -> Any:
        return jax.jit(function)  # Other options than an eager call's could round differently.

    def types_for(self, *leaves: Any) -> Any:
        return jax.ShapeDtypeStruct(SHAPE, self.dtypes[0])

    def tolerance_at(self, order: int) -> float | None:
        return self.tolerance if order else None

    def truth_at(self, leaves: Arrays) -> Truth:
        value = [np.asarray(y) for y in self.call(*leaves)]
        return Truth(value, [], [[np.asarray(g) for g in self._gradient(*leaves)]])

    @functools.cached_property
    def _gradient(self) -> Function:
        return jax.jit(lambda *leaves: self.first_order()(*leaves)[1])

    def member(self, index: int) -> list[np.ndarray]:
        shrunk = [np.asarray(x * (1 - index / 128)).astype(x.dtype) for x in self.leaves[1:]]
        return [self.leaves[0] + np.uint32(index), *shrunk]


def _typed(data: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def values(s: Random) -> Iterator[Probe]:
    data, *operands = s.leaves
    with step("an eager call"):
        same_types(s.truth.value, s.types)
        s.expect(s.call(*s.leaves), s.truth.value)
        require(not np.isnan(widen(s.truth.value[0])).any(), "a draw is NaN")
    numbers = [x.item() if x.ndim == 0 else x for x in operands]
    yield Probe("jit", s.call, s.leaves, s.truth.value)
    yield Probe("jit with constant operands", lambda k: s.call(k, *numbers), [data], s.truth.value)


def keys(s: Random) -> Iterator[Probe]:
    data, *operands = s.leaves

    def legacy(data: Any, *operands: Any) -> Any:
        return tuple(s.draw(key, SHAPE, operands) for key in (data, jax.random.wrap_key_data(data)))

    with step("another key"):
        other = s.call(s.member(1)[0], *operands)
        require(not np.array_equal(other[0], s.truth.value[0]), "got the same draws")
    with step("rbg keys"):
        draw = jax.jit(lambda k: s.draw(jax.random.wrap_key_data(k, impl="rbg"), SHAPE, operands))
        first, second = (draw(np.array([1, 2, 3, last], np.uint32)) for last in (4, 5))
        same_types(first, s.types)
        require(not np.array_equal(first, second), "got the same draws from two keys")
    width = jax.eval_shape(jax.random.PRNGKey, 0).shape
    legacy_key = data if data.shape == width else np.resize(data, width)
    yield Probe("a legacy key beside a typed one", legacy, [legacy_key, *operands])


def key_reuse(s: Random) -> None:
    def draws(count: int, key: Any) -> Any:
        return [s.draw(key, SHAPE, s.leaves[1:]) for _ in range(count)]

    key = _typed(s.leaves[0])
    with jax.debug_key_reuse(True):
        with step("one draw"):
            jax.jit(functools.partial(draws, 1)).trace(key)
        try:
            jax.jit(functools.partial(draws, 2)).trace(key)
        except jax.errors.KeyReuseError:
            return
    raise Failure("two draws from one key raised no KeyReuseError")


def dtypes(s: Random) -> None:
    for dtype in s.dtypes[1:]:
        with step(dtype.name), jax.enable_x64(jax.enable_x64.value or dtype.itemsize > 4):
            draws = _sample(s, dtype)
            same_types(draws, jax.ShapeDtypeStruct(draws.shape, dtype))
            require(not np.isnan(widen(draws)).any(), "a draw is NaN")
            if s.reference is not None and not jnp.iscomplexobj(draws):
                _require_distribution(s, draws)


def shapes(s: Random) -> None:
    numbers = [x.flat[0] for x in s.leaves[1:]]

    def draws(data: Any) -> Any:
        return [s.draw(_typed(data), shape, numbers) for shape in ((), (3, 0))]

    with step("0-d and zero-size draws"):
        expected = [jax.ShapeDtypeStruct(shape, s.dtypes[0]) for shape in ((), (3, 0))]
        same_types(jax.jit(draws).lower(s.leaves[0]).out_info, expected)


def distribution(s: Random) -> None:
    with step(f"{_SAMPLE} draws"):
        _require_distribution(s, _sample(s, s.dtypes[0]))


def _sample(s: Random, dtype: np.dtype) -> np.ndarray:
    numbers = [x.flat[0] for x in s.leaves[1:]]
    draw = jax.jit(lambda data: s.draw(_typed(data), (_SAMPLE,), numbers, dtype))
    return np.asarray(draw(s.leaves[0]))


def _require_distribution(s: Random, draws: np.ndarray) -> None:
    """The Kolmogorov-Smirnov test, allowing for atoms and for each draw's rounding."""
    info, points = jnp.finfo(draws.dtype), np.sort(widen(draws))
    rounding = 2 * float(info.eps) * np.maximum(np.abs(points), float(info.tiny))
    numbers = [float(x.flat[0]) for x in s.leaves[1:]]
    with jax.enable_x64(True):
        low, high = (np.asarray(s.reference(points + d, *numbers)) for d in (-rounding, rounding))
    below = np.arange(points.size) / points.size
    gaps = np.maximum(low - below, below + 1 / points.size - high)
    worst = int(np.argmax(gaps))
    require(
        gaps[worst] <= math.sqrt(math.log(2 / _SIGNIFICANCE) / (2 * points.size)),
        f"a share of {below[worst]:.4f} lies below {points[worst]:.6g}, expected {high[worst]:.4f}",
    )


def grad(s: Random) -> None:
    """Pathwise derivatives in both modes against central differences, in float64."""
    data, *operands = s.leaves
    operands, weights = [widen(x) for x in operands], widen(s.weights[0])

    def derivatives(xs: Arrays, direction: Arrays) -> Any:
        draws, linear = jax.linearize(lambda xs: s.draw(_typed(data), SHAPE, xs, np.float64), xs)
        (gradient,) = jax.linear_transpose(linear, xs)(weights)
        return draws, linear(direction), gradient

    program = jax.jit(derivatives)
    for i, v in enumerate(map(widen, s.direction)):
        direction = [v if j == i else np.zeros_like(x) for j, x in enumerate(operands)]
        with step(f"operand {i} against finite differences"), jax.enable_x64(True):
            below, here, above = (
                jax.device_get(
                    program(
                        [x + h * d for x, d in zip(operands, direction, strict=True)], direction
                    )
                )
                for h in (-_STEP, 0, _STEP)
            )
            slope = (above[0] - below[0]) / (2 * _STEP)
            # Beside the draws themselves, a slope that is all rounding noise counts as zero.
            floor = np.abs(here[0]).max() * 2.0**-8
            _require_near(here[1], slope, floor, "the tangent")
            _require_near(np.sum(here[2][i] * v), np.sum(slope * weights), floor, "the gradient")


def _require_near(got: Any, expected: Any, floor: float, what: str) -> None:
    errors = np.abs(got - expected)
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    bound = _DIFFERENCE_ERROR * (np.abs(expected).max() + floor)
    require(errors[worst] <= bound, f"{what} is {got[worst]:.9g}, expected {expected[worst]:.9g}")


def symbolic_shapes(s: Random) -> Iterator[Probe]:
    def draw_like(like: Any, data: Any, *operands: Any) -> Any:
        return s.draw(_typed(data), like.shape, operands)

    like = np.zeros(SHAPE, np.float32)
    with step("export"):
        rows = jax.ShapeDtypeStruct(export.symbolic_shape(f"n, {SHAPE[1]}"), like.dtype)
        exported = export.export(jax.jit(draw_like))(rows, *s.leaves)
    yield Probe("calling the export", exported.call, [like, *s.leaves], s.truth.value)


def auto_sharding(s: Random) -> None:
    sharding = NamedSharding(_sharding.mesh_of(AxisType.Auto), P("x", "y"))
    with step("out_shardings"):
        compiled = jax.jit(s.call, out_shardings=sharding).lower(*s.leaves).compile()
        s.expect(compiled(*s.leaves), s.truth.value)
        _sharding.require_no_collective(compiled)


def explicit_sharding(s: Random) -> None:
    _sharding.explicit_sharding(s)
    if not (takes(s.sampler, "shape") and takes(s.sampler, "out_sharding")):
        return

    def draw(data: Any, *operands: Any) -> Any:
        options = {"dtype": s.dtypes[0], "out_sharding": P("x", "y")}
        return [s.sampler(_typed(data), SHAPE, *operands, **options)]

    with step("out_sharding"), jax.set_mesh(_sharding.mesh_of(AxisType.Explicit)):
        traced = jax.jit(draw).trace(*s.leaves)
        _sharding.require_spec(traced.out_info, "x", "y")
        compiled = traced.lower().compile()
        s.expect(compiled(*s.leaves), s.truth.value)
        _sharding.require_no_collective(compiled)
