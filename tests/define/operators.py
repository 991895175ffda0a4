"""Small operators that between them use every option of the declaring functions."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define

hypot = define.elementwise(
    "hypot",
    lambda x, y: jnp.sqrt(x * x + y * y),
    jvp=(lambda dx, x, y: dx * (x / hypot(x, y)), lambda dy, x, y: dy * (y / hypot(x, y))),
    dtypes="float",
)

# (x·y, y): linear in y, and only affine in x.
product_and_factor = define.elementwise(
    "product_and_factor",
    lambda x, y: (x * y, y),
    jvp=(lambda dx, x, y: (dx * y, None), "linear"),
    transpose=(None, lambda cts, x, y: cts[0] * x + cts[1]),
    dtypes="real",
    outputs=2,
)

growth = define.smooth(
    "growth",
    lambda x, *, rate=1.0: jnp.exp(rate * x),
    derivative=lambda x, *, order, rate=1.0: rate**order * jnp.exp(rate * x),
)


def _segment_ids(offsets, rows):
    return jnp.searchsorted(offsets, jnp.arange(rows), side="right", method="compare_all") - 1


segment_sum = define.structured(
    "segment_sum",
    lambda x, offsets: jax.ops.segment_sum(x, _segment_ids(offsets, len(x)), len(offsets) - 1),
    infer=lambda x, offsets: jax.ShapeDtypeStruct((offsets.size - 1, *x.shape[1:]), x.dtype),
    jvp=("linear", None),
    transpose=(lambda ct, x, offsets: ct[_segment_ids(offsets, x.shape[0])], None),
)


def _count_and_running_sum(x):
    return jnp.int32(x.size), lax.scan(lambda s, v: (s + v, s + v), jnp.zeros((), x.dtype), x)[1]


running_sum = define.structured(
    "running_sum",
    _count_and_running_sum,
    infer=lambda x: (jax.ShapeDtypeStruct((), jnp.int32), x),
    jvp=lambda dx, results, x: (None, running_sum(dx)[1]),
    transpose=lambda cts, x: running_sum(cts[1][::-1])[1][::-1],
    outputs=2,
)


def _exponential(bits, scale, *, dtype):
    standard = -jnp.log(((bits()[0] >> 9) + 0.5) * 2.0**-23).astype(scale.dtype)
    return standard * scale, standard


exponential = define.sampler(
    "exponential",
    _exponential,
    jvp=lambda d_scale, results, scale: (d_scale * results[1], None),
    outputs=2,
)
