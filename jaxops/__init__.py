"""PaddlePaddle's operators as JAX primitives, exact at any derivative order."""

from jaxops import define
from jaxops._grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from jaxops._lod import LoDTensor
from jaxops._predicates import is_floating_point, is_initialized
from jaxops.primitives.emptiness import has_data, is_empty
from jaxops.primitives.gaussian import gaussian_random
from jaxops.primitives.mod import elementwise_mod, floor_divide, floor_mod, mod, remainder
from jaxops.primitives.tanh import tanh
from jaxops.primitives.tanh_grad import tanh_double_grad, tanh_grad, tanh_triple_grad
from jaxops.primitives.truncated_gaussian import truncated_gaussian_random

__all__ = [
    "LoDTensor",
    "define",
    "elementwise_mod",
    "enable_grad",
    "floor_divide",
    "floor_mod",
    "gaussian_random",
    "has_data",
    "is_empty",
    "is_floating_point",
    "is_grad_enabled",
    "is_initialized",
    "mod",
    "no_grad",
    "remainder",
    "set_grad_enabled",
    "tanh",
    "tanh_double_grad",
    "tanh_grad",
    "tanh_triple_grad",
    "truncated_gaussian_random",
]
