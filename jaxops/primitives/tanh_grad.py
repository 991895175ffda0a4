"""Paddle's gradient kernels for tanh, which read its output and not its input.

Each is the VJP of the one before it. ``jax.grad(tanh)`` does not use them: once the output has
rounded to ±1, they can only give zero.
"""

from typing import cast

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._lod import Like, Operand, Tensor


def tanh_grad(out: Like[Tensor], grad_out: Operand) -> Tensor:
    """The cotangent of x from ``out = tanh(x)`` and the cotangent of ``out``.

        grad_x = grad_out·(1 - out²)

    For complex input the bracket is conjugated, as in Paddle (JAX's own convention does not).
    It is 0 where ``out`` has rounded to ±1; ``jax.grad(tanh)`` stays accurate there.

    >>> float(tanh_grad(0.5, 2.0))
    1.5
    """
    return _tanh_grad(out, grad_out)


def tanh_double_grad(
    out: Like[Tensor], grad_out: Operand, grad_x_grad: Operand
) -> tuple[Tensor, Tensor]:
    """The VJP of `tanh_grad`, given the cotangent ``grad_x_grad`` of its result.

        out_grad      = -2·out·grad_out·grad_x_grad
        grad_out_grad = (1 - out²)·grad_x_grad

    ``out_grad`` is a cotangent of ``out``; `tanh_grad` turns it into one of x. Nothing is
    conjugated for complex input.

    >>> [float(value) for value in tanh_double_grad(0.5, 2.0, 3.0)]
    [-6.0, 2.25]
    """
    return cast(tuple[Tensor, Tensor], _tanh_double_grad(out, grad_out, grad_x_grad))


def tanh_triple_grad(
    out: Like[Tensor],
    grad_out: Operand,
    grad_x_grad: Operand,
    grad_out_new_grad: Operand | None = None,
    grad_out_grad_grad: Operand | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The VJP of `tanh_double_grad`: the cotangents of its three operands.

    With p = ``grad_out_new_grad`` and q = ``grad_out_grad_grad``, the cotangents of its two
    results, of which ``None`` counts as zero:

        of out:         -2·grad_x_grad·(grad_out·p + out·q)
        of grad_out:    -2·out·grad_x_grad·p
        of grad_x_grad: (1 - out²)·q - 2·out·grad_out·p

    >>> [float(value) for value in tanh_triple_grad(0.5, 2.0, 3.0, 5.0, 7.0)]
    [-81.0, -15.0, -4.75]
    >>> [float(value) for value in tanh_triple_grad(0.5, 2.0, 3.0, 5.0, None)]
    [-60.0, -15.0, -10.0]
    """
    p, q = (0 if x is None else x for x in (grad_out_new_grad, grad_out_grad_grad))
    return cast(tuple[Tensor, Tensor, Tensor], _tanh_triple_grad(out, grad_out, grad_x_grad, p, q))


def _slope(out: jax.Array) -> jax.Array:
    return (1 - out) * (1 + out)  # Unlike 1 - out², accurate near ±1.


def _double(out: jax.Array, grad_out: jax.Array, grad_x_grad: jax.Array) -> tuple[jax.Array, ...]:
    return -2 * out * grad_out * grad_x_grad, _slope(out) * grad_x_grad


def _triple(
    out: jax.Array,
    grad_out: jax.Array,
    grad_x_grad: jax.Array,
    grad_out_new_grad: jax.Array,
    grad_out_grad_grad: jax.Array,
) -> tuple[jax.Array, ...]:
    g, gg, p, q = grad_out, grad_x_grad, grad_out_new_grad, grad_out_grad_grad
    return -2 * gg * (g * p + out * q), -2 * out * gg * p, _slope(out) * q - 2 * out * g * p


_tanh_grad: define.Operator = define.elementwise(
    "tanh_grad",
    lambda out, grad_out: grad_out * jnp.conj(_slope(out)),
    jvp=(
        lambda d, out, g: jnp.conj(d * out) * (-2 * g),
        "linear",
    ),
    transpose=(None, lambda ct, out, g: _tanh_grad(out, ct)),
)

_tanh_double_grad = define.elementwise(
    "tanh_double_grad",
    _double,
    outputs=2,
    jvp=(
        lambda d, out, g, gg: (d * (-2 * g * gg), d * (-2 * out * gg)),
        lambda d, out, g, gg: (d * (-2 * out * gg), None),
        "linear",
    ),
    transpose=(None, None, lambda ct, out, g, gg: ct[0] * (-2 * out * g) + ct[1] * _slope(out)),
)

_tanh_triple_grad = define.elementwise(
    "tanh_triple_grad",
    _triple,
    outputs=3,
    jvp=(
        lambda d, out, g, gg, p, q: (
            d * (-2 * gg * q),
            d * (-2 * gg * p),
            d * (-2 * (out * q + g * p)),
        ),
        lambda d, out, g, gg, p, q: (d * (-2 * gg * p), None, d * (-2 * out * p)),
        lambda d, out, g, gg, p, q: (d * (-2 * (g * p + out * q)), d * (-2 * out * p), None),
        lambda d, out, g, gg, p, q: (d * (-2 * gg * g), d * (-2 * out * gg), d * (-2 * out * g)),
        lambda d, out, g, gg, p, q: (d * (-2 * gg * out), None, d * _slope(out)),
    ),
    # Linear in p and q together.
    transpose=(
        None,
        None,
        None,
        lambda ct, out, g, gg, p, q: -2 * (ct[0] * (gg * g) + (ct[1] * gg + ct[2] * g) * out),
        lambda ct, out, g, gg, p, q: ct[0] * (-2 * gg * out) + ct[2] * _slope(out),
    ),
)
