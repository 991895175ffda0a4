"""PaddlePaddle's operators as JAX primitives, exact at any derivative order."""

import importlib as _importlib
import typing as _typing

from jaxops import define
from jaxops._differential.ntk import ntk
from jaxops._differential.operators import (
    biharmonic,
    derivatives,
    differential,
    laplacian,
    partials,
)
from jaxops._grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from jaxops._lod import LoDTensor
from jaxops._predicates import is_floating_point, is_initialized
from jaxops._public import publish as _publish
from jaxops.primitives.activations.elu import celu, elu, selu
from jaxops.primitives.activations.gelu import gelu
from jaxops.primitives.activations.hyperbolic import stanh, tanhshrink
from jaxops.primitives.activations.logistic import log_sigmoid, sigmoid, softplus
from jaxops.primitives.activations.mish import mish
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
from jaxops.primitives.activations.silu import silu, swish
from jaxops.primitives.activations.softsign import softsign
from jaxops.primitives.emptiness import has_data, is_empty
from jaxops.primitives.environment.env_mat import prod_env_mat_a
from jaxops.primitives.environment.force import prod_force_se_a
from jaxops.primitives.environment.virial import prod_virial_se_a
from jaxops.primitives.mod import elementwise_mod, floor_divide, floor_mod, mod, remainder
from jaxops.primitives.rowwise.binary_cross_entropy import binary_cross_entropy_with_logits
from jaxops.primitives.rowwise.cross_entropy import cross_entropy
from jaxops.primitives.rowwise.layer_norm import layer_norm
from jaxops.primitives.rowwise.logaddexp import logaddexp
from jaxops.primitives.rowwise.norm import norm
from jaxops.primitives.rowwise.softmax import log_softmax, logsumexp, softmax
from jaxops.primitives.samplers.bernoulli import bernoulli
from jaxops.primitives.samplers.dropout import dropout
from jaxops.primitives.samplers.gaussian import gaussian_random
from jaxops.primitives.samplers.initializers import (
    GaussianInitializer,
    TruncatedGaussianInitializer,
)
from jaxops.primitives.samplers.truncated_gaussian import truncated_gaussian_random
from jaxops.primitives.samplers.uniform import uniform_random
from jaxops.primitives.sequence.conv import sequence_conv
from jaxops.primitives.sequence.expand import sequence_expand
from jaxops.primitives.sequence.mask import sequence_mask
from jaxops.primitives.sequence.pad import sequence_pad, sequence_unpad
from jaxops.primitives.sequence.pool import sequence_pool
from jaxops.primitives.sequence.reset import lod_reset
from jaxops.primitives.sequence.reverse import sequence_reverse
from jaxops.primitives.sequence.softmax import sequence_softmax
from jaxops.primitives.tanh import tanh
from jaxops.primitives.tanh_grad import tanh_double_grad, tanh_grad, tanh_triple_grad

__version__ = "0.2.0"

__all__ = [
    "GaussianInitializer",
    "LoDTensor",
    "TruncatedGaussianInitializer",
    "bernoulli",
    "biharmonic",
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "define",
    "derivatives",
    "differential",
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
    "laplacian",
    "layer_norm",
    "leaky_relu",
    "lod_reset",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "mish",
    "mod",
    "no_grad",
    "norm",
    "ntk",
    "partials",
    "prod_env_mat_a",
    "prod_force_se_a",
    "prod_virial_se_a",
    "relu",
    "relu6",
    "remainder",
    "selu",
    "sequence_conv",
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
    "softmax",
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

_publish(__name__)

if _typing.TYPE_CHECKING:
    from jaxops import testing
else:

    def __getattr__(name: str) -> object:
        if name == "testing":  # Few programs need it, so it loads on first use.
            return _importlib.import_module("jaxops.testing")
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
