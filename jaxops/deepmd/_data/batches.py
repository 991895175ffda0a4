"""The endless sequence of batches that training consumes."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxops.deepmd._data import sampling
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._data.system import System
from jaxops.deepmd._input import DataInput

_DRAWS_PER_BLOCK = 4096
_DRAWING, _SHUFFLING = range(2)


class BatchStream:
    """Draws a system, then that system's next frames.

    The sequence is a function of the seed alone, so `position` is all that a checkpoint needs.
    """

    def __init__(self, systems: Sequence[System], options: DataInput, seed: int) -> None:
        self.systems = sampling.kept_systems(systems, options)
        self.batch_sizes = sampling.batch_sizes(self.systems, options)
        self._seed = seed
        # For each system, how many batches precede each of its sets, and then their total.
        self._set_starts = [
            np.cumsum([0, *(max(1, frame_set.nframes // size) for frame_set in system.sets)])
            for system, size in zip(self.systems, self.batch_sizes, strict=True)
        ]
        batches = np.array([starts[-1] for starts in self._set_starts])
        self.probabilities = sampling.probabilities(self.systems, batches, options)
        self._shuffles: dict[int, tuple[tuple[int, int], np.ndarray]] = {}
        self.seek(0)

    @property
    def position(self) -> int:
        """How many batches have been drawn."""
        return self._position

    def seek(self, position: int) -> None:
        """Continue as if ``position`` batches had been drawn. No frame is read."""
        self._position = position
        self._taken = np.zeros(len(self.systems), np.int64)
        for first in range(0, position + 1, _DRAWS_PER_BLOCK):
            self._draws = self._draw_systems(first // _DRAWS_PER_BLOCK)
            self._taken += np.bincount(self._draws[: position - first], minlength=len(self.systems))

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> Frames:
        system = int(self._draws[self._position % _DRAWS_PER_BLOCK])
        frames = self._batch(system, int(self._taken[system]))
        self._taken[system] += 1
        self._position += 1
        if self._position % _DRAWS_PER_BLOCK == 0:
            self._draws = self._draw_systems(self._position // _DRAWS_PER_BLOCK)
        return frames

    def sample(self, system_index: int, nbatch: int) -> Iterator[Frames]:
        """A system's first ``nbatch`` batches, for statistics. The stream does not move."""
        return (self._batch(system_index, count) for count in range(nbatch))

    def _draw_systems(self, block: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, _DRAWING, block])
        return random.choice(len(self.systems), _DRAWS_PER_BLOCK, p=self.probabilities)

    def _batch(self, system: int, count: int) -> Frames:
        """The batch that a system yields after ``count`` others."""
        starts, size = self._set_starts[system], self.batch_sizes[system]
        epoch, count = divmod(count, int(starts[-1]))
        set_index = int(np.searchsorted(starts, count, side="right")) - 1
        first = (count - starts[set_index]) * size
        order = self._shuffle(system, epoch, set_index)
        return self.systems[system].read(set_index, order[first : first + size])

    def _shuffle(self, system: int, epoch: int, set_index: int) -> np.ndarray:
        visit = (epoch, set_index)
        if system not in self._shuffles or self._shuffles[system][0] != visit:
            random = np.random.default_rng([self._seed, _SHUFFLING, system, *visit])
            nframes = self.systems[system].sets[set_index].nframes
            self._shuffles[system] = visit, random.permutation(nframes)
        return self._shuffles[system][1]
