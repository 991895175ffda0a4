"""The mathematics of DPA-1: ``sel`` slots for neighbours of any type.

With s the first column of R̂, w the switch, and z the vectors of a pair's types, the embedding is

    concat:  G = net(s, z)        strip:  G = net(s)·(1 + g·strip(z)),  g = w if smooth, else 1

Attention layers then update G. Without them, strip's net has a single scalar input, and a table
of it is summed over the neighbours of each type before the factor for that type is applied.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import layer_norm, norm, softmax
from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._models.descriptor import EnvironmentDescriptor, extended
from jaxops.deepmd._models.embedding import Table, TableError, estimate_error, sum_each_group
from jaxops.deepmd._models.net_keys import layers_by_key
from jaxops.deepmd._models.network import (
    Layer,
    Params,
    Statistics,
    allows_shortcut,
    apply_net,
    count_weights,
    new_nets,
    select_nets,
    stack_nets,
    trainable_flags,
)
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs, distinct_pairs, renumbered_pairs
from jaxops.deepmd._models.protocols import Descriptor
from jaxops.primitives.matmul import batched_matmul

_DSTD_IF_ABSENT = 0.1


class _Entries(NamedTuple):
    """The terms of A, (B, Z, E): a row's slots, and one entry for deepmd-kit's empty ones."""

    rows: list[jax.Array]  # The four columns of R̂.
    number: jax.Array  # How many slots an entry stands for.
    filled: jax.Array
    types: jax.Array
    r: jax.Array


@dataclass(frozen=True, kw_only=True)
class DPA1(EnvironmentDescriptor):
    mixes_types = True

    ntypes: int
    strip_layers: tuple[Layer, ...]  # Empty for concat.
    smooth_type_embedding: bool
    tebd_dim: int
    use_tebd_bias: bool
    concat_output_tebd: bool
    attn_layer: int
    attn: int
    attn_dotr: bool
    scaling_factor: float
    normalize: bool
    temperature: float | None
    ln_eps: float
    trainable_ln: bool

    @property
    def width(self) -> int:
        return self.layers[-1].n_out * self.axis_neuron + self.tebd_dim * self.concat_output_tebd

    @property
    def embedding_count(self) -> int:
        return int(bool(self.strip_layers) and not self.attn_layer)

    @property
    def pair_vector_width(self) -> int:
        return self.tebd_dim * (1 if self.type_one_side else 2)

    @property
    def projections(self) -> dict[str, Layer]:
        """The two linear layers of an attention layer."""
        m, trainable = self.layers[-1].n_out, self.layers[0].trainable
        return {
            "in": Layer(m, 3 * self.attn, "none", trainable=trainable),
            "out": Layer(self.attn, m, "none", trainable=trainable),
        }

    @property
    def type_shortcut(self) -> np.ndarray:
        """deepmd-kit stores the types' vectors less this, as a layer with a shortcut has them."""
        if allows_shortcut(self.ntypes, self.tebd_dim):
            return np.tile(np.eye(self.ntypes), self.tebd_dim // self.ntypes)
        return np.zeros((self.ntypes, self.tebd_dim))

    def new_weights(self, seed: int) -> Params:
        def new(layers: Any, stream: int, count: int = 1) -> Any:
            return (
                new_nets(layers, count, (seed, stream), 0.1) if layers and count else [[]] * count
            )

        [[vectors]] = new([Layer(self.ntypes, self.tebd_dim, "none")], 2)
        vectors["w"] += self.type_shortcut
        m = self.layers[-1].n_out
        return {
            "embedding": stack_nets(new(self.layers, 0)),
            "type_embedding": {name: vectors[name] for name in self._type_embedding_names},
            "strip": new(self.strip_layers, 3)[0],
            "attention": [
                {"in": first, "out": second, "norm": {"w": np.ones(m), "b": np.zeros(m)}}
                for first, second in new([*self.projections.values()], 4, self.attn_layer)
            ],
        }

    def trainable(self) -> Params:
        trained = self.layers[0].trainable
        flags = {"in": trained, "out": trained, "norm": trained and self.trainable_ln}
        return {
            "embedding": trainable_flags(self.layers),
            "type_embedding": dict.fromkeys(self._type_embedding_names, trained),
            "strip": trainable_flags(self.strip_layers),
            "attention": [
                {name: dict.fromkeys("wb", flag) for name, flag in flags.items()}
                for _ in range(self.attn_layer)
            ],
        }

    def count_weights(self) -> int:
        attention = count_weights([*self.projections.values()]) + 2 * self.layers[-1].n_out
        vectors = (self.ntypes + self.use_tebd_bias) * self.tebd_dim
        return (
            count_weights(self.layers + self.strip_layers) + vectors + self.attn_layer * attention
        )

    def values_per_atom(self, neighbors: int) -> int:
        attention = 4 * self.attn + 3 * self.layers[-1].n_out + 3 * neighbors
        return neighbors * (sum(x.n_out for x in self.layers) + self.attn_layer * attention)

    def by_input_key(self) -> dict[str, Any]:
        settings = {key: value for key, value in vars(self).items() if "layers" not in key}
        settings["exclude_types"] = distinct_pairs(self.exclude_types)
        settings["tebd_input_mode"] = "strip" if self.strip_layers else "concat"
        return settings | layers_by_key(self.layers)

    def needed_sel(self, counts: NeighborCounts) -> tuple[int, ...]:
        return (max(*self.sel, counts.total),)

    def overflows(self, pairs: Pairs) -> jax.Array:
        return ((pairs.neighbor_type >= 0).sum(axis=-1) > self.sel[0]).any()

    def select(self, pairs: Pairs) -> Pairs:
        return pairs.nearest(jnp.minimum(pairs.neighbor_type, 0), self.sel, self.overflows(pairs))

    def measure(self, pairs: Pairs) -> jax.Array:
        return super().measure(pairs.without(pairs.among(self.exclude_types, self.ntypes)))

    def statistics(self, sums: np.ndarray) -> Statistics:
        return self.statistics_from(sums, _DSTD_IF_ABSENT)

    def sample_key(self) -> dict[str, Any]:
        return self.hashed_settings(self.ntypes, self.mixes_types)

    def compact(self, statistics: Statistics) -> Statistics:
        return {"davg": statistics["davg"][:, 0].T, "inverse_dstd": 1 / statistics["dstd"][:, 0].T}

    def grown_from(
        self, smaller: Descriptor, statistics: Statistics
    ) -> tuple[Statistics, np.ndarray, bool]:
        longer = {name: statistics[name][:, :1].repeat(self.sel[0], 1) for name in ("davg", "dstd")}
        empty_slots_count = longer["davg"].any() or (self.attn_layer and self.smooth_type_embedding)
        factors = self.feature_factors(smaller.sel, self.width)
        return statistics | longer, factors, not empty_slots_count

    def with_types(
        self, earlier: np.ndarray, params: Params, statistics: Statistics, seed: int
    ) -> tuple["DPA1", Params, Statistics]:
        is_new, vectors = earlier < 0, dict(params["type_embedding"])
        vectors["w"] = vectors["w"][earlier]
        drawn = np.random.default_rng(seed).random((is_new.sum(), self.tebd_dim))
        vectors["w"][is_new] = drawn - vectors.get("b", 0)
        moved = {
            name: np.where(is_new[:, None, None], np.nan, statistics[name][earlier])
            for name in ("davg", "dstd")
        }
        excluded = renumbered_pairs(self.exclude_types, earlier)
        descriptor = replace(self, ntypes=len(earlier), exclude_types=excluded)
        return descriptor, params | {"type_embedding": vectors}, statistics | moved

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        entries, kept = self._entries(statistics, pairs), None
        if table is None:
            sums = self._sum_directly(params, pairs, entries)
        else:
            values, by_type, factors = self._sum_by_table(params, pairs, entries, table)
            sums = functools.reduce(jnp.add, jnp.unstack(by_type * factors[:, :, None], axis=3))
            scale = take(statistics["inverse_dstd"].max(axis=0), pairs.centre_type)
            kept = values, entries.r, scale, sums, factors
        features = self.features(sums)
        if self.concat_output_tebd:
            own = take(self._type_vectors(params), pairs.centre_type)[:, None]
            features = extended(features, own, self.tebd_dim)
        return features, kept

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        values, r, scale, sums, factors = kept
        features, pull_back = jax.vjp(self.features, sums)
        gain = jnp.linalg.norm(pull_back(sensitivity[..., : features.shape[-1]])[0], axis=(2, 3))
        steepness, of_switch = self.steepness(r)
        steepness *= scale[:, None, None]
        if self.smooth_type_embedding:
            size = jnp.sqrt(sum(x * x for x in values[1:, ..., : r.shape[-1]]))
            steepness = jnp.concatenate([steepness, steepness + of_switch * size], axis=-1)
            r = jnp.concatenate([r, r], axis=-1)
        return estimate_error(table, values, r, steepness, gain * jnp.abs(factors).max(axis=(2, 3)))

    @property
    def _type_embedding_names(self) -> str:
        return "wb" if self.use_tebd_bias else "w"

    def _type_vectors(self, params: Params) -> jax.Array:
        return jnp.asarray(params["type_embedding"]["w"] + params["type_embedding"].get("b", 0))

    def _entries(self, statistics: Statistics, pairs: Pairs) -> _Entries:
        kept = listed = pairs.neighbor_type >= 0
        if self.exclude_types:
            kept &= ~pairs.among(self.exclude_types, self.ntypes)
        xyz, filled = extended(pairs.xyz, 0), extended(kept, False)
        empty = self.sel[0] - listed.sum(axis=-1, keepdims=True)
        davg, scale = cpu_barrier(
            [
                [take(column, pairs.centre_type)[:, None, None] for column in statistics[name]]
                for name in ("davg", "inverse_dstd")
            ]
        )
        columns = zip(self.columns(xyz, filled), davg, scale, strict=True)
        return _Entries(
            cpu_barrier([(x - mean) * factor for x, mean, factor in columns]),
            extended(kept.astype(xyz.dtype), empty),
            filled,
            extended(jnp.maximum(pairs.neighbor_type, 0), 0),
            self.distance(xyz, filled),
        )

    def _pair_vectors(self, params: Params, centre: jax.Array, neighbor: jax.Array) -> jax.Array:
        types = [neighbor] if self.type_one_side else jnp.broadcast_arrays(neighbor, centre)
        return jnp.concatenate([take(self._type_vectors(params), x) for x in types], axis=-1)

    def _strip(self, params: Params, centre: jax.Array, neighbor: jax.Array) -> jax.Array:
        """strip(z) for each of `neighbor`. The net runs on those, or on all pairs if fewer."""

        def run(centre: jax.Array, neighbor: jax.Array) -> jax.Array:
            z = self._pair_vectors(params, centre, neighbor).reshape(neighbor.size, -1)
            return apply_net(self.strip_layers, params["strip"], z).reshape(*neighbor.shape, -1)

        centres = 1 if self.type_one_side else self.ntypes
        if neighbor.size <= centres * self.ntypes:
            return run(centre, neighbor)
        every = run(*jnp.divmod(jnp.arange(centres * self.ntypes, dtype=np.int32), self.ntypes))
        return take(every, neighbor if self.type_one_side else centre * self.ntypes + neighbor)

    def _sum_directly(self, params: Params, pairs: Pairs, entries: _Entries) -> jax.Array:
        (s, *vector), centre = entries.rows, pairs.centre_type[:, None, None]
        shape, x = (-1, s.shape[-1]), s[..., None]
        if not self.strip_layers:
            x = jnp.concatenate([x, self._pair_vectors(params, centre, entries.types)], axis=-1)
        g = apply_net(self.layers, select_nets(params["embedding"], 0), x.reshape(s.size, -1))
        g = g.reshape(*shape, g.shape[-1])
        smooth = self.smooth_type_embedding
        weight = (self.switch(entries.r) if smooth else entries.filled.astype(s.dtype)).reshape(
            shape
        )
        if self.strip_layers:
            g *= 1 + weight[..., None] * self._strip(params, centre, entries.types).reshape(g.shape)
        if self.attn_layer:
            filled = entries.filled.reshape(shape)
            number = filled.astype(s.dtype)
            if smooth:  # An excluded pair counts as an empty slot here.
                number = extended(number[:, :-1], self.sel[0] - filled.sum(-1, keepdims=True))
            slots = Slots(weight, number, jnp.stack(vector, axis=-1).reshape(*shape, 3))
            g = attend(self, params["attention"], g, slots)
        rows = jnp.stack([row * entries.number for row in entries.rows], axis=2)
        return batched_matmul(rows.reshape(len(g), 4, -1), g).reshape(*s.shape[:2], 4, -1)

    def _sum_by_table(
        self, params: Params, pairs: Pairs, entries: _Entries, table: Table
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The table's entries, its sums (B, Z, 4, U, M) by type, and their factors (B, Z, U, M)."""
        groups, group_types = self._groups(pairs, entries.types)
        factors = self._strip(params, pairs.centre_type[:, None, None], group_types)
        columns = [entries.rows[0], *(row * entries.number for row in entries.rows)]
        if self.smooth_type_embedding:  # Each pair enters twice: as it is, and with its switch.
            weight = self.switch(entries.r)
            weighted = [columns[0], *(weight * column for column in columns[1:])]
            both = cpu_barrier([columns, weighted])
            values = jnp.concatenate([jnp.stack(half) for half in both], axis=-1)
            groups = jnp.concatenate([jnp.zeros_like(groups), groups + 1], axis=-1)
            factors = jnp.concatenate([jnp.ones_like(factors[:, :, :1]), factors], axis=2)
        else:
            values, factors = jnp.stack(cpu_barrier(columns)), 1 + factors
        values, groups = cpu_barrier((values, groups))
        sums = sum_each_group(table.edges, table.coefficients[0], groups, values, factors.shape[2])
        return values, sums, factors

    def _groups(self, pairs: Pairs, types: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Number the types around each centre from 0: each entry's number, and each number's type.

        The work then follows the types that meet, and not all that the model knows.
        """
        count = min(pairs.most_types or self.ntypes, self.ntypes)
        numbers = np.arange(count, dtype=np.int32)
        if count == self.ntypes:
            return types, jnp.broadcast_to(numbers, (*types.shape[:2], count))
        present = pairs.count_by_type(self.ntypes) > 0
        seen = cpu_barrier(jnp.cumsum(present, axis=-1, dtype=np.int32))
        group_types = (seen[:, :, None] <= numbers[:, None]).sum(axis=-1, dtype=np.int32)
        groups = jnp.take_along_axis(seen, types, axis=-1, mode="clip") - 1
        return jnp.clip(groups, 0, count - 1), jnp.minimum(group_types, self.ntypes - 1)


_SMALLEST_NORM = 1e-12
# The logit of a slot whose switch is off, in the smooth form.
_OFF = -20.0


class Slots(NamedTuple):
    """Rows (C, E) of entries. The last of a row stands for all its empty slots."""

    weight: jax.Array  # The switch in the smooth form, else 1; and 0 without a pair.
    number: jax.Array  # How many slots an entry stands for in the softmax.
    vector: jax.Array  # (C, E, 3), the last columns of R̂.


def attend(d: "DPA1", layers: list[Any], g: jax.Array, slots: Slots) -> jax.Array:
    """Update the embeddings `g` (C, E, M) by each layer in turn."""
    both = slots.weight[:, :, None] * slots.weight[:, None, :]
    gate = both
    if d.attn_dotr:
        direction = _unit(slots.vector)
        gate *= batched_matmul(direction, direction.mT)
    multiplicity = jnp.log(slots.number)[:, None, :]
    scale = (d.attn * d.scaling_factor) ** -0.5 if d.temperature is None else d.temperature
    for layer in layers:
        w, b = (jnp.split(layer["in"][name], 3, axis=-1) for name in ("w", "b"))
        query, key, value = (_project(g, *third) for third in zip(w, b, strict=True))
        logits = batched_matmul(query, key.mT)
        factor = gate
        if d.normalize:  # Scaling the products takes fewer passes than scaling the vectors.
            by_query, by_key, by_value = map(_inverse_length, (query, key, value))
            logits *= by_query * by_key.mT
            factor *= by_value.mT
        logits *= scale
        if d.smooth_type_embedding:  # The softmax ignores the shift back by _OFF.
            logits = (logits - _OFF) * both
        weights, out = softmax(logits + multiplicity) * factor, layer["out"]
        if d.attn < g.shape[-1]:
            g += _project(batched_matmul(weights, value), out["w"], out["b"])
        else:  # Projecting the values' weights first makes both products narrower.
            folded = batched_matmul(jnp.vstack([w[2], b[2]]), out["w"])
            g += batched_matmul(weights, _project(g, folded[:-1], folded[-1])) + out["b"]
        g = layer_norm(g, g.shape[-1], layer["norm"]["w"], layer["norm"]["b"], d.ln_eps)
    return g


def _project(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    return batched_matmul(x.reshape(-1, len(w)), w).reshape(*x.shape[:-1], -1) + b


def _inverse_length(x: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(norm(x, axis=-1, keepdim=True), _SMALLEST_NORM)


def _unit(x: jax.Array) -> jax.Array:
    return x * _inverse_length(x)
