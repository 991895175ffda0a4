"""Compiled code has static sizes, so the host picks capacities and grows those that fall short."""

import math
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_MAX_REDOS = 50


def until_sufficient(run: Callable[[], Result], *growers: Callable[[Result], bool]) -> Result:
    """Repeat `run` for as long as one of the growers finds its capacity short and enlarges it."""
    for _ in range(_MAX_REDOS):
        result = run()
        if not any(grow(result) for grow in growers):
            return result
    raise FloatingPointError(f"the result is still inexact after {_MAX_REDOS} refinements")


def round_up(size: float, steps: int = 4) -> int:
    """The next size on a geometric ladder with `steps` (a power of two) rungs per doubling.

    >>> [round_up(size) for size in (0, 7, 9, 64, 65, 192)]
    [0, 7, 10, 64, 80, 192]
    """
    rung = max(1, (1 << int(size).bit_length()) // (2 * steps))
    return rung * math.ceil(size / rung)


def round_down(size: float) -> int:
    """The largest power of two within `size`, and at least 1."""
    return 1 << max(int(size), 1).bit_length() - 1
