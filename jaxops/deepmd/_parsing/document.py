"""From a JSON or YAML file to nested dictionaries."""

import json
import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from jaxops.deepmd._errors import InputError, yaml_fault

MAX_INPUT_BYTES = 64 * 2**20
MAX_ALIASED_VALUES = 10**6
MAX_DIGITS = 308  # Those of the largest float64.


def load_document(path: Path) -> Any:
    """Parse ``path`` as YAML if its name says so, and as JSON otherwise."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})") from None
    if len(content) > MAX_INPUT_BYTES:
        raise InputError(f"an input file may hold at most {MAX_INPUT_BYTES >> 20} MiB")
    if not content.strip():
        raise InputError("the file is empty")
    if content.startswith(b"\x89HDF"):
        raise InputError(
            "this is a model, a checkpoint or data, but a JSON or YAML input is needed"
        )
    parse = _parse_yaml if path.suffix.lower() in (".yaml", ".yml") else _parse_json
    try:
        return parse(content)
    except RecursionError:
        raise InputError("the file is nested too deeply to be a training input") from None


def is_comment(key: object) -> bool:
    """Whether an entry with this key is to be skipped."""
    return isinstance(key, str) and key.startswith("_")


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


def _integer_or_text(digits: str) -> int | str:
    """Python refuses to convert thousands of digits. As text, they are refused by their key."""
    return int(digits) if len(digits) <= MAX_DIGITS else digits


def _float_or_text(digits: str) -> float | str:
    """A number that overflows stays as it was typed, for the message that refuses it."""
    return digits if math.isinf(value := float(digits)) else value


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(
            content,
            object_pairs_hook=_without_conflicts,
            parse_int=_integer_or_text,
            parse_float=_float_or_text,
            strict=False,
        )
    except json.JSONDecodeError as error:
        # Two characters, because the parser stops at the e of an exponent with a wrong sign.
        hint = lookalike_hint(error.doc[error.pos : error.pos + 2]) or (
            ". JSON takes double quotes, no comma after the last entry, and comments only as keys "
            'such as "_comment"'
        )
        raise InputError(
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}, at "
            f"{error.doc[error.pos : error.pos + 20]!r}{hint}"
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (byte {error.start}); save it as UTF-8") from None


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, which each key converts to the type it needs.

    YAML's own guesses make 1e-3 a string, the element No false and the folder 010 eight.
    """

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._written = self._aliased = 0
        self._sizes: dict[yaml.Node, int] = {}  # In values, with aliases expanded.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count what aliases stand for: nine lines of them can hold a billion values."""
        event: Any = self.peek_event()
        line, before = event.start_mark.line + 1, self._written + self._aliased
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._written += 1
            if event.anchor:
                self._sizes[node] = self._written + self._aliased - before
            return node
        where = f"line {line}: the alias *{event.anchor}"
        if node not in self._sizes:
            raise InputError(f"{where} is nested inside the value that it stands for")
        self._aliased += self._sizes[node]
        if self._aliased > MAX_ALIASED_VALUES:
            raise InputError(
                f"{where} and those before it expand to more than {MAX_ALIASED_VALUES:,} values, "
                "which is the limit; do not nest aliases so deeply"
            )
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_guess = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_guess else tag

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or is_comment(key.value):
                continue
            if key.value in keys:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} again")
            keys.add(key.value)
        return node


def _parse_yaml(content: bytes) -> Any:
    try:
        return yaml.load(content, _TextLoader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # The latter from explicit tags, as in !!int.
        raise InputError(f"not valid YAML: {yaml_fault(error)}{_yaml_hint(error)}") from None


def _yaml_hint(error: Exception) -> str:
    mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
    if mark is None or mark.buffer is None:
        return ""
    # A no-break space after a colon shows as a fault only in the next line.
    lines = list(enumerate(mark.buffer.splitlines(), 1))[max(0, mark.line - 1) : mark.line + 1]
    hints = (lookalike_hint(line.partition("#")[0], f"Line {number}") for number, line in lines)
    return next(filter(None, hints), "")


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value and not is_comment(key):
            raise InputError(f"{key} is given twice in one section, with different values")
        entries[key] = value
    return entries
