"""The energy fitting's nets, ``params["fitting"][type][layer][name]``, or one for all types."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxops._device import cpu_barrier
from jaxops.deepmd._models import network
from jaxops.deepmd._models.network import Layer, Net, Params, Statistics, Tree, apply_net
from jaxops.deepmd._models.schema import NotNegative, Real, key, must_be, whole

_STACKED = "stacked_fitting"
_Widths = Annotated[tuple[network.Width, ...], Field(max_length=network.MAX_LAYERS)]
_Flags = Annotated[bool | tuple[bool, ...], must_be("true or false, or a list of them")]
_ParameterCount = Annotated[int, whole(0, network.MAX_WIDTH)]


class Fitting(Net):
    """From an atom's features to its energy. Its statistic "bias" (T,) is added on the host."""

    path = "model.fitting_net"
    names = ("ener",)
    unsupported = {"dim_case_embd": 0, "layer_name": None, "use_aparam_as_mask": False}

    neuron: _Widths = key((120, 120, 120), "Hidden widths", "n_neuron")
    resnet_dt: bool = key(True, "As in the descriptor")
    trainable: _Flags = key(True, "Or a flag for each hidden layer and one for the output")
    rcond: NotNegative | None = key(None, "Cuts singular values in the bias's fit", compare=False)
    atom_ener: tuple[Real | None, ...] = key((), "Each type's energy as an isolated atom, or null")
    numb_fparam: _ParameterCount = key(0, "Parameters of each frame and atom")
    numb_aparam: _ParameterCount = key(0, "")
    default_fparam: tuple[Real, ...] | None = key(None, "For frames that have no parameters")
    features: int = 0
    mixed_types: bool = False
    tensorflow_shortcuts: bool = False  # Only a model that was trained there has them.

    def faults(self, given: set[str]) -> Iterator[str]:
        if isinstance(flags := self.trainable, tuple) and len(flags) != (n := len(self.neuron) + 1):
            yield f"trainable has {len(flags)} flags, but it needs {n}, with one for the output"
        if (default := self.default_fparam) is not None and len(default) != self.numb_fparam:
            yield f"default_fparam is {list(default)}, but numb_fparam is {self.numb_fparam}"
        if self.numb_fparam + self.numb_aparam and {*self.atom_ener} - {None}:
            yield "atom_ener is not supported together with numb_fparam or numb_aparam"

    @property
    def layers(self) -> tuple[Layer, ...]:
        widths = self.features + self.numb_fparam + self.numb_aparam, *self.neuron
        *flags, last = np.resize(self.trainable, len(widths)).tolist()
        hidden = [*network.hidden_layers(widths, self.activation_function, self.resnet_dt, flags)]
        for index, layer in enumerate(hidden):
            if self.tensorflow_shortcuts and not _tensorflow_allows(index, layer.n_in, layer.n_out):
                hidden[index] = replace(layer, shortcut=False, timestep=False)
        return *hidden, Layer(widths[-1], 1, "none", trainable=last)

    @property
    def net_count(self) -> int:
        return 1 if self.mixed_types else self.ntypes

    def new_weights(self, seed: int | None) -> Params:
        stack = network.new_nets(self.layers, self.net_count, seed, 1)
        return {"fitting": [network.select_nets(stack, index) for index in range(self.net_count)]}

    def trainable_flags(self) -> Params:
        flags = [dict.fromkeys(layer.shapes, layer.trainable) for layer in self.layers]
        return {"fitting": [flags] * self.net_count}

    def settings(self) -> Tree:
        # deepmd-kit's back ends read a short atom_ener differently, but agree on a full one.
        energies = [*self.atom_ener, *[None] * (self.ntypes - len(self.atom_ener))]
        own = {"atom_ener": energies if {*energies} - {None} else []}
        own["trainable"] = [layer.trainable for layer in self.layers]
        return super().settings() | network.net_settings(self.layers[:-1]) | own

    def stacked(self, params: Params, xp: Any) -> Params:
        """All the `params`, with its own in the form that a call with traced types takes."""
        if self.mixed_types:
            return params
        others = {key: value for key, value in params.items() if key != "fitting"}
        return others | {_STACKED: network.stack_nets(params["fitting"], xp)}

    def unstacked(self, params: Params) -> Params:
        if _STACKED not in params:
            return params
        others = {key: value for key, value in params.items() if key != _STACKED}
        nets = [network.select_nets(params[_STACKED], t) for t in range(self.ntypes)]
        return others | {"fitting": nets}

    def __call__(self, params: Params, features: jax.Array, centre_type: Any) -> jax.Array:
        """The energies (B, Z) of tiles of atoms, each of one type."""
        if self.mixed_types:
            rows = features.reshape(-1, features.shape[-1])
            return apply_net(self.layers, params["fitting"][0], rows).reshape(features.shape[:2])
        if _STACKED in params:
            nets = network.select_nets(params[_STACKED], centre_type)
            return apply_net(self.layers, nets, features)[..., 0]
        # With the types fixed, no weights are copied, and each net runs once on all its tiles.
        runs = [(kind, len(list(run))) for kind, run in itertools.groupby(centre_type.tolist())]
        ends = list(itertools.accumulate(length for _, length in runs))
        energies = [
            apply_net(self.layers, params["fitting"][kind], rows.reshape(-1, rows.shape[-1]))
            for (kind, _), rows in zip(runs, jnp.split(features, ends[:-1]), strict=True)
        ]
        return jnp.concatenate(energies).reshape(features.shape[:2])

    def steepness(self, params: Params) -> jax.Array:
        """About how much its gradient moves with the features: a product of largest weights."""
        nets = [params[_STACKED]] if _STACKED in params else params["fitting"]
        start = jnp.ones((), nets[0][0]["w"].dtype)
        by_layer = ([net[i]["w"] for net in nets] for i in range(len(self.layers) - 1))
        largest = [functools.reduce(jnp.maximum, map(_largest, each), start) for each in by_layer]
        return math.prod(largest, start=start)

    def with_mapped_features(
        self, params: Params, maps: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Params:
        """All the `params`, such that each net acts on ``features @ matrix + offset``.

        A shortcut in the first layer, which is rare, passes the features on unmapped.
        """
        nets = []
        for (first, *rest), (matrix, offset) in zip(params["fitting"], maps, strict=True):
            (w, of_parameters), b = np.split(first["w"], [len(matrix)]), first["b"]
            mapped = {"w": np.vstack([matrix @ w, of_parameters]), "b": b + offset @ w}
            nets.append([first | {name: x.astype(b.dtype) for name, x in mapped.items()}, *rest])
        return params | {"fitting": nets}

    def with_types(self, earlier: np.ndarray) -> Self:
        """For types that had the `earlier` numbers, or -1 if they are new."""
        energies = self.atom_ener and map(dict(enumerate(self.atom_ener)).get, earlier.tolist())
        return replace(self, ntypes=len(earlier), atom_ener=tuple(energies))

    @classmethod
    def keys_in(cls, tree: Tree, backend: str | None = None) -> Tree:
        """TensorFlow's conversion marks layers by the others' rule, so this corrects the tree."""
        has_fewer = False
        for net in tree["nets"]["networks"]:
            for index, layer in enumerate(net["layers"][:-1]):
                widths = layer["@variables"]["w"].shape
                if network.allows_shortcut(*widths) and not _tensorflow_allows(index, *widths):
                    if backend == "TensorFlow":
                        layer["resnet"], layer["@variables"]["idt"] = False, None
                    has_fewer |= not layer["resnet"]
        return super().keys_in(tree) | {"tensorflow_shortcuts": has_fewer}

    def statistic_sizes(self) -> dict[str, int]:
        counts = {"fparam": self.numb_fparam, "aparam": self.numb_aparam}
        return {f"{x}_{name}": size for x, size in counts.items() for name in ("avg", "inv_std")}

    def read_tree(self, tree: Tree) -> tuple[Params, Statistics]:
        """Its weights and statistics, from its branch of a model file."""
        nets = network.read_nets(tree["nets"], "fitting", self.layers, self.net_count)
        sizes = {name: size for name, size in self.statistic_sizes().items() if size}
        read = functools.partial(network.read_array, tree, where="the fitting")
        statistics = {name: read(name, (size,)).astype(float) for name, size in sizes.items()}
        statistics["bias"] = read("bias_atom_e", (self.ntypes,)).astype(float)
        return {"fitting": nets}, statistics

    def to_tree(self, params: Params, statistics: Statistics, bias: np.ndarray) -> Tree:
        tree = {"@class": "Fitting", "@version": 4, **self.settings(), **self.unsupported}
        tree |= {name: getattr(self, name) for name in ("ntypes", "mixed_types", "rcond")}
        tree |= {"var_name": "energy", "dim_descrpt": self.features, "dim_out": 1, "spin": None}
        variables = {name: statistics.get(name) for name in self.statistic_sizes()}
        tree["@variables"] = variables | {"bias_atom_e": bias[:, None], "case_embd": None}
        nets = self.layers, params["fitting"]
        tree["nets"] = network.nets_tree("fitting", int(not self.mixed_types), self, *nets)
        return tree | {"tot_ener_zero": False}


def parameter_names(fitting: Fitting) -> frozenset[str]:
    """What the data must hold beside the geometry."""
    counts = {"fparam": fitting.numb_fparam, "aparam": fitting.numb_aparam}
    return frozenset(name for name, count in counts.items() if count)


def _tensorflow_allows(index: int, n_in: int, n_out: int) -> bool:
    """TensorFlow's fitting has no shortcut in its first layer, nor in one that doubles."""
    return index > 0 and n_in == n_out


def _largest(w: jax.Array) -> jax.Array:
    """XLA's reduction is slow on a CPU, so a fused loop first takes the largest of some slices."""
    slices = jnp.unstack(w.reshape(math.gcd(w.size, 32), -1))
    return cpu_barrier(functools.reduce(jnp.maximum, map(jnp.abs, slices))).max()
