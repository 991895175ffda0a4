"""Models in the frozen graphs of deepmd-kit's TensorFlow back end, read without TensorFlow.

The weights are found by their names. The graph is then run in NumPy on made-up neighbours, and must
give the model's energies. So no variant of deepmd-kit's nets can pass for what it does not compute.
"""

import functools
import graphlib
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from google.protobuf.message import DecodeError
from scipy.special import expit, softmax
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT, DT_HALF
from tensorboard.util.tensor_util import make_ndarray

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.tree import COMPRESSED, UNKNOWN_WEIGHT, named_array, named_weights
from jaxops.deepmd._models import model as models
from jaxops.deepmd._models.model import Architecture, Model, Operands
from jaxops.deepmd._models.network import ACTIVATIONS, Tree, as_dtype
from jaxops.deepmd._models.pairs import Pairs


def _strided_slice(node: Any, x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    def part(axis: int, begin: int, end: int, step: int) -> Any:
        def has(mask: str) -> bool:
            return bool(node.attr[f"{mask}_mask"].i >> axis & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        ends = None if has("begin") else begin, None if has("end") else end
        return begin if has("shrink_axis") else slice(*ends, step)

    return x[tuple(map(part, range(len(bounds[0])), *bounds))]


def _product(node: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    flags = (node.attr[x].b or node.attr[y].b for x, y in _TRANSPOSES)
    return np.matmul(*(x.mT if flag else x for x, flag in zip((a, b), flags, strict=True)))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, x, axes: function(x, tuple(axes.flat), keepdims=node.attr["keep_dims"].b)


_FLOATS = DT_DOUBLE, DT_FLOAT, DT_HALF
_TRANSPOSES = ("transpose_a", "adj_x"), ("transpose_b", "adj_y")
# These take the node before its inputs. All floats are float64, so that rounding hides no fault.
_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "Const": lambda node: make_ndarray(node.attr["value"].tensor),
    "Cast": lambda node, x: x.astype(float if node.attr["DstT"].type in _FLOATS else int),
    "Pack": lambda node, *parts: np.stack(parts, node.attr["axis"].i),
    "StridedSlice": _strided_slice,
    "Sum": _reduction(np.sum),
    "Mean": _reduction(np.mean),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), _product),
}
_PLAIN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "StopGradient"), np.asarray),
    **dict.fromkeys(("Add", "AddV2", "BiasAdd", "AddN"), lambda *x: functools.reduce(np.add, x)),
    **{"Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide, "Neg": np.negative},
    **{"Pow": np.power, "Square": np.square, "Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5},
    **{"Minimum": np.minimum, "Maximum": np.maximum, "GreaterEqual": np.greater_equal},
    **{"Tanh": np.tanh, "Sigmoid": expit, "Softplus": lambda x: np.logaddexp(x, 0)},
    **{"Relu": lambda x: np.maximum(x, 0), "Relu6": lambda x: np.clip(x, 0, 6)},
    **{"Reshape": np.reshape, "Shape": np.shape, "Tile": np.tile, "Transpose": np.transpose},
    **{"Select": np.where, "SelectV2": np.where, "ZerosLike": np.zeros_like, "Fill": np.full},
    "Gelu": lambda x: x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "GeluCustom": lambda x: _PLAIN["Gelu"](x),
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Softmax": lambda x: softmax(x, axis=-1),
    "ExpandDims": lambda x, axis: np.expand_dims(x, axis.item()),
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], parts[-1]),
    **{"GatherV2": np.take, "Range": np.arange, "MatrixDiagV3": lambda x, *_: np.diag(x)},
    "OneHot": lambda x, depth, on, off: np.where(x[..., None] == np.arange(depth), on, off),
    "Slice": lambda x, at, size: x[tuple(map(slice, at, np.where(size < 0, x.shape, at + size)))],
}
# These make the forces and the virial from the energy, and so need no check of their own.
_OF_GRADIENTS = re.compile(
    r"\w*Grad\w*|Prod(Force|Virial)Se[AR]|Pad|FloorMod|FloorDiv|ShapeN|ConcatOffset|BroadcastTo"
    r"|Prod|LessEqual|Greater|Rank|Size|DynamicStitch|InvertPermutation|UnsortedSegmentSum"
)


