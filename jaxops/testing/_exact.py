"""True derivatives of an mpmath function, and the errors of computed ones.

Derivatives are finite differences. The step is so short that its error is negligible beside the
rounding of x, and the precision so high that what cancels leaves every normal number intact.
"""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np

# A step is this many bits below its variable, so every sample rounds to the point in float64.
_STEP_BITS = 80
_GUARD_BITS = 32
_MOST_RETRIES = 8

Function = Callable[[list[Any]], list[Any]]


class UnfitReference(Exception):
    """The reference gives no derivatives at a point."""


class Exact(NamedTuple):
    """Object arrays of mpmath numbers, indexed by order, variable and element of the result."""

    derivatives: np.ndarray
    scales: np.ndarray
    """|f⁽ⁿ⁾| + Σ |xⱼ·∂f⁽ⁿ⁾/∂xⱼ| over all variables."""


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def exact_derivatives(reference: Callable[..., Any], point: Sequence[Any], order: int) -> Exact:
    """Differentiate along each element of the point's floating operands, which share a dtype."""
    floats = [x for x in point if is_inexact(x)]
    info = jnp.finfo(floats[0].dtype)
    with mpmath.workprec(53):
        x = [mpmath.mpmathify(value) for array in floats for value in array.ravel().tolist()]
    function = functools.partial(_evaluate, reference, point)
    parts = [_along(function, x, variable, order, info) for variable in range(len(x))]
    return Exact(*(np.stack(arrays, axis=1) for arrays in zip(*parts, strict=True)))


@mpmath.workprec(53)
def scaled_error(got: Any, true: Any, scale: Any, dtype: Any) -> float:
    """The error in units of eps·scale. It is 0 for the right underflow or overflow."""
    info = jnp.finfo(dtype)
    got = complex(got)
    if abs(true) < float(info.tiny) and abs(got) <= float(info.tiny):
        return 0.0
    if abs(true) > float(info.max) and got == (math.inf if true.real > 0 else -math.inf):
        return 0.0
    if not (scale and np.isfinite(got)):
        return math.inf
    return float(min(abs(got - true) / (float(info.eps) * scale), np.finfo(float).max))


def _evaluate(reference: Callable[..., Any], point: Sequence[Any], x: list[Any]) -> list[Any]:
    """The elements of the reference's result, with ``x`` for those of the floating operands."""
    remaining, operands = iter(x), []
    for like in point:
        if is_inexact(like):
            operands.append(np.fromiter(remaining, object, like.size).reshape(like.shape)[()])
        else:
            operands.append(like if like.ndim else like.item())
    try:
        results = list(_elements(reference(*operands)))
    except Exception as error:
        raise UnfitReference(f"raises {type(error).__name__}: {error}") from error
    if any(isinstance(y, float | complex) for y in results):
        raise UnfitReference(
            "gives a float, which has too few digits; compute with mpmath and not with math, "
            "and return a constant as mpmath.mpf"
        )
    results, is_real = list(map(mpmath.mpmathify, results)), isinstance(x[0], mpmath.mpf)
    for y in results:
        if not mpmath.isfinite(y) or (is_real and y.imag):
            raise UnfitReference(f"gives {mpmath.nstr(y)}, on the point or right beside it")
    return results


def _elements(result: Any) -> Iterator[Any]:
    if isinstance(result, np.ndarray):
        yield from _elements(result.tolist())
    elif isinstance(result, list | tuple | mpmath.matrix):
        for part in result:
            yield from _elements(part)
    elif isinstance(result, numbers.Number):
        yield result
    else:
        raise TypeError(f"the result must hold numbers, got {reprlib.repr(result)}")


def _step(x: Any) -> Any:
    size = min(abs(x), 1) or np.finfo(float).tiny
    return mpmath.ldexp(1, mpmath.mag(size) - _STEP_BITS)


def _moved(x: list[Any], variable: int, distance: Any) -> list[Any]:
    return [mpmath.fadd(v, distance, exact=True) if i == variable else v for i, v in enumerate(x)]


def _differences(function: Function, x: list[Any], variable: int, step: Any, order: int) -> Any:
    """Forward difference quotients of orders 0 to ``order``, each from x onwards."""
    table = np.array([function(_moved(x, variable, k * step)) for k in range(order + 1)], object)
    rows = [table[0]]
    for n in range(1, order + 1):
        table = table[1:] - table[:-1]
        rows.append(table[0] * step**-n)
    return np.array(rows, object)


def _along(function: Function, x: list[Any], variable: int, order: int, info: Any) -> Any:
    step = _step(x[variable])
    precision, noise = _precision(function, x, variable, order, info)
    with mpmath.workprec(precision):
        # The samples start one step before the point, so that they show a kink on it.
        rows = _differences(function, _moved(x, variable, -step), variable, step, order + 1)
        _require_smooth(function, x, variable, rows, noise)
        derivatives = rows[:-1] + rows[1:] * step
        scales = abs(derivatives) + abs(rows[1:] * x[variable])
        for other, value in enumerate(x):
            if other != variable and value:
                beside = _moved(x, other, _step(value))
                change = _differences(function, beside, variable, step, order) - derivatives
                scales += abs(change * (value / _step(value)))
    return derivatives, scales


def _precision(function: Function, x: list[Any], variable: int, order: int, info: Any) -> Any:
    """Bits that keep each quotient's rounding below the least normal number, and the noise left."""
    step, size = _step(x[variable]), max(1, *map(abs, x))
    amplification = (2 / step) ** order * size * len(x) * 2 ** (_STEP_BITS + _GUARD_BITS)
    allowed = float(info.tiny) / amplification
    precision = mpmath.mag(size / allowed) + _GUARD_BITS
    sample = _moved(x, variable, step)
    for _ in range(_MOST_RETRIES):
        with mpmath.workprec(precision):
            coarse = function(sample)
        with mpmath.workprec(precision + 2 * _GUARD_BITS):
            fine = function(sample)
        # A result that overflows by far needs no more bits than one that just fits.
        noise = [allowed * max(1, abs(y) / float(info.max)) for y in fine]
        seen = [
            max(abs(a - b), mpmath.ldexp(abs(b), -precision))
            for a, b in zip(coarse, fine, strict=True)
        ]
        excess = max((a / b for a, b in zip(seen, noise, strict=True)), default=0)
        if excess <= 1:
            return precision, noise
        precision += min(mpmath.mag(excess), precision + 1024) + _GUARD_BITS
    raise UnfitReference("does not settle as the precision grows")


def _require_smooth(
    function: Function, x: list[Any], variable: int, rows: np.ndarray, noise: list[Any]
) -> None:
    """Across a kink or a jump, the highest quotient doubles or more when the step is halved."""
    step, top = _step(x[variable]), len(rows) - 1
    suspects = [
        k
        for k, (lower, highest) in enumerate(abs(rows[-2:].T))
        if highest > max(lower / (step * 2**_GUARD_BITS), noise[k] * (4 / step) ** top)
    ]
    if suspects:
        halved = _differences(function, _moved(x, variable, -step / 2), variable, step / 2, top)
        if any(abs(halved[top, k]) > 1.5 * abs(rows[top, k]) for k in suspects):
            raise UnfitReference(
                "is not smooth; on a kink, have it choose its branch by float(x), not by x"
            )
