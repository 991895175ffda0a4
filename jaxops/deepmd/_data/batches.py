"""The endless sequence of batches that training consumes."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxops.deepmd._config import DataInput
from jaxops.deepmd._data import sampling
from jaxops.deepmd._data.frames import Frames, merged
from jaxops.deepmd._data.shuffle import Shuffle
from jaxops.deepmd._data.system import System
from jaxops.deepmd._errors import InputError

_DRAWS_PER_BLOCK = 4096
_DRAWING, _SHUFFLING = range(2)


class BatchStream:
    """Draws a system, then that system's next frames. A "mixed:n" batch is n such draws.

    The sequence is a function of the seed alone, so `position` is all that a checkpoint needs.
    """

    def __init__(self, systems: Sequence[System], options: DataInput, seed: int) -> None:
        self.systems = sampling.kept_systems(systems, options)
        self.batch_sizes = sampling.batch_sizes(self.systems, options)
        self.draws_per_batch = sampling.draws_per_batch(options)
        self.least_natoms = min(system.natoms for system in self.systems)
        self._seed = seed
        sized = list(zip(self.systems, self.batch_sizes, strict=True))
        self._set_starts = [_set_starts(system, size) for system, size in sized]
        # As in deepmd-kit, copies weigh a frame within its system, and not the system itself.
        self.batch_counts = np.array(
            [sum(max(1, own.nframes // size) for own in system.sets) for system, size in sized]
        )
        self.probabilities = sampling.probabilities(self.systems, self.batch_counts, options)
        self._shuffles: dict[int, tuple[tuple[int, int], Shuffle]] = {}
        self.seek(0)

    @property
    def position(self) -> int:
        """How many batches have been drawn."""
        return self._position // self.draws_per_batch

    def seek(self, position: int) -> None:
        """Continue as if ``position`` batches had been drawn. No frame is read."""
        self._position = position = position * self.draws_per_batch
        self._taken = np.zeros(len(self.systems), np.int64)
        for first in range(0, position + 1, _DRAWS_PER_BLOCK):
            self._draws = self._draw_systems(first // _DRAWS_PER_BLOCK)
            self._taken += np.bincount(self._draws[: position - first], minlength=len(self.systems))

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> Frames:
        drawn = [self._draw() for _ in range(self.draws_per_batch)]
        return merged(drawn) if len(drawn) > 1 else drawn[0]

    def _draw(self) -> Frames:
        system = int(self._draws[self._position % _DRAWS_PER_BLOCK])
        frames = self.systems[system].read(*self._choose(system, int(self._taken[system])))
        self._taken[system] += 1
        self._position += 1
        if self._position % _DRAWS_PER_BLOCK == 0:
            self._draws = self._draw_systems(self._position // _DRAWS_PER_BLOCK)
        return frames

    def sample(self, system_index: int, nbatch: int) -> Iterator[Frames]:
        """A system's first ``nbatch`` batches, for statistics. The stream does not move.

        A batch that repeats the one before is the same object, so it must not be changed.
        """
        previous, frames = None, None
        for count in range(nbatch * self.draws_per_batch):
            set_index, index = self._choose(system_index, count)
            if frames is None or previous != (set_index, index.tolist()):
                previous = set_index, index.tolist()
                frames = self.systems[system_index].read(set_index, index)
            yield frames

    def _draw_systems(self, block: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, _DRAWING, block])
        return random.choice(len(self.systems), _DRAWS_PER_BLOCK, p=self.probabilities)

    def _choose(self, system: int, count: int) -> tuple[int, np.ndarray]:
        """The set and the frames of the batch that a system yields after ``count`` others."""
        starts, size = self._set_starts[system], self.batch_sizes[system]
        epoch, count = divmod(count, starts[-1])
        set_index = bisect.bisect_right(starts, count) - 1
        frame_set, first = self.systems[system].sets[set_index], (count - starts[set_index]) * size
        if frame_set.nframes == 1:  # Seeding a shuffle would cost more than reading the frame.
            return set_index, np.zeros(min(size, int(frame_set.copies[0]) - first), np.int64)
        return set_index, self._shuffle(system, epoch, set_index).take(first, size)

    def _shuffle(self, system: int, epoch: int, set_index: int) -> Shuffle:
        visit = (epoch, set_index)
        if system not in self._shuffles or self._shuffles[system][0] != visit:
            random = np.random.default_rng([self._seed, _SHUFFLING, system, *visit])
            copies = self.systems[system].sets[set_index].copies
            self._shuffles[system] = visit, Shuffle(copies, random)
        return self._shuffles[system][1]


def _set_starts(system: System, batch_size: int) -> list[int]:
    """How many batches precede each set in a walk through the system, and then their total."""
    totals = [int(frame_set.copies.sum()) for frame_set in system.sets]
    if not any(totals):
        raise InputError(f"{system.name} has no frame to draw: numb_copy is 0 for every one")
    batches = (max(1, total // batch_size) if total else 0 for total in totals)
    return list(itertools.accumulate(batches, initial=0))
