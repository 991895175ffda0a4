"""What a descriptor must supply, and all that descriptors share.

deepmd-kit gives an atom K slots for its neighbours, and R̂ = (R - davg) / dstd is a slot's row of
the environment matrix. An empty slot has R = 0. Here the work follows the real neighbours: like
empty slots are one more entry in a sum, weighted by their number.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxops._device import cpu_barrier
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import network, schema
from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.network import MAX_LAYERS, Layer, Net, Params, Statistics, Tree, Width
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs, auto_sel, pair_mask
from jaxops.deepmd._models.schema import NotNegative, TypePairs, key
from jaxops.primitives.environment.matrix import environment_columns, switch

MAX_RCUT = 100.0
_SMALLEST_DEVIATION = 0.01  # As in deepmd-kit.
_Cutoff = Annotated[float, schema.number(f"above 0 and at most {MAX_RCUT:g} Å", gt=0, le=MAX_RCUT)]
_Widths = Annotated[tuple[Width, ...], Field(min_length=1, max_length=MAX_LAYERS)]
_SEL = 'a number of neighbours or a list of them, "auto", or "auto:ratio" as in auto:1.2'
_Sel = Annotated[tuple[schema.Index, ...], schema.must_be(_SEL, schema.listed)]


class Descriptor(Net):
    """From the pairs around an atom to features that rotating or reordering them leaves alone.

    A subclass gives its `names` and its own keys, and five members: `width`, `new_weights`,
    `__call__`, `read_weights` and `weights_tree`. It may also offer a table of its nets (with
    `embedding_count` and `table_error`), a larger sel (`growth`) and new types (`with_types`).
    """

    path = "model.descriptor"
    mixes_types: ClassVar[bool] = False  # Whether all types share its slots and its nets.
    ncolumns: ClassVar[int] = 4  # davg and dstd are (T, K, ncolumns), by the centre's type.
    varies_by_slot: ClassVar[bool] = False  # Whether they may differ among a type's slots.

    sel: _Sel = key((), "Neighbour slots for each type, or for DPA-1 in all", shown='"auto"')
    rcut: _Cutoff = key(6.0, "The cutoff, and where smoothing starts")
    rcut_smth: NotNegative = key(0.5, "")
    neuron: _Widths = key((10, 20, 40), "Widths of the embedding net")
    resnet_dt: bool = key(False, "A trained factor on each layer that has a shortcut")
    type_one_side: bool = key(False, "The embedding does not see the centre's type")
    exclude_types: TypePairs = key((), "Pairs of type indices that the descriptor does not see")
    set_davg_zero: bool = key(False, "Do not centre the descriptor's input")
    env_protection: NotNegative = key(0.0, "A length added to each distance before dividing by it")
    trainable: bool = key(True, "False freezes it")
    sel_ratio: float = field(default=1.1, compare=False)  # That of "auto:1.1".
    # Its DPA-1 has another switch, logits and floor under a length, and no type in an empty slot.
    tensorflow_rules: bool = False

    @property
    def width(self) -> int:
        """The number of features."""
        raise NotImplementedError

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        """The features (B, Z, width) from `compact` statistics, and what `table_error` needs."""
        raise NotImplementedError

    def read_weights(self, tree: Tree) -> Params:
        """Its weights, from its branch of a model file."""
        raise NotImplementedError

    def weights_tree(self, params: Params, type_map: Sequence[str]) -> Tree:
        """The entries of that branch beside its keys and statistics."""
        raise NotImplementedError

    @property
    def embedding_count(self) -> int:
        """The nets of one scalar in ``params["embedding"]`` that a table can replace."""
        return 0

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        """The table's effect on the results, given the energy's gradient in the features."""
        raise NotImplementedError

    def pair_sums(self, params: Params, statistics: Statistics, pairs: Pairs) -> jax.Array | None:
        """What `Angular.features` takes, if that is a sum of one term for each pair."""
        return None

    def with_rules_of(self, earlier: Any) -> Self:
        """With what an input cannot say about the `earlier` descriptor that it describes."""
        rounded = {name: float(np.float32(getattr(self, name))) for name in ("rcut", "rcut_smth")}
        radii: Tree = dict(rounded.items() & vars(earlier).items())  # As TensorFlow stores them.
        return replace(self, ntypes=earlier.ntypes, **radii)

    def growth(self, ratio: float) -> tuple[np.ndarray, bool]:
        """Each feature's factor if K grows by `ratio`, and whether rows of zeros add nothing."""
        if ratio != 1:
            raise InputError(f"model.descriptor.sel cannot grow for {self.names[0]}")
        return np.ones(self.width), True

    def with_types(
        self, earlier: np.ndarray, params: Params, statistics: Statistics, seed: int
    ) -> tuple[Self, Params, Statistics]:
        """If it `mixes_types`, all three for types that had the `earlier` numbers, or -1 if new.

        A new type's statistics are NaN, until they are measured.
        """
        raise NotImplementedError

    @classmethod
    def sorted_out(cls, section: Tree, stored: bool) -> tuple[Tree, list[str]]:
        entries, faults = super().sorted_out(section, stored)
        word, _, ratio = schema.squeezed(entries.get("sel")).partition(":")
        if word == "auto" and 0 < schema.as_number(ratio or cls.sel_ratio) <= 100:
            entries |= {"sel": [], "sel_ratio": float(ratio or cls.sel_ratio)}
        return entries, faults

    def faults(self, given: set[str]) -> Iterator[str]:
        if self.sel and not 0 < sum(self.sel) <= MAX_NEIGHBORS:
            yield f"sel is {list(self.sel)}; its sum must be from 1 to {MAX_NEIGHBORS}"
        if self.rcut_smth > self.rcut:
            yield f"rcut_smth is {self.rcut_smth}, but it cannot exceed rcut, which is {self.rcut}"

    def finished(self) -> Self:
        if self.mixes_types:
            return replace(self, sel=self.sel and (sum(self.sel),))
        return replace(self, ntypes=len(self.sel))

    def as_json(self, stored: bool = False) -> Tree:
        return super().as_json(stored) | ({} if self.sel else {"sel": f"auto:{self.sel_ratio}"})

    def settings(self) -> Tree:
        total = {"sel": sum(self.sel)} if self.mixes_types else {}
        return super().settings() | network.net_settings(self.layers) | total

    def with_sel(self, counts: NeighborCounts | None, earlier: Sequence[int] = ()) -> Self:
        """An automatic ``sel`` filled in: an `earlier` one, grown where `counts` exceeds it."""
        sel = tuple(earlier)
        if counts is not None:
            most = self._most(counts)
            each = zip(sel or [-1] * len(most), most, auto_sel(most, self.sel_ratio), strict=True)
            sel = tuple(own if count <= own else max(own, auto) for own, count, auto in each)
        return replace(self, sel=self.sel or sel)

    def grown_from(self, smaller: Self, statistics: Statistics) -> tuple[Statistics, Any, bool]:
        """The statistics for a smaller ``sel``, with each type's last slot repeated.

        Also the factor by which that changes each feature, and whether nothing else does.
        """
        place = np.concatenate([np.arange(slots) for slots in self.sel])
        slots, end = (np.repeat(x, self.sel) for x in (smaller.sel, np.cumsum(smaller.sel)))
        source = np.maximum(end - slots + np.minimum(place, slots - 1), 0)
        longer = {name: statistics[name][:, source] for name in ("davg", "dstd")}
        factors, is_exact = self.growth(sum(self.sel) / sum(smaller.sel))
        are_zero = not longer["davg"][:, place >= slots].any()
        return statistics | longer, factors, is_exact and are_zero

    def needed_sel(self, counts: NeighborCounts) -> tuple[int, ...]:
        """The least ``sel``, no smaller than its own, that drops none of so many neighbours."""
        return tuple(map(max, self.sel, self._most(counts)))

    def _most(self, counts: NeighborCounts) -> tuple[int, ...]:
        return (counts.total,) if self.mixes_types else counts.by_type

    def overflows(self, pairs: Pairs) -> jax.Array:
        """Whether ``sel`` drops any of these pairs."""
        if self.mixes_types:
            return ((pairs.neighbor_type >= 0).sum(axis=-1) > self.sel[0]).any()
        return (pairs.count_by_type(self.ntypes) > np.array(self.sel, np.int32)).any()

    def select(self, pairs: Pairs) -> Pairs:
        """The pairs that ``sel`` keeps, which are those that its other methods take."""
        group = jnp.minimum(pairs.neighbor_type, 0) if self.mixes_types else pairs.neighbor_type
        return pairs.nearest(group, self.sel, self.overflows(pairs))

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those of one net in ``params["embedding"]``."""
        return self.embedding_layers(1)

    def embedding_layers(self, inputs: int) -> tuple[Layer, ...]:
        widths, trainable = (inputs, *self.neuron), [self.trainable] * len(self.neuron)
        return network.hidden_layers(widths, self.activation_function, self.resnet_dt, trainable)

    def trainable_flags(self) -> Params:
        """A tree like its weights that says whether each array is trained."""
        return jax.tree.map(lambda _: self.trainable, self.new_weights(None))

    def values_per_atom(self, neighbors: int) -> int:
        """About how many numbers a call without a table computes for one centre."""
        return neighbors * sum(self.neuron)

    def columns(self, xyz: jax.Array, filled: jax.Array) -> list[jax.Array]:
        """The four columns of R."""
        keys = {"rcut": self.rcut, "rcut_smth": self.rcut_smth, "protection": self.env_protection}
        return environment_columns(jnp.unstack(xyz), filled, **keys)

    def normalised(self, statistics: Statistics, columns: Any, look_up: Callable) -> list[Any]:
        """R̂ from the `columns` of R. `look_up` gives each slot its value of a statistic."""
        # XLA does not vectorise a loop with a lookup in it, hence the barriers.
        both = [list(map(look_up, statistics[name])) for name in ("davg", "inverse_dstd")]
        each = zip(columns, *cpu_barrier(both), strict=True)
        return [(x - mean) * factor for x, mean, factor in each]

    def switch(self, r: jax.Array) -> jax.Array:
        return switch(r, rcut=self.rcut, rcut_smth=self.rcut_smth)

    def distance(self, xyz: jax.Array, filled: jax.Array) -> jax.Array:
        """The cutoff, where a slot is not filled."""
        x, y, z = jnp.unstack(xyz)
        return jnp.sqrt(jnp.where(filled, x * x + y * y + z * z, self.rcut**2))

    def steepness(self, r: jax.Array) -> jax.Array:
        """No less than the norm of the derivative of R in a pair's vector."""
        w, slope = jax.jvp(self.switch, (r,), (jnp.ones_like(r),))
        return 1.5 * (w / r - slope) / r

    def input_range(self, statistics: Statistics, nearest: float) -> tuple[float, float]:
        """The inputs of the embedding nets, if no pair is closer than `nearest`."""
        davg, dstd = (statistics[name][..., 0] for name in ("davg", "dstd"))
        return float((-davg / dstd).min()), float(((1 / nearest - davg) / dstd).max())

    def measure(self, pairs: Pairs) -> jax.Array:
        """(B, Z, 2, 3): for R₀ and the vector columns, the count, sum and sum of squares."""
        radial, x, y, z = self.columns(pairs.xyz, pairs.neighbor_type >= 0)
        terms = jnp.stack([radial, radial * radial, x + y + z, x * x + y * y + z * z], 2)
        sums = terms.sum(axis=-1).reshape(*radial.shape[:2], 2, 2)
        counts = jnp.asarray([[sum(self.sel)], [3 * sum(self.sel)]], sums.dtype)
        return jnp.concatenate([jnp.broadcast_to(counts, (*sums.shape[:3], 1)), sums], axis=-1)

    def statistics(self, sums: np.ndarray) -> Statistics:
        """davg and dstd, from the terms of `measure` added up by the centre's type."""
        counts = sums[..., 0]
        mean, square = np.moveaxis(sums[..., 1:], -1, 0) / np.maximum(counts, 1)
        dstd = np.sqrt(np.maximum(square - mean**2, _SMALLEST_DEVIATION**2))
        if_absent = 0.1 if self.mixes_types else 1 / self.rcut  # PyTorch's and TensorFlow's.
        dstd = np.where(counts > 0, dstd, if_absent)[:, [0, 1, 1, 1][: self.ncolumns]]
        davg = np.zeros_like(dstd)
        if not self.set_davg_zero:
            davg[:, 0] = mean[:, 0]
        davg, dstd = (np.repeat(x[:, None], sum(self.sel), axis=1) for x in (davg, dstd))
        return self.as_in_tensorflow({"davg": davg, "dstd": dstd})

    def sample_key(self) -> Tree:
        """The settings that those sums depend on, as deepmd-kit's ``stat_file`` hashes them."""
        head = {"type": "se_a" if self.ncolumns == 4 else "se_r", "ntypes": self.ntypes}
        head |= {name: round(getattr(self, name), 2) for name in ("rcut", "rcut_smth")}
        return head | {"nsel": sum(self.sel), "sel": self.sel, "mixed_types": self.mixes_types}

    def compact(self, statistics: Statistics) -> Statistics:
        """Its statistics as a call takes them: (T, an entry for each of ``sel``, ncolumns)."""
        davg, dstd = (statistics[name][:, np.cumsum(self.sel) - 1] for name in ("davg", "dstd"))
        return {"davg": davg, "inverse_dstd": 1 / dstd}

    @property
    def excluded_slots(self) -> np.ndarray:
        """Which slots (T, K) of each centre type belong to an excluded pair."""
        if self.mixes_types:
            return np.zeros((self.ntypes, *self.sel), bool)
        return np.repeat(pair_mask(self.exclude_types, self.ntypes), self.sel, axis=1)

    def as_in_tensorflow(self, statistics: Statistics) -> Statistics:
        """TensorFlow masks all slots of an excluded pair; the others, and a call, the filled ones.

        With davg zero an empty slot holds zeros anyway, so that the two rules agree.
        """
        davg = np.where(self.excluded_slots[..., None], 0.0, statistics["davg"])
        return statistics | {"davg": davg}

    def stored_davg(self, statistics: Statistics) -> tuple[np.ndarray, bool]:
        """davg for a model file, and whether TensorFlow would then compute the same."""
        return statistics["davg"], not statistics["davg"][self.excluded_slots].any()

    def read_statistics(self, tree: Tree) -> Statistics:
        shape, statistics = (self.ntypes, sum(self.sel), self.ncolumns), {}
        last = np.repeat(np.cumsum(self.sel) - 1, self.sel)
        for name in ("davg", "dstd"):
            x = statistics[name] = network.read_array(tree, name, shape, self.path).astype(float)
            if not self.varies_by_slot and (x != x[:, last]).any():
                raise InputError(f"{name} in {self.path} varies by slot, which is not supported")
        if (least := statistics["dstd"].min()) <= 0:
            raise InputError(f"dstd in {self.path} must be positive, but holds {least}")
        return statistics


