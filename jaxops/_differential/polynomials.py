"""Operators as polynomials in the partial derivatives, from what callers write."""

import functools
import itertools
import math
import reprlib
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxops._differential.algebra import FrozenPolynomial, Monomial, Polynomial
from jaxops._static import is_integer, static_number

# The coefficient of each multi-index, or of each tuple of names.
Sum = dict[tuple[Any, ...], float]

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


def size_of(x: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(x)))


def checked_term(term: Any) -> Sum:
    entries = term.items() if isinstance(term, Mapping) else [(term, 1)]
    checked = {}
    for index, coefficient in entries:
        if not isinstance(index, tuple | list | np.ndarray):
            raise TypeError(
                "partials: a term must be a multi-index such as (2, 0), names such as ('x',) or "
                f"('x', 'x'), or a mapping from those to numbers, got {reprlib.repr(index)}"
            )
        if not any(map(_is_name, index)):
            index = checked_index("partials: a multi-index", index, index)
        elif not all(map(_is_name, index)) or len(index) > HIGHEST_ORDER:
            raise ValueError(
                f"partials: a term by name must repeat a name for each order, up to "
                f"{HIGHEST_ORDER} in all, as in ('x', 'x'), got {reprlib.repr(index)}"
            )
        index = tuple(index)
        checked[index] = static_number("partials", f"the coefficient of {index}", coefficient)
    return checked


def for_point(sums: Sequence[Sum], x: Any) -> tuple[FrozenPolynomial, ...]:
    """Their polynomials, whose variables are the elements of x in the order of its leaves."""
    polynomials = []
    for term in sums:
        polynomial: Polynomial = defaultdict(Fraction)
        for index, coefficient in term.items():
            if all(map(_is_name, index)):
                monomial = tuple(sorted(_variable(name, x) for name in index))
            else:
                monomial = _monomial(index, x)
            polynomial[monomial] += Fraction(coefficient)
        polynomials.append(tuple((monomial, c) for monomial, c in polynomial.items() if c))
    return tuple(polynomials)


def _is_name(part: Any) -> bool:
    return isinstance(part, str | tuple)


def _monomial(index: tuple[int, ...], x: Any) -> Monomial:
    if _has_unordered_keys(jax.tree.structure(x)):
        names = _names(x)
        raise ValueError(
            f"partials: the multi-index {reprlib.repr(index)} is ambiguous, as JAX does not keep "
            f"the order of a dict's keys; give terms by name, such as {(names[0],) * 2} for a "
            f"second derivative and () for f itself; x has {reprlib.repr(names)}"
        )
    if len(index) != size_of(x):
        raise ValueError(
            f"partials: the multi-index {reprlib.repr(index)} needs one order for each "
            f"element of x, which has {size_of(x)}; use jax.vmap for several points"
        )
    return tuple(variable for variable, order in enumerate(index) for _ in range(order))


def _has_unordered_keys(tree: Any) -> bool:
    children = [child for child in tree.children() if child.num_leaves]
    if len(children) > 1:
        kind, _ = tree.node_data()
        if issubclass(kind, Mapping) and not issubclass(kind, OrderedDict):
            return True
    return any(map(_has_unordered_keys, children))


def _paths(x: Any) -> list[tuple[tuple[Any, ...], tuple[int, ...]]]:
    """The keys, indices or attributes' names that lead to each leaf, and its shape."""

    def plain(step: Any) -> Any:
        return next((getattr(step, a) for a in ("key", "idx", "name") if hasattr(step, a)), step)

    return [(tuple(map(plain, path)), np.shape(y)) for path, y in jax.tree.leaves_with_path(x)]


def _names(x: Any) -> list[Any]:
    """The name of the first element of each leaf."""
    paths = [
        path if math.prod(shape) == 1 else path + (0,) * len(shape) for path, shape in _paths(x)
    ]
    return [path[0] if len(path) == 1 and isinstance(path[0], str) else path for path in paths]


def _variable(name: str | tuple[Any, ...], x: Any) -> int:
    wanted, start = (name,) if isinstance(name, str) else name, 0
    for path, shape in _paths(x):
        if wanted[: len(path)] == path:
            index = wanted[len(path) :]
            if not index and math.prod(shape) == 1:
                return start
            if len(index) == len(shape) and all(
                is_integer(i) and -size <= i < size for i, size in zip(index, shape, strict=True)
            ):
                return start + int(np.ravel_multi_index(index, shape, mode="wrap"))
            if path:
                raise ValueError(
                    f"partials: {name!r} must name one element, but x has shape {shape} there; "
                    f"name one as {path + (0,) * len(shape)}, or use jax.vmap for several points"
                )
        start += math.prod(shape)
    raise ValueError(f"partials: x has no coordinate {name!r}; it has {reprlib.repr(_names(x))}")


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
