"""A whole model: its settings, its arrays, and the function from pairs to atomic energies."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import AfterValidator, Field, PlainValidator

from jaxops._neighbors.bits import take
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import schema
from jaxops.deepmd._models.descriptor import Descriptor
from jaxops.deepmd._models.dpa1 import DPA1, DPA1V2
from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.fitting import Fitting
from jaxops.deepmd._models.network import Params, Statistics, Tree, as_dtype
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs
from jaxops.deepmd._models.schema import REQUIRED, NotNegative, Text, TypePairs, key
from jaxops.deepmd._models.se_a import SeA
from jaxops.deepmd._models.se_r import SeR
from jaxops.deepmd._models.short_range import ShortRangeKeys, compact_table

DESCRIPTORS = (SeA, SeR, DPA1V2, DPA1)  # The first is the default.
MAX_TYPES = 256
MAX_WEIGHTS = 10**9

BatchCount = Annotated[int, schema.whole(1, 100_000)]
_Name = Annotated[Text, AfterValidator(str.strip)]
_Names = Annotated[tuple[_Name, ...], Field(max_length=MAX_TYPES)]
_Types = Annotated[tuple[schema.Index, ...], AfterValidator(lambda x: tuple(sorted(set(x))))]


def _descriptor(section: Any, info: Any) -> Descriptor:
    default = DESCRIPTORS[0].names[0]
    name = section.get("type", default) if isinstance(section, dict) else default
    return schema.kind_named(Descriptor.path, name, DESCRIPTORS).read(section, info.context)


class Architecture(ShortRangeKeys):
    """The ``model`` section. Once `completed`, it is all of a model that is static under `jit`."""

    names = ("standard",)
    without_effect = (
        *("data_bias_nsample", "bridging_r_inner", "bridging_r_outer"),
        *("model_branch_alias", "info"),
    )
    unsupported = dict.fromkeys(("preset_out_bias", "type_embedding", "modifier", "spin"))
    unsupported |= dict.fromkeys(("compress", "finetune_head", "model_dict", "shared_dict"))
    unsupported |= {"bridging_method": "none"}

    type_map: _Names = key((), "The name of each type", shown="the data's")
    descriptor: Annotated[Descriptor, PlainValidator(_descriptor)] = key(REQUIRED, "See below")
    fitting_net: Fitting = key(REQUIRED, "")
    data_stat_nbatch: BatchCount = key(10, "Batches of each system for statistics", compare=False)
    data_stat_protect: NotNegative = key(0.01, "A parameter's least deviation", compare=False)
    pair_exclude_types: TypePairs = key((), "Pairs of type indices that do not interact at all")
    atom_exclude_types: _Types = key((), "Types that have no energy, but are still neighbours")

    def __post_init__(self) -> None:
        """Tell the parts what they need to know of the whole, also after `replace`."""
        d = replace(self.descriptor, ntypes=len(self.type_map) or self.descriptor.ntypes)
        sizes: Tree = {"ntypes": d.ntypes, "features": d.width, "mixed_types": d.mixes_types}
        vars(self).update(descriptor=d, fitting_net=replace(self.fitting_net, **sizes))

    def faults(self, given: set[str]) -> Iterator[str]:
        yield from super().faults(given)
        for name in sorted({x for x in self.type_map if self.type_map.count(x) > 1}):
            yield f"type_map names {name} more than once"
        yield from self._faults_for_types() if self.ntypes else ()

    def _faults_for_types(self) -> Iterator[str]:
        d, ntypes = self.descriptor, self.ntypes
        if d.sel and not d.mixes_types and len(d.sel) != ntypes:
            yield f"descriptor.sel is {list(d.sel)}, but model.type_map has {ntypes} types"
        if (count := len(self.fitting.atom_ener)) > ntypes:
            yield f"fitting_net.atom_ener has {count} entries, but there are {ntypes} types"
        own = {name: getattr(self, name) for name in ("pair_exclude_types", "atom_exclude_types")}
        for name, listed in {"descriptor.exclude_types": d.exclude_types, **own}.items():
            if (kind := np.array(listed).max(initial=0)) >= ntypes:
                yield f"{name} holds {kind:.0f}, but the types are numbered from 0 to {ntypes - 1}"
        if (weights := self.count_weights()) > MAX_WEIGHTS:
            yield f"fitting_net.neuron gives {weights:,} weights; the limit is {MAX_WEIGHTS:,}"

    def completed(
        self, names: tuple[str, ...], counts: NeighborCounts | None, earlier: Self | None = None
    ) -> Self:
        """With these types, and what the input leaves to the data and to any `earlier` model."""
        d = self.descriptor.with_sel(counts, earlier.descriptor.sel if earlier else ())
        d = d.with_rules_of(earlier.descriptor) if earlier else d
        rule = (earlier or self).fitting
        fitting = replace(self.fitting, tensorflow_shortcuts=rule.tensorflow_shortcuts)
        result = replace(self, type_map=names, descriptor=d, fitting_net=fitting)
        if faults := "; ".join(f"model.{line}" for line in result._faults_for_types()):
            raise InputError(faults)
        return result

    def with_dtype(self, dtype: str) -> Self:
        d = replace(self.descriptor, precision=dtype)
        return replace(self, descriptor=d, fitting_net=replace(self.fitting, precision=dtype))

    def settings(self) -> Tree:
        """The keys that decide what it computes, by path. Equal models have equal settings."""
        a, own = self.with_dtype(self.dtype), self.as_json()
        settings = {name: own.get(name) for name, field in self.fields().items() if field.compare}
        for part in ("descriptor", "fitting_net"):
            del settings[part]
            settings |= {f"{part}.{name}": x for name, x in getattr(a, part).settings().items()}
        return settings

    def count_weights(self) -> int:
        arrays = self.descriptor.new_weights(None), self.fitting.new_weights(None)
        return sum(array.size for array in jax.tree.leaves(arrays))

    @property
    def fitting(self) -> Fitting:
        return self.fitting_net

    @property
    def dtype(self) -> str:
        return max(self.descriptor.precision, self.fitting.precision)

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
        """The types for which ``atom_ener`` fixes the energy of an isolated atom."""
        return tuple(t for t, energy in enumerate(self.fitting.atom_ener) if energy is not None)

    @property
    def has_free_bias(self) -> np.ndarray:
        """For each type, whether its energy bias is fitted to the data."""
        return ~np.isin(np.arange(self.ntypes), self.pinned_types + self.atom_exclude_types)

    def trainable(self, stacked: bool = False) -> Params:
        """A tree like `params` that says whether each array is trained."""
        flags = self.descriptor.trainable_flags() | self.fitting.trainable_flags()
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
                "To raise a model's sel, train with the larger one and --init-model.",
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
            table = "where the short-range table starts"
            return f"a pair is closer than {start:g} Å, {table}, or {cause}"
        return cause

    def in_float64(self) -> Self:
        """As far as the device has that."""
        a = self.architecture
        a = a.with_dtype("float64") if a.can_use_float64 else a
        return replace(self, architecture=a, params=as_dtype(self.params, a.dtype))

    def operands(self) -> "Operands":
        """Its arrays for a call in which the centres' types are data."""
        params = self.architecture.fitting.stacked(self.params, np)
        return Operands(params, self.compact_statistics())

    def compact_statistics(self) -> Statistics:
        """The statistics as compiled code takes them."""
        compact = self.architecture.descriptor.compact(self.statistics)
        if self.architecture.short_range:
            compact |= compact_table(self.statistics)
        return as_dtype(compact, self.architecture.dtype)


