"""Nets and arrays in the tree of dictionaries that deepmd-kit stores, checked as they are read.

deepmd-kit hands these keys to its constructors, so none may be added or left out.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.network import ACTIVATIONS, Layer, Tree, Weights, allows_shortcut

# The values of a file's "backend" for which TensorFlow's rules hold.
LIKE_TENSORFLOW = ("TensorFlow", "jaxops")


def refuse_settings(part: Tree, where: str, keys: Iterable[str]) -> None:
    """These keys change the energy when they are anything but absent, empty, zero or false."""
    for key in keys:
        if value := part.get(key):
            raise InputError(f"{where}.{key} = {value!r} is not supported")


def check_version(part: Tree, where: str, newest: int) -> None:
    if part.get("@version", 1) > newest:
        raise InputError(
            f"{where} has @version {part['@version']}, from a newer deepmd-kit; "
            f"this jaxops reads up to {newest}"
        )


def read_nets(collection: Tree, kind: str) -> tuple[tuple[Layer, ...], list[Any]]:
    """The layers that all nets share, and each net's weights (None for a net left out)."""
    check_version(collection, f"the collection of {kind} nets", newest=1)
    nets = [
        None if network is None else _read_net(network, f"{kind} net {index}")
        for index, network in enumerate(collection["networks"])
    ]
    kinds = {net[0] for net in nets if net}
    if len(kinds) != 1:
        raise InputError(f"the {kind} nets must all have the same layers")
    return kinds.pop(), [net and net[1] for net in nets]


def _read_net(network: Tree, where: str) -> tuple[tuple[Layer, ...], list[Weights]]:
    check_version(network, where, newest=2)
    layers, weights = [], []
    for index, stored in enumerate(network["layers"]):
        here = f"layer {index} of {where}"
        check_version(stored, here, newest=2)
        variables = stored["@variables"]
        n_in, n_out = variables["w"].shape
        activation = str(stored["activation_function"]).lower()
        if activation not in ACTIVATIONS:
            raise InputError(f"the activation {activation!r} in {here} is not supported")
        layer = Layer(
            n_in,
            n_out,
            activation,
            shortcut=bool(stored["resnet"]) and allows_shortcut(n_in, n_out),
            timestep=variables["idt"] is not None,
            trainable=bool(stored.get("trainable", True)),
        )
        if variables["b"] is None:
            variables = {**variables, "b": np.zeros(n_out, variables["w"].dtype)}
        layers.append(layer)
        weights.append({k: read_array(variables, k, s, here) for k, s in layer.shapes.items()})
    return tuple(layers), weights


def read_array(variables: Tree, name: str, shape: tuple[int, ...], where: str) -> np.ndarray:
    array = variables[name]
    if array.dtype.kind != "f":
        raise InputError(f"{name} in {where} has dtype {array.dtype}, which is not supported")
    if array.size != np.prod(shape):
        raise InputError(f"{name} in {where} has shape {array.shape}, but {shape} is needed")
    if not np.isfinite(array).all():
        raise InputError(f"{name} in {where} holds NaN or infinity")
    return array.reshape(shape)


def check_widths(kind: str, layers: Sequence[Layer], n_in: int, n_out: int) -> None:
    if [*(layer.n_in for layer in layers), n_out] != [n_in, *(layer.n_out for layer in layers)]:
        shapes = [layer.shapes["w"] for layer in layers]
        raise InputError(f"the {kind} weights {shapes} do not lead from {n_in} to {n_out} values")


def net_settings(hidden: Sequence[Layer], dtype: str) -> Tree:
    return {
        "neuron": [layer.n_out for layer in hidden],
        "activation_function": hidden[0].activation if hidden else "tanh",
        "resnet_dt": any(layer.timestep for layer in hidden),
        "precision": dtype,
    }


def nets_tree(kind: str, ndim: int, ntypes: int, networks: list[Tree]) -> Tree:
    return {
        "@class": "NetworkCollection",
        "@version": 1,
        "network_type": f"{kind}_network",
        "ndim": ndim,
        "ntypes": ntypes,
        "networks": networks,
    }


def layers_tree(layers: Sequence[Layer], weights: Sequence[Weights], dtype: str) -> list[Tree]:
    return [
        {
            "@class": "Layer",
            "@version": 2,
            "bias": True,
            "use_timestep": layer.timestep,
            "activation_function": layer.activation,
            # The flag is also set where the widths allow no shortcut, except on the output.
            "resnet": layer.shortcut or layer.n_out not in (1, layer.n_in, 2 * layer.n_in),
            "precision": dtype,
            "trainable": layer.trainable,
            "@variables": {"idt": None} | {k: np.asarray(v, dtype) for k, v in weight.items()},
        }
        for layer, weight in zip(layers, weights, strict=True)
    ]
