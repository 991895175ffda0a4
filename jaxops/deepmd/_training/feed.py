"""The batches of a run, each with the shape that it is padded to."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxops.deepmd._data import BatchStream, Frames, TrainingData
from jaxops.deepmd._data.survey import SystemSurvey
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._training.shapes import Demand, Shape, choose_shapes


class Work(NamedTuple):
    """Some frames, and the shape to pad them to."""

    frames: Frames
    shape: Shape


class Feed:
    """The batches as functions of the step, so that a restart meets the same ones."""

    def __init__(
        self,
        data: TrainingData,
        training_surveys: Sequence[SystemSurvey],
        validation_surveys: Sequence[SystemSurvey],
        model: Model,
        devices: int,
    ) -> None:
        self._data = data
        training = _demands(data.training, training_surveys)
        # Validation goes in pieces no larger than a training batch, to need no more memory.
        most_atoms = max(demand.frames * demand.natoms for demand in training.values())
        validation = {
            name: dataclasses.replace(d, frames=min(d.frames, max(1, most_atoms // d.natoms)))
            for name, d in _demands(data.validation, validation_surveys).items()
        }
        shapes, self.plans = choose_shapes(
            [*training.values(), *validation.values()],
            model.architecture,
            devices,
            model.needs_ordered_slots,
        )
        self._training_shapes = dict(zip(training, shapes, strict=False))
        self._validation_shapes = dict(zip(validation, shapes[len(training) :], strict=True))
        self._piece_sizes = {name: demand.frames for name, demand in validation.items()}
        self._latest: tuple[int, Work] | None = None

    def training(self, step: int) -> Work:
        if self._latest is None or self._latest[0] != step:
            frames = _draw(self._data.training, step)
            self._latest = step, Work(frames, self._training_shapes[frames.source])
        return self._latest[1]

    def validation(self, position: int) -> tuple[Frames, Iterator[Work]]:
        """One validation batch, whole and in pieces."""
        assert self._data.validation is not None
        frames = _draw(self._data.validation, position)
        size, shape = self._piece_sizes[frames.source], self._validation_shapes[frames.source]
        starts = range(0, len(frames), size)
        return frames, (Work(frames[start : start + size], shape) for start in starts)


def _demands(stream: BatchStream | None, surveys: Sequence[SystemSurvey]) -> dict[str, Demand]:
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
