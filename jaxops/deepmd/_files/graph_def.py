"""A frozen TensorFlow graph without TensorFlow: its constants, and its nodes' values in NumPy."""

import functools
import graphlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from scipy.special import expit, softmax
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT, DT_HALF
from tensorboard.util.tensor_util import make_ndarray

from jaxops.deepmd._errors import InputError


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
