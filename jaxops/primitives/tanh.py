"""The hyperbolic tangent, with every derivative computed from x, not from the saturated output."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._lod import Like, Tensor
from jaxops.primitives.kernels.exponential import decay, hyperbolic
from jaxops.primitives.kernels.logistic import tanh_factors

# sech²x is carried times 2 to this power, as a high order can be normal where it has underflowed.
_SHIFT = 32


def tanh(x: Like[Tensor]) -> Tensor:
    """Elementwise hyperbolic tangent, as ``paddle.tanh``, differentiable to any order.

        tanh x = (eˣ - e⁻ˣ) / (eˣ + e⁻ˣ)

    ``x`` may be real or complex; integers become floats. The sign of zero and NaN are kept, ±inf
    gives ±1, and every derivative there is 0. Derivatives stay accurate in the tails, where those
    of ``jnp.tanh`` are zero.

    >>> print(f"{jax.grad(tanh)(20.0):.4e}", jax.grad(jnp.tanh)(20.0))
    1.6993e-17 0.0
    """
    return _tanh(x)


def _derivative(x: jax.Array, *, order: int, shared: bool = False) -> jax.Array:
    """A polynomial in sech²x, times sech²x and at even orders times tanh x.

    Where all orders are wanted, tanh x is at hand and XLA computes sech²x once for all. A lone
    order is faster with its tanh x from the same exponential.
    """
    if jnp.iscomplexobj(x):
        shift, (t, scaled) = 0, _complex_parts(x)
        with_tanh = t * scaled
    else:
        shift = _SHIFT * math.ceil(order / _SHIFT)
        sinh, cosh, one, square = hyperbolic(jnp.abs(x), shift)
        scaled = one / square
        cube = (cosh * cosh if order == 2 else square) * cosh
        with_tanh = lax.tanh(x) * scaled if shared else _with_sign(sinh, x) * one / cube
    leading = (-2.0) ** (order - 1) * 2.0**-shift * (scaled if order % 2 else with_tanh)
    factors = (1 - factor * (2.0**-shift * scaled) for factor in tanh_factors(order))
    return math.prod(factors, start=leading)


def _with_sign(size: jax.Array, x: jax.Array) -> jax.Array:
    """`copysign` for a size that is not negative, in one instruction where that takes four."""
    integer = jnp.dtype(f"int{jnp.finfo(x.dtype).bits}")
    sign = lax.bitcast_convert_type(x, integer) & jnp.iinfo(integer).min
    return lax.bitcast_convert_type(lax.bitcast_convert_type(size, integer) | sign, x.dtype)


def _complex_parts(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """tanh z and sech²z, from sinh and cosh scaled by 2·exp(-|Re z|)."""
    e, complement, _ = decay(2 * jnp.abs(z.real))
    complement = jnp.copysign(complement, z.real)
    # At an infinite real part the limit holds whatever the angle, as in C99 and NumPy.
    angle = jnp.where(jnp.isinf(z.real) & ~jnp.isfinite(z.imag), 0, z.imag)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    cosh_real, cosh_imag = (1 + e) * cos, complement * sin
    # The squares of those two, summed so that a saturated result is exactly ±1.
    norm = complement * complement + 4 * e * cos * cos
    t = lax.complex(complement * (1 + e) / norm, 4 * e * sin * cos / norm)
    inverse = lax.complex(cosh_real / norm, -cosh_imag / norm)
    return t, 4 * e * (inverse * inverse)


def _value(x: jax.Array) -> jax.Array:
    return _complex_parts(x)[0] if jnp.iscomplexobj(x) else lax.tanh(x)


_tanh = define.smooth(
    "tanh",
    _value,
    derivative=lambda x, *, order: _derivative(x, order=order),
    shared=lambda x, *, order: _derivative(x, order=order, shared=True),
)
