"""Operators as polynomials in the partial derivatives, from what callers write."""

import functools
import itertools
import math
import reprlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxops._differential.algebra import FrozenPolynomial
from jaxops._static import is_integer, static_number

# Past these, tracing takes minutes, or x's own channels take gigabytes.
HIGHEST_ORDER = 32
_MOST_ELEMENTS = {1: 16_384, 2: 128}


@functools.lru_cache(maxsize=64)
def power_of_laplacian(power: int, size: int) -> tuple[FrozenPolynomial]:
    if size > _MOST_ELEMENTS[power]:
        raise ValueError(
            f"{('laplacian', 'biharmonic')[power - 1]}: x may have at most "
            f"{_MOST_ELEMENTS[power]:,} elements, got {size:,}; use jax.vmap for several points"
        )
    squares = itertools.combinations_with_replacement(range(size), power)
    return (tuple((tuple(sorted(2 * s)), Fraction(math.factorial(len({*s})))) for s in squares),)


def as_polynomial(term: Mapping[tuple[int, ...], float]) -> FrozenPolynomial:
    return tuple((_monomial(index), Fraction(c)) for index, c in term.items() if c)


def _monomial(index: Sequence[int]) -> tuple[int, ...]:
    return tuple(variable for variable, order in enumerate(index) for _ in range(order))


def checked_term(term: Any) -> dict[tuple[int, ...], float]:
    entries = term.items() if isinstance(term, Mapping) else [(term, 1)]
    checked = {}
    for index, coefficient in entries:
        if not isinstance(index, tuple | list | np.ndarray):
            raise TypeError(
                "partials: a term must be a multi-index such as (2, 0), or a mapping from those "
                f"to numbers, got {reprlib.repr(index)}"
            )
        index = checked_index("partials: a multi-index", index, index)
        checked[index] = static_number("partials", f"the coefficient of {index}", coefficient)
    return checked


def checked_index(subject: str, orders: Any, shown: Any) -> tuple[int, ...]:
    if not all(map(is_integer, orders)):
        raise TypeError(f"{subject} must be made of static integers, got {reprlib.repr(shown)}")
    index = tuple(map(int, orders))
    if min(index, default=0) < 0 or sum(index) > HIGHEST_ORDER:
        raise ValueError(
            f"{subject} must be from 0 to {HIGHEST_ORDER} in all, and nowhere negative, "
            f"got {reprlib.repr(shown)}"
        )
    return index
