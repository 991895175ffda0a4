"""The mathematics of se_a: ``sel[t]`` slots for the neighbours of type t, and a net for each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._models.descriptor import EnvironmentDescriptor, extended
from jaxops.deepmd._models.embedding import (
    Table,
    TableError,
    embed_directly,
    estimate_error,
    sum_by_table,
)
from jaxops.deepmd._models.net_keys import layers_by_key
from jaxops.deepmd._models.network import (
    Params,
    Statistics,
    count_weights,
    new_nets,
    stack_nets,
    trainable_flags,
)
from jaxops.deepmd._models.pairs import (
    NeighborCounts,
    Pairs,
    distinct_pairs,
    pair_mask,
    rank_in_group,
)
from jaxops.deepmd._models.protocols import Descriptor


class _Entries(NamedTuple):
    """The terms of A: a row's slots, followed by the entries for deepmd-kit's empty slots."""

    values: jax.Array  # (5, B, Z, E): the net's input, and R̂ times the entry's number of slots.
    types: jax.Array  # (B, Z, E)
    r: jax.Array  # (B, Z, E), the cutoff where there is no pair.
    scale: jax.Array  # (B,) the largest 1 / dstd.


@dataclass(frozen=True)
class SeA(EnvironmentDescriptor):
    mixes_types = False

    @property
    def ntypes(self) -> int:
        return len(self.sel)

    @property
    def width(self) -> int:
        return self.layers[-1].n_out * self.axis_neuron

    @property
    def embedding_count(self) -> int:
        return self.ntypes if self.type_one_side else self.ntypes**2

    @property
    def net_of_pair(self) -> np.ndarray:
        """The embedding net (T, T) for the types of a centre and a neighbour."""
        centre, neighbor = np.indices((self.ntypes, self.ntypes), np.int32)
        return neighbor if self.type_one_side else centre + self.ntypes * neighbor

    @property
    def excluded(self) -> np.ndarray:
        """Which pairs of types (T, T) do not see each other."""
        return pair_mask(self.exclude_types, self.ntypes)

    def count_weights(self) -> int:
        return self.embedding_count * count_weights(self.layers)

    def values_per_atom(self, neighbors: int) -> int:
        return neighbors * sum(layer.n_out for layer in self.layers)

    def new_weights(self, seed: int) -> Params:
        return {"embedding": stack_nets(new_nets(self.layers, self.embedding_count, (seed, 0), 1))}

    def trainable(self) -> Params:
        return {"embedding": trainable_flags(self.layers)}

    def by_input_key(self) -> dict[str, Any]:
        settings = {key: value for key, value in vars(self).items() if key != "layers"}
        settings["exclude_types"] = distinct_pairs(self.exclude_types)
        return settings | layers_by_key(self.layers)

    def needed_sel(self, counts: NeighborCounts) -> tuple[int, ...]:
        return tuple(map(max, self.sel, counts.by_type))

    def overflows(self, pairs: Pairs) -> jax.Array:
        return (pairs.count_by_type(self.ntypes) > np.array(self.sel, np.int32)).any()

    def select(self, pairs: Pairs) -> Pairs:
        return pairs.nearest(pairs.neighbor_type, self.sel, self.overflows(pairs))

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        entries = self._entries(statistics, pairs)
        nets = take(jnp.asarray(self.net_of_pair), pairs.centre_type)
        if table is None:
            own = jnp.take_along_axis(nets[:, None], entries.types, axis=-1, mode="clip")
            s, rows = entries.values[0], entries.values[1:]
            embedded = embed_directly(self.layers, params["embedding"], own, s, nets.size)
            sums = jnp.einsum("cbzk,bzkm->bzcm", rows, embedded, precision="highest")
        else:
            coefficients = take(table.coefficients, nets)
            sums = sum_by_table(table.edges, coefficients, entries.types, entries.values)
        return self.features(sums), (entries, sums)

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        (values, _, r, scale), sums = kept
        gain = jnp.linalg.norm(jax.vjp(self.features, sums)[1](sensitivity)[0], axis=(2, 3))
        steepness = scale[:, None, None] * self.steepness(r)[0]
        return estimate_error(table, values, r, steepness, gain)

    def statistics(self, sums: np.ndarray) -> Statistics:
        statistics = self.statistics_from(sums, dstd_if_absent=1 / self.rcut)
        return without_excluded_slots(self, statistics)

    def sample_key(self) -> dict[str, Any]:
        return self.hashed_settings(self.ntypes, self.mixes_types)

    def compact(self, statistics: Statistics) -> Statistics:
        return by_pair_of_types(self, statistics)

    def grown_from(
        self, smaller: Descriptor, statistics: Statistics
    ) -> tuple[Statistics, np.ndarray, bool]:
        longer, are_zero = _more_slots(self, smaller.sel, statistics)
        return longer, self.feature_factors(smaller.sel, self.width), are_zero

    def _entries(self, statistics: Statistics, pairs: Pairs) -> _Entries:
        # Training gives a pair of types one davg and dstd, but a file may vary them by slot.
        places = statistics["davg"].shape[-1]
        kind, place = np.divmod(np.arange(self.ntypes * places, dtype=np.int32), places)
        sel, count = np.array(self.sel, np.int32)[kind], pairs.count_by_type(self.ntypes)[..., kind]
        empty = sel - count if places == 1 else (count <= place) & (place < sel)

        kept = pairs.neighbor_type >= 0
        if self.exclude_types:
            kept &= ~pairs.among(self.exclude_types, self.ntypes)
        xyz, filled = extended(pairs.xyz, 0, len(kind)), extended(kept, False, len(kind))
        number = extended(kept.astype(xyz.dtype), empty, len(kind))
        types = extended(jnp.maximum(pairs.neighbor_type, 0), kind, len(kind))
        slot = pairs.centre_type[:, None, None]
        if statistics["davg"].shape[2:] != (1, 1):
            slot = (slot * self.ntypes + types) * places
        if places > 1:
            rank = rank_in_group(pairs.neighbor_type, pairs.squared_distance())
            slot += extended(jnp.where(kept, rank, 0), place, len(kind))
        # XLA does not vectorise a loop with a lookup in it, hence the barriers.
        davg, scale = cpu_barrier(
            [
                [take(column.ravel(), slot) for column in statistics[name]]
                for name in ("davg", "inverse_dstd")
            ]
        )
        columns = self.columns(xyz, filled)
        rows = [(x - mean) * factor for x, mean, factor in zip(columns, davg, scale, strict=True)]
        values = jnp.stack(cpu_barrier([rows[0], *(row * number for row in rows)]))
        values = cpu_barrier(values)
        r = self.distance(lax.stop_gradient(xyz), filled)
        largest_scale = take(statistics["inverse_dstd"].max(axis=(0, 2, 3)), pairs.centre_type)
        return _Entries(values, types, r, largest_scale)


def excluded_slots(descriptor: "SeA") -> np.ndarray:
    """Which slots (T, K) of each centre type belong to an excluded pair."""
    return np.repeat(descriptor.excluded, descriptor.sel, axis=1)


def without_excluded_slots(descriptor: "SeA", statistics: Statistics) -> Statistics:
    """Zero davg for excluded pairs, whose empty slots otherwise count as any empty slot does."""
    excluded = excluded_slots(descriptor)[..., None]
    return statistics | {"davg": np.where(excluded, 0.0, statistics["davg"])}


def _more_slots(
    descriptor: "SeA", earlier_sel: Sequence[int], statistics: Statistics
) -> tuple[Statistics, bool]:
    """With each type's last slot repeated, and whether the added slots hold zeros when empty."""
    place = np.concatenate([np.arange(slots) for slots in descriptor.sel])
    slots, end = (np.repeat(x, descriptor.sel) for x in (earlier_sel, np.cumsum(earlier_sel)))
    source = np.maximum(end - slots + np.minimum(place, slots - 1), 0)
    longer = {name: statistics[name][:, source] for name in ("davg", "dstd")}
    return statistics | longer, not longer["davg"][:, place >= slots].any()


def by_pair_of_types(descriptor: "SeA", statistics: Statistics) -> Statistics:
    """As (4, centre type, neighbour type, place). A last axis along which nothing varies is cut."""
    sel = np.array(descriptor.sel)[:, None]
    first = np.array([0, *itertools.accumulate(descriptor.sel)])[:-1, None]
    slot = np.clip(first + np.minimum(np.arange(sel.max()), sel - 1), 0, sel.sum() - 1)
    both = np.stack([np.moveaxis(statistics[name][:, slot], -1, 0) for name in ("davg", "dstd")])
    for cut in (both[..., :1], both[..., :1, :1]):
        if (both == cut).all():
            both = cut
    return {"davg": both[0], "inverse_dstd": 1 / both[1]}
