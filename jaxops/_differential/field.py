"""The ``u`` of an equation: f's result, which can be differentiated and then used as an array.

A `Field` is a tracer that belongs to no running trace. JAX takes it for a constant of whatever
uses it, so the equation's jaxpr lists among its constants the derivatives that it needs.
"""

import math
import reprlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._differential.algebra import Polynomial, laplacian_in
from jaxops._differential.point_axes import point_ranks
from jaxops._differential.variables import FOR_BATCHES, Variable, Variables, children, flat
from jaxops._grad_trace import is_stopping
from jaxops._operands import check_array
from jaxops._static import is_integer

# Past these, tracing takes minutes, or x's own channels take gigabytes.
HIGHEST_ORDER = 32
_MOST_TERMS = 16_384
# Few functions of one point have so long a first axis both in x and in their result.
_SMALLEST_BATCH = 64

METHODS = "d", "grad", "hessian", "laplacian", "div", "curl"
_ONE = Polynomial({(): Fraction(1)})


class Derivative(NamedTuple):
    """Polynomials in the partial derivatives, applied to a part of one leaf of f's result."""

    leaf: int
    polynomials: np.ndarray
    indices: tuple[Any, ...] = ()
    """They pick the part, one after another."""
    contracted: int = 0
    """So many of the part's last axes are summed with the polynomials' first."""
    is_stopped: bool = False
    """It was taken under ``no_grad``."""

    def finish(self, tensor: jax.Array) -> jax.Array:
        """From every polynomial of the whole leaf, with the polynomials' axes last."""
        for index in self.indices:
            tensor = tensor[index]
        for left in range(self.contracted, 0, -1):
            first = tensor.ndim - (self.polynomials.ndim - self.contracted + left)
            tensor = jnp.trace(tensor, axis1=first - left, axis2=first)
        return lax.stop_gradient(tensor) if self.is_stopped else tensor


class Directions(NamedTuple):
    """The columns of an ``along``. They are variables, numbered after the elements of x."""

    columns: range
    elements: np.ndarray  # Of x, one for each row.
    later: set[int]  # The leaves of x in which the result is differentiated again.
    matrix: Any = None  # (..., rows, columns), once it is computed.


