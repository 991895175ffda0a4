"""se_e2_a: ``sel[t]`` slots for the neighbours of type t, and a net for each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._models import embedding
from jaxops.deepmd._models.descriptor import Angular, NetsByType, extended
from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.network import Params, Statistics
from jaxops.deepmd._models.pairs import Pairs, rank_in_group


class _Entries(NamedTuple):
    """The terms of A: a row's slots, followed by the entries for deepmd-kit's empty slots."""

    values: jax.Array  # (5, B, Z, E): the net's input, and R̂ times the entry's number of slots.
    types: jax.Array  # (B, Z, E)
    r: jax.Array  # (B, Z, E), the cutoff where there is no pair.
    scale: jax.Array  # (B,) the largest 1 / dstd.


class SeA(NetsByType, Angular):
    names = ("se_e2_a", "se_a")
    varies_by_slot = True

    @property
    def embedding_count(self) -> int:
        return self.net_count

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        entries = self._entries(statistics, pairs)
        nets = take(jnp.asarray(self.net_of_pair), pairs.centre_type)
        if table is None:
            own = jnp.take_along_axis(nets[:, None], entries.types, axis=-1, mode="clip")
            s, rows = entries.values[0], entries.values[1:]
            embedded = embedding.embed_directly(self.layers, params["embedding"], own, s, nets.size)
            sums = jnp.einsum("cbzk,bzkm->bzcm", rows, embedded, precision="highest")
        else:
            coefficients = take(table.coefficients, nets)
            sums = embedding.sum_by_table(table.edges, coefficients, entries.types, entries.values)
        return self.features(sums), (entries, sums)

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        (values, _, r, scale), sums = kept
        gain = jnp.linalg.norm(jax.vjp(self.features, sums)[1](sensitivity)[0], axis=(2, 3))
        steepness = scale[:, None, None] * self.steepness(r)
        return embedding.estimate_error(table, values, r, steepness, gain)

    def pair_sums(self, params: Params, statistics: Statistics, pairs: Pairs) -> jax.Array | None:
        is_by_rank = statistics["davg"].shape[-1] > 1  # A pair's term then depends on the others.
        return None if is_by_rank else self(params, statistics, pairs, None)[1][1]

    def compact(self, statistics: Statistics) -> Statistics:
        """As (4, centre type, neighbour type, place). Last axes along which nothing varies go."""
        sel = np.array(self.sel)[:, None]
        first = sel.cumsum(axis=0) - sel
        slot = np.clip(first + np.minimum(np.arange(sel.max()), sel - 1), 0, sel.sum() - 1)
        both = np.stack([np.moveaxis(statistics[x][:, slot], -1, 0) for x in ("davg", "dstd")])
        for cut in (both[..., :1], both[..., :1, :1]):
            if (both == cut).all():
                both = cut
        return {"davg": both[0], "inverse_dstd": 1 / both[1]}

    def stored_davg(self, statistics: Statistics) -> tuple[np.ndarray, bool]:
        """`dp compress` starts a type's table at floor(-davg / dstd) of its first slot, even if
        that is excluded. A tiny davg there gives -1, which must cover the empty slots that count.
        """
        davg, is_same = super().stored_davg(statistics)
        depth = (davg / statistics["dstd"])[..., 0].max(axis=1)
        is_needed = self.excluded_slots[:, 0] & (depth > 0) & (davg[:, 0, 0] == 0)
        davg = np.array(davg)
        davg[is_needed, 0, 0] = 1e-30
        return davg, is_same and not (depth[is_needed] > 1).any()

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
        columns = self.columns(xyz, filled)
        rows = self.normalised(statistics, columns, lambda x: take(x.ravel(), slot))
        values = cpu_barrier(jnp.stack(cpu_barrier([rows[0], *(row * number for row in rows)])))
        r = self.distance(lax.stop_gradient(xyz), filled)
        largest_scale = take(statistics["inverse_dstd"].max(axis=(0, 2, 3)), pairs.centre_type)
        return _Entries(values, types, r, largest_scale)
