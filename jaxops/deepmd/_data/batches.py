"""The endless sequence of batches that training consumes."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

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
        self._sets = [
            (system, index) for system in self.systems for index in range(len(system.sets))
        ]
        # The number of each set's first frame, and the place of each system's first set among them.
        self._first_frames = _starts(system.sets[index].nframes for system, index in self._sets)
        self._first_sets = _starts(len(system.sets) for system in self.systems)
        self._block = (-1, np.zeros(0, np.int64))
        self._counted, self._taken = 0, np.zeros(len(self.systems), np.int64)
        self.position = 0

    def draw(self, first: int, count: int) -> list[np.ndarray]:
        """The frame numbers of ``count`` batches, from the position ``first`` on. None is read.

        The numbers count through `systems`, in the order of their `System.chunks`.
        """
        start, stop = first * self.draws_per_batch, (first + count) * self.draws_per_batch
        self._count_up_to(start)
        drawn = []
        for systems in self._systems_drawn(start, stop):
            for system in systems.tolist():
                set_index, index = self._choose(system, int(self._taken[system]))
                drawn.append(index + self._first_frames[self._first_sets[system] + set_index])
                self._taken[system] += 1
                self._counted += 1
        if self.draws_per_batch == 1:
            return drawn
        return list(np.array(drawn, np.int64).reshape(count, self.draws_per_batch))

    def read(self, numbers: np.ndarray) -> Frames:
        """The frames of one batch that `draw` gave."""
        if self.draws_per_batch == 1:
            return self._read(numbers)
        return merged([self._read(one) for one in numbers[:, None]])

    def where(self, number: int) -> str:
        """Name a frame as the user would look for it."""
        return self._read(np.array([number])).where(0)

    def seek(self, position: int) -> None:
        """Continue as if ``position`` batches had been drawn."""
        self.position = position

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> Frames:
        self.position += 1
        return self.read(self.draw(self.position - 1, 1)[0])

    def _read(self, numbers: np.ndarray) -> Frames:
        place = bisect.bisect_right(self._first_frames, numbers[0]) - 1
        system, set_index = self._sets[place]
        return system.read(set_index, numbers - self._first_frames[place])

    def _count_up_to(self, draw: int) -> None:
        """Make `_taken` say how often each system comes before this draw, forwards or back."""
        sign = 1 if draw > self._counted else -1
        for systems in self._systems_drawn(*sorted((self._counted, draw))):
            self._taken += sign * np.bincount(systems, minlength=len(self.systems))
        self._counted = draw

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

    def _systems_drawn(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The system of each of these draws, a block at a time."""
        while start < stop:
            block, offset = divmod(start, _DRAWS_PER_BLOCK)
            if self._block[0] != block:
                random = np.random.default_rng([self._seed, _DRAWING, block])
                systems = random.choice(len(self.systems), _DRAWS_PER_BLOCK, p=self.probabilities)
                self._block = block, systems
            yield self._block[1][offset : offset + stop - start]
            start += _DRAWS_PER_BLOCK - offset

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
    return _starts(batches)


def _starts(lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))
