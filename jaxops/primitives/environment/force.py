"""Forces from the energy's derivative in the environment matrix."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from jaxops import define
from jaxops._operands import ArrayOperand, as_int32, unboxed
from jaxops._sums import broadcast_like, total
from jaxops.primitives.environment import pairs
from jaxops.primitives.environment.lookup import look_up, sum_by_index
from jaxops.primitives.environment.over_frames import float_dtypes, over_frames
from jaxops.primitives.environment.short_axes import matvec, outer, vecmat


def prod_force_se_a(
    net_deriv: ArrayOperand, in_deriv: ArrayOperand, nlist: ArrayOperand
) -> jax.Array:
    """The force on each atom, as deepmd-kit's ``prod_force_se_a``.

        p[i, k] = Σ_c net_deriv[i, k, c]·in_deriv[i, k, c]
        force[m] = Σ p[i, k] over the slots with nlist[i, k] = m, less Σ_k p[m, k]

    It is linear in each float operand and differentiable to any order. Its transpose in
    ``net_deriv`` is the primitive ``prod_force_se_a_grad``.

    Args:
        net_deriv: (F, N, K, 4), the derivative of the energy in ``descrpt``.
        in_deriv: (F, N, K, 4, 3), the ``descrpt_deriv`` of `prod_env_mat_a`.
        nlist: (F, N, K), atoms from 0 to N - 1, or -1 in an empty slot. Any other value raises
            ``ValueError`` when concrete, and makes its frame's forces NaN when traced.

    Returns:
        The forces (F, N, 3).

    >>> in_deriv = jnp.zeros((1, 2, 1, 4, 3)).at[0, 0, 0, 0, 0].set(0.5)
    >>> prod_force_se_a(jnp.ones((1, 2, 1, 4)), in_deriv, jnp.array([[[1], [-1]]])).tolist()
    [[[-0.5, 0.0, 0.0], [0.5, 0.0, 0.0]]]
    """
    net_deriv, in_deriv, nlist = map(unboxed, (net_deriv, in_deriv, nlist))
    pairs.check_operands("prod_force_se_a", net_deriv, in_deriv, nlist)
    return _force_of_frames(net_deriv, in_deriv, nlist)


@define.composite
def _force_of_frames(net_deriv: ArrayLike, in_deriv: ArrayLike, nlist: ArrayLike) -> jax.Array:
    result, working = float_dtypes(net_deriv, in_deriv)
    floats = [jnp.asarray(x, working) for x in (net_deriv, in_deriv)]
    return over_frames(_force, [*floats, as_int32(nlist)]).astype(result)


def _spread(net_deriv: jax.Array, in_deriv: jax.Array, nlist: jax.Array) -> jax.Array:
    vectors = vecmat(net_deriv, in_deriv)
    atom, weight = pairs.partners(nlist, vectors.dtype)
    return sum_by_index(vectors * weight[..., None], atom, rows=atom.shape[0]) - total(vectors, 1)


def _pull(grad: jax.Array, nlist: jax.Array) -> jax.Array:
    """The cotangent of each pair's vector, from that of the forces."""
    atom, weight = pairs.partners(nlist, grad.dtype)
    at_partners = look_up(grad, atom) * weight[..., None]
    return at_partners - broadcast_like(grad[:, None], at_partners)


_force: define.Operator = define.structured(
    "prod_force_se_a",
    _spread,
    infer=lambda net, deriv, nlist: ShapeDtypeStruct((net.shape[0], 3), net.dtype),
    jvp=("linear", "linear", None),
    transpose=(
        lambda ct, net, deriv, nlist: _force_grad(ct, deriv, nlist),
        lambda ct, net, deriv, nlist: outer(net, _pull(ct, nlist)),
        None,
    ),
)

_force_grad: define.Operator = define.structured(
    "prod_force_se_a_grad",
    lambda grad, in_deriv, nlist: matvec(in_deriv, _pull(grad, nlist)),
    infer=lambda grad, deriv, nlist: ShapeDtypeStruct(deriv.shape[:-1], deriv.dtype),
    jvp=("linear", "linear", None),
    transpose=(
        lambda ct, grad, deriv, nlist: _force(ct, deriv, nlist),
        lambda ct, grad, deriv, nlist: outer(ct, _pull(grad, nlist)),
        None,
    ),
)
