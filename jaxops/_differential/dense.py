"""A dense layer's product with all channels of a series, in the form that suits the device.

It keeps the features on the last axis under every transformation. With JAX's own product, XLA's
CPU compiler makes transposed copies that cost as much as the product: where ``vmap`` puts the
points last in ``w @ x``, and where the gradient in w contracts two axes at once.

A small step on a GPU is bound by its launches, so there the channels are stacked for one product.
Only a lowering can choose that, because ``vmap`` hides the number of points until then.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._differential.series import total

# On an H100, stacking halved the busy time of a step with 1.5e5 numbers in a layer, and slowed one
# with 3.8e7 by a fifth, as XLA fuses a large concatenation badly. At 1.7e7 it still gained.
_MOST_STACKED = 2**24
# So many multiplications take an H100 about as long as the four launches that a product would need
# for the gradient in w. One reduction then does them. This is an estimate, and has not been timed.
_MOST_FUSED = 2**25

dense_p = Primitive("jaxops_dense")
dense_p.multiple_results = True


def dense(w: jax.Array, arrays: Sequence[jax.Array], precision: Any) -> list[jax.Array]:
    """Each array (..., k) times w (k, n), all of one dtype."""
    # Flattening sharded axes would need a sharding for the result, which JAX's product infers.
    if not arrays or any(jax.typeof(x).sharding.mesh.explicit_axes for x in (w, *arrays)):
        return separately(w, *arrays, precision=precision)
    return list(dense_p.bind(w, *arrays, precision=precision))


def separately(w: Any, *arrays: Any, precision: Any) -> list[jax.Array]:
    return [lax.dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), precision) for x in arrays]


def _is_small(w: Any, arrays: Sequence[Any]) -> bool:
    numbers = sum(math.prod(x.shape[:-1]) for x in arrays) * max(w.shape)
    return len(arrays) > 1 and isinstance(numbers, int) and numbers <= _MOST_STACKED


def _on_gpu(w: Any, *arrays: Any, precision: Any) -> list[jax.Array]:
    if not _is_small(w, arrays):
        return separately(w, *arrays, precision=precision)
    stacked = jnp.concatenate([lax.collapse(x, 0, -1) for x in arrays])
    (product,) = separately(w, stacked, precision=precision)
    ends = itertools.accumulate(math.prod(x.shape[:-1]) for x in arrays[:-1])
    parts = zip(jnp.split(product, list(ends)), arrays, strict=True)
    return [part.reshape(*x.shape[:-1], w.shape[1]) for part, x in parts]


def _abstract_eval(w: Any, *arrays: Any, precision: Any) -> list[Any]:
    return [
        x.update(shape=(*x.shape[:-1], w.shape[1]), weak_type=x.weak_type and w.weak_type)
        for x in arrays
    ]


def _batch(_: Any, operands: Any, dims: Any, *, precision: Any) -> tuple[list[jax.Array], Any]:
    (w, *arrays), (w_dim, *x_dims) = operands, dims
    if w_dim is not None:
        products = jax.vmap(functools.partial(separately, precision=precision), tuple(dims))
        return products(*operands), [0] * len(arrays)
    moved = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(arrays, x_dims, strict=True)]
    return dense(w, moved, precision), [None if d is None else 0 for d in x_dims]


def _jvp(primals: Any, tangents: Any, *, precision: Any) -> tuple[list[jax.Array], list[Any]]:
    (w, *arrays), (dw, *changes) = primals, tangents
    results = dense(w, arrays, precision)
    by_x = _of_present(w, changes, precision)
    by_w = [None] * len(arrays) if isinstance(dw, ad.Zero) else dense(dw, arrays, precision)
    parts = [[y for y in pair if y is not None] for pair in zip(by_x, by_w, strict=True)]
    nothing = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [total(own) if own else zero for own, zero in zip(parts, nothing, strict=True)]


def _of_present(w: jax.Array, arrays: Sequence[Any], precision: Any) -> list[Any]:
    """`dense`, with None for each array that is a symbolic zero."""
    products = iter(dense(w, [x for x in arrays if not isinstance(x, ad.Zero)], precision))
    return [None if isinstance(x, ad.Zero) else next(products) for x in arrays]


def _transpose(cotangents: Any, w: Any, *arrays: Any, precision: Any) -> list[Any]:
    if not ad.is_undefined_primal(w):
        both = zip(cotangents, arrays, strict=True)
        wanted = [ct if ad.is_undefined_primal(x) else ad.Zero(x) for ct, x in both]
        return [None, *_of_present(w.T, wanted, precision)]
    present = [i for i, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero)]
    pairs = [[lax.collapse(x, 0, -1) for x in (arrays[i], cotangents[i])] for i in present]

    def apart(pairs: Any) -> jax.Array:
        return total(lax.dot_general(x, y, (((0,), (0,)), ((), ())), precision) for x, y in pairs)

    def on_gpu(pairs: Any) -> jax.Array:
        if sum(len(x) for x, _ in pairs) * w.aval.size > _MOST_FUSED:
            return apart([list(map(jnp.concatenate, zip(*pairs, strict=True)))])
        groups = itertools.groupby(
            sorted(pairs, key=lambda pair: len(pair[0])), lambda p: len(p[0])
        )
        return total(total(x[..., None] * y[:, None] for x, y in own).sum(0) for _, own in groups)

    if _is_small(w.aval, [x for x, _ in pairs]):
        gradient = lax.platform_dependent(pairs, cuda=on_gpu, rocm=on_gpu, default=apart)
    else:
        gradient = apart(pairs) if pairs else None
    return [gradient, *[None] * len(arrays)]


dense_p.def_impl(separately)
dense_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(dense_p, mlir.lower_fun(separately))
mlir.register_lowering(dense_p, mlir.lower_fun(_on_gpu), platform="gpu")
batching.fancy_primitive_batchers[dense_p] = _batch
ad.primitive_jvps[dense_p] = _jvp
ad.primitive_transposes[dense_p] = _transpose
