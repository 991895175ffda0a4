"""The training loop, with its pauses for the learning curve, checkpoints and signals."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxops.deepmd._input import TrainingInput
from jaxops.deepmd._training.checkpoint import Checkpoint, save_checkpoint
from jaxops.deepmd._training.curve import COLUMN_OF_LABEL, Curve
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.interrupts import StopRequest
from jaxops.deepmd._training.loss import curve_errors, weighted_mean
from jaxops.deepmd._training.progress import Progress
from jaxops.deepmd._training.trainer import Diverged, Trainer


class Loop:
    """One run, from a checkpoint to the last step or to a signal."""

    def __init__(
        self, config: TrainingInput, start: Checkpoint, feed: Feed, devices: Devices
    ) -> None:
        self.trainer = Trainer(config, start, feed.plans, devices)
        self._config, self._feed = config, feed
        self._writes = devices.writes_files
        self._kept_steps = start.kept_steps
        self._saved_step: int | None = None
        validated = config.validation_data is not None
        self._curve = Curve(
            Path(config.training.disp_file), config.loss.labels, config.version, validated
        )

    def run(self, stop: StopRequest) -> None:
        """Train. On return, the checkpoint holds the present state."""
        run, trainer = self._config.training, self.trainer
        first = trainer.step
        if self._writes and run.disp_training:
            self._curve.start(first)
        # Saving at once lets a run that is killed early restart, and not from another run's file.
        self._save()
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
            errors = [curve_errors(report.sums, work.frames, trainer.prefactors(trainer.step))]
            if self._config.validation_data:
                errors.insert(0, self._validation_errors(self._config.validation_data.numb_btch))
            if self._writes:
                self._curve.append(trainer.step, trainer.rate(trainer.step), *errors)
            columns = [COLUMN_OF_LABEL[label] for label in self._config.loss.labels]
            progress.report(trainer.step, {column: errors[0][column] for column in columns})
        if saves:
            self._save()

    def _validation_errors(self, batches: int) -> dict[str, float]:
        trainer = self.trainer
        first = trainer.step // self._config.training.disp_freq * batches
        errors, atoms = [], []
        for position in range(first, first + batches):
            frames, pieces = self._feed.validation(position)
            sums = np.sum([trainer.measure(piece).sums for piece in pieces], axis=0)
            errors.append(curve_errors(sums, frames, trainer.prefactors(trainer.step)))
            atoms.append(np.count_nonzero(frames.atype >= 0) / len(frames))
        return weighted_mean(errors, atoms)

    def _save(self) -> None:
        run = self._config.training
        checkpoint = replace(self.trainer.checkpoint(), kept_steps=self._kept_steps)
        if self._writes:
            self._kept_steps = save_checkpoint(checkpoint, Path(run.save_ckpt), run.max_ckpt_keep)
        self._saved_step = checkpoint.step
