"""Sections of an input as frozen dataclasses, which pydantic checks.

A field is a key: its annotation says what it takes, and `key` gives its default and its line in the
manual. Every fault is reported, with the key's path and its value.
"""

import contextlib
import dataclasses
import difflib
import functools
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

import pydantic
from pydantic import AfterValidator, Field, GetPydanticSchema, PlainValidator, ValidationError
from pydantic_core import core_schema

from jaxops.deepmd._errors import InputError

MAX_INTEGER = 2**31 - 1
REQUIRED = dataclasses.MISSING
TWO_NAMES = "are two names of one setting, but their values differ; keep one"
_EMPTY = None, (), REQUIRED

# What pydantic's own kinds of error say that a value must be.
_WANTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "too_short": "a list whose length is at least {min_length}",
    "too_long": "a list whose length is at most {max_length}",
}


def key(default: Any, meaning: str, *aliases: str, compare: bool = True, shown: str = "") -> Any:
    """A key. It does not `compare` if models that differ only in it compute the same function.

    `shown` stands for the default in the manual. Null selects such a default, and an empty one.
    """
    metadata = {"meaning": meaning, "aliases": aliases, "shown": shown}
    return dataclasses.field(default=default, compare=compare, metadata=metadata)


def as_number(value: Any) -> float:
    """The number that `value` spells, or NaN. YAML's numbers arrive as text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return math.nan if isinstance(value, bool) else float(value)
    return math.nan


def squeezed(value: Any) -> str:
    return "".join(value.split()).lower() if isinstance(value, str) else ""


def must_be(wanted: str, convert: Callable[[Any], Any] = lambda x: x) -> Any:
    """Say what a value must be, whichever of its checks fails."""

    def check(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(convert(value))
        except (ValueError, OverflowError):
            raise ValueError(wanted) from None

    return pydantic.WrapValidator(check)


def number(wanted: str, **bounds: Any) -> GetPydanticSchema:
    finite = must_be(wanted, lambda value: x if math.isfinite(x := as_number(value)) else None)
    return GetPydanticSchema(
        lambda kind, handler: handler(Annotated[kind, Field(**bounds), finite])
    )


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def whole(low: int, high: int = MAX_INTEGER) -> GetPydanticSchema:
    return number(f"a whole number from {low} to {high}", ge=low, le=high)


def choice(*names: str, **aliases: str) -> PlainValidator:
    """One of `names` in any letter case, or an alias of one."""
    meanings = {name: name for name in names} | aliases

    def check(value: Any) -> str:
        if squeezed(value) not in meanings:
            hint = f" (did you mean {x}?)" if (x := closest(squeezed(value), meanings)) else ""
            raise ValueError(f"{' or '.join(meanings)}; nothing else is supported{hint}")
        return meanings[squeezed(value)]

    return PlainValidator(check)


def _seed(value: Any) -> int:
    """Any whole number, of which the low 32 bits count."""
    if not as_number(value).is_integer():
        raise ValueError("a whole number")
    return int(value if str(value).lstrip("+-").isdecimal() else float(value)) % 2**32


Real = Annotated[float, number("a number")]
Positive = Annotated[float, number("a number above 0", gt=0)]
NotNegative = Annotated[float, number("a number that is not negative", ge=0)]
Index = Annotated[int, whole(0)]
Count = Annotated[int, whole(1)]
Seed = Annotated[int, PlainValidator(_seed)]
Text = Annotated[str, Field(pattern=r"^\s*[^\s\x00][^\x00]*$"), must_be("text that is not empty")]
TypePairs = Annotated[
    tuple[Annotated[tuple[Index, ...], Field(min_length=2, max_length=2)], ...],
    AfterValidator(lambda pairs: tuple(sorted({tuple(sorted(pair)) for pair in pairs}))),
]


class Faults(InputError):
    """All that is wrong with a section. What the model lacks comes first: no edit mends that."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = sorted(
            dict.fromkeys(lines),
            key=lambda x: (not x.startswith("model"), "supported" not in x, ".type is" not in x),
        )
        title = [f"there are {len(self.lines)} faults:"] if len(self.lines) > 1 else []
        super().__init__("\n  ".join(title + self.lines))


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    """A field that is no `key` follows from the others, and only stored files may give it."""

    path: ClassVar[str] = ""
    names: ClassVar[tuple[str, ...]] = ()  # What its "type" may be, the main name first.
    without_effect: ClassVar[tuple[str, ...]] = ()  # Keys that cannot change the trained model.
    unsupported: ClassVar[dict[str, Any]] = {}  # Each with the value that, like null, means off.
    __dataclass_fields__: ClassVar[dict[str, Any]]
    known: ClassVar[list[type["Section"]]] = []

    def __init_subclass__(cls) -> None:
        cls.known.append(dataclasses.dataclass(cls, frozen=True, kw_only=True))

    @classmethod
    def read(cls, section: Any, stored: bool = False) -> Self:
        """The section, checked. An `InputError` lists its faults."""
        try:
            return _adapter(cls).validate_python(section, context=stored)
        except ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None

    def faults(self, given: set[str]) -> Iterator[str]:
        """What breaks a rule that ties one key to another. Each sentence starts with a key."""
        yield from ()

    def finished(self) -> Self:
        """The checked section, with keys that stand for others resolved."""
        return self

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    @functools.cache
    def spellings(cls) -> dict[str, str]:
        """Every key that an input may give, with its main name."""
        fields = cls.fields()
        aliases = {x: name for name in fields for x in fields[name].metadata["aliases"]}
        others = (*["type"][: len(cls.names)], *cls.without_effect, *cls.unsupported)
        return {name: name for name in (*fields, *others)} | aliases

    def as_json(self, stored: bool = False) -> dict[str, Any]:
        """The section as an input has it, or with every field for `read` to take as `stored`."""
        fields = vars(self) if stored else {name: getattr(self, name) for name in self.fields()}
        section = {"type": self.names[0]} | fields if self.names else fields
        return json.loads(json.dumps(section, default=lambda part: part.as_json(stored)))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.with_info_wrap_validator_function(cls._checked, handler(source))

    @classmethod
    def _checked(cls, section: Any, handler: Callable[[Any], Self], info: Any) -> Self:
        if not isinstance(section, dict | None):
            raise Faults([f"{cls.path or 'the input'} is {shown(section)}, but must be a section"])
        prefix, section = cls.path and f"{cls.path}.", section or {}
        if cls.names and "type" in section:  # Another type's keys would all look misspelt.
            kind_named(cls.path, section["type"], [cls])
        entries, faults = cls.sorted_out(section, stored=bool(info.context))
        faults = [prefix + line for line in faults]
        try:
            result = handler(entries)
            faults += [prefix + line for line in result.faults(set(entries))]
        except ValidationError as error:
            written = {name: prefix + x for x, name in cls.spellings().items() if x in section}
            for each in error.errors():
                faults += _described(written.get(name := str(each["loc"][0]), prefix + name), each)
        if faults:
            raise Faults(faults)
        return result.finished()

    @classmethod
    def sorted_out(cls, section: dict[str, Any], stored: bool) -> tuple[dict[str, Any], list[str]]:
        """The entries that pydantic is to check, by their main names, and the others' faults."""
        keys, spellings = cls.fields(), cls.spellings()
        entries: dict[str, Any] = {}
        faults = []
        for spelling, value in section.items():
            if (name := spellings.get(spelling)) in keys:
                field = keys[name]
                if value is None and (field.metadata["shown"] or field.default in _EMPTY):
                    continue
                if name in entries and not same_value(entries[name], value):
                    first = next(x for x in section if spellings.get(x) == name)
                    faults.append(f"{first} and {cls.path}.{spelling} {TWO_NAMES}")
                entries[name] = value
            elif name in cls.unsupported:
                if value is not None and not same_value(value, cls.unsupported[name]):
                    faults.append(f"{name} is {shown(value)}, which is not supported")
            elif stored and spelling in cls.__dataclass_fields__:
                entries[spelling] = value
            elif name is None and not str(spelling).startswith("_"):
                faults.append(f"{spelling} is an unknown key; {cls._advice(str(spelling))}")
        return entries, faults

    @classmethod
    def _advice(cls, name: str) -> str:
        homes = [x.path or "the top level" for x in cls.known if name in x.spellings()]
        if cls.path in homes:
            return f"{cls.names[0]} does not take it"
        if homes:
            return f"it belongs in {' or '.join(dict.fromkeys(homes))}"
        if guess := closest(name, cls.spellings()):
            return f"did you mean {guess}?"
        return f"the keys here are {', '.join(cls.fields())}, and comments start with _"


