"""A dense layer's product that keeps the features on the last axis under every transformation.

With JAX's own, XLA's CPU compiler makes transposed copies that cost as much as the product: where
``vmap`` puts the points last in ``w @ x``, and where the gradient in w contracts two axes at once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops.define._registry import Traits, traits

_dense = Primitive("jaxops_dense")


def dense(x: jax.Array, w: jax.Array, precision: Any) -> jax.Array:
    """x (..., k) times w (k, n), of one dtype."""
    # Flattening sharded axes would need a sharding for the result, which JAX's product infers.
    if any(jax.typeof(array).sharding.mesh.explicit_axes for array in (x, w)):
        return _product(x, w, precision=precision)
    return _dense.bind(x, w, precision=precision)


def _product(x: Any, w: Any, *, precision: Any) -> jax.Array:
    return lax.dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), precision)


def _abstract_eval(x: Any, w: Any, *, precision: Any) -> Any:
    return x.update(shape=(*x.shape[:-1], w.shape[1]), weak_type=x.weak_type and w.weak_type)


def _batch(_: Any, operands: Any, dims: Any, *, precision: Any) -> tuple[jax.Array, int | None]:
    (x, w), (x_dim, w_dim) = operands, dims
    if w_dim is not None:
        return jax.vmap(functools.partial(_product, precision=precision), dims)(x, w), 0
    if x_dim is None:
        return dense(x, w, precision), None
    return dense(jnp.moveaxis(x, x_dim, 0), w, precision), 0


def _transpose_in_x(ct: jax.Array, x: Any, w: jax.Array, *, precision: Any) -> jax.Array:
    return dense(ct, w.T, precision)


def _transpose_in_w(ct: jax.Array, x: jax.Array, w: Any, *, precision: Any) -> jax.Array:
    x, ct = (lax.collapse(array, 0, -1) for array in (x, ct))
    return lax.dot_general(x, ct, (((0,), (0,)), ((), ())), precision)


_dense.def_impl(_product)
_dense.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_dense, mlir.lower_fun(_product, multiple_results=False))
batching.fancy_primitive_batchers[_dense] = _batch
ad.defbilinear(_dense, _transpose_in_x, _transpose_in_w)
traits[_dense] = Traits(linear=(0, 1))
