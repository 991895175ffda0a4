"""From a JSON or YAML file of either version to a `TrainingInput`."""

import functools
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from jaxops.deepmd._config import DataInput, TrainingInput
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.schema import TWO_NAMES, Faults, closest, lookalike_hint, same_value

MAX_INPUT_BYTES = 64 * 2**20
MAX_ALIASED_VALUES = 10**6
# Keys of ``training`` before deepmd-kit 3.2, which still reads them there, and their new places.
MOVED = {f"warmup_{x}": f"learning_rate.warmup_{x}" for x in ("steps", "ratio", "start_factor")}
MOVED |= {f"adam_beta{n}": f"optimizer.adam_beta{n}" for n in "12"} | {"opt_type": "optimizer.type"}

# For "descriptor" and "fitting_net", values that take the place of the usual defaults.
Implied = dict[str, dict[str, Any]]


def read_input(path: str | os.PathLike[str], implied: Implied | None = None) -> TrainingInput:
    """The input in a file. An `InputError` names all its faults."""
    try:
        return parse_input(_load(Path(path)), implied)
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def parse_input(document: Any, implied: Implied | None = None) -> TrainingInput:
    """`read_input` for a document that is already in memory."""
    layout = _Layout(document, implied or {})
    try:
        config = TrainingInput.read(layout.document)
    except Faults as error:
        layout.faults += error.lines
    if layout.faults:
        raise InputError(str(Faults(map(layout.as_written, layout.faults))))
    rate, run = config.learning_rate, config.training
    if layout.is_flat and rate.decay_rate is not None:
        rate = replace(rate, decay_rate_sets_stop_lr=True)
    elif rate.stop_lr > rate.start_lr:
        raise InputError(f"learning_rate.stop_lr is {rate.stop_lr}, but it cannot exceed start_lr")
    optimizer = replace(config.optimizer, gradient_max_norm=run.gradient_max_norm or None)
    config = replace(config, version=layout.version, learning_rate=rate, optimizer=optimizer)
    return config if run.numb_epoch else config.with_steps(run.numb_steps)


class _Layout:
    """A copy of a document with its keys where deepmd-kit 3.2 has them."""

    def __init__(self, document: Any, implied: Implied) -> None:
        self.document = dict(document) if isinstance(document, dict) else document
        self.faults: list[str] = []
        self._origins: dict[str, str] = {}
        training, self.version = self._section("training"), 2
        if {"systems", "training_data"} <= training.keys():
            del training["systems"]
            self.faults.append("training.systems cannot be combined with training_data; keep one")
        # A misspelt "systems" counts too, so that it is the key that gets reported.
        systems = closest("systems", map(str, training))
        self.is_flat = systems is not None and "training_data" not in training
        if self.is_flat:
            names = [name for name in training if name in (systems, *DataInput.spellings())]
            training["training_data"] = {name: training.pop(name) for name in names}
            self._origins["training.training_data."] = "training."
            if training.get("validation_data") is None:  # Only later versions know that key.
                self._complete_version_1(training)
        self._section("learning_rate", create=True)
        for old in filter(training.__contains__, MOVED):
            (home, name), value = MOVED[old].split("."), training.pop(old)
            if (section := self._section(home, create=True)).get(name) is None:
                section[name], self._origins[MOVED[old]] = value, f"training.{old}"
            elif value is not None and not same_value(section[name], value):
                self.faults.append(f"training.{old} and {MOVED[old]} {TWO_NAMES}")
        for part, defaults in implied.items():
            section = self._section("model", part)
            section |= {k: x for k, x in defaults.items() if not {k, f"n_{k}"} & section.keys()}

    def as_written(self, fault: str) -> str:
        """The fault with its key named as the user wrote it."""
        for path, origin in self._origins.items():
            if fault.startswith(path):
                return origin + fault.removeprefix(path)
        return fault

    def _complete_version_1(self, training: dict[str, Any]) -> None:
        self.version, rate = 1, self._section("learning_rate", create=True)
        held_out = {"batch_size": training.get("numb_test", 1)}
        training["validation_data"] = training["training_data"] | held_out
        self._origins["training.validation_data.batch_size"] = "training.numb_test"
        self._origins["training.validation_data."] = "training."
        rate.setdefault("start_lr", 1e-3)
        if rate.get("stop_lr") is None and rate.get("stop_lr_ratio") is None:
            rate["stop_lr"] = 1e-8
        self._section("model", "fitting_net").setdefault("rcond", 1e-3)
        if "sel" not in self._section("model", "descriptor"):
            self.faults.append("model.descriptor.sel is missing, but version 1 requires it")

    def _section(self, *path: str, create: bool = False) -> dict[str, Any]:
        """A section to edit. Edits to what is no section are lost, and the schema refuses it."""
        node = self.document
        for name in path:
            child = node.get(name) if isinstance(node, dict) else ()
            if not (isinstance(child, dict) or (create and child is None)):
                return {}
            node[name] = node = dict(child or {})
        return node


def _load(path: Path) -> Any:
    """Parse `path` as YAML if its name says so, and as JSON otherwise."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
        if content.startswith(b"\x89HDF"):
            raise InputError("this is a model, a checkpoint or data, and not a JSON or YAML input")
        if not content.strip() or len(content) > MAX_INPUT_BYTES:
            raise InputError(f"the file is empty, or larger than {MAX_INPUT_BYTES >> 20} MiB")
        if path.suffix.lower() in (".yaml", ".yml"):
            return parse_yaml(content, _TextLoader, MAX_ALIASED_VALUES)
        return json.loads(content, object_pairs_hook=_without_conflicts, strict=False)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})") from None
    except RecursionError:
        raise InputError("the file is nested too deeply to be a training input") from None
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except json.JSONDecodeError as error:
        # Two characters, because the parser stops at the e of an exponent with a wrong sign.
        text = error.doc[error.pos : error.pos + 20]
        rules = '. JSON has double quotes, no last comma, and comments only as keys like "_comment"'
        hint = lookalike_hint(text[:2]) or rules
        raise InputError(f"not valid JSON: {error}, at {text!r}{hint}") from None
    except ValueError as error:  # Also that of a number with thousands of digits.
        raise InputError(str(error)) from None


def parse_yaml(content: bytes, loader_class: Any, most_values: int) -> Any:
    """A YAML document. Nine lines of aliases can stand for a billion values, hence the limit."""

    @functools.cache
    def size(node: Any) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 1
        is_mapping = isinstance(node, yaml.MappingNode)
        return 1 + sum(size(child[1] if is_mapping else child) for child in node.value)

    try:
        loader = loader_class(content)
        if (root := loader.get_single_node()) is None or size(root) <= most_values:
            return root and loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as error:  # The latter from explicit tags, as in !!int.
        fault = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"not valid YAML, or cut short: {fault}{_yaml_hint(error)}") from None
    raise InputError(f"the YAML aliases expand to more than {most_values:,} values")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, which each key converts to the type it needs.

    YAML's own guesses make 1e-3 a string, the element No false and the folder 010 eight.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_guess = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_guess else tag

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen and not key.value.startswith("_"):
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} again")
            seen.add(key.value)
        return node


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
        if key in entries and entries[key] != value and not key.startswith("_"):
            raise InputError(f"{key} is given twice in one section, with different values")
        entries[key] = value
    return entries
