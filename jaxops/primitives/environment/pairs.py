"""What the force and the virial share: their operands, and the pairs of atoms in them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.primitives.environment import checks


def check_operands(op: str, net_deriv: Any, in_deriv: Any, nlist: Any) -> dict[str, Any]:
    """Check the shapes, and ``nlist`` if it is concrete. Returns the sizes F, N and K."""
    sizes: dict[str, Any] = {}
    checks.array(op, "net_deriv", net_deriv, "F N K 4", sizes)
    checks.array(op, "in_deriv", in_deriv, "F N K 4 3", sizes)
    checks.array(op, "nlist", nlist, "F N K", sizes, integer=True)
    checks.index_range(op, "nlist", nlist, sizes["N"])
    return sizes


def partners(nlist: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The atom behind each slot, and a weight: 1, or 0 in an empty slot, which gets its centre.

    Weighing rather than selecting lets NaN through, from an invalid frame or an invalid ``nlist``.
    """
    natoms = nlist.shape[0]
    filled = (nlist >= 0) & (nlist < natoms)
    weight = jnp.where((filled | (nlist == -1)).all(), filled.astype(dtype), np.nan)
    return jnp.where(filled, nlist, lax.broadcasted_iota(nlist.dtype, nlist.shape, 0)), weight
