"""How a new model starts."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops import gaussian_random
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, Statistics, stack_nets, without_excluded_slots
from jaxops.deepmd._model.network import Layer, Weights

_DRAW_SIZE = 1 << 16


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
    # So that both precisions start from the same weights.
    with jax.enable_x64(a.can_use_float64):
        embedding = _new_nets(a.embedding, a.embedding_count, a.dtype, (descriptor_seed, 0), 1.0)
        fitting = _new_nets(a.fitting, a.ntypes, a.dtype, (fitting_seed, 1), 0.1)
    params = {"embedding": stack_nets(embedding), "fitting": fitting}
    statistics = without_excluded_slots(a, statistics)
    return Model(architecture, params, statistics, model_def_script or {}, min_nbor_dist)


def _new_nets(
    layers: Sequence[Layer], count: int, dtype: str, seed: tuple[int, int], idt_mean: float
) -> list[list[Weights]]:
    size = sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())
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