class Recorder(jax.core.Trace):
    """What the fields of one call of an equation share."""

    def __init__(self, variables: Variables, f: Any, shapes: Any, refuses_batches: bool) -> None:
        """`shapes` is the pytree of the first results of `f`, a closed jaxpr."""
        super().__init__()
        self.variables, self.avals, self._refuses_batches = variables, f.out_avals, refuses_batches
        self.directions: list[Directions] = []
        self._matrices: list[tuple[Any, tuple[int, ...]]] = []
        paths, self._tree = jax.tree.flatten_with_path(shapes)
        self.outputs = [f"u{jax.tree_util.keystr(path)}" for path, _ in paths]
        self.point_ranks = point_ranks(f, len(paths), variables)

    def result(self) -> Any:
        leaves = [Field(self, Derivative(i, _objects(_ONE))) for i in range(len(self.outputs))]
        return _wrapped(jax.tree.unflatten(self._tree, leaves), self.variables.name, "u")

    def along(self, variables: Sequence[Variable], matrix: Any) -> Directions:
        name, batch_ndim = self.variables.name, self.variables.batch_ndim
        numbers, matrix = self.variables.array(variables), check_array(name, "along", matrix)
        if jnp.iscomplexobj(matrix):
            raise TypeError(f"{name}: along must be real, got dtype {jnp.result_type(matrix)}")
        shape, leaves = jnp.shape(matrix), self.variables.leaves_of(numbers)
        batches = {self.variables.leaves[i].shape[:batch_ndim] for i in leaves}
        if batch_ndim == len(shape) == 1 and shape in batches - {(1,)}:
            raise ValueError(
                f"{name}: along has the batch's shape {shape}, but its last axis counts "
                "directions; for one direction at each point, pass along[..., None]"
            )
        for batch in [(), *batches][: 2 if len(batches) == 1 else 1]:
            if shape and shape[:-1] in (batch + numbers.shape, (*batch, numbers.size)):
                first = self.directions[-1].columns.stop if self.directions else self.variables.size
                self._matrices.append((matrix, (*batch, numbers.size, shape[-1])))
                columns = range(first, first + shape[-1])
                self.directions.append(Directions(columns, numbers.ravel(), set()))
                return self.directions[-1]
        raise ValueError(
            f"{name}: along must have the variables' shape {numbers.shape} and then an axis of "
            f"directions{', after any batch axes of x' * bool(batch_ndim)}, got shape {shape}"
        )

    def take_matrices(self) -> list[jax.Array]:
        """Those of the directions, as tracers of the equation's trace."""
        matrices, self._matrices = self._matrices, []
        try:
            return [jnp.copy(matrix).reshape(shape) for matrix, shape in matrices]
        except jax.errors.UnexpectedTracerError:
            raise ValueError(
                f"{self.variables.name}: along must be computed by the equation itself, and not "
                "within a vmap, jit, branch or loop of it; map the whole operator instead"
            ) from None

    def refuse_a_batch(self, leaf: int, numbers: Any, allows_vectors: bool = True) -> None:
        """If it `allows_vectors`, f may be a vector field in many dimensions."""
        elements, shape, leaves = flat(numbers), self.avals[leaf].shape, self.variables.leaves
        if not self._refuses_batches or (allows_vectors and [x.ndim for x in leaves] == [1]):
            return
        for x in map(leaves.__getitem__, self.variables.leaves_of(elements)):
            # A last axis of several holds coordinates.
            shared = (x.shape[:k] for k in range(max(x.ndim, 2)) if x.shape[:k] == shape[:k])
            if _SMALLEST_BATCH <= (count := max(map(math.prod, shared))) <= len(elements):
                raise ValueError(
                    f"{self.variables.name}: x of shape {x.shape} and a result of shape "
                    f"{shape} look like a batch of {count} points, and the work "
                    f"would grow with its square; {FOR_BATCHES}, and for a single point "
                    "differential(..., batch_ndim=0)"
                )


