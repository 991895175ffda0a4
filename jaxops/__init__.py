"""PaddlePaddle's operators as JAX primitives, exact at any derivative order."""

from jaxops import define
from jaxops._grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from jaxops._lod import LoDTensor
from jaxops.primitives.tanh import tanh

__all__ = [
    "LoDTensor",
    "define",
    "enable_grad",
    "is_grad_enabled",
    "no_grad",
    "set_grad_enabled",
    "tanh",
]
