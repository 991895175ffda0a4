"""What the activation tests share: the names, the parameter settings to try, and derivatives."""

import functools
import math

import jax
import numpy as np
import pytest

import jaxops
from benchmarks import references
from jaxops.testing import check_accuracy
from tests.calculus import nested_grad

ACTIVATIONS = [
    *("sigmoid", "log_sigmoid", "softplus", "silu", "swish", "gelu", "mish", "elu", "celu", "selu"),
    *("softsign", "tanhshrink", "stanh", "relu", "relu6", "leaky_relu", "thresholded_relu"),
    *("hardtanh", "hardsigmoid", "hardswish", "softshrink", "hardshrink"),
]


def case(name, **params):
    label = "-".join([name, *(f"{key}={value}" for key, value in params.items())])
    return pytest.param(name, params, id=label)


SMOOTH_DEFAULTS = [
    *map(case, ["sigmoid", "log_sigmoid", "softplus", "silu", "gelu", "mish", "elu", "selu"]),
    *map(case, ["softsign", "tanhshrink", "stanh"]),
    case("gelu", approximate=True),
]
# Each of these lifts into the normal range something that underflows or overflows on the way.
SMOOTH_SCALED = [
    case("softplus", beta=10.0, threshold=math.inf),
    case("softplus", beta=-0.01, threshold=5.0),
    case("celu", alpha=0.1),
    case("celu", alpha=30.0),
    case("celu", alpha=-0.5),
    case("stanh", scale_a=-0.05, scale_b=300.0),
]


def check_against_definition(name, params, points, **options):
    function = functools.partial(getattr(jaxops, name), **params)
    reference = references.definition(name, **params)
    check_accuracy(function, reference, points, dtype=points.dtype, **options)


@functools.cache
def _compiled(name, highest, **params):
    function = functools.partial(getattr(jaxops, name), **params)
    return jax.jit(jax.vmap(lambda x: [nested_grad(function, n)(x) for n in range(highest + 1)]))


def orders(name, points, highest, **params):
    """One row per derivative order from 0, by nested ``jax.grad`` under one ``jit``."""
    return np.array(_compiled(name, highest, **params)(points))
