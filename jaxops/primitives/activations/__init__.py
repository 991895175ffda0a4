"""Paddle's activations, one file per family of formulas."""

from jaxops.primitives.activations.algebraic import softsign
from jaxops.primitives.activations.exponential_linear import celu, elu, selu
from jaxops.primitives.activations.gated import silu, swish
from jaxops.primitives.activations.gaussian import gelu
from jaxops.primitives.activations.hyperbolic import stanh, tanhshrink
from jaxops.primitives.activations.logistic import log_sigmoid, sigmoid, softplus
from jaxops.primitives.activations.piecewise import (
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    relu,
    relu6,
    softshrink,
    thresholded_relu,
)
from jaxops.primitives.activations.softplus_gate import mish

__all__ = [
    "celu",
    "elu",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "stanh",
    "swish",
    "tanhshrink",
    "thresholded_relu",
]
