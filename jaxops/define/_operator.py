"""The callable that stands in front of a primitive."""

import abc
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar, cast

import jax
from jax.extend.core import Primitive

from jaxops._grad_mode import detach, is_grad_enabled
from jaxops.define._primitive import Function, Rules

_Function = TypeVar("_Function", bound=Callable[..., Any])

Params = tuple[tuple[str, Any], ...]
JvpRule = Function | Literal["linear"] | None
JvpRules = JvpRule | Sequence[JvpRule]

# Newer JAX reads True as "inline while lowering", which would leave jaxprs full of nested jits.
_INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def composite(function: _Function) -> _Function:
    """Make a function of several operators and ``jax.numpy`` calls behave as one operator.

    It is compiled as a whole when called eagerly, leaves no trace of itself in a jaxpr, and has no
    gradient while the grad mode is off. Keyword-only parameters are static.

    >>> @composite
    ... def shifted_square(x, *, shift):
    ...     return (x + shift) * (x + shift)
    >>> float(jax.grad(shifted_square)(1.0, shift=2))
    6.0
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    def gated(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result if is_grad_enabled() else detach(result)

    return cast(_Function, jax.jit(gated, static_argnames=static, inline=_INLINE_WHILE_TRACING))


class Operator(abc.ABC):
    """What the declaring functions return: call it with operands, then keyword parameters.

    Attributes:
        name: The name in jaxprs and in error messages.
        kind: ``"elementwise"``, ``"random"`` or ``"structured"``.
        primitive: The ``jax.extend.core.Primitive`` that a call binds.
    """

    kind: ClassVar[str]
    primitive: Primitive

    def __init__(self, name: str, formula: Function, *, supplied: Sequence[str] = ()) -> None:
        """Read operands and static parameters off the formula, less those ``supplied`` to it."""
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"define: name must be an identifier, got {name!r}")
        if not callable(formula):
            raise TypeError(f"{name}: formula must be callable, got {reprlib.repr(formula)}")
        self.name = self.__name__ = name
        parameters = inspect.signature(formula).parameters.values()
        self._operand_names = tuple(
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        )
        self._defaults = {
            p.name: p.default
            for p in parameters
            if p.kind is p.KEYWORD_ONLY and p.name not in supplied
        }

        def staged(*operands: Any, params: Params = ()) -> Any:
            return self._bind(*operands, **self._with_defaults(dict(params)))

        staged.__name__ = staged.__qualname__ = name
        self._staged = composite(staged)

    @abc.abstractmethod
    def __call__(self, *operands: Any, **params: Any) -> Any: ...

    @abc.abstractmethod
    def _bind(self, *operands: Any, **params: Any) -> Any:
        """Bring traced operands to the types that the primitive needs, and bind it."""

    def __repr__(self) -> str:
        return f"<{self.kind} operator {self.name}>"

    def _check_formulas(self, formula: Function, cpu_formula: Function | None) -> None:
        if not self._operand_names:
            raise TypeError(
                f"{self.name}: formula must name each operand as a positional parameter, "
                f"got the signature {inspect.signature(formula)}"
            )
        if cpu_formula is not None:
            self._check_signature("cpu_formula", cpu_formula)

    def _run(self, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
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

    def _with_defaults(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(params.keys() - self._defaults.keys()):
            raise TypeError(f"{self.name}: there is no parameter {unknown[0]}")
        complete = {**self._defaults, **params}
        if missing := [name for name, v in complete.items() if v is inspect.Parameter.empty]:
            raise TypeError(f"{self.name}: the parameter {missing[0]} is missing")
        return complete

    def _rules(self, argument: str, rules: Any, leading: Sequence[str]) -> Rules:
        """One rule or None per operand. Each takes ``leading``, the operands and the parameters."""
        listed = self._one_per_operand(rules)
        if len(listed) != len(self._operand_names) or not all(
            rule is None or callable(rule) for rule in listed
        ):
            raise TypeError(
                f"{self.name}: {argument} must hold a function or None for each of the formula's "
                f"operands {self._operand_names}, got {reprlib.repr(rules)}"
            )
        for operand, rule in zip(self._operand_names, listed, strict=True):
            if rule is not None:
                self._check_signature(f"the {argument} rule for {operand}", rule, leading)
        return listed

    def _one_per_operand(self, rules: Any) -> list[Any]:
        if rules is None:
            return [None] * len(self._operand_names)
        return list(rules) if isinstance(rules, list | tuple) else [rules]

    def _jvp_rules(self, jvp: JvpRules, transpose: Rules, leading: Sequence[str]) -> Rules:
        """As `_rules`, where "linear" stands for the operator with the tangent in that place."""

        def itself(index: int) -> Function:
            if transpose[index] is None:
                raise TypeError(
                    f"{self.name}: jvp says 'linear' for {self._operand_names[index]}, "
                    "which therefore needs a transpose rule, got None"
                )

            def rule(*arguments: Any, **params: Any) -> Any:
                operands = list(arguments[len(leading) :])
                operands[index] = arguments[0]
                return self(*operands, **params)

            return rule

        listed = self._one_per_operand(jvp)
        if "linear" in listed and len(listed) == len(transpose):
            jvp = [itself(i) if rule == "linear" else rule for i, rule in enumerate(listed)]
        return self._rules("jvp", jvp, leading)

    def _check_signature(self, role: str, function: Function, leading: Sequence[str] = ()) -> None:
        """A mismatch would otherwise surface at the first derivative, from deep inside JAX."""
        if not callable(function):
            raise TypeError(f"{self.name}: {role} must be callable, got {reprlib.repr(function)}")
        positional, signature = [*leading, *self._operand_names], inspect.signature(function)
        try:
            signature.bind(*positional, **self._defaults)
        except TypeError:
            keywords = ["*", *self._defaults] if self._defaults else []
            raise TypeError(
                f"{self.name}: {role} must take ({', '.join([*positional, *keywords])}), "
                f"got the signature {signature}"
            ) from None

    def _check_results(self, results: Sequence[Any], expected: Sequence[Any]) -> None:
        """JAX would report a formula that contradicts abstract evaluation as invalid MLIR."""
        got, wanted = ([(x.shape, str(x.dtype)) for x in xs] for xs in (results, expected))
        if got != wanted:
            raise TypeError(f"{self.name}: formula must return {wanted}, got {got}")
