"""What an se_a model consists of, and how a new one starts."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.deepmd._network import Layer, Weights, allows_shortcut
from jaxops.primitives.samplers.gaussian import gaussian_random

# params["embedding"][layer][name] stacks all embedding nets on a leading axis, in the order of
# `Architecture.embedding_index`. params["fitting"][type][layer][name] keeps the fitting nets
# apart, because a slice of a large stacked matrix would be copied at every step.
Params = dict[str, Any]

_DRAW_SIZE = 1 << 16


@dataclass(frozen=True)
class Architecture:
    """Everything about a model that is static under `jit`."""

    type_map: tuple[str, ...]
    sel: tuple[int, ...]
    rcut: float
    rcut_smth: float
    embedding: tuple[Layer, ...]
    axis_neuron: int
    fitting: tuple[Layer, ...]
    type_one_side: bool = False
    exclude_types: tuple[tuple[int, int], ...] = ()
    # A type with an entry other than None has its net's output for a zero descriptor removed.
    atom_ener: tuple[float | None, ...] = ()
    set_davg_zero: bool = False
    dtype: str = "float64"

    @property
    def ntypes(self) -> int:
        return len(self.sel)

    @property
    def slots(self) -> tuple[slice, ...]:
        """The neighbour slots that each type owns."""
        edges = [0, *itertools.accumulate(self.sel)]
        return tuple(itertools.starmap(slice, itertools.pairwise(edges)))

    @property
    def embedding_count(self) -> int:
        return self.ntypes if self.type_one_side else self.ntypes**2

    def embedding_index(self, centre: int, neighbor: int) -> int:
        """Which embedding net serves a pair of types."""
        return neighbor if self.type_one_side else centre + self.ntypes * neighbor

    def excludes(self, centre: int, neighbor: int) -> bool:
        return (centre, neighbor) in self.exclude_types or (neighbor, centre) in self.exclude_types

    def is_pinned(self, centre: int) -> bool:
        """Whether `atom_ener` fixes the energy of this type."""
        return centre < len(self.atom_ener) and self.atom_ener[centre] is not None


class Statistics(NamedTuple):
    """What is measured on the data and not trained: davg, dstd (T, K, 4) and bias (T,)."""

    davg: Any
    dstd: Any
    bias: Any


@dataclass(frozen=True, eq=False)
class Model:
    """A whole model, as a file holds it."""

    architecture: Architecture
    params: Params
    statistics: Statistics
    model_def_script: dict[str, Any] = field(default_factory=dict)
    min_nbor_dist: float | None = None


def embedding_layers(
    neuron: Sequence[int], activation: str = "tanh", resnet_dt: bool = False, trainable: bool = True
) -> tuple[Layer, ...]:
    """The layers of an embedding net, from the keys of the input's `descriptor`."""
    layers = []
    for n_in, n_out in itertools.pairwise([1, *neuron]):
        shortcut = allows_shortcut(n_in, n_out)
        layers.append(Layer(n_in, n_out, activation, shortcut, shortcut and resnet_dt, trainable))
    return tuple(layers)


def fitting_layers(
    n_in: int,
    neuron: Sequence[int],
    activation: str = "tanh",
    resnet_dt: bool = True,
    trainable: bool | Sequence[bool] = True,
) -> tuple[Layer, ...]:
    """The layers of a fitting net on `n_in` = neuron[-1] * axis_neuron descriptor values.

    Shortcuts follow the rule of .dp files. A list `trainable` includes the output layer.
    """
    widths = [n_in, *neuron]
    flags = [trainable] * len(widths) if isinstance(trainable, bool) else list(trainable)
    layers = []
    for (before, after), flag in zip(itertools.pairwise(widths), flags[:-1], strict=True):
        shortcut = allows_shortcut(before, after)
        layers.append(Layer(before, after, activation, shortcut, shortcut and resnet_dt, flag))
    return (*layers, Layer(widths[-1], 1, "none", trainable=flags[-1]))


def trainable_mask(architecture: Architecture) -> Params:
    """A tree like `params` that says whether each array is trained."""

    def flags(layers: Iterable[Layer]) -> list[Weights]:
        return [dict.fromkeys(layer.shapes, layer.trainable) for layer in layers]

    return {
        "embedding": flags(architecture.embedding),
        "fitting": [flags(architecture.fitting) for _ in range(architecture.ntypes)],
    }


def stack_nets(nets: Sequence[Sequence[Weights]]) -> list[Weights]:
    """Put like nets on a leading axis, as `params["embedding"]` holds them."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *map(list, nets))


def unstack_net(stacked: Sequence[Weights], index: int) -> list[Weights]:
    """One net out of `params["embedding"]`."""
    return [{name: array[index] for name, array in layer.items()} for layer in stacked]


def new_model(
    architecture: Architecture,
    statistics: Statistics,
    *,
    descriptor_seed: int,
    fitting_seed: int,
    model_def_script: dict[str, Any] | None = None,
    min_nbor_dist: float | None = None,
) -> Model:
    """An untrained model. Its weights are NumPy arrays and depend on the seeds alone."""
    a = architecture
    embedding = _new_nets(a.embedding, a.embedding_count, a.dtype, (descriptor_seed, 0), 1.0)
    fitting = _new_nets(a.fitting, a.ntypes, a.dtype, (fitting_seed, 1), 0.1)
    params = {"embedding": stack_nets(embedding), "fitting": fitting}
    return Model(architecture, params, statistics, model_def_script or {}, min_nbor_dist)


def _new_nets(
    layers: Sequence[Layer], count: int, dtype: str, seed: tuple[int, int], idt_mean: float
) -> list[list[Weights]]:
    size = sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())
    # In float64 where there is one, so that precisions and processors start from the same weights.
    with jax.enable_x64(dtype == "float64" or jax.default_backend() != "tpu"):
        unused = _standard_normals(seed, count * size)

    def draw(layer: Layer, name: str) -> np.ndarray:
        nonlocal unused
        mean, std = {
            "w": (0.0, (layer.n_in + layer.n_out) ** -0.5),
            "b": (0.0, 1.0),
            "idt": (idt_mean, 0.001),
        }[name]
        taken, unused = np.split(unused, [math.prod(layer.shapes[name])])
        return (mean + std * taken).reshape(layer.shapes[name]).astype(dtype)

    return [
        [{name: draw(layer, name) for name in layer.shapes} for layer in layers]
        for _ in range(count)
    ]


def _standard_normals(seed: tuple[int, int], size: int) -> np.ndarray:
    # Draws of one size share one compilation, whatever the shapes of the layers.
    blocks = math.ceil(size / _DRAW_SIZE)
    keys = np.random.SeedSequence([part % 2**64 for part in seed]).generate_state(2 * blocks)
    return np.concatenate([_draw(key) for key in keys.reshape(blocks, 2)], dtype=np.float64)


@jax.jit
def _draw(key_data: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return gaussian_random(key, (_DRAW_SIZE,))
