"""The one function at which all of the application meets: from pairs to atomic energies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.embedding.table import Table
from jaxops.deepmd._model.embedding.tabulated import TableError
from jaxops.deepmd._model.pairs import Pairs
from jaxops.deepmd._model.protocols import Params, Statistics


class Operands(NamedTuple):
    """A model's arrays in compiled code. With a table, it stands in for the embedding nets."""

    params: Params
    statistics: Statistics
    table: Table | None = None


def atom_energies(architecture: Architecture, model: Operands, pairs: Pairs) -> jax.Array:
    """The fitting's output (B, Z) for each centre, without `isolated_outputs` and the bias."""
    features, _ = architecture.descriptor(model.params, model.statistics, pairs, model.table)
    return architecture.fitting(model.params, features, pairs.centre_type)


def energies_and_gradient(
    architecture: Architecture, model: Operands, pairs: Pairs, real: jax.Array
) -> tuple[jax.Array, jax.Array, TableError]:
    """`atom_energies` of the `real` centres, their sum's gradient in `pairs.xyz`, and its error."""
    descriptor, (params, statistics, table) = architecture.descriptor, model

    def total(features: jax.Array) -> tuple[jax.Array, jax.Array]:
        energies = jnp.where(real, architecture.fitting(params, features, pairs.centre_type), 0)
        return energies.sum(), energies

    features, pull_back, kept = jax.vjp(
        lambda xyz: descriptor(params, statistics, pairs._replace(xyz=xyz), table),
        pairs.xyz,
        has_aux=True,
    )
    sensitivity, energies = jax.grad(total, has_aux=True)(features)
    error = TableError.none(features.dtype)
    if table is not None:
        error = descriptor.table_error(*jax.lax.stop_gradient((table, kept, sensitivity)))
    return energies, pull_back(sensitivity)[0], error


def isolated_outputs(architecture: Architecture, model: Operands) -> jax.Array:
    """What to subtract (T,) so that an isolated atom of a pinned type has exactly its bias."""
    pinned = np.array(architecture.pinned_types, np.int32)
    outputs = jnp.zeros(architecture.ntypes, architecture.dtype)
    if not pinned.size:
        return outputs
    zeros = jnp.zeros((3, len(pinned), 1, 1), architecture.dtype)
    alone = Pairs(zeros, jnp.full(zeros.shape[1:], -1, np.int32), pinned)
    direct = model._replace(table=None)
    return outputs.at[pinned].set(atom_energies(architecture, direct, alone)[:, 0])
