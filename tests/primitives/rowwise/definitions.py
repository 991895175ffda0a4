"""The plain definitions, in mpmath or in ``jax.numpy``, along the last axis."""

import types

import jax.numpy as jnp
import mpmath
import numpy as np

EXACT = types.SimpleNamespace(
    exp=np.frompyfunc(mpmath.exp, 1, 1), log=np.frompyfunc(mpmath.log, 1, 1)
)


def _total(x):
    return x.sum(-1, keepdims=True)


def softmax(x, lib=jnp):
    terms = lib.exp(x)
    return terms / _total(terms)


def logsumexp(x, lib=jnp):
    return lib.log(lib.exp(x).sum(-1))


def log_softmax(x, lib=jnp):
    return x - lib.log(_total(lib.exp(x)))


def logaddexp(x, y, lib=jnp):
    return lib.log(lib.exp(x) + lib.exp(y))


def soft_cross_entropy(x, target, lib=jnp):
    return -(target * log_softmax(x, lib)).sum(-1)


def binary_cross_entropy(x, label, pos_weight, lib=jnp):
    return pos_weight * label * lib.log(1 + lib.exp(-x)) + (1 - label) * lib.log(1 + lib.exp(x))


def layer_norm(x, epsilon=1e-5):
    centered = x - _total(x) / x.shape[-1]
    return centered / (_total(centered * centered) / x.shape[-1] + epsilon) ** 0.5


def norm(x, p=2):
    total = (abs(x) ** p).sum(-1)
    return total ** (1 / (mpmath.mpf(p) if isinstance(total, mpmath.mpf) else p))