class Field(jax.core.Tracer):
    """An array that is a derivative of f's result, or that result itself."""

    _trace: Recorder

    def __init__(
        self, recorder: Recorder, derivative: Derivative, along: tuple[Directions, ...] = ()
    ) -> None:
        def like(y: jax.Array) -> jax.Array:
            shape = y.shape + derivative.polynomials.shape
            return derivative.finish(lax.broadcast_in_dim(y, shape, range(y.ndim)))

        aval = recorder.avals[derivative.leaf]
        if derivative.indices or derivative.polynomials.ndim:
            (aval,) = jax.make_jaxpr(like)(aval).out_avals
        super().__init__(recorder, aval)
        self.derivative = derivative._replace(is_stopped=True) if is_stopping() else derivative
        self.variables, self._along = recorder.variables, along

    @property
    def value(self) -> "Field":
        return Field(self._trace, self.derivative, self._along) if is_stopping() else self

    @property
    def _component_rank(self) -> int:
        return max(0, self.ndim - self._trace.point_ranks[self.derivative.leaf])

    def d(self, *variables: Variable) -> "Field":
        monomial = sorted(map(self.variables.element, variables or [()]))
        return self.applied(Polynomial({tuple(monomial): Fraction(1)}), monomial)

    def grad(self, *variables: Variable) -> Any:
        def along(numbers: np.ndarray) -> Field:
            return self.applied(_gradient(numbers), numbers)

        numbers = self.variables.named(variables)
        self._trace.refuse_a_batch(self.derivative.leaf, numbers)
        return _wrapped(jax.tree.map(along, numbers), self.variables.name, "the gradient")

    def hessian(self, *variables: Variable) -> Any:
        return self.grad(*variables).grad(*variables)

    def laplacian(self, *variables: Variable, along: Any = None) -> "Field":
        if along is not None:
            own = self._trace.along(variables, along)
            result = self.applied(laplacian_in(own.columns), own.elements)
            return Field(self._trace, result.derivative, (*self._along, own))
        named = self.variables.named
        numbers = flat([named([variable]) for variable in variables] or named(()))
        self._trace.refuse_a_batch(self.derivative.leaf, numbers, allows_vectors=False)
        return self.applied(laplacian_in(numbers.tolist()), numbers)

    def div(self, *variables: Variable) -> "Field":
        numbers = self.variables.array(variables)
        # A scalar variable is a space of one dimension.
        if not numbers.ndim and self._component_rank:
            numbers = numbers[None]
        ending = self.shape[self.ndim - min(numbers.ndim, self._component_rank) :]
        if ending != numbers.shape:
            raise self._misfit("div", f"end in components of the variables' shape {numbers.shape}")
        self._trace.refuse_a_batch(self.derivative.leaf, numbers)
        return self.applied(_gradient(numbers), numbers, contracted=numbers.ndim)

    def curl(self, *variables: Variable) -> "Field":
        numbers = self.variables.array(variables).ravel()
        if len(numbers) not in (2, 3):
            raise ValueError(
                f"{self.variables.name}: curl needs two or three variables, got "
                f"{len(numbers)}; x has {self.variables.listed()}"
            )
        slopes, minus = _gradient(numbers), Fraction(-1)
        if len(numbers) == 2 and not self._component_rank:
            return self.applied(np.array([slopes[1], slopes[0] * minus]), numbers)
        if self.shape[-1:] != numbers.shape or not self._component_rank:
            raise self._misfit("curl", f"end in an axis of {len(numbers)}, like the variables")
        if len(numbers) == 2:
            return self.applied(np.array([slopes[1] * minus, slopes[0]]), numbers, contracted=1)
        (x, y, z), zero = slopes, Polynomial()
        rows = [[zero, z, y * minus], [z * minus, zero, x], [y, x * minus, zero]]
        return self.applied(np.array(rows), numbers, contracted=1)

    def applied(self, polynomials: Any, numbers: Any, contracted: int = 0) -> "Field":
        """The polynomials, in these elements of x, of this field.

        Their axes go last, but the first `contracted` are summed with the field's last.
        """
        old, new, variables = self.derivative, _objects(polynomials), self.variables
        # Axes that an earlier operator made are summed in the polynomials, as in div of grad.
        own = min(contracted, old.polynomials.ndim - old.contracted)
        axes = (
            range(old.polynomials.ndim - own, old.polynomials.ndim),
            range(contracted - own, contracted),
        )
        terms = (_terms(old.polynomials, axes[0]) * _terms(new, axes[1])).sum()
        if terms > _MOST_TERMS:
            raise ValueError(
                f"{variables.name}: an operator may have at most {_MOST_TERMS:,} terms, but this "
                f"one in {np.size(numbers):,} elements of x has {terms:,}; {FOR_BATCHES}, and for "
                "many dimensions a Laplacian `along` random directions"
            )
        product = _objects(np.tensordot(old.polynomials, new, axes))
        kept, others = old.polynomials.ndim - own, contracted - own
        product = np.moveaxis(product, range(kept, kept + others), range(others))
        if (order := max((p.degree for p in product.flat), default=0)) > HIGHEST_ORDER:
            raise ValueError(
                f"{variables.name}: the order may be at most {HIGHEST_ORDER}, got {order}"
            )
        for directions in self._along:
            directions.later.update(variables.leaves_of(numbers))
        derivative = old._replace(polynomials=product, contracted=old.contracted + others)
        return Field(self._trace, derivative, self._along)

    def __getitem__(self, index: Any) -> Any:
        parts, old = list(index) if isinstance(index, tuple) else [index], self.derivative
        if any(isinstance(part, str) for part in parts):
            raise self._misfit(f"[{index!r}]", "belong to a dict, and not to one array", KeyError)
        if not all(map(_is_basic, parts)):
            return jnp.copy(self)[index]
        try:
            np.broadcast_to(0, self.shape)[tuple(parts)]
        except IndexError:
            raise self._misfit(f"[{index!r}]", "have that element", IndexError) from None
        place = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        used = sum(part is not None and part is not ... for part in parts)
        parts[place : place + 1] = [slice(None)] * (self.ndim - used)
        # The first parts index the leaf, and the others the axes of the polynomials.
        front = self.ndim - (old.polynomials.ndim - old.contracted)
        split = ([i for i, part in enumerate(parts) if part is not None] + [len(parts)])[front]
        first, rest = tuple(parts[:split]), (*[slice(None)] * old.contracted, *parts[split:], ...)
        indices = old.indices + (first,) * any(part != slice(None) for part in first)
        derivative = old._replace(indices=indices, polynomials=old.polynomials[rest])
        return Field(self._trace, derivative, self._along)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _misfit(self, use: str, need: str, error: type[Exception] = ValueError) -> Exception:
        output = self._trace.outputs[self.derivative.leaf]
        subject = output if self.aval == self._trace.avals[self.derivative.leaf] else "its operand"
        return error(
            f"{self.variables.name}: for {use} of {output}, {subject} must {need}, but has "
            f"shape {self.shape}"
        )


