"""Batched matrix products whose derivatives, at every order, are products of the same three kinds.

x·W, g·Wᵀ and xᵀ·g are bilinear and are each other's transposes. XLA's CPU runtime takes twice as
long over the last unless xᵀ is written out first, which only a rule of its own can arrange.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    # Accelerators otherwise multiply float32 with 8 to 11 bits, too few for forces.
    return jnp.matmul(a, b, precision="highest")


def _transposed(x: jax.Array) -> jax.Array:
    # A flat array has one layout only, so XLA has to write the transpose out, and does so once.
    return lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


def _bilinear(
    name: str, formula: Callable[..., jax.Array], axes: tuple[int, int], **rules: Any
) -> define.Operator:
    def infer(a: Any, b: Any) -> jax.ShapeDtypeStruct:
        if a.shape[:-2] != b.shape[:-2] or a.dtype != b.dtype:
            raise ValueError(f"{name}: the batch axes and dtypes must agree, got {a} and {b}")
        return jax.ShapeDtypeStruct((*a.shape[:-2], a.shape[axes[0]], b.shape[axes[1]]), a.dtype)

    return define.structured(name, formula, infer=infer, jvp=("linear", "linear"), **rules)


batched_matmul: define.Operator = _bilinear(
    "batched_matmul",
    _times,
    (-2, -1),
    transpose=(lambda g, x, w: _input_grad(g, w), lambda g, x, w: _weight_grad(x, g)),
)
_input_grad: define.Operator = _bilinear(
    "batched_matmul_input_grad",
    lambda g, w: jnp.einsum("...no,...io->...ni", g, w, precision="highest"),
    (-2, -2),
    transpose=(lambda x, g, w: batched_matmul(x, w), lambda x, g, w: _weight_grad(x, g)),
)
_weight_grad: define.Operator = _bilinear(
    "batched_matmul_weight_grad",
    lambda x, g: jnp.einsum("...ni,...no->...io", x, g, precision="highest"),
    (-1, -1),
    cpu_formula=lambda x, g: _times(_transposed(x), g),
    transpose=(lambda w, x, g: _input_grad(g, w), lambda w, x, g: batched_matmul(x, w)),
)