_adapter: Callable[[Any], Any] = functools.cache(pydantic.TypeAdapter)


def kind_named(path: str, name: Any, kinds: Iterable[Any]) -> Any:
    """The one of these sections that a "type" selects."""
    by_name = {each.lower(): kind for kind in kinds for each in kind.names}
    if (word := squeezed(name)) not in by_name:
        title = re.sub(r"^dpa-?(\d)$", r"DPA-\1", word[:40]) or "that"
        problem = f"{title} is not supported, only {' or '.join(by_name)}"
        raise Faults([f"{path}.type is {shown(name)}, but {problem}{lookalike_hint(str(name))}"])
    return by_name[word]


def same_value(one: Any, other: Any) -> bool:
    """Whether two values agree, though one may be YAML's text for the other."""
    if isinstance(other, bool):
        with contextlib.suppress(ValidationError):
            return _adapter(bool).validate_python(one) == other
    return one == other or as_number(one) == as_number(other) or squeezed(one) == other != ""


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate of which `word` is most likely a misspelling."""
    return next(iter(difflib.get_close_matches(word.strip().lower(), list(candidates), 1)), None)


def shown(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else reprlib.repr(value)


def lookalike_hint(text: str, subject: str = "It") -> str:
    """A sentence on the first sign that a word processor may have put for an ASCII one, or none.

    >>> lookalike_hint("1e\N{MINUS SIGN}3")
    '. It holds U+2212 MINUS SIGN; type the plain ASCII character instead'
    """
    for sign in text:
        if not sign.isascii() and unicodedata.category(sign)[0] not in "LM":
            name = f"U+{ord(sign):04X} {unicodedata.name(sign, '')}".strip()
            return f". {subject} holds {name}; type the plain ASCII character instead"
    return ""


def _described(path: str, error: Any) -> list[str]:
    """One of pydantic's errors as sentences."""
    path, context = path + "".join(f"[{x}]" for x in error["loc"][1:]), error.get("ctx", {})
    if isinstance(context.get("error"), Faults):
        return context["error"].lines
    if error["type"] == "missing":
        return [f"{path} is missing, but it is required"]
    wanted = context.get("error") or _WANTED.get(error["type"], error["msg"]).format(**context)
    value = shown(error["input"])
    return [f"{path} is {value}, but it must be {wanted}{lookalike_hint(value)}"]
