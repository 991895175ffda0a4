"""The training loop, with its pauses for the learning curve, checkpoints and signals."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data import Frames
from jaxops.deepmd._files.checkpoint import Checkpoint, save_checkpoint
from jaxops.deepmd._training.curve import Curve, column_of
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.interrupts import StopRequest
from jaxops.deepmd._training.loss import curve_errors, mean_factors, weighted_mean
from jaxops.deepmd._training.progress import Progress
from jaxops.deepmd._training.trainer import Diverged, Trainer


class Loop:
    """One run, from a checkpoint to the last step or to a signal."""

    def __init__(
        self, config: TrainingInput, start: Checkpoint, feed: Feed, devices: Devices
    ) -> None:
        self.trainer = Trainer(config, start, devices, feed.shapes)
        self._config, self._feed = config, feed
        self._writes = devices.writes_files
        self._kept_steps = start.kept_steps
        self._saved_step: int | None = None
        validated = config.validation_data is not None
        self._curve = Curve(
            Path(config.training.disp_file), config.loss.terms, config.version, validated
        )

    def run(self, stop: StopRequest) -> None:
        """Train, after a first `save`. On return, the checkpoint holds the present state."""
        run, trainer = self._config.training, self.trainer
        first = trainer.step
        if self._writes and run.disp_training:
            self._curve.start(first)
        progress = Progress(first, run.numb_steps, run.time_training, quiet=not self._writes)
        try:
            with contextlib.closing(progress):
                while True:
                    ends = bool(trainer.signal) or trainer.issued == run.numb_steps
                    displays = run.disp_training and trainer.issued % run.disp_freq == 0
                    saves = trainer.issued > first and (ends or trainer.issued % run.save_freq == 0)
                    if displays or saves:
                        self._pause(progress, displays, saves)
                    if ends:
                        return
                    trainer.issue(self._feed.training(trainer.issued), stop.signal)
                    progress.advance(trainer.step)
        except Diverged as error:
            raise Diverged(
                f"{error}. Training has stopped, and {run.save_ckpt} holds step "
                f"{self._saved_step}. Check that batch's labels, or lower start_lr"
            ) from None

    def _pause(self, progress: Progress, displays: bool, saves: bool) -> None:
        trainer = self.trainer
        trainer.wait()
        progress.advance(trainer.step)
        # Weights count as good, and are saved, only once they have given a finite loss.
        work = self._feed.training(trainer.step)
        report = trainer.measure(work)
        trainer.require_finite(work, report)
        if displays:
            errors = [self._errors(report.sums, work.frames)]
            if self._config.validation_data:
                errors.insert(0, self._validation_errors(self._config.validation_data.numb_btch))
            if self._writes:
                self._curve.append(trainer.step, trainer.rate(trainer.step), *errors)
            columns = map(column_of, self._config.loss.terms)
            progress.report(trainer.step, {column: errors[0][column] for column in columns})
        if saves:
            self.save()

    def _errors(self, sums: np.ndarray, frames: Frames) -> dict[str, float]:
        factors = mean_factors(frames, self._config.loss)
        return curve_errors(sums, factors, self.trainer.prefactors(self.trainer.step))

    def _validation_errors(self, batches: int) -> dict[str, float]:
        trainer = self.trainer
        first = trainer.step // self._config.training.disp_freq * batches
        errors, atoms = [], []
        for position in range(first, first + batches):
            frames, pieces = self._feed.validation(position)
            sums = np.sum([trainer.measure(piece).sums for piece in pieces], axis=0)
            errors.append(self._errors(sums, frames))
            atoms.append(np.count_nonzero(frames.atype >= 0) / len(frames))
        return weighted_mean(errors, atoms)

    def save(self) -> None:
        run = self._config.training
        checkpoint = replace(self.trainer.checkpoint(), kept_steps=self._kept_steps)
        if self._writes:
            self._kept_steps = save_checkpoint(checkpoint, Path(run.save_ckpt), run.max_ckpt_keep)
        self._saved_step = checkpoint.step
