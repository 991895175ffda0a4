"""An operator's operands and parameters, against which its calls and its rules are checked."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxops.define._primitive import Function, Rules

JvpRule = Function | Literal["linear"] | None
JvpRules = JvpRule | Sequence[JvpRule]

_REQUIRED = inspect.Parameter.empty


class Signature:
    """Read off a formula: positional parameters are operands, and keyword-only ones are static."""

    def __init__(self, name: str, role: str, function: Function) -> None:
        self._name = name
        parameters = self._read(role, function).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.operands = tuple(p.name for p in positional)
        self.params = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._operand_defaults = {p.name: p.default for p in positional}

    def split(
        self, arguments: Sequence[Any], keywords: dict[str, Any], positional: Sequence[str] = ()
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's operands, which may come by keyword or by default, and its other keywords.

        ``positional`` names the parameters that the caller has taken from in front of the operands.
        """
        for operand in self.operands[: len(arguments)] if keywords else ():
            if operand in keywords:
                raise TypeError(f"{self._name}: the operand {operand} was given twice")
        if len(arguments) == len(self.operands):
            return arguments, keywords
        if len(arguments) > len(self.operands):
            names = [name for name in self.params if name not in positional]
            hint = f"; pass {', '.join(names)} by keyword" if names else ""
            raise TypeError(
                f"{self._name}: the operands are ({', '.join(self.operands)}), "
                f"but {len(arguments)} were given{hint}"
            )
        rest = self.operands[len(arguments) :]
        named = {
            operand: keywords.get(operand, self._operand_defaults[operand]) for operand in rest
        }
        self._require("operand", named)
        return (*arguments, *named.values()), {k: v for k, v in keywords.items() if k not in named}

    def with_defaults(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(params.keys() - self.params.keys()):
            raise TypeError(f"{self._name}: there is no parameter {unknown[0]}")
        complete = {**self.params, **params}
        self._require("parameter", complete)
        return complete

    def check(self, role: str, function: Function, leading: Sequence[str] = ()) -> None:
        """Refuse now what would otherwise fail at the first derivative, deep inside JAX."""
        positional, given = [*leading, *self.operands], self._read(role, function)
        try:
            given.bind(*positional, **self.params)
        except TypeError:
            wanted = [*positional, "*", *self.params] if self.params else positional
            raise TypeError(
                f"{self._name}: {role} must take ({', '.join(wanted)}), got the signature {given}"
            ) from None

    def rules(
        self, argument: str, rules: Any, leading: Sequence[str], allowed: str = "a function"
    ) -> Rules:
        """One rule or None per operand. Each takes ``leading``, the operands and the parameters."""
        listed = self._per_operand(rules)
        if len(listed) != len(self.operands) or not all(r is None or callable(r) for r in listed):
            raise TypeError(
                f"{self._name}: {argument} must hold {allowed} or None for each of the "
                f"formula's operands {self.operands}, got {reprlib.repr(rules)}. Static parameters "
                "go after a * in the formula"
            )
        for operand, rule in zip(self.operands, listed, strict=True):
            if rule is not None:
                self.check(f"the {argument} rule for {operand}", rule, leading)
        return listed

    def jvp_rules(
        self, operator: Function, jvp: JvpRules, transpose: Rules, leading: Sequence[str]
    ) -> Rules:
        """As `rules`, where "linear" is the operator with the tangent in that operand's place."""

        def linear_rule(index: int) -> Function:
            if transpose[index] is None:
                raise TypeError(
                    f"{self._name}: jvp says 'linear' for {self.operands[index]}, "
                    "which therefore needs a transpose rule, got None"
                )

            def rule(*arguments: Any, **params: Any) -> Any:
                operands = list(arguments[len(leading) :])
                operands[index] = arguments[0]
                return operator(*operands, **params)

            return rule

        listed = self._per_operand(jvp)
        if "linear" in listed and len(listed) == len(transpose):
            jvp = [linear_rule(i) if rule == "linear" else rule for i, rule in enumerate(listed)]
        return self.rules("jvp", jvp, leading, allowed="a function, 'linear'")

    def linear_operands(self, jvp: JvpRules) -> tuple[int, ...]:
        return tuple(i for i, rule in enumerate(self._per_operand(jvp)) if rule == "linear")

    def _read(self, role: str, function: Function) -> inspect.Signature:
        if not callable(function):
            raise TypeError(f"{self._name}: {role} must be callable, got {reprlib.repr(function)}")
        return inspect.signature(function)

    def _per_operand(self, rules: Any) -> list[Any]:
        if rules is None:
            return [None] * len(self.operands)
        return list(rules) if isinstance(rules, list | tuple) else [rules]

    def _require(self, what: str, values: Mapping[str, Any]) -> None:
        if missing := [name for name, value in values.items() if value is _REQUIRED]:
            raise TypeError(f"{self._name}: the {what} {missing[0]} is missing")
