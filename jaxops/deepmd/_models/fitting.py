"""The energy fitting's nets, ``params["fitting"][type][layer][name]``, or one for all types."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._device import cpu_barrier
from jaxops.deepmd._models.net_keys import layers_by_key
from jaxops.deepmd._models.network import (
    Layer,
    Params,
    apply_net,
    count_weights,
    new_nets,
    select_nets,
    stack_nets,
    trainable_flags,
)

PARAMETER_KEYS = ("numb_fparam", "numb_aparam", "default_fparam")
_STACKED = "stacked_fitting"


@dataclass(frozen=True)
class EnergyFitting:
    ntypes: int
    layers: tuple[Layer, ...]
    atom_ener: tuple[float | None, ...] = ()  # May be shorter than the type map.
    mixed_types: bool = False
    numb_fparam: int = 0
    numb_aparam: int = 0
    default_fparam: tuple[float, ...] | None = None

    @property
    def net_count(self) -> int:
        return 1 if self.mixed_types else self.ntypes

    def count_weights(self) -> int:
        return self.net_count * count_weights(self.layers)

    def new_weights(self, seed: int) -> Params:
        return {"fitting": new_nets(self.layers, self.net_count, (seed, 1), 0.1)}

    def trainable(self) -> Params:
        return {"fitting": [trainable_flags(self.layers) for _ in range(self.net_count)]}

    def by_input_key(self) -> dict[str, Any]:
        settings = layers_by_key(self.layers)
        settings["neuron"].pop()  # An input does not list the output layer.
        parameters = {name: getattr(self, name) for name in PARAMETER_KEYS}
        return settings | parameters | {"atom_ener": self.atom_ener_of_all}

    @property
    def atom_ener_of_all(self) -> list[float | None]:
        return [*self.atom_ener, *[None] * (self.ntypes - len(self.atom_ener))]

    def stacked(self, params: Params, xp: Any) -> Params:
        if self.mixed_types:
            return params
        others = {key: value for key, value in params.items() if key != "fitting"}
        return others | {_STACKED: stack_nets(params["fitting"], xp)}

    def unstacked(self, params: Params) -> Params:
        if _STACKED not in params:
            return params
        others = {key: value for key, value in params.items() if key != _STACKED}
        return others | {"fitting": [select_nets(params[_STACKED], t) for t in range(self.ntypes)]}

    def __call__(self, params: Params, features: jax.Array, centre_type: Any) -> jax.Array:
        if self.mixed_types:
            rows = features.reshape(-1, features.shape[-1])
            return apply_net(self.layers, params["fitting"][0], rows).reshape(features.shape[:2])
        if _STACKED in params:
            nets = select_nets(params[_STACKED], centre_type)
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
        """The product of the hidden layers' largest weights."""
        nets = [params[_STACKED]] if _STACKED in params else params["fitting"]
        start = jnp.ones((), nets[0][0]["w"].dtype)
        largest = [
            functools.reduce(jnp.maximum, (_largest(net[i]["w"]) for net in nets), start)
            for i in range(len(self.layers) - 1)
        ]
        return math.prod(largest, start=start)

    def with_mapped_features(
        self, params: Params, maps: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Params:
        """A shortcut in the first layer, which is rare, passes the features on unmapped."""
        nets = []
        for (first, *rest), (matrix, offset) in zip(params["fitting"], maps, strict=True):
            (w, of_parameters), b = np.split(first["w"], [len(matrix)]), first["b"]
            mapped = {"w": np.vstack([matrix @ w, of_parameters]), "b": b + offset @ w}
            nets.append([first | {name: x.astype(b.dtype) for name, x in mapped.items()}, *rest])
        return params | {"fitting": nets}

    def with_types(self, earlier: np.ndarray) -> "EnergyFitting":
        energies = [*self.atom_ener_of_all, None]
        atom_ener = tuple(energies[kind] for kind in earlier) if self.atom_ener else ()
        return replace(self, ntypes=len(earlier), atom_ener=atom_ener)


def parameter_names(fitting: Any) -> frozenset[str]:
    """What the data must hold beside the geometry."""
    counts = {"fparam": fitting.numb_fparam, "aparam": fitting.numb_aparam}
    return frozenset(name for name, count in counts.items() if count)


def _largest(w: jax.Array) -> jax.Array:
    """XLA's reduction is slow on a CPU, so a fused loop first takes the largest of some slices."""
    slices = jnp.unstack(w.reshape(math.gcd(w.size, 32), -1))
    return cpu_barrier(functools.reduce(jnp.maximum, map(jnp.abs, slices))).max()
