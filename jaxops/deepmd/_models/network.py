"""The dense layers that the embedding and fitting nets are made of, and their files.

deepmd-kit hands a file's keys to its constructors, so none may be added or left out.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import gaussian_random, gelu, relu, relu6, sigmoid, silu, softplus, tanh
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.schema import Section, Seed, choice, key, whole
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
    "none": lambda x: x,
}
_SYNONYMS = {"gelu_tf": "gelu", "linear": "none"}
_SPELLINGS = *ACTIVATIONS, *_SYNONYMS
_DRAW_SIZE = 1 << 16  # Draws of one size share one compilation, whatever the layers' shapes.
MAX_LAYERS, MAX_WIDTH = 64, 16_384

Width = Annotated[int, whole(1, MAX_WIDTH)]
_Activation = Annotated[str, choice(*ACTIVATIONS, **_SYNONYMS)]
_Precision = Annotated[str, choice("float64", "float32", default="float64")]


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


class Net(Section):
    """What a descriptor and a fitting have in common."""

    activation_function: _Activation = key("tanh", f"One of `{'`, `'.join(_SPELLINGS)}`")
    precision: _Precision = key("float64", "Or `float32`, which counts if both parts have it")
    seed: Seed | None = key(None, "For the initial weights; else `training.seed`", compare=False)
    ntypes: int = 0  # Until the type map, sel or the data tells.

    def new_weights(self, seed: int | None) -> Params:
        """Untrained weights. Without a seed, arrays of their shapes that take no memory."""
        raise NotImplementedError

    def settings(self) -> Tree:
        """The keys that decide what it computes, in a form in which equal parts are equal."""
        ignored = [name for name, field in self.fields().items() if not field.compare]
        return {name: x for name, x in self.as_json().items() if name not in ignored}

    @classmethod
    def keys_in(cls, tree: Tree) -> Tree:
        """Its section of an input, from its branch of a model file. The arrays give the dtype."""
        names = {*cls.spellings(), "ntypes"} - {"precision", "seed"}
        return {name: x for name, x in tree.items() if name in names and x is not None}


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


def new_nets(
    layers: Sequence[Layer], count: int, seed: int | None, stream: int, idt_mean: float = 0.1
) -> list[Weights]:
    """A stack of `count` nets in float64, which depends on the seed and the stream alone."""
    if seed is None or not (size := count * count_weights(layers)):
        shapes = (layer.shapes.items() for layer in layers)
        return [{name: np.broadcast_to(0.0, (count, *x)) for name, x in each} for each in shapes]
    blocks = math.ceil(size / _DRAW_SIZE)
    keys = np.random.SeedSequence([seed % 2**64, stream]).generate_state(2 * blocks)
    normals = np.concatenate([_draw(key) for key in keys.reshape(blocks, 2)], dtype=np.float64)
    unused = normals[:size].reshape(count, -1)

    def draw(layer: Layer, name: str) -> np.ndarray:
        nonlocal unused
        mean = idt_mean if name == "idt" else 0.0
        std = {"w": (layer.n_in + layer.n_out) ** -0.5, "b": 1.0, "idt": 0.001}[name]
        taken, unused = np.split(unused, [math.prod(layer.shapes[name])], axis=1)
        return (mean + std * taken).reshape(count, *layer.shapes[name])

    return [{name: draw(layer, name) for name in layer.shapes} for layer in layers]


@jax.jit
def _draw(key_data: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return gaussian_random(key, (_DRAW_SIZE,))


def refuse_settings(part: Tree, where: str, keys: Iterable[str]) -> None:
    """These keys change the energy when they are anything but absent, empty, zero or false."""
    for name in keys:
        if value := part.get(name):
            raise InputError(f"{where}.{name} = {value!r} is not supported")


def check_version(part: Tree, where: str, newest: int) -> None:
    if (version := part.get("@version", 1)) > newest:
        raise InputError(f"{where} has @version {version}, but this jaxops reads up to {newest}")


def read_array(part: Tree, name: str, shape: tuple[int, ...], where: str) -> np.ndarray:
    array = part["@variables"][name]
    if array.dtype.kind != "f":
        raise InputError(f"{name} in {where} has dtype {array.dtype}, which is not supported")
    if array.size != math.prod(shape) or (name == "w" and array.shape != shape):
        raise InputError(f"{name} in {where} has shape {array.shape}, but {shape} is needed")
    if not np.isfinite(array).all():
        raise InputError(f"{name} in {where} holds NaN or infinity")
    return array.reshape(shape)


def read_layer(stored: Tree, layer: Layer, where: str) -> Weights:
    """The weights of a stored layer, which must be the one that the file's settings describe."""
    check_version(stored, where, newest=2)
    activation, variables = str(stored["activation_function"]).lower(), stored["@variables"]
    shortcut = bool(stored["resnet"]) and allows_shortcut(layer.n_in, layer.n_out)
    for name, found, wanted in [
        ("activation", _SYNONYMS.get(activation, activation), layer.activation),
        ("shortcut", shortcut, layer.shortcut),
        ("time step", variables["idt"] is not None, layer.timestep),
    ]:
        if found != wanted:
            raise InputError(f"{where} has the {name} {found!r}, but its net's keys say {wanted!r}")
    if variables["b"] is None:
        stored = {"@variables": variables | {"b": np.zeros(layer.n_out, variables["w"].dtype)}}
    return {name: read_array(stored, name, shape, where) for name, shape in layer.shapes.items()}


