import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.primitives.matmul import batched_matmul
from tests.primitives.record import FLOATS, Record

DIVIDENDS, DIVISORS = [7.3, -7.3, 0.9, -11.6], [2.1, 3.2, -2.6, -4.4]
REAL = [*FLOATS, "int32", "int8"]


def double_grad(out, g, gg):
    return -2 * out * g * gg, (1 - out * out) * gg


def triple_grad(out, g, gg, p, q):
    return -2 * gg * (g * p + out * q), -2 * out * gg * p, (1 - out * out) * q - 2 * out * g * p


def quotient(x, y):
    return jax.lax.stop_gradient(jnp.floor_divide(x, y))


def remainder(x, y):
    return x - y * quotient(x, y)


structured = functools.partial(Record, kind="structured")

RECORDS = [
    Record("tanh", jaxops.tanh, jnp.tanh, dtypes=[*FLOATS, "complex64", "int32"]),
    Record("tanh_grad", jaxops.tanh_grad, lambda out, g: g * (1 - out * out), linear=[1]),
    Record("tanh_double_grad", jaxops.tanh_double_grad, double_grad, linear=[2]),
    Record(
        "tanh_triple_grad",
        jaxops.tanh_triple_grad,
        triple_grad,
        *np.random.default_rng(0).uniform(-1, 1, (5, 6)).tolist(),
    ),
    Record("mod", jaxops.mod, remainder, DIVIDENDS, DIVISORS, dtypes=REAL),
    Record("elementwise_mod", jaxops.elementwise_mod, remainder, DIVIDENDS, DIVISORS),
    Record("floor_divide", jaxops.floor_divide, quotient, DIVIDENDS, DIVISORS, dtypes=REAL),
    structured(
        "batched_matmul",
        batched_matmul,
        lambda x, w: (x[..., None] * w[:, None]).sum(axis=2),
        np.random.default_rng(0).normal(size=(2, 3, 4)),
        np.random.default_rng(1).normal(size=(2, 4, 5)),
        linear=[0, 1],
        dtypes=["float32", "float64"],
        order=2,
    ),
    structured("has_data", jaxops.has_data, lambda x: jnp.array([x.size > 0]), np.ones((2, 3))),
    structured("is_empty", jaxops.is_empty, lambda x: jnp.array(x.size == 0), np.ones((2, 3))),
]
