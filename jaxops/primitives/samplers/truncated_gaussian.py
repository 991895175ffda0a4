"""Draws from the normal distribution cut to an interval.

A draw is anchor + std·offset, where the anchor is the point of [a, b] nearest the mean. The offset
is found directly, so it keeps its digits in narrow intervals and far tails.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops import define
from jaxops._operands import ArrayOperand
from jaxops.primitives.samplers.gaussian import is_valid_std
from jaxops.primitives.samplers.normal_functions import (
    central_quantile,
    mills,
    rounded,
    tail_quantile,
    two_sided_tail,
)
from jaxops.primitives.samplers.parameters import known, require, require_in_range

_NAME = "truncated_gaussian_random"
# A bound this many standard deviations from the anchor changes no draw and no gradient.
_OUT_OF_REACH = 40.0


def truncated_gaussian_random(
    key: ArrayLike,
    shape: Any,
    mean: ArrayOperand = 0.0,
    std: ArrayOperand = 1.0,
    a: ArrayOperand = -2.0,
    b: ArrayOperand = 2.0,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """Normal draws within the absolute bounds [a, b], as Paddle's operator, from a JAX key.

        draw = mean + std·Φ⁻¹((1 - u)·Φ((a - mean)/std) + u·Φ((b - mean)/std)),  u uniform

    The distribution is right wherever the dtype can resolve it: in far tails, in narrow intervals
    and within very wide or infinite bounds. All four parameters may be arrays that broadcast to
    ``shape``, and have pathwise derivatives of any order. ``std=0`` gives the mean clipped to the
    bounds, and ``a=b`` gives ``a``. A negative or infinite ``std``, an infinite mean, ``a > b`` or
    a NaN raises ``ValueError`` if it is concrete and gives NaN if it is traced. The other
    arguments are as for `gaussian_random`, except that ``dtype`` is real.

    >>> draws = truncated_gaussian_random(jax.random.key(0), (100_000,), a=10.0, b=11.0)
    >>> round(float(draws.mean()), 2)
    10.1
    """
    require(_NAME, "mean must be finite", lambda x: abs(x) < math.inf, mean=mean)
    require(_NAME, "std must be finite and not negative", is_valid_std, std=std)
    for name, bound in (("a", a), ("b", b)):
        require(_NAME, f"{name} must not be NaN", lambda x: x == x, **{name: bound})
    require(_NAME, "a must not exceed b", lambda a, b: a <= b, a=a, b=b)
    central = None
    if known(_NAME, lambda mean, a, b: (a <= mean) & (mean <= b), mean=mean, a=a, b=b):
        central = True
    elif known(_NAME, _is_clearly_in_tail, mean=mean, std=std, a=a, b=b):
        central = False
    draws = _truncated_gaussian_random(
        key, shape, mean, std, a, b, dtype=dtype, out_sharding=out_sharding, central=central
    )
    require_in_range(_NAME, draws, mean=mean, std=std)
    # A huge bound on its own side is as good as an infinite one.
    require_in_range(_NAME, draws, lambda a: a, a=a)
    require_in_range(_NAME, draws, lambda b: -b, b=b)
    return draws


def _is_clearly_in_tail(mean: Any, std: Any, a: Any, b: Any) -> Any:
    """Whether the mean is outside the bounds, by more than float32 could round away."""
    margin = 1e-6 * (abs(mean) + std) + 1e-30
    return (a - mean > margin) | (mean - b > margin)


class _Standardised(NamedTuple):
    """The offset has the density exp(-tilt·t - t²/2) on [low, high], which contains 0."""

    anchor: jax.Array
    std: jax.Array
    tilt: jax.Array
    low: jax.Array
    high: jax.Array


def _standardise(mean: jax.Array, std: jax.Array, a: jax.Array, b: jax.Array) -> _Standardised:
    anchor = jnp.where(mean < a, a, jnp.where(mean > b, b, mean))
    origin = jnp.where(jnp.isinf(anchor), 0, anchor)

    def in_deviations(distance: jax.Array, cap: float) -> jax.Array:
        # Infinities and a zero std must not reach the division, whose derivative would be NaN.
        capped = (jnp.abs(distance) > cap * std) | jnp.isinf(distance)
        quotient = jnp.where(capped, 0, distance) / jnp.where(std == 0, 1, std)
        return jnp.where(capped, cap * jnp.sign(lax.stop_gradient(distance)), quotient)

    # The tilt gets squared, and beyond this cap the offset vanishes.
    steepest = float(jnp.finfo(std.dtype).max) ** 0.5 / 16
    low, high = (in_deviations(bound - origin, _OUT_OF_REACH) for bound in (a, b))
    return _Standardised(anchor, std, in_deviations(anchor - mean, steepest), low, high)


def _formula(
    branch: bool,
    bits: Callable[..., Any],
    mean: jax.Array,
    std: jax.Array,
    a: jax.Array,
    b: jax.Array,
    *,
    dtype: Any,
    central: bool | None,
) -> tuple[jax.Array, ...]:
    """The draw, then its offset, its uniform u and 1 - u.

    ``central`` says whether a ≤ mean ≤ b, if that is known and the same for all draws.
    """
    s = _standardise(mean, std, a, b)

    def sample(offset_at: Callable[..., jax.Array]) -> tuple[jax.Array, ...]:
        upper, tail = two_sided_tail(bits(), std.dtype)
        u, v = _swapped_if(upper, 0.5 * tail, 1 - 0.5 * tail)
        offset = jnp.clip(offset_at(u, v), s.low, s.high)
        valid = is_valid_std(std) & jnp.isfinite(mean) & (a <= b)
        draw = jnp.where(valid, s.anchor, jnp.nan) + rounded(std * offset)
        return jnp.clip(draw, a, b), offset, u, v

    def around_mean(u: jax.Array, v: jax.Array) -> jax.Array:
        return central_quantile(s.low, s.high, u, v)

    def in_tail(u: jax.Array, v: jax.Array) -> jax.Array:
        offset = tail_quantile(jnp.abs(s.tilt), s.high - s.low, *_swapped_if(s.tilt < 0, u, v))
        return jnp.where(s.tilt < 0, -offset, offset)

    if central is not None:
        return sample(around_mean if central else in_tail)
    if branch and s.tilt.size == 1:  # A branch on an array would need a collective under sharding.
        return lax.cond(
            s.tilt.ravel()[0] == 0, lambda: sample(around_mean), lambda: sample(in_tail)
        )
    return sample(lambda u, v: jnp.where(s.tilt == 0, around_mean(u, v), in_tail(u, v)))


def _swapped_if(swap: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.where(swap, second, first), jnp.where(swap, first, second)


def _pathwise(
    index: int, tangent: jax.Array, result: Any, *parameters: Any, central: bool | None
) -> Any:
    """Differentiate the draw's CDF implicitly, with u held fixed."""
    _, offset, u, v = result
    s, d = jax.jvp(
        lambda x: _standardise(*(x if i == index else p for i, p in enumerate(parameters))),
        (parameters[index],),
        (tangent,),
    )

    def density_ratio(bound: jax.Array) -> jax.Array:
        return jnp.exp((offset - bound) * (s.tilt + 0.5 * (offset + bound)))

    by_low, by_high = v * density_ratio(s.low), u * density_ratio(s.high)
    d_offset = by_low * d.low + by_high * d.high
    if not central:
        # The weight is by_low + by_high - 1, which in a far tail would cancel.
        start, sign = jnp.abs(s.tilt), jnp.where(s.tilt < 0, -1, 1)
        drawn = mills(start, jnp.where(s.tilt == 0, 0, sign * offset)).growth
        whole = mills(start, s.high - s.low).growth
        by_far_bound = jnp.where(s.tilt < 0, by_low, by_high)
        d_offset += (by_far_bound * whole / (1 + whole) - drawn / (1 + drawn)) * d.tilt
    return d.anchor + offset * d.std + s.std * d_offset, d_offset, None, None


_truncated_gaussian_random = define.sampler(
    _NAME,
    # A GPU would stop at a branch, for the host to read its condition.
    {"default": functools.partial(_formula, True), "gpu": functools.partial(_formula, False)},
    jvp=[functools.partial(_pathwise, index) for index in range(4)],
    outputs=4,
)
