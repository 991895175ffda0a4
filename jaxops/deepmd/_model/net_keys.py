"""The input keys that describe a net, in a descriptor's section and in a fitting's."""

from collections.abc import Sequence
from typing import Any

from jaxops.deepmd._model.network import ACTIVATIONS, Layer
from jaxops.deepmd._parsing.values import boolean, choice, integer, nullable, seed

MAX_LAYERS = 64
MAX_WIDTH = 16_384

width = integer(1, MAX_WIDTH)
NET_KEYS = {
    "activation_function": choice(*ACTIVATIONS),
    "resnet_dt": boolean,
    "precision": choice("float64", "float32", aliases={"default": "float64"}),
    "seed": nullable(seed),
}

_SYNONYMS = {"gelu_tf": "gelu", "linear": "none"}


def layers_by_key(hidden: Sequence[Layer]) -> dict[str, Any]:
    """Layers in the words of an input, in a form in which equal nets are equal."""
    return {
        "neuron": [layer.n_out for layer in hidden],
        "activation_function": [_SYNONYMS.get(x.activation, x.activation) for x in hidden],
        "shortcuts": [layer.shortcut for layer in hidden],
        "resnet_dt": [layer.timestep for layer in hidden],
        "trainable": [layer.trainable for layer in hidden],
    }
