"""The input keys that a model's sections share: those of a net, and lists of types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.network import ACTIVATIONS, Layer
from jaxops.deepmd._parsing.values import boolean, choice, integer, list_of, nullable, seed

MAX_LAYERS = 64
MAX_WIDTH = 16_384

width = integer(1, MAX_WIDTH)
type_pairs = list_of(list_of(integer(0), 2, 2))
NET_KEYS = {
    "activation_function": choice(*ACTIVATIONS),
    "resnet_dt": boolean,
    "precision": choice("float64", "float32", aliases={"default": "float64"}),
    "seed": nullable(seed),
}

_SYNONYMS = {"gelu_tf": "gelu", "linear": "none"}


def check_type_numbers(key: str, entries: Sequence[Any], ntypes: int) -> None:
    """Each entry is a type's number, or a pair of them."""
    for entry in map(np.asarray, entries):
        if entry.min() < 0 or entry.max() >= ntypes:
            raise InputError(
                f"{key} holds {entry.tolist()}, but the types are numbered from 0 to {ntypes - 1}"
            )


def layers_by_key(hidden: Sequence[Layer]) -> dict[str, Any]:
    """Layers in the words of an input, in a form in which equal nets are equal."""
    return {
        "neuron": [layer.n_out for layer in hidden],
        "activation_function": [_SYNONYMS.get(x.activation, x.activation) for x in hidden],
        "shortcuts": [layer.shortcut for layer in hidden],
        "resnet_dt": [layer.timestep for layer in hidden],
        "trainable": [layer.trainable for layer in hidden],
    }
