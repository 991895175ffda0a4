"""Converters for the keys that say how data is read and batches are drawn."""

import math
import re
from typing import Any

from jaxops.deepmd._config.sections import BatchRule, LabelKeys, ProbabilityBlock
from jaxops.deepmd._parsing.values import (
    Expected,
    as_number,
    choice,
    integer,
    list_of,
    one_or_list,
    squeezed,
    text,
)

MAX_MIXED_FRAMES = 10_000
KEYED_LABELS = (
    "energy",
    "force",
    "virial",
    "stress",
    "atom_energy",
    "atom_pref",
    "fparam",
    "aparam",
)


def batch_size(value: Any) -> int | tuple[int, ...] | BatchRule:
    """A frame count, one for each system, or a rule in atoms."""
    if isinstance(value, list) or math.isfinite(as_number(value)):
        return one_or_list(integer(1))(value)
    if squeezed(value) == "auto":
        return BatchRule()
    if match := re.fullmatch(r"(auto|max|filter|mixed):0*([1-9]\d{0,8})", squeezed(value)):
        if match[1] == "mixed" and int(match[2]) > MAX_MIXED_FRAMES:
            raise Expected(f'"mixed:n" with n at most {MAX_MIXED_FRAMES}')
        return BatchRule(match[1], int(match[2]))
    raise Expected(
        'a whole number, a list of them, "auto", "auto:n", "max:n", "filter:n" or "mixed:n" with n '
        "above 0; nothing else is supported"
    )


def auto_prob(value: Any) -> str | tuple[ProbabilityBlock, ...]:
    """The name of a rule for system probabilities, or the blocks of "prob_sys_size;a:b:w;..."."""
    style, *parts = squeezed(value).rstrip(";").split(";")
    if not parts:
        return choice("prob_sys_size", "prob_uniform")(style)
    matches = [re.fullmatch(r"(\d{1,9}):(\d{1,9}):(.+)", part) for part in parts]
    blocks = [ProbabilityBlock(int(m[1]), int(m[2]), as_number(m[3])) for m in matches if m]
    blocks.sort(key=lambda block: block.start)
    stops = [0, *(block.stop for block in blocks)]
    if (
        style != "prob_sys_size"
        or len(blocks) < len(parts)
        or not all(stop <= b.start < b.stop for stop, b in zip(stops, blocks, strict=False))
        or not all(0 <= block.weight < math.inf for block in blocks)
        or not any(block.weight for block in blocks)
    ):
        raise Expected(
            '"prob_sys_size;start:stop:weight;..." with start < stop, ranges that do not overlap, '
            "no negative weight and at least one above 0"
        )
    return tuple(blocks)


def label_keys(value: Any) -> LabelKeys:
    """For some quantities, a key or a list of keys.

    >>> label_keys({"forces": "dft_forces", "energy": ["REF_energy", "energy"]})
    (('energy', ('REF_energy', 'energy')), ('force', ('dft_forces',)))
    """
    quantity = choice(*KEYED_LABELS, aliases={"forces": "force", "atom_ener": "atom_energy"})
    found: dict[str, tuple[str, ...]] = {}
    try:
        if not isinstance(value, dict | None):
            raise Expected
        for name, keys in (value or {}).items():
            if not str(name).startswith("_"):
                listed = list_of(text, 1)(keys if isinstance(keys, list) else [keys])
                found[quantity(name)] = found.get(quantity(name), ()) + listed
    except Expected:
        raise Expected(
            f"a section that gives a key or a list of keys for any of {', '.join(KEYED_LABELS)}"
        ) from None
    return tuple(sorted(found.items()))
