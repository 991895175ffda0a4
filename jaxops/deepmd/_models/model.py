"""A whole model: its architecture, weights and statistics."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.bits import take
from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.network import Params, Statistics
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs
from jaxops.deepmd._models.protocols import Descriptor, Fitting
from jaxops.deepmd._models.short_range import ShortRange, compact_table


@dataclass(frozen=True)
class Architecture:
    type_map: tuple[str, ...]  # Empty if the model does not name its types.
    descriptor: Descriptor
    fitting: Fitting
    dtype: str = "float64"
    short_range: ShortRange | None = None
    pair_exclude_types: tuple[tuple[int, int], ...] = ()  # Their slots count as empty.
    atom_exclude_types: tuple[int, ...] = ()  # These atoms have no energy, but are neighbours.

    @property
    def ntypes(self) -> int:
        return self.descriptor.ntypes

    @property
    def rcut(self) -> float:
        return self.descriptor.rcut

    @property
    def can_use_float64(self) -> bool:
        """Whether work beside the nets may be in float64, which TPUs lack."""
        return self.dtype == "float64" or jax.default_backend() != "tpu"

    @property
    def pinned_types(self) -> tuple[int, ...]:
        """Those for which ``atom_ener`` fixes the energy of an isolated atom."""
        return tuple(t for t, energy in enumerate(self.fitting.atom_ener) if energy is not None)

    @property
    def has_free_bias(self) -> np.ndarray:
        """For each type, whether its energy bias is fitted to the data."""
        return ~np.isin(np.arange(self.ntypes), self.pinned_types + self.atom_exclude_types)

    def trainable(self, stacked: bool = False) -> Params:
        """A tree like `params` that says whether each array is trained."""
        flags = self.descriptor.trainable() | self.fitting.trainable()
        return jax.tree.map(np.all, self.fitting.stacked(flags, np)) if stacked else flags

    def warn_if_truncated(self, counts: NeighborCounts, stacklevel: int = 1) -> None:
        """Announce that `sel` drops some of so many neighbours."""
        sel, needed = list(self.descriptor.sel), list(self.descriptor.needed_sel(counts))
        if needed != sel:
            names = ", ".join(self.type_map)
            types = f" for the types {names}" if names and not self.descriptor.mixes_types else ""
            warnings.warn(
                f"sel = {sel} is too small for these atoms, which need sel = {needed}"
                f"{types}. Only the nearest neighbours are kept, so the energy is not smooth. "
                "A model's sel is fixed when its training starts.",
                stacklevel=stacklevel + 1,
            )


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a file holds it, in NumPy arrays."""

    architecture: Architecture
    params: Params
    statistics: Statistics
    model_def_script: dict[str, Any] = field(default_factory=dict)
    min_nbor_dist: float | None = None

    @property
    def bias(self) -> np.ndarray:
        """The energy (T,) that is added for an atom of each type, always in float64."""
        bias = np.array(self.statistics["bias"], np.float64)
        bias[list(self.architecture.atom_exclude_types)] = 0
        return bias

    @property
    def overflow_cause(self) -> str:
        """Why a result may not be finite, for an error's message."""
        cause = f"the energy or a force overflows {self.architecture.dtype}"
        if self.architecture.short_range and (start := self.statistics["pair_table"][0, 0]):
            return (
                f"a pair is closer than {start:g} Å, where the short-range table starts, or {cause}"
            )
        return cause

    def compact_statistics(self) -> Statistics:
        """The statistics as compiled code takes them."""
        compact = self.architecture.descriptor.compact(self.statistics)
        if self.architecture.short_range:
            compact |= compact_table(self.statistics)
        return as_dtype(compact, self.architecture.dtype)


def new_params(architecture: Architecture, descriptor_seed: int, fitting_seed: int) -> Params:
    """Untrained weights, which depend on the seeds alone."""
    a = architecture
    # So that both precisions start from the same weights.
    with jax.enable_x64(a.can_use_float64):
        params = a.descriptor.new_weights(descriptor_seed) | a.fitting.new_weights(fitting_seed)
    return as_dtype(params, a.dtype)


def as_dtype(arrays: Any, dtype: str) -> Any:
    return jax.tree.map(lambda array: np.asarray(array, dtype), arrays)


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
