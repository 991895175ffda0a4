"""The embedding through a table of polynomials, and a bound on the error that this causes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.deepmd._energy.table import Table
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Params, Statistics
from jaxops.primitives.environment.fused_embedding import fused_embedding, piece_of
from jaxops.primitives.environment.matrix import switch

# Trained nets stay far below this product of each hidden layer's largest weight.
_ORDINARY_STEEPNESS = 1e3


class TableError(NamedTuple):
    """Bounds to first order, infinite if a neighbour lies beyond the table."""

    force: Any  # eV/Å, on the worst atom.
    per_atom: Any  # eV, the mean atom's share of the error in the energy and in the virial.
    reach: Any  # The largest input of an embedding net.


def embed_by_table(
    architecture: Architecture, table: Table, descrpt: jax.Array, kinds: np.ndarray
) -> jax.Array:
    """What `embed_directly` gives, up to the table's error."""
    a = architecture

    def nets_of(row: int) -> list[int]:
        return [a.embedding_index(int(kinds[row]), neighbor) for neighbor in range(a.ntypes)]

    parts = []
    for nets, run in itertools.groupby(range(len(kinds)), nets_of):
        rows = list(run)
        coefficients = jnp.stack([table.coefficients[net] for net in nets]) * (1 / sum(a.sel))
        own = descrpt[:, rows[0] : rows[-1] + 1]
        parts.append(fused_embedding(coefficients, table.edges, own, sel=a.sel))
    return jnp.concatenate(parts)


def table_error(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    table: Table,
    descrpt: jax.Array,
    kinds: np.ndarray,
    xyz: Sequence[jax.Array],
    filled: jax.Array,
    sensitivity: jax.Array,
) -> TableError:
    """Carry each piece's error to the results, through these very pairs and this fitting net.

    `sensitivity` is the energy's derivative in the contracted embedding. Magnitudes are
    summed with no credit for signs, so the bound is usually hundreds of times the true error.
    """
    a = architecture
    descrpt, (x, y, z), sensitivity = lax.stop_gradient((descrpt, xyz, sensitivity))
    s, size = descrpt[0], jnp.sqrt(sum(column * column for column in jnp.unstack(descrpt)))
    piece = piece_of(table.edges, s)
    value_error, slope_error = table.value_error[piece], table.slope_error[piece]

    r = jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, 1))
    w, w_slope = jax.jvp(lambda r: switch(r, rcut=a.rcut, rcut_smth=a.rcut_smth), (r,), (r / r,))
    scale = (1 / statistics.dstd.min(axis=(1, 2))).astype(a.dtype)[kinds, None]
    # No less than the norm of the normalised matrix's derivative in rij.
    steepness = 1.5 * scale * (w / r - w_slope) / r
    pair = jnp.where(filled, steepness * (slope_error * size + value_error), 0)

    gain = jnp.linalg.norm(sensitivity, axis=(1, 2)) / sum(a.sel)
    gain *= _allowance_for_curvature(lax.stop_gradient(params))
    force = 2 * (gain * pair.sum(axis=1)).max()  # An atom is a centre and a neighbour.
    shares = gain * (r * pair + value_error * size).sum(axis=1)
    per_atom = shares.sum() / jnp.maximum(jnp.count_nonzero(gain), 1)
    covered = (s.min() >= table.edges[0]) & (s.max() <= table.edges[-1])
    force, per_atom = (jnp.where(covered & (e >= 0), e, jnp.inf) for e in (force, per_atom))
    return TableError(force, per_atom, s.max())


def _allowance_for_curvature(params: Params) -> jax.Array:
    """An error in the embedding also moves the fitting net's slope, as far as that net is steep.

    The slack in the bound covers an ordinary net. A steeper one scales the bound in proportion.
    """
    steepest = jnp.ones((), params["embedding"][0]["w"].dtype)
    for net in params["fitting"]:
        largest = (jnp.maximum(jnp.abs(layer["w"]).max(), 1) for layer in net[:-1])
        steepest = jnp.maximum(steepest, math.prod(largest) / _ORDINARY_STEEPNESS)
    return steepest
