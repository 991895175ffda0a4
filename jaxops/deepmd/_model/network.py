"""The dense layers that the embedding and fitting nets are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import gelu, relu, relu6, sigmoid, silu, softplus, tanh

# One layer's "w" (n_in, n_out), "b" (n_out,) and, with a time step, "idt" (n_out,).
Weights = dict[str, Any]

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


def apply_net(
    layers: Sequence[Layer],
    weights: Sequence[Weights],
    x: jax.Array,
    watch: Callable[[jax.Array], None] = lambda _: None,
) -> jax.Array:
    """Run `x` of shape (..., n_in) through the layers. Leading axes of weights broadcast.

    `watch` is shown the input of each layer's activation.
    """
    for layer, weight in zip(layers, weights, strict=True):
        y = _times(x, weight["w"]) + weight["b"]
        watch(y)
        y = ACTIVATIONS[layer.activation](y)
        if layer.timestep:
            y = y * weight["idt"]
        if layer.shortcut:
            y = y + (x if layer.n_out == layer.n_in else jnp.concatenate([x, x], axis=-1))
        x = y
    return x


def _times(x: jax.Array, w: jax.Array) -> jax.Array:
    if w.shape[-2] == 1:  # An outer product fuses with the activation; a matmul does not.
        return x * w
    # Accelerators otherwise multiply float32 with 8 to 11 bits, too few for forces.
    return jnp.matmul(x, w, precision="highest")
