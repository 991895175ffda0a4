"""The random weights that a new net starts with."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxops import gaussian_random
from jaxops.deepmd._models.network import Layer, Weights, count_weights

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
