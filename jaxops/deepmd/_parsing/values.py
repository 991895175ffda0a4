"""Converters from the values of an input file to checked Python values.

A converter raises `Expected`, and the section that called it adds the key and the value.
"""

import contextlib
import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Converter = Callable[[Any], Any]

MAX_INTEGER = 2**31 - 1
MAX_RCUT = 100.0
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Expected(Exception):
    """A value is not what its key takes. The message completes "it must be ..."."""


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate of which ``word`` is most likely a misspelling."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.strip().lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def as_number(value: Any) -> float:
    """The number that ``value`` spells, or NaN."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def number(wanted: str, accepts: Callable[[float], bool]) -> Converter:
    """A finite number that passes a test."""

    def convert(value: Any) -> float:
        result = as_number(value)
        if not (math.isfinite(result) and accepts(result)):
            raise Expected(wanted)
        return result

    return convert


real = number("a number", lambda x: True)
positive = number("a number above 0", lambda x: x > 0)
not_negative = number("a number that is not negative", lambda x: x >= 0)
fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
proper_fraction = number("a number from 0 to below 1", lambda x: 0 <= x < 1)
cutoff = number(f"above 0 and at most {MAX_RCUT:g} Å", lambda r: 0 < r <= MAX_RCUT)


def integer(low: int, high: int = MAX_INTEGER) -> Converter:
    """A whole number within inclusive bounds. 1e6 is one."""
    whole = number(
        f"a whole number from {low} to {high}", lambda x: x.is_integer() and low <= x <= high
    )
    return lambda value: int(whole(value))


def seed(value: Any) -> int:
    """Any whole number, of which the low 32 bits count."""
    if not as_number(value).is_integer():
        raise Expected("a whole number")
    try:
        return int(value) % 2**32
    except ValueError:
        return int(float(value)) % 2**32


def boolean(value: Any) -> bool:
    """True or false, in any of YAML's spellings."""
    if not isinstance(value, bool | str) or str(value).lower() not in _TRUTH:
        raise Expected("true or false")
    return _TRUTH[str(value).lower()]


def text(value: Any) -> str:
    """A name or a path."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise Expected("a string that is not empty")
    return value


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Converter:
    """One of ``names`` in any letter case, or an alias of one."""
    meanings = {name.lower(): name for name in names} | dict(aliases or {})

    def convert(value: Any) -> str:
        word = value.strip().lower() if isinstance(value, str) else ""
        if word not in meanings:
            # Another of deepmd-kit's many descriptors is no misspelling.
            guess = None if word.startswith(("se_", "dpa")) else closest(word, meanings)
            hint = f" (did you mean {guess}?)" if guess else ""
            raise Expected(f"{' or '.join(meanings)}; nothing else is supported{hint}")
        return meanings[word]

    return convert


def list_of(entry: Converter, shortest: int = 0, longest: int = MAX_INTEGER) -> Converter:
    """A list, as a tuple of converted entries."""

    def convert(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise Expected("a list")
        if not shortest <= len(value) <= longest:
            bound = f"least {shortest}" if len(value) < shortest else f"most {longest}"
            raise Expected(f"a list whose length is at {bound}")
        try:
            return tuple(map(entry, value))
        except Expected as wanted:
            raise Expected(f"a list in which each entry is {wanted}") from None

    return convert


def one_or_list(entry: Converter) -> Converter:
    """A single value, or a list of them."""
    return lambda value: (list_of(entry, 1) if isinstance(value, list) else entry)(value)


def nullable(convert: Converter) -> Converter:
    """Let null through."""
    return lambda value: None if value is None else convert(value)


def sel(value: Any) -> tuple[int, ...] | float:
    """Slot counts, or the ratio of "auto:ratio"."""
    if isinstance(value, list):
        return list_of(integer(0), 1)(value)
    word, colon, ratio = squeezed(value).partition(":")
    if word != "auto" or (colon and not 0 < as_number(ratio) <= 100):
        raise Expected('a list with a count for each type, "auto", or "auto:ratio" as in auto:1.2')
    return float(ratio) if colon else 1.1


def squeezed(value: Any) -> str:
    return "".join(value.split()).lower() if isinstance(value, str) else ""
