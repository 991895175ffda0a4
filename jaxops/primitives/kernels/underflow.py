"""Ways to reach a result that is a normal number without a subnormal step, which XLA flushes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops.primitives.kernels.exponential import decay


class SplitDecay(NamedTuple):
    """exp(-y), kept as the square of exp(-y/2) so that a large factor can go in between."""

    root: jax.Array
    """exp(-y/2)."""
    value: jax.Array
    """exp(-y)."""
    complement: jax.Array
    """1 - exp(-y), accurate for small y."""

    def times(self, factor: jax.Array | float) -> jax.Array:
        """factor·exp(-y), accurate even where exp(-y) has underflowed."""
        return factor * self.root * self.root


def split_decay(y: jax.Array) -> SplitDecay:
    root, complement, _ = decay(0.5 * y)
    return SplitDecay(root, root * root, complement * (1 + root))


def vanishing_point(x: jax.Array) -> float:
    """A y at which exp(-y/2) is exactly 0 in the dtype of x. Clamping to it avoids inf·0."""
    return 2 * jnp.finfo(x.dtype).maxexp * math.log(2)


def scaled(factor: float, x: jax.Array) -> jax.Array:
    """factor·x, with its limit at ±inf even if the factor is 0 or underflows in the dtype of x."""
    if abs(factor) >= float(jnp.finfo(x.dtype).tiny):
        return factor * x
    return jnp.where(jnp.isinf(x), math.copysign(1, factor) * x if factor else 0, factor * x)


def through_origin(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Evaluate a function that is proportional to x near zero, magnifying the tiniest x."""
    tiny = jnp.abs(x) < float(jnp.finfo(x.dtype).tiny) * 2.0**46
    return jnp.where(tiny, 2.0**-40, 1) * function(jnp.where(tiny, x * 2.0**40, x))