class Graph:
    def __init__(self, content: bytes) -> None:
        try:
            self.nodes = {node.name: node for node in GraphDef.FromString(content).node}
        except DecodeError:
            self.nodes = {}
        last_outputs = self.names(r"o_\w*(virial|dipole|polar|dos)")
        if "model_attr/model_type" not in self.nodes or not last_outputs:
            raise InputError("this is not a frozen graph of deepmd-kit, or it is cut short")
        self.unread = {x.input[0] for x in self.nodes.values() if x.name.endswith("/read")}

    def constant(self, name: str) -> Any:
        """None if there is no such node."""
        if (node := self.nodes.get(name)) is None:
            return None
        self.unread.discard(name)
        array = _WITH_ATTRIBUTES["Const"](node)
        return array.item().decode() if array.dtype == object else array

    def names(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self.nodes))

    def refuse_unknown(self, given: set[str]) -> None:
        """Any node but those whose operation is among the `given` must be understood."""
        known = {*_WITH_ATTRIBUTES, *_PLAIN, *given, "Placeholder"}
        for node in self.nodes.values():
            if node.op not in known and not _OF_GRADIENTS.fullmatch(node.op):
                raise InputError(f"the node {node.name}, of the kind {node.op}, is not supported")

    def value(self, name: str, /, **given: Any) -> np.ndarray:
        """A node's value, where some nodes or their outputs, such as "node:1", are `given`."""
        inputs, pending, values = dict[str, list[str]](), [name], dict(given)
        while pending:
            if (own := pending.pop()) not in inputs and own not in given:
                inputs[own] = [x for x in self.nodes[own].input if not x.startswith("^")]
                pending += inputs[own]
        for own in filter(inputs.__contains__, graphlib.TopologicalSorter(inputs).static_order()):
            node, operands = self.nodes[own], [values[x] for x in inputs[own]]
            if not (function := _PLAIN.get(node.op) or _WITH_ATTRIBUTES.get(node.op)):
                raise InputError(f"the energy depends on the node {own}, which is not supported")
            result = np.asarray(function(*[node] * (node.op in _WITH_ATTRIBUTES), *operands))
            values[own] = result.astype(float) if result.dtype.kind == "f" else result
        return values[name]


_ENVIRONMENTS = {"DescrptSeA": "se_e2_a", "ProdEnvMatA": "se_e2_a", "ProdEnvMatAMix": "se_atten"}
_EMBEDDING = r"filter_type_\w+/matrix_{}(_\d+)?"
# The check of the energies covers these, which add a constant or are read as a whole.
_COVERED = re.compile(r".*/t_(bias_atom_e|out_bias|out_std)|type_embed_net/.*")
_TOLERANCE = {"float64": 1e-10, "float32": 1e-7}  # Relative; well above the constants' rounding.
# The keys of a stored input that the weights' names and shapes do not show.
_UNSEEN = "activation_function", "exclude_types", "set_davg_zero", "atom_ener", "rcond", "attn"
_UNSEEN_IN_ATTENTION = "attn_dotr", "type_one_side", "smooth_type_embedding", "smooth_type_embdding"


def read_graph(content: bytes) -> Model:
    graph = Graph(content)
    if (kind := graph.constant("model_attr/model_type")) != "ener":
        raise InputError(f"this is a {kind} model, but only energy models are supported")
    if any(node.op.startswith("TabulateFusion") for node in graph.nodes.values()):
        raise InputError(COMPRESSED)
    graph.refuse_unknown({*_ENVIRONMENTS})
    environment, *others = (node for node in graph.nodes.values() if node.op in _ENVIRONMENTS)
    script = json.loads(graph.constant("train_attr/training_script") or "{}").get("model", {})
    if others or not graph.names(_EMBEDDING.format(1)):
        kind = script.get("descriptor", {}).get("type", "of this graph")
        raise InputError(f"the descriptor {kind} is not supported")
    a = _architecture(graph, environment, script)
    params = named_weights(a, functools.partial(_weight, graph, a))
    read = functools.partial(named_array, graph.constant)
    shape = a.ntypes, sum(a.descriptor.sel), 4
    statistics = {f"d{x}": read(f"descrpt_attr/t_{x}", shape) for x in ("avg", "std")}
    for name, size in filter(all, a.fitting.statistic_sizes().items()):
        statistics[name] = read(f"fitting_attr/t_{name.replace('inv_std', 'istd')}", (size,))
    for name in sorted(x for x in graph.unread if not _COVERED.fullmatch(x)):
        raise InputError(UNKNOWN_WEIGHT.format(name))
    stored, distance = as_dtype(statistics, "float64"), graph.constant("train_attr/min_nbor_dist")
    statistics = a.descriptor.as_in_tensorflow(stored)
    model = Model(a, as_dtype(params, a.dtype), statistics, script, distance and float(distance))
    statistics["bias"] = _checked_bias(graph, environment.name, model, stored["davg"])
    return model


