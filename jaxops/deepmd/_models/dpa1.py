"""DPA-1, or se_atten: ``sel`` slots for neighbours of any type.

With s the first column of R̂, w the switch, and z the vectors of a pair's types, the embedding is

    concat:  G = net(s, z)        strip:  G = net(s)·(1 + g·strip(z)),  g = w if smooth, else 1

Attention layers then update G. Without them, strip's net has a single scalar input, and a table
of it is summed over the neighbours of each type before the factor for that type is applied.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import layer_norm, norm, softmax
from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import network
from jaxops.deepmd._models.descriptor import Angular, extended
from jaxops.deepmd._models.embedding import Table, TableError, estimate_error, sum_each_group
from jaxops.deepmd._models.network import Layer, Params, Statistics, Tree, apply_net, select_nets
from jaxops.deepmd._models.pairs import Pairs, renumbered_pairs
from jaxops.deepmd._models.schema import NotNegative, Positive, Real, choice, key, whole
from jaxops.primitives.matmul import batched_matmul

_Mode = Annotated[str, choice("concat", "strip")]
_SMALLEST_NORM = 1e-12, 1e-6  # In deepmd-kit's other back ends, and in TensorFlow.
_TENSORFLOW_FIELDS = "tensorflow_rules", "masks_itself"
_OFF = -20.0  # The logit of a slot whose switch is off, in the smooth form.
# The keys of a stored attention layer, with their names in an input.
_ATTENTION_KEYS = {"hidden_dim": "attn", "dotr": "attn_dotr", "smooth": "smooth_type_embedding"}
_ATTENTION_KEYS |= {name: name for name in ("scaling_factor", "normalize", "temperature")}


class _Entries(NamedTuple):
    """The terms of A, (B, Z, E): a row's slots, and one entry for deepmd-kit's empty ones."""

    rows: list[jax.Array]  # The four columns of R̂.
    number: jax.Array  # How many slots an entry stands for.
    filled: jax.Array
    types: jax.Array
    r: jax.Array


class DPA1(Angular):
    names: ClassVar[tuple[str, ...]] = ("se_atten", "dpa1")
    unsupported = {"attn_mask": False, "use_econf_tebd": False, "lmax": 1}
    mixes_types = True

    set_davg_zero: bool = key(True, "False needs `strip` and `smooth_type_embedding`")
    tebd_input_mode: _Mode = key("concat", "`strip` gives the types' vectors their own net")
    stripped_type_embedding: bool | None = key(None, "True selects `strip`", compare=False)
    smooth_type_embedding: bool = key(False, "Fade it and attention", "smooth_type_embdding")
    tebd_dim: network.Width = key(8, "The length of a type's vector")
    use_tebd_bias: bool = key(False, "Add one bias to those vectors")
    concat_output_tebd: bool = key(True, "Pass the centre's vector on to the fitting net")
    attn_layer: Annotated[int, whole(0, network.MAX_LAYERS)] = key(2, "Attention's depth and width")
    attn: network.Width = key(128, "")
    attn_dotr: bool = key(True, "Weigh attention by the cosine between two neighbours")
    normalize: bool = key(True, "Give queries, keys and values unit length")
    scaling_factor: Positive = key(1.0, "Logits are divided by √(`attn`·`scaling_factor`)")
    temperature: Real | None = key(None, "A factor on the logits instead")
    ln_eps: NotNegative = key(1e-5, "For the layer normalisation", shown="1e-5")
    trainable_ln: bool = key(True, "")
    masks_itself: bool = False  # TensorFlow's attn_mask: a neighbour does not attend to itself.

    def finished(self) -> Any:
        """se_atten with the settings that se_atten_v2 fixes is se_atten_v2."""
        fields: Tree = vars(super().finished()) | {"stripped_type_embedding": None}
        if self.stripped_type_embedding is not None:
            fields["tebd_input_mode"] = "strip" if self.stripped_type_embedding else "concat"
        is_v2 = fields["tebd_input_mode"] == "strip" and self.smooth_type_embedding
        return (DPA1V2 if is_v2 else DPA1)(**fields)

    def faults(self, given: set[str]) -> Iterator[str]:
        yield from super().faults(given)
        has_no_type = self.tensorflow_rules and not self.finished().strip_layers
        if not (self.set_davg_zero or has_no_type or isinstance(self.finished(), DPA1V2)):
            yield (
                "set_davg_zero is false, which is not supported for se_atten: deepmd-kit's energy "
                "then depends on the order of the atoms. se_atten_v2 has no such fault"
            )

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.embedding_layers(1 + self.pair_vector_width * (self.tebd_input_mode != "strip"))

    @property
    def strip_layers(self) -> tuple[Layer, ...]:
        is_stripped = self.tebd_input_mode == "strip"
        return self.embedding_layers(self.pair_vector_width) if is_stripped else ()

    @property
    def width(self) -> int:
        return super().width + self.tebd_dim * self.concat_output_tebd

    @property
    def embedding_count(self) -> int:
        return int(self.tebd_input_mode == "strip" and not self.attn_layer)

    @property
    def pair_vector_width(self) -> int:
        return self.tebd_dim * (1 if self.type_one_side else 2)

    @property
    def projections(self) -> dict[str, Layer]:
        """The two linear layers of an attention layer."""
        widths = {"in": (self.neuron[-1], 3 * self.attn), "out": (self.attn, self.neuron[-1])}
        return {name: Layer(*x, "none", trainable=self.trainable) for name, x in widths.items()}

    @property
    def type_shortcut(self) -> np.ndarray:
        """deepmd-kit stores the types' vectors less this, as a layer with a shortcut has them."""
        if network.allows_shortcut(self.ntypes, self.tebd_dim):
            return np.tile(np.eye(self.ntypes), self.tebd_dim // self.ntypes)
        return np.zeros((self.ntypes, self.tebd_dim))

    def new_weights(self, seed: int | None) -> Params:
        [vectors] = network.new_nets([Layer(self.ntypes, self.tebd_dim, "none")], 1, seed, 2)
        vectors = {"w": vectors["w"][0] + self.type_shortcut, "b": vectors["b"][0]}
        stack = network.new_nets([*self.projections.values()], self.attn_layer, seed, 4)
        weights: Params = {"embedding": network.new_nets(self.layers, 1, seed, 0), "attention": []}
        weights["type_embedding"] = vectors if self.use_tebd_bias else {"w": vectors["w"]}
        weights["strip"] = select_nets(network.new_nets(self.strip_layers, 1, seed, 3), 0)
        for first, second in (select_nets(stack, i) for i in range(self.attn_layer)):
            norm = {"w": np.ones(self.neuron[-1]), "b": np.zeros(self.neuron[-1])}
            weights["attention"].append({"in": first, "out": second, "norm": norm})
        return weights

    def trainable_flags(self) -> Params:
        flags = super().trainable_flags()
        for layer in flags["attention"]:
            layer["norm"] = dict.fromkeys("wb", self.trainable and self.trainable_ln)
        return flags

    def values_per_atom(self, neighbors: int) -> int:
        attention = 4 * self.attn + 3 * self.neuron[-1] + 3 * neighbors
        return neighbors * (sum(self.neuron) + self.attn_layer * attention)

    def measure(self, pairs: Pairs) -> jax.Array:
        return super().measure(pairs.without(pairs.among(self.exclude_types, self.ntypes)))

    def compact(self, statistics: Statistics) -> Statistics:
        return {name: x[:, 0].T for name, x in super().compact(statistics).items()}

    def growth(self, ratio: float) -> tuple[np.ndarray, bool]:
        return super().growth(ratio)[0], not (self.attn_layer and self.smooth_type_embedding)

    def with_rules_of(self, earlier: Any) -> Self:
        own: Tree = {name: getattr(earlier, name, False) for name in _TENSORFLOW_FIELDS}
        if own["tensorflow_rules"]:  # There, no ln_eps means 1e-3, and strip is two-sided.
            own["ln_eps"] = earlier.ln_eps if self.ln_eps == DPA1.ln_eps else self.ln_eps
            own["type_one_side"] = self.type_one_side and not self.strip_layers
        return replace(super().with_rules_of(earlier), **own)

    def fade(self, r: jax.Array) -> jax.Array:
        """The factor on the types' vectors and on attention, in the smooth form."""
        if not self.tensorflow_rules:
            return self.switch(r)
        return 1 - jnp.maximum(1 - self.rcut_smth * self.switch(r) / r, 0) ** 3

    def with_types(
        self, earlier: np.ndarray, params: Params, statistics: Statistics, seed: int
    ) -> tuple[Self, Params, Statistics]:
        is_new, vectors = earlier < 0, dict(params["type_embedding"])
        vectors["w"] = vectors["w"][earlier]
        drawn = np.random.default_rng(seed).random((is_new.sum(), self.tebd_dim))
        vectors["w"][is_new] = drawn - vectors.get("b", 0)
        unknown = np.where(is_new, np.nan, 0)[:, None, None]
        moved = {name: statistics[name][earlier] + unknown for name in ("davg", "dstd")}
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
        steepness = self.steepness(r) * scale[:, None, None]
        if self.smooth_type_embedding:
            of_switch = -jax.jvp(self.fade, (r,), (jnp.ones_like(r),))[1]
            size = jnp.sqrt(sum(x * x for x in values[1:, ..., : r.shape[-1]]))
            steepness = jnp.concatenate([steepness, steepness + of_switch * size], axis=-1)
            r = jnp.concatenate([r, r], axis=-1)
        return estimate_error(table, values, r, steepness, gain * jnp.abs(factors).max(axis=(2, 3)))

    def _type_vectors(self, params: Params) -> jax.Array:
        return jnp.asarray(params["type_embedding"]["w"] + params["type_embedding"].get("b", 0))

    def _entries(self, statistics: Statistics, pairs: Pairs) -> _Entries:
        kept = listed = pairs.neighbor_type >= 0
        if self.exclude_types:
            kept &= ~pairs.among(self.exclude_types, self.ntypes)
        xyz, filled = extended(pairs.xyz, 0), extended(kept, False)
        empty = self.sel[0] - listed.sum(axis=-1, keepdims=True)
        columns, centre = self.columns(xyz, filled), pairs.centre_type
        rows = self.normalised(statistics, columns, lambda x: take(x, centre)[:, None, None])
        number = extended(kept.astype(xyz.dtype), empty)
        types = extended(jnp.maximum(pairs.neighbor_type, 0), 0)
        return _Entries(cpu_barrier(rows), number, filled, types, self.distance(xyz, filled))

    def _pair_vectors(self, params: Params, centre: jax.Array, neighbor: jax.Array) -> jax.Array:
        types = [neighbor] if self.type_one_side else jnp.broadcast_arrays(neighbor, centre)
        vectors = jnp.pad(self._type_vectors(params), ((0, 1), (0, 0)))  # The last is no type's.
        return jnp.concatenate([take(vectors, x) for x in types], axis=-1)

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
            has_type = entries.filled | (not self.tensorflow_rules)
            types = jnp.where(has_type, entries.types, self.ntypes)
            x = jnp.concatenate([x, self._pair_vectors(params, centre, types)], axis=-1)
        g = apply_net(self.layers, select_nets(params["embedding"], 0), x.reshape(s.size, -1))
        g = g.reshape(*shape, g.shape[-1])
        smooth = self.smooth_type_embedding
        weight = self.fade(entries.r) if smooth else entries.filled.astype(s.dtype)
        weight = weight.reshape(shape)
        if self.strip_layers:
            g *= 1 + weight[..., None] * self._strip(params, centre, entries.types).reshape(g.shape)
        if self.attn_layer:
            filled = entries.filled.reshape(shape)
            number = filled.astype(s.dtype)
            if smooth:  # An excluded pair counts as an empty slot here.
                number = extended(number[:, :-1], self.sel[0] - filled.sum(-1, keepdims=True))
            vectors = jnp.stack(vector, axis=-1).reshape(*shape, 3)
            g = attend(self, params["attention"], g, weight, number, vectors)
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
            weight = self.fade(entries.r)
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

    @classmethod
    def keys_in(cls, tree: Tree) -> Tree:
        """A file repeats the settings of attention at several depths, and the innermost count."""
        found = []
        for layer in tree["attention_layers"]["attention_layers"]:
            inner = layer["attention_layer"]
            network.refuse_settings(inner, "attention_layer", ("do_mask",))
            if (heads := inner.get("num_heads", 1)) != 1:
                raise InputError(f"attention_layer.num_heads = {heads} is not supported")
            own = {name: inner[stored] for stored, name in _ATTENTION_KEYS.items()}
            found.append(own | {"ln_eps": layer["attn_layer_norm"]["eps"]})
        keys = super().keys_in(tree) | (found[0] if found else {}) | {"attn_layer": len(found)}
        keys |= {name: tree[name] for name in _TENSORFLOW_FIELDS if name in tree}
        smooth = tree.get("smooth_type_embedding", cls.smooth_type_embedding)
        if any(own != found[0] or own["smooth_type_embedding"] != smooth for own in found):
            raise InputError("the attention layers must all have the descriptor's settings")
        [vectors] = tree["type_embedding"]["embedding"]["layers"]
        if not (smooth and keys.get("tebd_input_mode", cls.tebd_input_mode) == "strip"):
            keys["set_davg_zero"] = not tree["@variables"]["davg"].any()
        return keys | {"use_tebd_bias": vectors["@variables"]["b"] is not None}

    def read_weights(self, tree: Tree) -> Params:
        [stored] = tree["type_embedding"]["embedding"]["layers"]
        layer = Layer(self.ntypes, self.tebd_dim, "none")
        vectors = network.read_layer(stored | {"resnet": False}, layer, "the type embedding")
        w = vectors["w"] + self.type_shortcut.astype(vectors["w"].dtype) * bool(stored["resnet"])
        nets = network.read_nets(tree["embeddings"], "embedding", self.layers, 1)
        weights: Params = {"embedding": network.stack_nets(nets), "strip": [], "attention": []}
        weights["type_embedding"] = {"w": w} | ({"b": vectors["b"]} if self.use_tebd_bias else {})
        strip, shape = self.strip_layers, self.neuron[-1:]
        if strip:
            [weights["strip"]] = network.read_nets(tree["embeddings_strip"], "strip", strip, 1)
        for stored in tree["attention_layers"]["attention_layers"]:
            inner, norm = stored["attention_layer"], stored["attn_layer_norm"]
            own = {"norm": {x: network.read_array(norm, x, shape, "a norm") for x in "wb"}}
            for name, layer in self.projections.items():
                own[name] = network.read_layer(inner[f"{name}_proj"], layer, f"{name}_proj")
            weights["attention"].append(own)
        return weights

    def weights_tree(self, params: Params, type_map: Sequence[str]) -> Tree:
        def collection(layers: Sequence[Layer], net: Any) -> Tree:
            return network.nets_tree("embedding", 0, self, layers, [net])

        vectors = dict(params["type_embedding"])
        vectors["w"] = vectors["w"] - self.type_shortcut
        layer = Layer(self.ntypes, self.tebd_dim, "Linear", shortcut=True, trainable=self.trainable)
        net = collection([layer], [vectors])["networks"][0] | {"bias": self.use_tebd_bias}
        shared: Tree = {"ntypes": self.ntypes, "use_econf_tebd": False}
        types = shared | {"@class": "TypeEmbedNet", "@version": 2, **network.net_settings([layer])}
        types |= {name: getattr(self, name) for name in ("precision", "trainable", "use_tebd_bias")}
        types |= {"embedding": net, "padding": True, "type_map": list(type_map)}
        tree = shared | {"type": self.names[-1], "attn_mask": False, "type_embedding": types}
        # deepmd-kit stops at these keys, where it would otherwise compute another model.
        tree |= {name: True for name in _TENSORFLOW_FIELDS if getattr(self, name)}
        tree["embeddings"] = collection(self.layers, select_nets(params["embedding"], 0))
        if self.strip_layers:
            tree["embeddings_strip"] = collection(self.strip_layers, params["strip"])
        return tree | {"attention_layers": self._attention_tree(params["attention"])}

    def _attention_tree(self, layers: list[Params]) -> Tree:
        inner = {stored: getattr(self, name) for stored, name in _ATTENTION_KEYS.items()}
        inner |= {"nnei": self.sel[0], "embed_dim": self.neuron[-1], "do_mask": False}
        inner["precision"] = dtype = self.precision
        outer = inner | {"trainable_ln": self.trainable_ln, "ln_eps": self.ln_eps}
        del outer["smooth"]

        def tree(weights: Params) -> Tree:
            own: Tree = inner | {"num_heads": 1, "bias": True}
            for name, layer in self.projections.items():
                own[f"{name}_proj"] = network.layer_tree(layer, weights[name], dtype)
                own[f"{name}_proj"]["resnet"] = False
            norm = {"@class": "LayerNorm", "@version": 1, "eps": self.ln_eps, "precision": dtype}
            norm |= {"trainable": self.trainable_ln, "@variables": weights["norm"]}
            return outer | {"attention_layer": own, "attn_layer_norm": norm}

        head = {"@class": "NeighborGatedAttention", "@version": 1, "layer_num": self.attn_layer}
        return head | outer | {"attention_layers": list(map(tree, layers))}


class DPA1V2(DPA1):
    names = ("se_atten_v2",)

    set_davg_zero: bool = key(False, "Do not centre the descriptor's input")
    tebd_input_mode: str = "strip"
    stripped_type_embedding: bool | None = None
    smooth_type_embedding: bool = True


def attend(
    d: DPA1, layers: list[Any], g: jax.Array, fade: jax.Array, number: jax.Array, vector: jax.Array
) -> jax.Array:
    """Update the embeddings `g` (C, E, M) by each layer. A row's last entry is its empty slots.

    `fade` is the switch in the smooth form, else 1; and 0 without a pair. An entry stands for
    `number` slots in the softmax. `vector` (C, E, 3) holds the last columns of R̂.
    """
    gate = both = fade[:, :, None] * fade[:, None, :]

    def inverse_length(x: jax.Array) -> jax.Array:
        return 1 / jnp.maximum(norm(x, axis=-1, keepdim=True), _SMALLEST_NORM[d.tensorflow_rules])

    if d.masks_itself:
        gate *= 1 - np.eye(gate.shape[-1], dtype=gate.dtype)
    if d.attn_dotr:
        direction = vector * inverse_length(vector)
        gate *= batched_matmul(direction, direction.mT)
    multiplicity = jnp.log(number)[:, None, :]
    scale = (d.attn * d.scaling_factor) ** -0.5 if d.temperature is None else d.temperature
    for layer in layers:
        w, b = (jnp.split(layer["in"][name], 3, axis=-1) for name in ("w", "b"))
        query, key, value = (_project(g, *third) for third in zip(w, b, strict=True))
        logits = batched_matmul(query, key.mT)
        factor = gate
        if d.normalize:  # Scaling the products takes fewer passes than scaling the vectors.
            by_query, by_key, by_value = map(inverse_length, (query, key, value))
            logits *= by_query * by_key.mT
            factor *= by_value.mT
        logits *= 1 if d.tensorflow_rules else scale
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