@jax.tree_util.register_pytree_node_class
class Fields:
    """A pytree of fields, with their methods. JAX sees only the pytree."""

    def __init__(self, tree: Any, name: str, path: str) -> None:
        self._tree, self._name, self._path = tree, name, path

    def tree_flatten(self) -> tuple[Any, None]:
        return (self._tree,), None

    @classmethod
    def tree_unflatten(cls, _: None, contents: Any) -> Any:
        return contents[0]

    @property
    def value(self) -> Any:
        return jax.tree.map(lambda field: field, self._tree)

    def __getitem__(self, key: Any) -> Any:
        try:
            child = self._tree[key]
        except (KeyError, IndexError, TypeError) as error:
            raise type(error)(self._lacks(key)) from None
        return _wrapped(child, self._name, f"{self._path}[{key!r}]")

    def __getattr__(self, name: str) -> Any:
        def on_each(*variables: Variable, **options: Any) -> Fields:
            tree = jax.tree.map(lambda x: getattr(x, name)(*variables, **options), self._tree)
            return Fields(tree, self._name, self._path)

        if name == "curl" and len(jax.tree.leaves(self._tree)) > 1:
            raise TypeError(
                f"{self._name}: curl takes one array, but {self._path} has {self._outputs()}; "
                "pick one, or stack the components along a last axis in f"
            )
        if name in METHODS:
            return on_each
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self._tree, name):
            raise AttributeError(f"{self._lacks(name)}, as in {self._path}[key]")
        child = getattr(self._tree, name)
        is_output = name in dict(children(self._tree))
        return _wrapped(child, self._name, f"{self._path}.{name}") if is_output else child

    def __len__(self) -> int:
        return len(self._tree)

    def __iter__(self) -> Iterator[Any]:
        is_sequence = isinstance(self._tree, Sequence)
        return map(self.__getitem__, range(len(self))) if is_sequence else iter(self._tree)

    def _lacks(self, key: Any) -> str:
        lacking = f"{self._path} has no output {reprlib.repr(key)}"
        return f"{self._name}: {lacking}; it has {self._outputs()}"

    def _outputs(self) -> str:
        return ", ".join(repr(name) for name, _ in children(self._tree))


def _wrapped(tree: Any, name: str, path: str) -> Any:
    return tree if isinstance(tree, Field | Fields) else Fields(tree, name, path)


def _objects(polynomials: Any) -> np.ndarray:
    return np.asarray(polynomials, object)


def _terms(polynomials: np.ndarray, axes: range) -> np.ndarray:
    """How many they have in all, for each index along these axes."""
    counts = np.reshape([len(p) for p in polynomials.flat], polynomials.shape).astype(np.int64)
    return counts.sum(tuple(k for k in range(polynomials.ndim) if k not in axes))


def _gradient(numbers: np.ndarray) -> np.ndarray:
    slopes = [Polynomial({(number,): Fraction(1)}) for number in numbers.ravel().tolist()]
    return _objects(slopes).reshape(numbers.shape)


def _is_basic(part: Any) -> bool:
    if isinstance(part, slice):
        return all(end is None or is_integer(end) for end in (part.start, part.stop, part.step))
    return part is None or part is ... or (is_integer(part) and not isinstance(part, jax.Array))
