"""Checks one section of an input against its table of keys."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._parsing.document import MAX_DIGITS, is_comment, lookalike_hint
from jaxops.deepmd._parsing.values import Converter, Expected, as_number, boolean, closest


@dataclass(frozen=True)
class Keys:
    """The keys of one section."""

    path: str
    supported: Mapping[str, Converter]
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Keys that cannot change the trained model, whatever their value.
    without_effect: tuple[str, ...] = ()
    # Features that are missing here, each with the value that switches it off, as null does.
    unsupported: Mapping[str, Any] = field(default_factory=dict)

    def names(self) -> list[str]:
        """Every spelling that the section knows."""
        return [*self.supported, *self.aliases, *self.without_effect, *self.unsupported]


def checked_entries(
    section: Any, keys: Keys, required: tuple[str, ...] = (), *, sections: Sequence[Keys]
) -> dict[str, Any]:
    """The converted values of the supported keys, under their main names.

    A key that is absent from the section is absent from the result. The message for an unknown
    key says which of the `sections` it belongs in.
    """
    if not isinstance(section, dict | None):
        raise InputError(
            f"{keys.path or 'the input'} is {_shown(section)}, "
            "but it must be a section of keys and values"
        )
    entries: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    # The type goes first: the other keys of an unsupported type would all look misspelt.
    for key, value in sorted((section or {}).items(), key=lambda entry: entry[0] != "type"):
        name = keys.aliases.get(key, key)
        if name in keys.supported:
            converted = _converted(keys, key, name, value)
            if entries.setdefault(name, converted) != converted:
                raise InputError(
                    f"{_path(keys, spelling[name])} and {_path(keys, key)} are two names of one "
                    "setting, but their values differ; keep one"
                )
            spelling[name] = key
        elif key in keys.unsupported:
            _refuse_unless_off(keys, key, value)
        elif not (is_comment(key) or key in keys.without_effect):
            raise InputError(f"unknown key {_path(keys, key)}{_advice(keys, str(key), sections)}")
    entries.pop("type", None)
    for name in required:
        if entries.get(name) is None:
            raise InputError(f"the required key {_path(keys, name)} is missing")
    return entries


def _converted(keys: Keys, key: str, name: str, value: Any) -> Any:
    try:
        return keys.supported[name](value)
    except Expected as wanted:
        raise InputError(
            f"{_path(keys, key)} is {_shown(value)}, but it must be {wanted}{_cause(value)}"
        ) from None


def _refuse_unless_off(keys: Keys, key: str, value: Any) -> None:
    off = keys.unsupported[key]
    if value is not None and not _means(value, off):
        raise InputError(
            f"{_path(keys, key)} is {_shown(value)}, which is not supported; "
            f"remove the key to train without it{_cause(value)}"
        )


def _means(value: Any, off: Any) -> bool:
    if isinstance(off, bool):
        try:
            return boolean(value) == off
        except Expected:
            return False
    if isinstance(off, int):
        return as_number(value) == off
    return (value.lower() if isinstance(value, str) else value) == off


def _advice(keys: Keys, key: str, sections: Sequence[Keys]) -> str:
    homes = [other.path or "the top level" for other in sections if key in other.names()]
    if homes:
        return f"; it belongs in {' or '.join(dict.fromkeys(homes))}"
    # A misspelt "systems" hides that the input is of version 1.
    guess = closest(key, keys.names() + (["systems"] if keys.path == "training" else []))
    if guess:
        return f"; did you mean {guess}?"
    return f"; the keys here are {', '.join(keys.supported)}, and comments start with _"


def _cause(value: Any) -> str:
    """A sentence on what is wrong with a value that looks right, or is too long to show."""
    entries = value if isinstance(value, list) else [value]
    for text in (entry for entry in entries if isinstance(entry, str)):
        if (digits := max(map(len, re.findall(r"\d+", text)), default=0)) >= MAX_DIGITS:
            return f". A number of {digits:,} digits is too long"
        if hint := lookalike_hint(text):
            return hint
    return ""


def _shown(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    return json.dumps(value) if isinstance(value, bool | None) else shortener.repr(value)


def _path(keys: Keys, key: object) -> str:
    return f"{keys.path}.{key}" if keys.path else str(key)
