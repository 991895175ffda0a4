"""The sigmoid, and its integrals softplus and log_sigmoid."""

import math

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops._static import static_number
from jaxops.primitives.kernels.arithmetic import polynomial
from jaxops.primitives.kernels.logistic import sigmoid_derivative
from jaxops.primitives.kernels.underflow import split_decay

# log(1 + e)/e for 0 ≤ e ≤ 1: an exact 1, then mpmath.chebyfit of the rest. It needs neither a
# second range reduction nor a division, at which XLA would split the loop in two.
_LOG1P = {
    32: (
        1.0, -0.49999997, 0.333328419, -0.249865262, 0.198541062, -0.158475657, 0.115618454,
        -0.0667577251, 0.0252240543, -0.0044662116,
    ),
    64: (
        1.0, -0.49999999999999994, 0.33333333333328546, -0.2499999999935962, 0.19999999965822401,
        -0.1666666569676973, 0.14285697368176903, -0.12499802193640867, 0.11109469727104494,
        -0.09989940978337618, 0.09044038405818781, -0.0816358369873179, 0.07206052783890503,
        -0.06024571849605114, 0.045718328874219644, -0.030006248922024147, 0.016177448292083774,
        -0.006761419498849802, 0.002030846248409763, -0.00038701111085803037,
        3.496499999517753e-05,
    ),
}  # fmt: skip


def sigmoid(x: Like[Tensor]) -> Tensor:
    """The logistic function, as ``paddle.nn.functional.sigmoid``, differentiable to any order.

        σ(x) = 1 / (1 + e⁻ˣ)

    -inf gives 0 and inf gives 1, with every derivative 0; NaN is kept. Derivatives stay accurate
    for large x, where those of ``jax.nn.sigmoid`` are zero.

    >>> print(f"{jax.grad(sigmoid)(20.0):.4e}", jax.grad(jax.nn.sigmoid)(20.0))
    2.0612e-09 0.0
    """
    return _sigmoid(x)


def softplus(x: Like[Tensor], beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """A smooth relu, as ``paddle.nn.functional.softplus``, differentiable to any order.

        softplus x = log(1 + exp(beta·x)) / beta,  or x where beta·x > threshold

    Past the threshold the slope is exactly 1 and higher derivatives are 0; ``threshold=math.inf``
    gives the exact function everywhere. ``beta`` must not be 0. If it is positive, -inf gives 0
    and inf gives inf. NaN is kept.

    >>> curvature = jax.grad(jax.grad(softplus))
    >>> print(curvature(30.0), f"{curvature(30.0, threshold=np.inf):.4e}")
    0.0 9.3576e-14
    """
    beta = static_number("softplus", "beta", beta)
    if beta == 0:
        raise ValueError(f"softplus: beta must not be zero, got {beta}")
    threshold = static_number("softplus", "threshold", threshold, finite=False)
    return _softplus(x, beta=beta, threshold=threshold)


def log_sigmoid(x: Like[Tensor]) -> Tensor:
    """The sigmoid's logarithm, as ``paddle.nn.functional.log_sigmoid``, to any order.

        log σ(x) = -log(1 + e⁻ˣ)

    -inf gives -inf and inf gives 0; NaN is kept. Neither tail overflows or rounds to zero early.

    >>> print(log_sigmoid(-200.0), f"{log_sigmoid(50.0):.4e}")
    -200.0 -1.9287e-22
    """
    return _log_sigmoid(x)


def _sigmoid_value(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def _softplus_value(x: jax.Array, *, beta: float, threshold: float) -> jax.Array:
    u = beta * x
    split = split_decay(jnp.abs(u))
    excess = split.times(polynomial(_LOG1P[jnp.finfo(x.dtype).bits], split.value) * (1 / beta))
    return _linear_past(threshold, u, x, jnp.where(u > 0, x + excess, excess))


def _softplus_derivative(x: jax.Array, *, order: int, beta: float, threshold: float) -> jax.Array:
    u = beta * x
    if order == 1:
        return _linear_past(threshold, u, 1, _sigmoid_value(u))
    exact = sigmoid_derivative(u, order=order - 1, gain=beta ** (order - 1))
    return _linear_past(threshold, u, 0, exact)


def _linear_past(
    threshold: float, u: jax.Array, linear: jax.Array | float, exact: jax.Array
) -> jax.Array:
    return exact if threshold == math.inf else jnp.where(u > threshold, linear, exact)


_sigmoid = define.smooth(
    "sigmoid",
    _sigmoid_value,
    derivative=lambda x, *, order: sigmoid_derivative(x, order=order),
    dtypes="float",
)
_softplus = define.smooth(
    "softplus", _softplus_value, derivative=_softplus_derivative, dtypes="float"
)
_log_sigmoid = define.smooth(
    "log_sigmoid",
    lambda x: _softplus_value(x, beta=-1.0, threshold=math.inf),
    derivative=lambda x, *, order: _softplus_derivative(
        x, order=order, beta=-1.0, threshold=math.inf
    ),
    dtypes="float",
)
