"""The batches of a run, read and searched in a thread of their own while the devices compute."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from jaxops.deepmd._data import BatchStream, Frames, TrainingData
from jaxops.deepmd._data.neighbor_list import NeighborSearch
from jaxops.deepmd._data.survey import Survey
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._settings import own_settings
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.padding import Share, own_share
from jaxops.deepmd._training.shapes import Demand, Shape, choose_shapes

_STEPS_AHEAD = 2


class Work(NamedTuple):
    """Some frames, the shape to pad them to, and this process's share of their pairs."""

    frames: Frames
    shape: Shape
    share: Share


class Feed:
    """The batches as functions of the step, so that a restart meets the same ones."""

    def __init__(
        self,
        data: TrainingData,
        training_surveys: Sequence[Survey],
        validation_surveys: Sequence[Survey],
        architecture: Architecture,
        devices: Devices,
    ) -> None:
        self._data, self._dtype, self._devices = data, architecture.dtype, devices
        training = _demands(data.training, training_surveys)
        # Validation goes in pieces no larger than a training batch, to need no more memory.
        most_atoms = max(demand.atoms for demand in training.values())
        validation = {
            name: dataclasses.replace(d, frames=min(d.frames, max(1, most_atoms // d.natoms)))
            for name, d in _demands(data.validation, validation_surveys).items()
        }
        demands = [*training.values(), *validation.values()]
        shapes = choose_shapes(demands, architecture, devices.count)
        self.shapes = list(dict.fromkeys(shapes))
        self._training_shapes = dict(zip(training, shapes, strict=False))
        self._validation_shapes = dict(zip(validation, shapes[len(training) :], strict=True))
        self._piece_sizes = {name: demand.frames for name, demand in validation.items()}
        most_neighbors = max(shape.neighbors for shape in self.shapes)
        self._search = NeighborSearch(architecture.rcut, least_capacity=most_neighbors)
        self._reader = ThreadPoolExecutor(1, "jaxops-reader")
        self._ahead: dict[int, Future[Work]] = {}

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def training(self, step: int) -> Work:
        """A fault in a later batch is raised only when its step is asked for."""
        self._ahead = {
            later: self._ahead.get(later) or self._reader.submit(self._read, later)
            for later in range(step, step + 1 + _STEPS_AHEAD)
        }
        return self._ahead[step].result()

    def validation(self, position: int) -> tuple[Frames, Iterator[Work]]:
        """One validation batch, whole and in pieces."""
        assert self._data.validation is not None
        frames = self._reader.submit(_draw, self._data.validation, position).result()
        size, shape = self._piece_sizes[frames.source], self._validation_shapes[frames.source]
        pieces = (frames[start : start + size] for start in range(0, len(frames), size))
        return frames, (self._reader.submit(self._work, x, shape).result() for x in pieces)

    def _read(self, step: int) -> Work:
        frames = _draw(self._data.training, step)
        return self._work(frames, self._training_shapes[frames.source])

    def _work(self, frames: Frames, shape: Shape) -> Work:
        with own_settings():
            share = own_share(frames, shape, self._search, self._devices, self._dtype)
        return Work(frames, shape, share)


def _demands(stream: BatchStream | None, surveys: Sequence[Survey]) -> dict[str, Demand]:
    """The demand of each set that can be drawn, by the set's name."""
    if stream is None:
        return {}
    demands: dict[str, Demand] = {}
    drawn = zip(stream.systems, stream.batch_sizes, stream.probabilities, surveys, strict=True)
    for system, batch_size, probability, survey in drawn:
        frames = min(batch_size, max(int(frame_set.copies.sum()) for frame_set in system.sets))
        for name in (frame_set.name for frame_set in system.sets if probability):
            # A system may be listed twice, with two batch sizes.
            if name not in demands or demands[name].frames < frames:
                demands[name] = Demand(frames, system.natoms, survey)
    return demands


def _draw(stream: BatchStream, position: int) -> Frames:
    if stream.position != position:
        stream.seek(position)
    return next(stream)