def _architecture(graph: Graph, environment: Any, script: Tree) -> Architecture:
    """From the nodes, as old graphs store no input."""

    def net(section: str, scope: str, layer: str, first: int) -> Tree:
        nodes = map(graph.nodes.__getitem__, graph.names(f"{scope}.*"))
        kinds = (node.op.lower().removesuffix("custom") for node in nodes)
        keys: Tree = {"activation_function": next(filter(ACTIVATIONS.__contains__, kinds), "none")}
        keys |= {name: x for name, x in script.get(section, {}).items() if name in _UNSEEN}
        found = (graph.names(layer.format(i)) for i in itertools.count(first))
        matrices = [graph.constant(names[0]) for names in itertools.takewhile(bool, found)]
        keys |= {"neuron": [x.shape[1] for x in matrices], "precision": matrices[0].dtype.name}
        return keys | {"resnet_dt": bool(graph.names(f"{scope}.*/idt[^/]*"))}

    d = net("descriptor", "filter_type_", _EMBEDDING, 1)
    fitting = net("fitting_net", r"layer_\d", r"layer_{}(_type_0)?/matrix", 0)
    ntypes, attributes = int(graph.constant("descrpt_attr/ntypes")), environment.attr
    d |= {"type": _ENVIRONMENTS[environment.op], "sel": [*attributes["sel_a"].list.i]}
    d |= {"rcut": attributes["rcut_r"].f, "rcut_smth": attributes["rcut_r_smth"].f}
    inputs = len(graph.constant(graph.names("layer_0(_type_0)?/matrix")[0]))
    for name in ("fparam", "aparam"):
        fitting[f"numb_{name}"] = int(graph.constant(f"fitting_attr/d{name}") or 0)
        inputs -= fitting[f"numb_{name}"]
    if d["type"] == "se_atten":
        d |= _attention_keys(graph, script.get("descriptor", {}))
    elif not d.setdefault("type_one_side", bool(graph.names("filter_type_all/.*"))):
        first, pairs = "filter_type_{}/matrix_1_{}".format, np.ndindex(ntypes, ntypes)
        d["exclude_types"] = [x for x in pairs if first(*x) not in graph.nodes]  # They lack nets.
    d |= {"ntypes": ntypes, "axis_neuron": (inputs - d.get("tebd_dim", 0)) // d["neuron"][-1]}
    section = {"descriptor": d, "fitting_net": fitting | {"tensorflow_shortcuts": True}}
    section["type_map"] = graph.constant("model_attr/tmap").split()[:ntypes]
    return Architecture.read(section | {x: script.get(x) for x in ("spin", "modifier")}, True)


def _attention_keys(graph: Graph, stored: Tree) -> Tree:
    keys = {name: x for name, x in stored.items() if name in _UNSEEN_IN_ATTENTION}
    keys |= {"tensorflow_rules": True, "masks_itself": stored.get("attn_mask", False)}
    keys |= {"ln_eps": stored.get("ln_eps") or 1e-3, "tebd_dim": graph.value("t_typeebd").shape[1]}
    keys["attn_layer"] = len(graph.names(r"attention_layer_\d+/c_query/matrix"))
    keys["set_davg_zero"] = not graph.constant("descrpt_attr/t_avg").any()
    if "filter_type_all/matrix_1_two_side_ebd" in graph.nodes:
        keys |= {"tebd_input_mode": "strip", "type_one_side": False}
    return keys | {"smooth_type_embedding": True} if stored.get("type") == "se_atten_v2" else keys


def _weight(graph: Graph, a: Architecture, path: tuple[Any, ...], shape: Any) -> np.ndarray:
    d, read = a.descriptor, functools.partial(named_array, graph.constant)
    match path:
        case "type_embedding", _:  # Its net may have several layers, so this takes their result.
            return graph.value("t_typeebd")[: a.ntypes]
        case "attention", layer, "in", kind:
            names = (f"attention_layer_{layer}/c_{x}/{kind}" for x in ("query", "key", "value"))
            return np.concatenate([read(x, (*shape[:-1], shape[-1] // 3)) for x in names], axis=-1)
        case "attention", layer, part, kind:
            own = {"matrix": "gamma", "bias": "beta"}[kind] if part == "norm" else kind
            [name] = graph.names(rf"attention_layer_{layer}/(c_out|layer_norm\w*)/{own}")
        case "fitting", net, layer, kind:
            scope = f"layer_{layer}" if layer < len(a.fitting.neuron) else "final_layer"
            name = f"{scope}{f'_type_{net}' * (not d.mixes_types)}/{kind}"
        case "strip", layer, kind:
            name = f"filter_type_all/{kind}_{layer + 1}_two_side_ebd"
        case "embedding", net, layer, kind:
            neighbor, centre = (net, "all") if d.type_one_side else divmod(net, a.ntypes)
            if d.mixes_types:
                return read(f"filter_type_all/{kind}_{layer + 1}", shape)
            if f"filter_type_{centre}/matrix_1_{neighbor}" not in graph.nodes:  # An excluded pair.
                return np.zeros(shape)
            name = f"filter_type_{centre}/{kind}_{layer + 1}_{neighbor}"
    return read(name, shape)


def _checked_bias(graph: Graph, environment: str, model: Model, davg: np.ndarray) -> np.ndarray:
    """By how much the graph's energy exceeds the model's, which must depend on the type alone."""
    precision, model = model.architecture.dtype, model.in_float64()
    a, d, random = model.architecture, model.architecture.descriptor, np.random.default_rng(0)
    centres = np.arange(a.ntypes, dtype=np.int32).repeat(3)
    # Each block of slots gets a few neighbours, out to just within the cutoff, or else only two.
    place, most = np.concatenate([*map(range, d.sel)]), np.minimum(d.sel, 8).repeat(d.sel)
    filled = place < np.minimum(most, np.tile([8, 8, 2], a.ntypes)[:, None])
    r = d.rcut * (0.15 + 0.8499 * ((place + 1) / most) ** random.uniform(1, 2, filled.shape))
    xyz = random.normal(size=(3, *r.shape))
    xyz *= r / np.linalg.norm(xyz, axis=0)
    blocks = np.repeat(range(len(d.sel)), d.sel)
    types = np.int32(random.integers(0, a.ntypes, r.shape) if d.mixes_types else blocks)
    shared = a.fitting.numb_fparam
    parameters = random.normal(size=(len(r), shared + a.fitting.numb_aparam))
    parameters[:, :shared] = parameters[0, :shared]

    @jax.jit
    def evaluate(operands: Operands, xyz: jax.Array, types: jax.Array) -> tuple[jax.Array, Any]:
        used = filled.any(axis=0)
        own = xyz[:, :, None, used], types[:, None, used], jax.numpy.asarray(centres)
        pairs = Pairs(*own, jax.numpy.asarray(parameters[:, None]), may_overflow=False)
        pairs, isolated = models.listed_pairs(a, pairs), models.isolated_outputs(a, operands)
        return models.atom_energies(a, operands, pairs, isolated), d.columns(xyz, types >= 0)

    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        ours, columns = jax.device_get(evaluate(model.operands(), xyz, np.where(filled, types, -1)))
    centred = np.stack(columns, -1) - davg[centres]
    given = {environment: centred / model.statistics["dstd"][centres]}
    given |= {f"{environment}:4": np.where(filled, types, a.ntypes), f"{environment}:5": filled}
    given |= {"t_type": centres, "t_natoms": np.array([len(r)] * 2 + [3] * a.ntypes)}
    given |= {"t_coord": np.zeros(3 * len(r)), "t_box": np.zeros(9)}
    for name, x in (("fparam", parameters[0, :shared]), ("aparam", parameters[:, shared:])):
        mean, factor = (model.statistics.get(f"{name}_{part}", 1) for part in ("avg", "inv_std"))
        given[f"t_{name}"] = (mean + x / factor).ravel()
    theirs = graph.value("o_atom_energy", **given).reshape(a.ntypes, 3)
    misfit = np.ptp(excess := theirs - ours.reshape(a.ntypes, 3), axis=1).max()
    if not misfit <= _TOLERANCE[precision] * max(1, abs(theirs).max(), abs(ours).max()):
        raise InputError(
            f"the node o_atom_energy differs by {misfit:.1e} eV from {d.names[0]} with the graph's "
            "weights, so the graph has a variant of that model which is not supported"
        )
    return excess.mean(axis=1)
