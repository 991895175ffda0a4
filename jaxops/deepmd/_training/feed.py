"""The batches of a run, read and searched in a thread of their own while the devices compute."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from jaxops.deepmd._capacity import round_up
from jaxops.deepmd._data import BatchStream, Frames, TrainingData
from jaxops.deepmd._engine.neighbor_list import NeighborSearch
from jaxops.deepmd._engine.survey import Survey, combined
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.settings import own_settings
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.padding import Share, own_share
from jaxops.deepmd._training.shapes import Demand, Shape, choose_shapes

_STEPS_AHEAD = 2
_SIZES_PER_DOUBLING = 8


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
        model: Model,
        devices: Devices,
    ) -> None:
        architecture = model.architecture
        self._data, self._model, self._devices = data, replace(model, params={}), devices
        training = _demands(data.training, training_surveys)
        # Validation goes in pieces no larger than a training batch, to need no more memory.
        most_atoms = max(demand.atoms for demand in training.values())
        validation = {
            name: replace(d, frames=min(d.frames, max(1, most_atoms // d.natoms)))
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
        key = _demand_key(self._data.validation, frames)
        size, shape = self._piece_sizes[key], self._validation_shapes[key]
        pieces = (frames[start : start + size] for start in range(0, len(frames), size))
        return frames, (self._reader.submit(self._work, x, shape).result() for x in pieces)

    def _read(self, step: int) -> Work:
        frames = _draw(self._data.training, step)
        return self._work(frames, self._training_shapes[_demand_key(self._data.training, frames)])

    def _work(self, frames: Frames, shape: Shape) -> Work:
        with own_settings():
            share = own_share(frames, shape, self._search, self._devices, self._model)
        return Work(frames, shape, share)


def _demands(stream: BatchStream | None, surveys: Sequence[Survey]) -> dict[str | int, Demand]:
    """The demands of the batches that can be drawn, by their `_demand_key`."""
    if stream is None:
        return {}
    demands: dict[str | int, Demand] = {}
    if (frames := stream.draws_per_batch) > 1:
        sizes, survey = [system.natoms for system in stream.systems], combined(surveys)
        atoms = round_up(frames * min(sizes), _SIZES_PER_DOUBLING)
        while atoms <= round_up(frames * max(sizes), _SIZES_PER_DOUBLING):
            demands[atoms] = Demand(frames, max(sizes), survey, atoms)
            atoms = round_up(atoms + 1, _SIZES_PER_DOUBLING)
        return demands
    drawn = zip(stream.systems, stream.batch_sizes, stream.probabilities, surveys, strict=True)
    for system, batch_size, probability, survey in drawn:
        frames = min(batch_size, max(int(frame_set.copies.sum()) for frame_set in system.sets))
        for name in (frame_set.name for frame_set in system.sets if probability):
            # A system may be listed twice, with two batch sizes.
            if name not in demands or demands[name].frames < frames:
                demands[name] = Demand(frames, system.natoms, survey)
    return demands


def _demand_key(stream: BatchStream, frames: Frames) -> str | int:
    """The name of the batch's set, or for a mixed batch its atoms, rounded up."""
    if stream.draws_per_batch == 1:
        return frames.source
    least = len(frames) * stream.least_natoms  # The frames of a system may hold padding too.
    return round_up(max(least, int((frames.atype >= 0).sum())), _SIZES_PER_DOUBLING)


def _draw(stream: BatchStream, position: int) -> Frames:
    if stream.position != position:
        stream.seek(position)
    return next(stream)
