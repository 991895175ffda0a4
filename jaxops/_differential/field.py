"""The ``u`` of an equation: f's result, which can be differentiated and then used as an array.

A `Field` is a tracer that belongs to no running trace. JAX takes it for a constant of whatever
uses it, so the equation's jaxpr lists among its constants the derivatives that it needs.
"""

import reprlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._differential.algebra import Polynomial, laplacian_in
from jaxops._differential.variables import FOR_BATCHES, Variable, Variables, children, flat
from jaxops._operands import check_array
from jaxops._static import is_integer

# Past these, tracing takes minutes, or x's own channels take gigabytes.
HIGHEST_ORDER = 32
_MOST_TERMS = 16_384
# Few functions of one point have so long a first axis both in x and in their result.
_SMALLEST_BATCH = 64

_ONE = Polynomial({(): Fraction(1)})


class Derivative(NamedTuple):
    """Polynomials in the partial derivatives, applied to a part of one leaf of f's result."""

    leaf: int
    polynomials: np.ndarray
    indices: tuple[Any, ...] = ()
    """They pick the part, one after another."""
    contracted: int = 0
    """So many of the part's last axes are summed with the polynomials' first."""

    def finish(self, tensor: jax.Array) -> jax.Array:
        """From every polynomial of the whole leaf, with the polynomials' axes last."""
        for index in self.indices:
            tensor = tensor[index]
        for left in range(self.contracted, 0, -1):
            first = tensor.ndim - (self.polynomials.ndim - self.contracted + left)
            tensor = jnp.trace(tensor, axis1=first - left, axis2=first)
        return tensor


class Directions(NamedTuple):
    """The columns of an ``along``. They are variables, numbered after the elements of x."""

    columns: range
    elements: np.ndarray  # Of x, one for each row.
    matrix: Any  # (..., rows, columns)
    later: set[int]  # The leaves of x in which the result is differentiated again.


class Recorder(jax.core.Trace):
    """What the fields of one call of an equation share."""

    def __init__(self, variables: Variables, avals: Any, shapes: Any, batch_ranks: range) -> None:
        """A leaf of x looks like a batch only if its rank is among `batch_ranks`."""
        super().__init__()
        self.variables, self.avals, self._batch_ranks = variables, avals, batch_ranks
        self.directions: list[Directions] = []
        paths, self._tree = jax.tree.flatten_with_path(shapes)
        self.outputs = [f"u{jax.tree_util.keystr(path)}" for path, _ in paths]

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
        for batch in [(), *batches][: 2 if len(batches) == 1 else 1]:
            if shape and shape[:-1] in (batch + numbers.shape, (*batch, numbers.size)):
                first = self.directions[-1].columns.stop if self.directions else self.variables.size
                matrix = jnp.copy(matrix).reshape(*batch, numbers.size, shape[-1])  # A tracer.
                columns = range(first, first + shape[-1])
                self.directions.append(Directions(columns, numbers.ravel(), matrix, set()))
                return self.directions[-1]
        raise ValueError(
            f"{name}: along must have the variables' shape {numbers.shape} and then an axis of "
            f"directions{', after any batch axes of x' * bool(batch_ndim)}, got shape {shape}"
        )

    def refuse_a_batch(self, leaf: int, numbers: Any) -> None:
        elements, length = flat(numbers), self.avals[leaf].shape[:1]
        for x in map(self.variables.leaves.__getitem__, self.variables.leaves_of(elements)):
            is_like = x.ndim in self._batch_ranks and x.shape[:1] == length
            if is_like and _SMALLEST_BATCH <= len(x) <= len(elements):
                raise ValueError(
                    f"{self.variables.name}: x of shape {x.shape} and a result of shape "
                    f"{self.avals[leaf].shape} look like a batch of {len(x)} points, and the work "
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
        self.derivative, self.variables, self._along = derivative, recorder.variables, along

    @property
    def value(self) -> "Field":
        return self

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
        self._trace.refuse_a_batch(self.derivative.leaf, numbers)
        return self.applied(laplacian_in(numbers.tolist()), numbers)

    def div(self, *variables: Variable) -> "Field":
        numbers = self.variables.array(variables)
        # A scalar variable is a space of one dimension.
        if not numbers.ndim and self.ndim > self.variables.batch_ndim:
            numbers = numbers[None]
        if self.shape[self.ndim - numbers.ndim :] != numbers.shape:
            raise self._misfit("div", f"end in the variables' shape, {numbers.shape}")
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
        if len(numbers) == 2 and self.ndim <= self.variables.batch_ndim:
            return self.applied(np.array([slopes[1], slopes[0] * minus]), numbers)
        if self.shape[-1:] != numbers.shape:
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
        terms = sum(map(len, old.polynomials.flat)) * sum(map(len, new.flat))
        if terms > _MOST_TERMS:
            raise ValueError(
                f"{variables.name}: an operator may have at most {_MOST_TERMS:,} terms, but this "
                f"one in {np.size(numbers):,} elements of x has {terms:,}; {FOR_BATCHES}, and for "
                "many dimensions a Laplacian `along` random directions"
            )
        # Axes that an earlier operator made are summed in the polynomials, as in div of grad.
        own = min(contracted, old.polynomials.ndim - old.contracted)
        axes = range(-own, 0), range(contracted - own, contracted)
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

        if name in ("d", "grad", "hessian", "laplacian", "div", "curl"):
            return on_each
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self._tree, name):
            raise AttributeError(self._lacks(name))
        child = getattr(self._tree, name)
        is_output = name in dict(children(self._tree))
        return _wrapped(child, self._name, f"{self._path}.{name}") if is_output else child

    def __len__(self) -> int:
        return len(self._tree)

    def __iter__(self) -> Iterator[Any]:
        is_sequence = isinstance(self._tree, Sequence)
        return map(self.__getitem__, range(len(self))) if is_sequence else iter(self._tree)

    def _lacks(self, key: Any) -> str:
        known = ", ".join(repr(name) for name, _ in children(self._tree))
        return f"{self._name}: {self._path} has no output {reprlib.repr(key)}; it has {known}"


def _wrapped(tree: Any, name: str, path: str) -> Any:
    return tree if isinstance(tree, Field | Fields) else Fields(tree, name, path)


def _objects(polynomials: Any) -> np.ndarray:
    return np.asarray(polynomials, object)


def _gradient(numbers: np.ndarray) -> np.ndarray:
    slopes = [Polynomial({(number,): Fraction(1)}) for number in numbers.ravel().tolist()]
    return _objects(slopes).reshape(numbers.shape)


def _is_basic(part: Any) -> bool:
    if isinstance(part, slice):
        return all(end is None or is_integer(end) for end in (part.start, part.stop, part.step))
    return part is None or part is ... or (is_integer(part) and not isinstance(part, jax.Array))
