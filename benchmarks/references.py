"""The definitions of tanh and the activations in mpmath, as `check_accuracy` takes them.

None of the library's rearranged formulas is used. A branch is chosen by ``float(x)``, so that a
point on a kink has the derivatives of the side that Paddle takes.
"""

import functools
import math

import mpmath
import numpy as np

from jaxops.testing._exact import exact_derivatives, scaled_error


def _sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


def _softplus(x, beta=1, threshold=20):
    if beta * mpmath.mpf(float(x)) > threshold:
        return x
    return mpmath.log1p(mpmath.exp(beta * x)) / beta


def _gelu(x, approximate=False):
    if approximate in (True, "tanh"):
        inner = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
        return x * (1 + mpmath.tanh(inner)) / 2
    return x * (1 + mpmath.erf(x / mpmath.sqrt(2))) / 2


def _elu(x, alpha=1):
    return x if float(x) > 0 else alpha * (mpmath.exp(x) - 1)


def _celu(x, alpha=1):
    return x if float(x) > 0 else alpha * (mpmath.exp(x / alpha) - 1)


def _clip(x, low, high):
    return x if low < float(x) < high else mpmath.mpf(low if float(x) <= low else high)


def _softsign(x):
    # At 0 the even derivatives jump, and count as the mean of their two sides.
    return x / (1 + abs(x)) if float(x) else (x / (1 + x) + x / (1 - x)) / 2


SMOOTH = {
    "tanh": mpmath.tanh,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: -_softplus(-x, threshold=math.inf),
    "softplus": _softplus,
    "silu": lambda x: x * _sigmoid(x),
    "swish": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "mish": lambda x: x * mpmath.tanh(_softplus(x, threshold=math.inf)),
    "elu": _elu,
    "celu": _celu,
    "selu": lambda x, scale=1.0507009873554805, alpha=1.6732632423543772: _elu(x, alpha) * scale,
    "softsign": _softsign,
    "tanhshrink": lambda x: x - mpmath.tanh(x),
    "stanh": lambda x, scale_a=0.67, scale_b=1.7159: mpmath.tanh(x * scale_a) * scale_b,
}
PIECEWISE = {
    "relu": lambda x: _clip(x, 0, math.inf),
    "relu6": lambda x: _clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: x if float(x) >= 0 else x * negative_slope,
    "hardswish": lambda x: x * (_clip(x, -3, 3) + 3) / 6,
    "hardsigmoid": lambda x, slope=0.1666667, offset=0.5: (
        _clip(x * slope, -offset, 1 - offset) + offset
    ),
    "hardtanh": lambda x, min=-1, max=1: _clip(x, min, max),
    "softshrink": lambda x, threshold=0.5: (
        x - _clip(x, -threshold, threshold) if abs(float(x)) > threshold else 0
    ),
    "hardshrink": lambda x, threshold=0.5: x if abs(float(x)) >= threshold else 0,
    "thresholded_relu": lambda x, threshold=1, value=0: (
        x if float(x) > threshold else mpmath.mpf(value)
    ),
}


def definition(name, **params):
    return functools.partial((SMOOTH | PIECEWISE)[name], **params)


@functools.cache
def exact(name, order, x, **params):
    """One derivative at a NumPy scalar, and its scale |f⁽ⁿ⁾| + |x·f⁽ⁿ⁺¹⁾|."""
    derivatives, scales = exact_derivatives(definition(name, **params), [x], order)
    return derivatives[order, 0, 0], scales[order, 0, 0]


def scaled_errors(name, order, points, values, **params):
    """`check_accuracy`'s errors for the values of one derivative, which any library may give."""
    return np.array([
        scaled_error(value, *exact(name, order, x, **params), points.dtype)
        for x, value in zip(points, values, strict=True)
    ])  # fmt: skip
