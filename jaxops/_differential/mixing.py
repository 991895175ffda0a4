"""Whether a function is elementwise, so that `derivatives` may move all elements at once.

If each element moves at a speed of its own, the n-th derivative of an elementwise function is just
scaled by that speed to the n. One that mixes elements fails this.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxops._differential.jaxprs import within
from jaxops.define._registry import traits

# A function of only these needs no test. Any other primitive costs time, and nothing else.
_ELEMENTWISE = frozenset({
    lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.neg_p, lax.abs_p, lax.sign_p, lax.max_p,
    lax.min_p, lax.pow_p, lax.integer_pow_p, lax.square_p, lax.sqrt_p, lax.rsqrt_p, lax.exp_p,
    lax.expm1_p, lax.log_p, lax.log1p_p, lax.logistic_p, lax.sin_p, lax.cos_p, lax.tan_p,
    lax.atan_p, lax.sinh_p, lax.cosh_p, lax.tanh_p, lax.erf_p, lax.erfc_p, lax.select_n_p,
    lax.eq_p, lax.ne_p, lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p, lax.convert_element_type_p,
    primitives.jit_p, primitives.custom_jvp_call_p,
})  # fmt: skip
# Powers of two scale every rounding error alike, so even a result that is all noise passes.
_SPEEDS = np.array([-1, 1 / 2, -1 / 4, 1 / 8, 1, -1 / 2, 1 / 4, -1 / 8])
_SCRAMBLER = np.uint32(0x9E3779B9)  # 2³² over the golden ratio, the usual multiplier for a hash.


def is_plainly_elementwise(jaxpr: Any) -> bool:
    return all(_keeps_apart(inner) for outer in jaxpr.eqns for inner in within(outer))


def _keeps_apart(equation: JaxprEqn) -> bool:
    # Without a reduction or an index, no scalar can have come from x.
    is_scalar = all(getattr(v.aval, "shape", None) == () for v in equation.invars)
    return is_elementwise(equation.primitive) or (is_scalar and equation.primitive not in traits)


def is_elementwise(primitive: Any) -> bool:
    return traits[primitive].elementwise if primitive in traits else primitive in _ELEMENTWISE


def speeds_for(x: jax.Array) -> jax.Array:
    """The first eight all differ. The others are hashed, so that no stride repeats them."""
    place = lax.iota(np.uint32, x.size)
    choice = jnp.where(place < len(_SPEEDS), place, (place * place * _SCRAMBLER) >> 29)
    return jnp.asarray(_SPEEDS, x.dtype)[choice].reshape(x.shape)


def mixes(speeds: jax.Array, together: Sequence[Any], apart: Sequence[Any]) -> jax.Array:
    """From the derivatives of each order with all speeds 1, and with the given ones."""
    found = jnp.array(False)
    for order in range(1, len(together)):
        for u, v in zip(*map(jax.tree.leaves, (together[order], apart[order])), strict=True):
            size, info = jnp.abs(u) + jnp.abs(v), jnp.finfo(u.dtype)
            largest = jnp.max(jnp.where(jnp.isfinite(size), size, 0))
            # The second term allows for what underflows at the lower speeds.
            allowed = float(info.eps) ** 0.5 * largest + float(info.tiny) / float(info.eps)
            is_off = jnp.abs(v - (speeds**order).astype(u.dtype) * u) > allowed
            found |= jnp.any(is_off & jnp.isfinite(size))
    return found
