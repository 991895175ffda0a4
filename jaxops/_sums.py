"""Sums that are right on the CPU with older JAX too.

XLA hands a reduction to YNNPACK together with the arithmetic before it. In JAX 0.10.2 that gives
garbage or a crash for products with seven axes, wrong numbers after a product with a tiny matrix,
and a drifting sum beside an axis of size 1. A reduction of stored numbers is always right. So
what jaxops reduces, or broadcasts for reverse mode to sum, first passes a fence.

The fence is a primitive because only a lowering knows the axes that ``vmap`` has added.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._pallas import in_pallas_kernel

# The first release that is known to have none of these faults.
NEEDS_FENCES = jax.__version_info__ < (0, 12, 1)
# XLA keeps smaller reductions to itself.
_SMALLEST_HANDED_OVER = 4096

fence = Primitive("jaxops_fence")


def fenced(x: Any) -> Any:
    """x itself, ready to be reduced; or, just after a broadcast, for its cotangent to be."""
    if not NEEDS_FENCES or in_pallas_kernel() or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return fence.bind(x)


def total(x: jax.Array, axis: Any = None, keepdims: bool = False) -> jax.Array:
    return jnp.sum(fenced(x), axis, keepdims=keepdims)


def broadcast_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """The broadcast that arithmetic would do, for an x that is to be differentiated."""
    return fenced(x + jnp.zeros_like(like, x.dtype)) if NEEDS_FENCES else x


def _on_cpu(x: jax.Array) -> jax.Array:
    if isinstance(x.size, int):
        # A tiny matrix leaves a short axis, unless its product has been flattened.
        is_ordinary = 1 < x.ndim < 7 and min(x.shape) >= 8
        if is_ordinary or x.size < _SMALLEST_HANDED_OVER:
            return x
    # YNNPACK has no select, and these releases drop an optimisation barrier too early.
    with jax.enable_x64(True):  # An operator may sum in float64 while the user's mode is off.
        return jnp.where(jnp.isnan(x), jnp.nan, x)


fence.def_impl(lambda x: x)
fence.def_abstract_eval(lambda x: x)
mlir.register_lowering(fence, lambda _, x: [x])
mlir.register_lowering(fence, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
batching.defvectorized(fence)
ad.deflinear2(fence, lambda cotangent, _: [fence.bind(cotangent)])
jet.deflinear(fence)
