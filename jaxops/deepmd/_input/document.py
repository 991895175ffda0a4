"""From a JSON or YAML file to nested dictionaries."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from jaxops.deepmd._errors import InputError, yaml_fault

MAX_INPUT_BYTES = 64 * 2**20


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


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_without_conflicts, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}, at "
            f"{error.doc[error.pos : error.pos + 20]!r}. JSON takes double quotes, no comma after "
            'the last entry, and comments only as keys such as "_comment"'
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (byte {error.start}); save it as UTF-8") from None


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, which each key converts to the type it needs.

    YAML's own guesses make 1e-3 a string, the element No false and the folder 010 eight.
    """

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
    except (yaml.YAMLError, ValueError) as error:  # The latter from explicit tags, as in !!int.
        raise InputError(f"not valid YAML: {yaml_fault(error)}") from None


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value and not is_comment(key):
            raise InputError(f"{key} is given twice in one section, with different values")
        entries[key] = value
    return entries
