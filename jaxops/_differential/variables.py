"""The elements of x, numbered in the order of its leaves, and the names that callers give them."""

import itertools
import math
import reprlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._static import is_integer

# A key of a dict, an index or a slice of a vector, or a path of those, such as ("x", 0).
Variable = str | int | slice | tuple[Any, ...]
FOR_BATCHES = "for several points, use jax.vmap or differential(..., batch_ndim=1)"


class Variables:
    """Errors begin with the `name` of the function that the user called."""

    def __init__(self, name: str, x: Any, batch_ndim: int) -> None:
        self.name, self.batch_ndim = name, batch_ndim
        self.leaves, tree = jax.tree.flatten(x)
        for path, leaf in jax.tree.leaves_with_path(x):
            if leaf.ndim < batch_ndim:
                raise ValueError(
                    f"{name}: batch_ndim is {batch_ndim}, but x{jax.tree_util.keystr(path)} has "
                    f"shape {leaf.shape}"
                )
        shapes = [leaf.shape[batch_ndim:] for leaf in self.leaves]
        self.starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        self.size = self.starts[-1]
        ranges = itertools.starmap(np.arange, itertools.pairwise(self.starts))
        self._numbers = jax.tree.unflatten(tree, list(map(np.reshape, ranges, shapes)))

    def named(self, variables: Sequence[Variable]) -> Any:
        """Their numbers: laid out as in x for one variable or for none, and in a row for more."""
        if len(variables) > 1:
            return np.concatenate([self.array([variable]).ravel() for variable in variables])
        if not variables:
            return self._numbers
        (variable,) = variables
        path, node = variable if isinstance(variable, tuple) else (variable,), self._numbers
        for depth, step in enumerate(path):
            if isinstance(node, np.ndarray):
                return self._indexed(node, path[depth:], variable, path[:depth])
            found = [child for key, child in children(node) if key == step]
            if not found:
                raise self._unknown(variable)
            (node,) = found
        return node

    def array(self, variables: Sequence[Variable]) -> np.ndarray:
        """`named` as one array, for an operator to which their order matters."""
        numbers = self.named(variables)
        if isinstance(numbers, np.ndarray):
            return numbers
        if _has_unordered_keys(jax.tree.structure(numbers)):
            raise ValueError(
                f"{self.name}: the order of x's elements is ambiguous, as JAX does not keep that "
                f"of a dict's keys; give the variables by name, from {self.listed()}"
            )
        return flat(numbers)

    def element(self, variable: Variable) -> int:
        numbers = flat(self.named([variable]))
        if numbers.size != 1:
            first = [self.name_of(int(number)) for number in numbers[:1]]
            raise ValueError(
                f"{self.name}: {variable!r} must name one element, but has {numbers.size}; "
                f"name one, as in {reprlib.repr(first)[1:-1]}, take grad for all, or {FOR_BATCHES}"
            )
        return int(numbers[0])

    def leaves_of(self, numbers: Any) -> set[int]:
        return set((np.searchsorted(self.starts, numbers, "right") - 1).ravel().tolist())

    def name_of(self, number: int) -> tuple[Any, ...]:
        path, numbers = next(x for x in _paths(self._numbers) if number in x[1])
        return path + tuple(np.argwhere(numbers == number)[0].tolist())

    def listed(self) -> str:
        names = (
            (repr(path[0] if len(path) == 1 else path) if path else "an array")
            + f" of shape {numbers.shape}" * (numbers.ndim > 0 or not path)
            for path, numbers in _paths(self._numbers)
        )
        return ", ".join(itertools.islice(names, 20)) or "no elements"

    def _indexed(self, numbers: np.ndarray, index: Any, variable: Variable, path: Any) -> Any:
        if not all(is_integer(i) or isinstance(i, slice) for i in index):
            raise self._unknown(variable)
        try:  # A plain scalar counts as a vector of one element.
            return np.asarray((numbers if path else np.atleast_1d(numbers))[index])
        except IndexError:
            raise self._unknown(variable) from None

    def _unknown(self, variable: Any) -> ValueError:
        hint = ". Several variables are separate arguments" * isinstance(variable, tuple | list)
        return ValueError(
            f"{self.name}: x has no variable {reprlib.repr(variable)}; it has {self.listed()}{hint}"
        )


def flat(numbers: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *map(np.ravel, jax.tree.leaves(numbers))])


def children(node: Any) -> list[tuple[Any, Any]]:
    """The key, index or attribute's name of each child of a pytree's root, and that child."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda inner: inner is not node)
    return [(_plain(path[0]), child) for path, child in found if path]


def _paths(tree: Any) -> list[tuple[tuple[Any, ...], np.ndarray]]:
    return [(tuple(map(_plain, path)), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _plain(step: Any) -> Any:
    return next((getattr(step, a) for a in ("key", "idx", "name") if hasattr(step, a)), step)


def _has_unordered_keys(tree: Any) -> bool:
    branches = [child for child in tree.children() if child.num_leaves]
    if len(branches) > 1:
        kind, _ = tree.node_data()
        if issubclass(kind, Mapping) and not issubclass(kind, OrderedDict):
            return True
    return any(map(_has_unordered_keys, branches))