class NetsByType(Descriptor):
    """One with an embedding net for each neighbour type, or for each pair of types."""

    @property
    def net_count(self) -> int:
        return self.ntypes if self.type_one_side else self.ntypes**2

    @property
    def net_of_pair(self) -> np.ndarray:
        """The embedding net (T, T) for the types of a centre and a neighbour."""
        centre, neighbor = np.indices((self.ntypes, self.ntypes), np.int32)
        return neighbor if self.type_one_side else centre + self.ntypes * neighbor

    def new_weights(self, seed: int | None) -> Params:
        return {"embedding": network.new_nets(self.layers, self.net_count, seed, 0, idt_mean=1)}

    def read_weights(self, tree: Tree) -> Params:
        count, hidden = self.net_count, pair_mask(self.exclude_types, self.ntypes)
        unused = np.setdiff1d(range(count), self.net_of_pair[~hidden])
        nets = network.read_nets(tree["embeddings"], "embedding", self.layers, count, unused)
        return {"embedding": network.stack_nets(nets)}

    def weights_tree(self, params: Params, type_map: Sequence[str]) -> Tree:
        nets = (network.select_nets(params["embedding"], i) for i in range(self.net_count))
        ndim = 1 if self.type_one_side else 2
        return {"embeddings": network.nets_tree("embedding", ndim, self, self.layers, nets)}


