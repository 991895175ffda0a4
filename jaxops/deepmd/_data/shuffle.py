"""Frames in a random order, each as many times as it has copies."""

import numpy as np

_MOST_LISTED = 2**16
_MOST_LISTED_PER_FRAME = 16


class Shuffle:
    """A permutation of all the copies or, if they are too many to list, independent draws."""

    def __init__(
        self, copies: np.ndarray, random: np.random.Generator | np.random.RandomState
    ) -> None:
        self.length = int(copies.sum())
        self._order = None
        if self.length <= max(_MOST_LISTED, _MOST_LISTED_PER_FRAME * len(copies)):
            self._order = random.permutation(np.repeat(np.arange(len(copies)), copies))
        else:
            self._ends = np.cumsum(copies)
            self._seed = int.from_bytes(random.bytes(16))

    def take(self, first: int, count: int) -> np.ndarray:
        """The frames at up to ``count`` places from ``first`` on. Every call gives the same."""
        if self._order is not None:
            return self._order[first : first + count]
        random = np.random.default_rng([self._seed, first])
        draws = random.integers(self.length, size=min(count, self.length - first))
        return np.searchsorted(self._ends, draws, side="right")
