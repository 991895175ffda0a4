"""silu, which Paddle also names swish."""

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops.primitives.kernels.gated import gated_derivative, gated_value


def silu(x: Like[Tensor]) -> Tensor:
    """The sigmoid linear unit, as ``paddle.nn.functional.silu``, differentiable to any order.

        silu x = x·σ(x) = x / (1 + e⁻ˣ)

    -inf gives the limit 0, not NaN, and inf gives inf; NaN is kept. Derivatives stay accurate in
    both tails.

    >>> print(f"{jax.grad(jax.grad(silu))(20.0):.4e}", float(silu(-np.inf)) == 0)
    -3.7101e-08 True
    """
    return _silu(x)


def swish(x: Like[Tensor]) -> Tensor:
    """The same function as `silu`, under the name ``paddle.nn.functional.swish``.

        swish x = x·σ(x)

    -inf gives 0 and inf gives inf; NaN is kept.

    >>> print(f"{swish(1.0):.5f}")
    0.73106
    """
    return _swish(x)


def _declare_silu(name: str) -> define.Operator:
    return define.smooth(
        name,
        lambda x: gated_value(x, (0.0, 1.0)),
        derivative=lambda x, *, order: gated_derivative(x, order, (0.0, 1.0)),
        dtypes="float",
    )


_silu = _declare_silu("silu")
_swish = _declare_silu("swish")