class Angular(Descriptor):
    """One whose features hold angles. With G a slot's embedding, and p below ``axis_neuron``,

    A[c, m] = Σ_k R̂[k, c]·G[k, m] / K,    features[m, p] = Σ_c A[c, m]·A[c, p]
    """

    axis_neuron: Width = key(4, "At most the last width", "n_axis_neuron")

    def faults(self, given: set[str]) -> Iterator[str]:
        yield from super().faults(given)
        if self.axis_neuron > (width := self.neuron[-1]):
            yield f"axis_neuron is {self.axis_neuron}, but it cannot exceed the last width, {width}"

    @property
    def width(self) -> int:
        return self.neuron[-1] * self.axis_neuron

    def features(self, sums: jax.Array) -> jax.Array:
        """From K·A, (B, Z, 4, M)."""
        a = sums * (1 / sum(self.sel))
        features = jnp.einsum("bzcm,bzcp->bzmp", a, a[..., : self.axis_neuron], precision="highest")
        return features.reshape(*sums.shape[:2], -1)

    def growth(self, ratio: float) -> tuple[np.ndarray, bool]:
        is_scaled = np.arange(self.width) < self.neuron[-1] * self.axis_neuron
        return np.where(is_scaled, ratio**-2, 1.0), True


def extended(slots: jax.Array, more: Any, count: int = 1) -> jax.Array:
    """Rows with `count` entries added, for empty slots."""
    more = jnp.broadcast_to(jnp.asarray(more, slots.dtype), (*slots.shape[:-1], count))
    # XLA does not vectorise a loop with a concatenation in it.
    return cpu_barrier(jnp.concatenate([slots, more], axis=-1))
