"""Systems as the user counts them: a folder is one, and so is a file that was split into many."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._data.system import System


@dataclass(frozen=True, eq=False)
class SystemGroup:
    """One of deepmd-kit's systems, or all the systems of one file that ASE read."""

    name: str
    systems: tuple[System, ...]

    def chunks(self, limit: int | None = None) -> Iterator[Frames]:
        """The first ``limit`` frames in the order of the files, in pieces of bounded size."""
        if len(self.systems) == 1:
            return self.systems[0].chunks(limit)
        return self._chunks_of(self._frames()[:limit])

    def shuffled_chunks(
        self, random: np.random.RandomState, limit: int | None = None
    ) -> Iterator[Frames]:
        """``limit`` frames, chosen at random."""
        if len(self.systems) == 1:
            return self.systems[0].shuffled_chunks(random, limit)
        frames = self._frames()
        return self._chunks_of(frames[np.sort(random.permutation(len(frames))[:limit])])

    def _frames(self) -> np.ndarray:
        """A row for each frame of the file, in order: its system, and its index in that."""
        positions = [system.sets[0].positions for system in self.systems]
        systems = np.repeat(np.arange(len(positions)), [len(own) for own in positions])
        index = np.concatenate([np.arange(len(own)) for own in positions])
        return np.column_stack([systems, index])[np.concatenate(positions).argsort()]

    def _chunks_of(self, frames: np.ndarray) -> Iterator[Frames]:
        for run in np.split(frames, np.flatnonzero(np.diff(frames[:, 0])) + 1):
            system = self.systems[run[0, 0]]
            for start in range(0, len(run), system.chunk_size):
                yield system.read(0, run[start : start + system.chunk_size, 1])


def system_groups(systems: Sequence[System]) -> list[SystemGroup]:
    """Gather the systems of each file. They are next to each other, as `find_systems` has them."""
    return [
        SystemGroup(owner.name, tuple(members))
        for owner, members in itertools.groupby(systems, lambda system: system.file or system)
    ]
