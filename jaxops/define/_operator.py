"""The callable that stands in front of a primitive."""

import abc
import inspect
import reprlib
import sys
import traceback
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar, cast, overload

import jax
from jax.extend.core import Primitive

from jaxops._lod import Like, Tensor
from jaxops.define._platforms import ByPlatform
from jaxops.define._primitive import Function, Rules
from jaxops.define._registry import listeners
from jaxops.define._signature import Signature

_Function = TypeVar("_Function", bound=Callable[..., Any])

if TYPE_CHECKING:  # Defaults need Python 3.13, but type checkers bring typing_extensions along.
    import typing_extensions

    Outputs = typing_extensions.TypeVar("Outputs", Literal[1], int, default=Literal[1])
else:
    Outputs = TypeVar("Outputs")

Params = tuple[tuple[str, Any], ...]

# Newer JAX reads True as "inline while lowering", which would leave jaxprs full of nested jits.
_INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def composite(function: _Function) -> _Function:
    """Make a function of several operators and ``jax.numpy`` calls behave as one operator.

    It is compiled as a whole when called eagerly, and leaves no trace of itself in a jaxpr.
    Keyword-only parameters are static.

    >>> @composite
    ... def shifted_square(x, *, shift):
    ...     return (x + shift) * (x + shift)
    >>> float(jax.grad(shifted_square)(1.0, shift=2))
    6.0
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return cast(_Function, jax.jit(function, static_argnames=static, inline=_INLINE_WHILE_TRACING))


class Operator(abc.ABC, Generic[Outputs]):
    """What the declaring functions return: call it with operands, then keyword parameters.

    Like a function, it has its formula's docstring, and is copied and pickled by reference. For
    pickle to find it, assign it to a module-level variable of the same name. cloudpickle also
    takes one that is declared in a notebook, a script or a function.

    To a type checker, a call gives a ``LoDTensor`` if its first operand is one, and otherwise a
    ``jax.Array``. An operator with several outputs is an ``Operator[int]``, and gives a tuple.

    Attributes:
        name: The name in error messages and in jaxprs. There it follows ``jaxops_`` if one of
            JAX's primitives has it too, so that no tool takes the two for the same.
        kind: ``"elementwise"``, ``"random"`` or ``"structured"``.
        primitive: The ``jax.extend.core.Primitive`` that a call binds.
    """

    name: str
    kind: ClassVar[str]
    primitive: Primitive
    _transposes: Rules = ()
    _declaration: Function

    def __new__(cls, *arguments: Any) -> Self:
        self = super().__new__(cls)
        self._declaration = lambda: arguments
        return self

    def __init__(self, name: str, formulas: ByPlatform) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"define: name must be an identifier, got {name!r}")
        self._formulas = formulas
        formula = self._formulas["default"]
        self._signature = Signature(name, "formula", formula)
        self.name = self.__name__ = name
        self.__doc__, self.__signature__ = formula.__doc__, inspect.signature(formula)
        self.__module__ = _declaring_module()
        self._token = uuid.uuid4().hex
        if not self._signature.operands:
            raise TypeError(
                f"{name}: formula must name each operand as a positional parameter, "
                f"got the signature {self.__signature__}"
            )

        def staged(*operands: Any, params: Params = ()) -> Any:
            return self._bind(*operands, **self._signature.with_defaults(dict(params)))

        staged.__name__ = staged.__qualname__ = name
        self._staged = composite(staged)

    @overload
    def __call__(
        self: "Operator[Literal[1]]", x: Like[Tensor], /, *operands: Any, **params: Any
    ) -> Tensor: ...
    @overload
    def __call__(
        self: "Operator[int]", x: Like[Tensor], /, *operands: Any, **params: Any
    ) -> tuple[Tensor, ...]: ...
    @overload
    def __call__(self, /, **operands_and_params: Any) -> Any: ...
    @abc.abstractmethod
    def __call__(self, /, *operands: Any, **params: Any) -> Any: ...

    @abc.abstractmethod
    def _bind(self, *operands: Any, **params: Any) -> Any:
        """Bring traced operands to the types that the primitive needs, and bind it."""

    def __repr__(self) -> str:
        return f"<{self.kind} operator {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        module = self.__module__
        if module != "__main__" and getattr(sys.modules.get(module), self.name, None) is self:
            return self.name
        # The state is a function, which pickle stores by name and cloudpickle by value. Unlike
        # arguments, a state may refer back to the operator, as its rules do.
        self._declaration.__module__ = module
        self._declaration.__qualname__ = f"{self.name}._declaration"
        _pickled[self._token] = self
        return _unpickled, (type(self), self._token), self._declaration

    def __setstate__(self, declaration: Function) -> None:
        if not hasattr(self, "primitive"):
            token, self._declaration = self._token, lambda: declaration()
            type(self).__init__(self, *declaration())
            self._token = token

    def _lowerings(self, lower: Callable[[Function], Function]) -> dict[str, Function]:
        return {platform: lower(formula) for platform, formula in self._formulas.items()}

    def _run(self, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        for listener in listeners:
            listener(self.primitive)
        if not params:
            return self._staged(*operands)
        for argument, value in params.items():
            try:
                hash(value)
            except TypeError:
                raise TypeError(
                    f"{self.name}: {argument} must be a static value such as a number or a tuple, "
                    f"got {reprlib.repr(value)}"
                ) from None
        return self._staged(*operands, params=tuple(params.items()))

    def _check_results(self, results: Sequence[Any], expected: Sequence[Any], reason: str) -> None:
        """JAX would report a formula that contradicts abstract evaluation as invalid MLIR."""
        got, wanted = (
            ", ".join(f"{x.dtype}{list(x.shape)}" for x in xs) for xs in (results, expected)
        )
        if got != wanted:
            raise TypeError(f"{self.name}: formula must return {wanted}, {reason}, got {got}")


# Loading an operator again gives the same one, so that nothing is compiled again.
_pickled: weakref.WeakValueDictionary[str, Operator[Any]] = weakref.WeakValueDictionary()


def _unpickled(cls: type[Operator], token: str) -> Operator:
    blank = object.__new__(cls)
    blank._token = token
    return _pickled.setdefault(token, blank)


def _declaring_module() -> str:
    """Where pickle is to look for an operator's name. Its formula may come from elsewhere."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next(name for name in modules if not name.startswith(f"{__package__}."))
