"""The dense layers that the embedding and fitting nets are made of."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import gaussian_random, gelu, relu, relu6, sigmoid, silu, softplus, tanh
from jaxops.primitives.matmul import batched_matmul

# One layer's "w" (n_in, n_out), "b" (n_out,) and, with a time step, "idt" (n_out,).
Weights = dict[str, Any]
# The trained arrays, and those that are measured on the data. Each part owns some of the keys.
Params = dict[str, Any]
Statistics = dict[str, Any]
Tree = dict[str, Any]  # As a model file holds it.

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": tanh,
    "relu": relu,
    "relu6": relu6,
    "softplus": lambda x: softplus(x, threshold=math.inf),
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": lambda x: gelu(x, approximate=True),
    "gelu_tf": lambda x: gelu(x, approximate=True),
    "none": lambda x: x,
    "linear": lambda x: x,
}


@dataclass(frozen=True)
class Layer:
    """What a layer is, apart from its weights."""

    n_in: int
    n_out: int
    activation: str
    shortcut: bool = False
    timestep: bool = False
    trainable: bool = True

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the layer's weights, by name."""
        timestep = {"idt": (self.n_out,)} if self.timestep else {}
        return {"w": (self.n_in, self.n_out), "b": (self.n_out,), **timestep}


def allows_shortcut(n_in: int, n_out: int) -> bool:
    """Whether a layer's input, once or twice over, is as wide as its output."""
    return n_out in (n_in, 2 * n_in)


def hidden_layers(
    widths: Sequence[int], activation: str, resnet_dt: bool, trainable: Sequence[bool]
) -> tuple[Layer, ...]:
    """Activated layers between these widths, with a shortcut wherever .dp files have one."""
    layers = []
    for (n_in, n_out), flag in zip(itertools.pairwise(widths), trainable, strict=True):
        shortcut = allows_shortcut(n_in, n_out)
        layers.append(Layer(n_in, n_out, activation, shortcut, shortcut and resnet_dt, flag))
    return tuple(layers)


def count_weights(layers: Sequence[Layer]) -> int:
    return sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())


def trainable_flags(layers: Sequence[Layer]) -> list[Weights]:
    """A tree like a net's weights that says whether each array is trained."""
    return [dict.fromkeys(layer.shapes, layer.trainable) for layer in layers]


def stack_nets(nets: Sequence[Sequence[Weights]], xp: Any = np) -> list[Weights]:
    """Put like nets on a leading axis."""
    return jax.tree.map(lambda *arrays: xp.stack(arrays), *map(list, nets))


def select_nets(stacked: Sequence[Weights], index: Any) -> list[Weights]:
    """One net out of a stack, or a stack of those in an array of indices."""
    if isinstance(index, int):
        return jax.tree.map(lambda array: array[index], list(stacked))
    return jax.tree.map(lambda array: jnp.take(array, index, axis=0, mode="clip"), list(stacked))


def apply_net(
    layers: Sequence[Layer],
    weights: Sequence[Weights],
    x: jax.Array,
    watch: Callable[[jax.Array], None] = lambda _: None,
) -> jax.Array:
    """Run the rows `x` (R, n_in) through a net, or `x` (B, R, n_in) through a stack of B nets.

    `watch` is shown the input of each layer's activation.
    """
    for layer, weight in zip(layers, weights, strict=True):
        # An outer product fuses with the activation; a matmul does not.
        y = x * weight["w"] if layer.n_in == 1 else batched_matmul(x, weight["w"])
        y = y + weight["b"][..., None, :]
        watch(y)
        y = ACTIVATIONS[layer.activation](y)
        if layer.timestep:
            y = y * weight["idt"][..., None, :]
        if layer.shortcut:
            # XLA vectorises this sum, and not one with a concatenation.
            y = (y.reshape(*y.shape[:-1], -1, layer.n_in) + x[..., None, :]).reshape(y.shape)
        x = y
    return x


_DRAW_SIZE = 1 << 16


def new_nets(
    layers: Sequence[Layer], count: int, seed: tuple[int, int], idt_mean: float
) -> list[list[Weights]]:
    """The weights of `count` nets, as float64 NumPy arrays that depend on the seed alone."""
    unused = _standard_normals(seed, count * count_weights(layers))

    def draw(layer: Layer, name: str) -> np.ndarray:
        nonlocal unused
        mean, std = {
            "w": (0.0, (layer.n_in + layer.n_out) ** -0.5),
            "b": (0.0, 1.0),
            "idt": (idt_mean, 0.001),
        }[name]
        taken, unused = np.split(unused, [math.prod(layer.shapes[name])])
        return (mean + std * taken).reshape(layer.shapes[name])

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