def new_params(a: Architecture, descriptor_seed: int, fitting_seed: int) -> Params:
    """Untrained weights, which depend on the seeds alone."""
    # So that both precisions start from the same weights.
    with jax.enable_x64(a.can_use_float64):
        params = a.descriptor.new_weights(descriptor_seed) | a.fitting.new_weights(fitting_seed)
    return as_dtype(params, a.dtype)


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
    return from_features(a, model, pairs, isolated, features)


def energies_and_gradient(
    a: Architecture, model: Operands, pairs: Pairs, isolated: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array, TableError]:
    """`atom_energies` of the `real` centres, their sum's gradient in `pairs.xyz`, and its error."""

    def total(features: jax.Array, xyz: jax.Array) -> tuple[jax.Array, jax.Array]:
        energies = from_features(a, model, pairs._replace(xyz=xyz), isolated, features)
        energies = jnp.where(real, energies, 0)
        return energies.sum(), energies

    def describe(xyz: jax.Array) -> tuple[jax.Array, Any]:
        return a.descriptor(model.params, model.statistics, pairs._replace(xyz=xyz), model.table)

    features, pull_back, kept = jax.vjp(describe, pairs.xyz, has_aux=True)
    (sensitivity, direct), energies = jax.grad(total, (0, 1), has_aux=True)(features, pairs.xyz)
    error = TableError.none(features.dtype)
    if model.table is not None:
        error = a.descriptor.table_error(*jax.lax.stop_gradient((model.table, kept, sensitivity)))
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


def from_features(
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
