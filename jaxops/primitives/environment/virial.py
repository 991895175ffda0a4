"""The virial from the energy's derivative in the environment matrix."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from jaxops import define
from jaxops._operands import ArrayOperand, as_int32, unboxed
from jaxops._sums import total
from jaxops.primitives.environment import checks, pairs
from jaxops.primitives.environment.lookup import look_up, sum_by_index
from jaxops.primitives.environment.over_frames import float_dtypes, over_frames
from jaxops.primitives.environment.short_axes import matvec, outer, vecmat


def prod_virial_se_a(
    net_deriv: ArrayOperand, in_deriv: ArrayOperand, rij: ArrayOperand, nlist: ArrayOperand
) -> tuple[jax.Array, jax.Array]:
    """The virial of each frame and of each atom, as deepmd-kit's ``prod_virial_se_a``.

        p[i, k] = Σ_c net_deriv[i, k, c]·in_deriv[i, k, c]
        atom_virial[m] = Σ p[i, k] ⊗ rij[i, k] over the slots with nlist[i, k] = m
        virial = Σ_m atom_virial[m]

    A pair's virial goes wholly to the neighbour, so an atom's is not symmetric. The total is minus
    the derivative of the energy in strain. Both are linear in each float operand and
    differentiable to any order. The transpose in ``net_deriv`` is the primitive
    ``prod_virial_se_a_grad``, which unlike deepmd-kit's keeps the cotangent of ``atom_virial``.

    Args:
        net_deriv: (F, N, K, 4), the derivative of the energy in ``descrpt``.
        in_deriv: (F, N, K, 4, 3), the ``descrpt_deriv`` of `prod_env_mat_a`.
        rij: (F, N, K, 3), from `prod_env_mat_a`.
        nlist: (F, N, K), as for `prod_force_se_a`.

    Returns:
        ``virial`` (F, 3, 3) and ``atom_virial`` (F, N, 3, 3).

    >>> in_deriv = jnp.zeros((1, 2, 1, 4, 3)).at[0, 0, 0, 0, 0].set(0.5)
    >>> rij, nlist = jnp.full((1, 2, 1, 3), 4.0), jnp.array([[[1], [-1]]])
    >>> virial, atom_virial = prod_virial_se_a(jnp.ones((1, 2, 1, 4)), in_deriv, rij, nlist)
    >>> virial[0, 0].tolist(), atom_virial[0, :, 0, 0].tolist()
    ([2.0, 2.0, 2.0], [0.0, 2.0])
    """
    net_deriv, in_deriv, rij, nlist = map(unboxed, (net_deriv, in_deriv, rij, nlist))
    sizes = pairs.check_operands("prod_virial_se_a", net_deriv, in_deriv, nlist)
    checks.array("prod_virial_se_a", "rij", rij, "F N K 3", sizes)
    return _virial_of_frames(net_deriv, in_deriv, rij, nlist)


@define.composite
def _virial_of_frames(
    net_deriv: ArrayLike, in_deriv: ArrayLike, rij: ArrayLike, nlist: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    result, working = float_dtypes(net_deriv, in_deriv, rij)
    floats = [jnp.asarray(x, working) for x in (net_deriv, in_deriv, rij)]
    atom_virial = over_frames(_virial, [*floats, as_int32(nlist)])
    return total(atom_virial, 1).astype(result), atom_virial.astype(result)


def _spread(
    net_deriv: jax.Array, in_deriv: jax.Array, rij: jax.Array, nlist: jax.Array
) -> jax.Array:
    atom, weight = pairs.partners(nlist, rij.dtype)
    vectors = vecmat(net_deriv, in_deriv) * weight[..., None]
    return sum_by_index(outer(vectors, rij), atom, rows=atom.shape[0])


def _pull(grad: jax.Array, nlist: jax.Array) -> jax.Array:
    """The cotangent of each pair's virial, from that of the atoms'."""
    atom, weight = pairs.partners(nlist, grad.dtype)
    return look_up(grad, atom) * weight[..., None, None]


def _to_vectors(grad: jax.Array, rij: jax.Array, nlist: jax.Array) -> jax.Array:
    return matvec(_pull(grad, nlist), rij)


def _to_rij(grad: jax.Array, net: jax.Array, deriv: jax.Array, nlist: jax.Array) -> jax.Array:
    return vecmat(vecmat(net, deriv), _pull(grad, nlist))


_virial: define.Operator = define.structured(
    "prod_virial_se_a",
    _spread,
    infer=lambda net, deriv, rij, nlist: ShapeDtypeStruct((net.shape[0], 3, 3), net.dtype),
    jvp=("linear", "linear", "linear", None),
    transpose=(
        lambda ct, net, deriv, rij, nlist: _virial_grad(ct, deriv, rij, nlist),
        lambda ct, net, deriv, rij, nlist: outer(net, _to_vectors(ct, rij, nlist)),
        lambda ct, net, deriv, rij, nlist: _to_rij(ct, net, deriv, nlist),
        None,
    ),
)

_virial_grad: define.Operator = define.structured(
    "prod_virial_se_a_grad",
    lambda grad, in_deriv, rij, nlist: matvec(in_deriv, _to_vectors(grad, rij, nlist)),
    infer=lambda grad, deriv, rij, nlist: ShapeDtypeStruct(deriv.shape[:-1], deriv.dtype),
    jvp=("linear", "linear", "linear", None),
    transpose=(
        lambda ct, grad, deriv, rij, nlist: _virial(ct, deriv, rij, nlist),
        lambda ct, grad, deriv, rij, nlist: outer(ct, _to_vectors(grad, rij, nlist)),
        lambda ct, grad, deriv, rij, nlist: _to_rij(grad, ct, deriv, nlist),
        None,
    ),
)
