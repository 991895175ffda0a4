"""PaddlePaddle's operators as JAX primitives, exact at any derivative order."""

import importlib as _importlib
import typing as _typing

from jaxops import define
from jaxops._grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from jaxops._lod import LoDTensor
from jaxops._predicates import is_floating_point, is_initialized
from jaxops.primitives.activations import (
    celu,
    elu,
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    stanh,
    swish,
    tanhshrink,
    thresholded_relu,
)
from jaxops.primitives.bernoulli import bernoulli
from jaxops.primitives.dropout import dropout
from jaxops.primitives.emptiness import has_data, is_empty
from jaxops.primitives.environment import prod_env_mat_a, prod_force_se_a, prod_virial_se_a
from jaxops.primitives.gaussian import gaussian_random
from jaxops.primitives.mod import elementwise_mod, floor_divide, floor_mod, mod, remainder
from jaxops.primitives.sequence import (
    lod_reset,
    sequence_expand,
    sequence_mask,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_softmax,
    sequence_unpad,
)
from jaxops.primitives.tanh import tanh
from jaxops.primitives.tanh_grad import tanh_double_grad, tanh_grad, tanh_triple_grad
from jaxops.primitives.truncated_gaussian import truncated_gaussian_random
from jaxops.primitives.uniform import uniform_random

__all__ = [
    "LoDTensor",
    "bernoulli",
    "celu",
    "define",
    "dropout",
    "elementwise_mod",
    "elu",
    "enable_grad",
    "floor_divide",
    "floor_mod",
    "gaussian_random",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "has_data",
    "is_empty",
    "is_floating_point",
    "is_grad_enabled",
    "is_initialized",
    "leaky_relu",
    "lod_reset",
    "log_sigmoid",
    "mish",
    "mod",
    "no_grad",
    "prod_env_mat_a",
    "prod_force_se_a",
    "prod_virial_se_a",
    "relu",
    "relu6",
    "remainder",
    "selu",
    "sequence_expand",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reverse",
    "sequence_softmax",
    "sequence_unpad",
    "set_grad_enabled",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "stanh",
    "swish",
    "tanh",
    "tanh_double_grad",
    "tanh_grad",
    "tanh_triple_grad",
    "tanhshrink",
    "testing",
    "thresholded_relu",
    "truncated_gaussian_random",
    "uniform_random",
]

if _typing.TYPE_CHECKING:
    from jaxops import testing
else:

    def __getattr__(name: str) -> object:
        if name == "testing":  # Few programs need it, so it loads on first use.
            return _importlib.import_module("jaxops.testing")
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
