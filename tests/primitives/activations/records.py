"""Every activation beside its plain ``jax.numpy`` formula, for `jaxops.testing.check_op`."""

import functools

import jax.numpy as jnp
from jax.scipy.special import erf

import jaxops
from tests.primitives.record import FLOATS, Record


def _record(name, formula, **params):
    return Record(name, functools.partial(getattr(jaxops, name), **params), formula)


def _sigmoid(x):
    return 1 / (1 + jnp.exp(-x))


def _softplus(x):
    return jnp.log1p(jnp.exp(x))


RECORDS = [
    _record("sigmoid", _sigmoid),
    _record("log_sigmoid", lambda x: -_softplus(-x)),
    _record(
        "softplus", lambda x: jnp.where(x > 4, x, _softplus(2 * x) / 2), beta=2.0, threshold=8.0
    ),
    _record("silu", lambda x: x * _sigmoid(x)),
    _record("swish", lambda x: x * _sigmoid(x)),
    _record("gelu", lambda x: x * (1 + erf(x * 0.5**0.5)) / 2),
    _record("mish", lambda x: x * jnp.tanh(_softplus(x))),
    _record("elu", lambda x: jnp.where(x > 0, x, 0.5 * jnp.expm1(x)), alpha=0.5),
    _record("celu", lambda x: jnp.where(x > 0, x, 2 * jnp.expm1(x / 2)), alpha=2.0),
    _record("selu", lambda x: 1.5 * jnp.where(x > 0, x, 2 * jnp.expm1(x)), scale=1.5, alpha=2.0),
    _record("softsign", lambda x: x / (1 + jnp.abs(x))),
    _record("tanhshrink", lambda x: x - jnp.tanh(x)),
    _record("stanh", lambda x: 1.7159 * jnp.tanh(0.67 * x)),
    Record("relu", jaxops.relu, lambda x: jnp.where(x > 0, x, 0), dtypes=[*FLOATS, "int32"]),
    _record("relu6", lambda x: jnp.clip(x, 0, 6)),
    _record("leaky_relu", lambda x: jnp.where(x >= 0, x, 0.01 * x)),
    _record("thresholded_relu", lambda x: jnp.where(x > 1, x, -2), value=-2.0),
    _record("hardtanh", lambda x: jnp.clip(x, -1, 1)),
    _record("hardsigmoid", lambda x: jnp.clip(0.1666667 * x + 0.5, 0, 1)),
    _record("hardswish", lambda x: x * jnp.clip(x + 3, 0, 6) / 6),
    _record("softshrink", lambda x: jnp.sign(x) * jnp.maximum(jnp.abs(x) - 0.5, 0)),
    _record("hardshrink", lambda x: jnp.where(jnp.abs(x) >= 0.5, x, 0)),
]
