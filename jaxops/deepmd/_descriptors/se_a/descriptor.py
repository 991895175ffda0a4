"""The mathematics of se_a.

deepmd-kit gives an atom ``sel[t]`` slots for its neighbours of type t, K in all. With R̂ a slot's
row of the normalised environment matrix, and G the embedding net for the slot's types,

    A[c, m] = Σ_k R̂[k, c]·G(R̂[k, 0])[m] / K,    features[m, p] = Σ_c A[c, m]·A[c, p]

for p below ``axis_neuron``. An empty slot has R̂ = -davg / dstd. Here the work follows the real
neighbours: the empty slots of a type are one more entry in the sum, weighted by their number.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.bits import take
from jaxops.deepmd._descriptors.se_a import statistics as environment_statistics
from jaxops.deepmd._model.embedding.direct import embed_directly
from jaxops.deepmd._model.embedding.table import Table
from jaxops.deepmd._model.embedding.tabulated import TableError, estimate_error, sum_by_table
from jaxops.deepmd._model.initial_weights import new_nets
from jaxops.deepmd._model.net_keys import layers_by_key
from jaxops.deepmd._model.network import Layer, stack_nets, trainable_flags
from jaxops.deepmd._model.pairs import NeighborCounts, Pairs, rank_in_group
from jaxops.deepmd._model.protocols import Descriptor, Params, Statistics
from jaxops.primitives.environment.matrix import environment_columns, switch


class _Entries(NamedTuple):
    """The terms of A: a row's slots, followed by the entries for deepmd-kit's empty slots."""

    values: jax.Array  # (5, B, Z, E): the net's input, and R̂ times the entry's number of slots.
    types: jax.Array  # (B, Z, E)
    r: jax.Array  # (B, Z, E), the cutoff where there is no pair.
    scale: jax.Array  # (B,) the largest 1 / dstd.


@dataclass(frozen=True)
class SeA:
    sel: tuple[int, ...]
    rcut: float
    rcut_smth: float
    layers: tuple[Layer, ...]
    axis_neuron: int
    type_one_side: bool = False
    exclude_types: tuple[tuple[int, int], ...] = ()
    set_davg_zero: bool = False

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
        excluded = np.zeros((self.ntypes, self.ntypes), bool)
        for one, other in self.exclude_types:
            excluded[one, other] = excluded[other, one] = True
        return excluded

    def new_weights(self, seed: int) -> Params:
        return {"embedding": stack_nets(new_nets(self.layers, self.embedding_count, (seed, 0), 1))}

    def trainable(self) -> Params:
        return {"embedding": trainable_flags(self.layers)}

    def by_input_key(self) -> dict[str, Any]:
        settings = {key: value for key, value in vars(self).items() if key != "layers"}
        settings["exclude_types"] = np.argwhere(np.triu(self.excluded)).tolist()
        return settings | layers_by_key(self.layers)

    def needed_sel(self, counts: NeighborCounts) -> tuple[int, ...]:
        return tuple(map(max, self.sel, counts.by_type))

    def overflows(self, pairs: Pairs) -> jax.Array:
        return (pairs.count_by_type(self.ntypes) > np.array(self.sel, np.int32)).any()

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
        return self._features(sums), (entries, sums)

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        (values, _, r, scale), sums = kept
        gain = jnp.linalg.norm(jax.vjp(self._features, sums)[1](sensitivity)[0], axis=(2, 3))
        cutoffs = {"rcut": self.rcut, "rcut_smth": self.rcut_smth}
        w, w_slope = jax.jvp(lambda r: switch(r, **cutoffs), (r,), (jnp.ones_like(r),))
        steepness = 1.5 * scale[:, None, None] * (w / r - w_slope) / r
        return estimate_error(table, values, r, steepness, gain)

    def input_range(self, statistics: Statistics, nearest: float) -> tuple[float, float]:
        davg, dstd = (statistics[name][..., 0] for name in ("davg", "dstd"))
        return float((-davg / dstd).min()), float(((1 / nearest - davg) / dstd).max())

    def measure(self, pairs: Pairs) -> jax.Array:
        kept, _ = self._within_sel(pairs, ranked=False)
        columns = environment_columns(
            jnp.unstack(pairs.xyz), kept, rcut=self.rcut, rcut_smth=self.rcut_smth
        )
        return environment_statistics.terms(columns, sum(self.sel))

    def statistics(self, sums: np.ndarray) -> Statistics:
        return environment_statistics.from_sums(self, sums)

    def sample_key(self) -> dict[str, Any]:
        return environment_statistics.sample_key(self)

    def compact(self, statistics: Statistics) -> Statistics:
        return environment_statistics.by_pair_of_types(self, statistics)

    def statistics_from(
        self, smaller: Descriptor, statistics: Statistics
    ) -> tuple[Statistics, float, bool]:
        extended, are_added_slots_zero = environment_statistics.extended(
            self, smaller.sel, statistics
        )
        return extended, (sum(smaller.sel) / sum(self.sel)) ** 2, are_added_slots_zero

    def _features(self, sums: jax.Array) -> jax.Array:
        a = sums * (1 / sum(self.sel))
        features = jnp.einsum("bzcm,bzcp->bzmp", a, a[..., : self.axis_neuron], precision="highest")
        return features.reshape(*sums.shape[:2], self.width)

    def _within_sel(self, pairs: Pairs, ranked: bool) -> tuple[jax.Array, jax.Array]:
        """Which slots hold one of the nearest ``sel`` of their type, and their rank by distance.

        Unless `ranked` is set, ranks are found only if there is an overflow, and are 0 otherwise.
        """
        types, sel = pairs.neighbor_type, jnp.asarray(self.sel, np.int32)
        operands = types, pairs.squared_distance()
        if ranked:
            rank = rank_in_group(*operands)
        elif types.shape[-1] <= min(self.sel):
            return types >= 0, jnp.zeros_like(types)
        else:
            overflows = self.overflows(pairs)
            rank = lax.cond(overflows, rank_in_group, lambda x, _: jnp.zeros_like(x), *operands)
        return (types >= 0) & (rank < take(sel, types)), rank

    def _entries(self, statistics: Statistics, pairs: Pairs) -> _Entries:
        # Training gives a pair of types one davg and dstd, but a file may vary them by slot.
        places = statistics["davg"].shape[-1]
        counts, centre = pairs.count_by_type(self.ntypes), pairs.centre_type[:, None, None]
        kept, rank = self._within_sel(pairs, ranked=places > 1)
        types = jnp.where(kept, pairs.neighbor_type, 0)
        if self.exclude_types:
            kept &= ~take(jnp.asarray(self.excluded.ravel()), centre * self.ntypes + types)

        kind, place = np.divmod(np.arange(self.ntypes * places, dtype=np.int32), places)
        sel, count = np.array(self.sel, np.int32)[kind], counts[..., kind]
        empty = jnp.maximum(sel - count, 0) if places == 1 else (count <= place) & (place < sel)

        def extended(slots: jax.Array, more: Any) -> jax.Array:
            more = jnp.broadcast_to(jnp.asarray(more, slots.dtype), (*slots.shape[:-1], len(kind)))
            return jnp.concatenate([slots, more], axis=-1)

        # XLA does not vectorise a loop with a concatenation or a lookup in it, hence the barriers.
        xyz, filled, number, types = lax.optimization_barrier(
            (
                extended(pairs.xyz, 0),
                extended(kept, False),
                extended(kept.astype(pairs.xyz.dtype), empty),
                extended(types, kind),
            )
        )
        slot = centre
        if statistics["davg"].shape[2:] != (1, 1):
            slot = (slot * self.ntypes + types) * places + extended(jnp.where(kept, rank, 0), place)
        davg, scale = lax.optimization_barrier(
            [
                [take(column.ravel(), slot) for column in statistics[name]]
                for name in ("davg", "inverse_dstd")
            ]
        )
        cutoffs = {"rcut": self.rcut, "rcut_smth": self.rcut_smth}
        columns = environment_columns(jnp.unstack(xyz), filled, **cutoffs)
        rows = [(x - mean) * factor for x, mean, factor in zip(columns, davg, scale, strict=True)]
        values = jnp.stack(lax.optimization_barrier([rows[0], *(row * number for row in rows)]))
        values = lax.optimization_barrier(values)
        r = jnp.sqrt(jnp.where(filled, Pairs(xyz, types, None).squared_distance(), self.rcut**2))
        largest_scale = take(statistics["inverse_dstd"].max(axis=(0, 2, 3)), pairs.centre_type)
        return _Entries(values, types, r, largest_scale)
