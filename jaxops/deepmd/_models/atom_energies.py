"""The one function at which all of the application meets: from pairs to atomic energies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.bits import take
from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._models.protocols import Params, Statistics
from jaxops.deepmd._table.table import Table
from jaxops.deepmd._table.tabulated import TableError


class Operands(NamedTuple):
    """A model's arrays in compiled code. With a table, it stands in for the embedding nets."""

    params: Params
    statistics: Statistics
    table: Table | None = None


def listed_pairs(a: Architecture, pairs: Pairs) -> Pairs:
    """The pairs that the model sees, which the functions below take."""
    pairs = a.descriptor.select(pairs)
    if a.pair_exclude_types:
        pairs = pairs.without(pairs.among(a.pair_exclude_types, a.ntypes))
    return pairs


def atom_energies(a: Architecture, model: Operands, pairs: Pairs, isolated: jax.Array) -> jax.Array:
    """The energy (B, Z) of each centre, without the bias. `isolated` is `isolated_outputs`."""
    features, _ = a.descriptor(model.params, model.statistics, pairs, model.table)
    return _from_features(a, model, pairs, isolated, features)


def energies_and_gradient(
    a: Architecture, model: Operands, pairs: Pairs, isolated: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array, TableError]:
    """`atom_energies` of the `real` centres, their sum's gradient in `pairs.xyz`, and its error."""
    params, statistics, table = model

    def total(features: jax.Array, xyz: jax.Array) -> tuple[jax.Array, jax.Array]:
        energies = _from_features(a, model, pairs._replace(xyz=xyz), isolated, features)
        energies = jnp.where(real, energies, 0)
        return energies.sum(), energies

    features, pull_back, kept = jax.vjp(
        lambda xyz: a.descriptor(params, statistics, pairs._replace(xyz=xyz), table),
        pairs.xyz,
        has_aux=True,
    )
    (sensitivity, direct), energies = jax.grad(total, (0, 1), has_aux=True)(features, pairs.xyz)
    error = TableError.none(features.dtype)
    if table is not None:
        error = a.descriptor.table_error(*jax.lax.stop_gradient((table, kept, sensitivity)))
    (gradient,) = pull_back(sensitivity)
    return energies, gradient + direct if a.short_range else gradient, error


def pair_term_gradient(a: Architecture, model: Operands, pairs: Pairs) -> jax.Array:
    """The part of that gradient which the short-range table has at a fixed weight."""

    def total(xyz: jax.Array) -> jax.Array:
        assert a.short_range is not None
        weight, energies = a.short_range(model.statistics, pairs._replace(xyz=xyz))
        return _without_excluded(a, pairs, jax.lax.stop_gradient(weight) * energies).sum()

    return jax.grad(total)(pairs.xyz)


def isolated_outputs(a: Architecture, model: Operands) -> jax.Array:
    """What to subtract (T,) so that an isolated atom of a pinned type has exactly its bias."""
    pinned, outputs = np.array(a.pinned_types, np.int32), jnp.zeros(a.ntypes, a.dtype)
    if not pinned.size:
        return outputs
    zeros = jnp.zeros((3, len(pinned), 1, 1), a.dtype)
    alone = Pairs(zeros, jnp.full(zeros.shape[1:], -1, np.int32), pinned)
    features, _ = a.descriptor(model.params, model.statistics, alone, None)
    return outputs.at[pinned].set(a.fitting(model.params, features, pinned)[:, 0])


def _from_features(
    a: Architecture, model: Operands, pairs: Pairs, isolated: jax.Array, features: jax.Array
) -> jax.Array:
    if pairs.parameters is not None:
        features = jnp.concatenate([features, pairs.parameters], axis=-1)
    energies = a.fitting(model.params, features, pairs.centre_type)
    if a.pinned_types:
        energies -= take(isolated, pairs.centre_type)[:, None]
    if a.short_range:
        weight, tabulated = a.short_range(model.statistics, pairs)
        energies = (1 - weight) * energies + weight * tabulated
    return _without_excluded(a, pairs, energies)


def _without_excluded(a: Architecture, pairs: Pairs, energies: jax.Array) -> jax.Array:
    for kind in a.atom_exclude_types:
        energies = jnp.where(pairs.centre_type[:, None] == kind, 0, energies)
    return energies