def read_nets(
    collection: Tree, kind: str, layers: Sequence[Layer], count: int, unused: Iterable[int] = ()
) -> list[list[Weights]]:
    """The weights of `count` nets with these layers. The `unused` ones may be left out."""
    check_version(collection, f"the collection of {kind} nets", newest=1)
    if len(stored := collection["networks"]) != count:
        raise InputError(f"the model needs {count} {kind} nets, but there are {len(stored)}")
    nets = []
    for index, net in enumerate(stored):
        where = f"{kind} net {index}"
        if net is None and index in unused:  # float16 leaves the choice of dtype to the others.
            nets.append([{k: np.zeros(s, np.float16) for k, s in x.shapes.items()} for x in layers])
            continue
        if net is None or len(net["layers"]) != len(layers):
            raise InputError(f"{where} is missing, or does not have {len(layers)} layers")
        check_version(net, where, newest=2)
        both = enumerate(zip(net["layers"], layers, strict=True))
        nets.append([read_layer(*pair, f"layer {place} of {where}") for place, pair in both])
    return nets


def net_settings(hidden: Sequence[Layer]) -> Tree:
    settings: Tree = {"neuron": [layer.n_out for layer in hidden]}
    settings["activation_function"] = hidden[0].activation if hidden else "tanh"
    return settings | {"resnet_dt": any(layer.timestep for layer in hidden)}


def layer_tree(layer: Layer, weights: Weights, dtype: str) -> Tree:
    tree = {"@class": "Layer", "@version": 2, "bias": "b" in weights}
    tree |= {"use_timestep": layer.timestep, "activation_function": layer.activation}
    # deepmd-kit also sets the flag where the widths allow no shortcut, except on the output.
    tree["resnet"] = layer.shortcut or layer.n_out not in (1, layer.n_in, 2 * layer.n_in)
    tree |= {"precision": dtype, "trainable": layer.trainable}
    return tree | {"@variables": {"b": None, "idt": None} | as_dtype(weights, dtype)}


def nets_tree(
    kind: str, ndim: int, part: Net, layers: Sequence[Layer], nets: Iterable[Sequence[Weights]]
) -> Tree:
    """A collection of "embedding" or "fitting" nets, indexed by `ndim` types."""
    head = {"@class": "EmbeddingNetwork", "@version": 2, "bias": True, **net_settings(layers)}
    if kind == "fitting":
        head = {"@class": "FittingNetwork", "@version": 1, "out_dim": 1, "bias_out": True}
        head |= net_settings(layers[:-1])
    head |= {"in_dim": layers[0].n_in, "precision": part.precision}
    each = ([layer_tree(*x, part.precision) for x in zip(layers, net, strict=True)] for net in nets)
    networks = [head | {"layers": stored} for stored in each]
    collection = {"@class": "NetworkCollection", "@version": 1, "network_type": f"{kind}_network"}
    return collection | {"ndim": ndim, "ntypes": part.ntypes, "networks": networks}


def as_dtype(arrays: Any, dtype: str) -> Any:
    return jax.tree.map(lambda array: np.asarray(array, dtype), arrays)
