"""The training loop: blocks of steps, between pauses for the curve, checkpoints and signals."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxops.deepmd._config import TERMS, TrainingInput
from jaxops.deepmd._engine.plan import until_sufficient
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.refiner import Refiner
from jaxops.deepmd._files.checkpoint import Checkpoint, save_checkpoint
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._training import schedule
from jaxops.deepmd._training.curve import Curve, column_of
from jaxops.deepmd._training.devices import Devices, StopRequest
from jaxops.deepmd._training.feed import Feed, Page
from jaxops.deepmd._training.step import TOLERANCE, Control, Program, Report, State, train_block

_log = logging.getLogger(__name__)

_BLOCK_SECONDS = 1.0  # A signal waits for the end of the block.
# Measuring borrows the training program, until one without the gradient pays for its compilation.
_BORROWED_STEPS = 200
_SECONDS_BETWEEN_LINES = 60
_QUANTITIES = {
    "rmse_e": "energy {:.2e} eV/atom",
    "rmse_f": "force {:.2e} eV/Å",
    "rmse_v": "virial {:.2e} eV/atom",
    "rmse_ae": "atomic energy {:.2e} eV",
    "rmse_pf": "weighted force {:.2e} eV/Å",
}


class Diverged(FloatingPointError):
    """The numbers have gone where training cannot follow."""


class Loop:
    """One run, from a checkpoint to the last step or to a signal."""

    def __init__(
        self, config: TrainingInput, start: Checkpoint, feed: Feed, devices: Devices
    ) -> None:
        self.step, self.signal = start.step, 0  # The signal that any process has got.
        self._config, self._feed, self._devices, loss = config, feed, devices, config.loss
        a, plans = start.model.architecture, tuple(feed.plans)
        self._programs = programs_for(a)
        self._program = Program(config.optimizer, loss.terms, loss.relative_f, plans, devices.mesh)
        trees = [start.model.params, start.first_moment, start.second_moment]
        if plans[0].fixed_types is None:
            trees = [a.fitting.stacked(tree, np) for tree in trees]
        # Copies, because a block overwrites its state in place.
        self._state = devices.replicate(_on_host(State._make([*trees, np.int32(start.step)])))
        constants = start.model.compact_statistics(), start.edges, feed.store
        self._statistics, self._edges, self._store = devices.replicate(constants)
        bare = replace(start.model, params={})
        self._saved = replace(start, model=bare, first_moment={}, second_moment={})
        self._placed: tuple[Page | None, Any] = None, None
        self._measured = 0
        run, validated = config.training, config.validation_data is not None
        self._curve = Curve(Path(run.disp_file), loss.terms, config.version, validated)

    def run(self, stop: StopRequest) -> None:
        """Train, after a first `save`. On return, the checkpoint holds the present state."""
        run, first, length = self._config.training, self.step, 1
        if self._devices.writes_files and run.disp_training:
            self._curve.start(first)
        quiet = not self._devices.writes_files or None
        bar = tqdm(initial=first, total=run.numb_steps, unit="step", smoothing=0.05, disable=quiet)
        self._last_line = first, time.monotonic()
        periods = [run.save_freq, *[run.disp_freq] * run.disp_training]
        try:
            self._pause(may_display=True, saves=False)
            while self.step < run.numb_steps and not self.signal:
                (page, place), before = self._feed.training(self.step), self.step
                ends = [length, len(page.batches) - place, run.numb_steps - before]
                end = place + min(*ends, *(period - before % period for period in periods))
                began = time.monotonic()
                report = self._block(page, Control(place, end, True, stop.signal))
                self._require_finite(page, report)
                pace = (time.monotonic() - began) / max(1, self.step - before)
                # It at most doubles, since a few small batches say little about the next ones.
                length = int(np.clip(_BLOCK_SECONDS / pace, 1, 2 * min(length, len(page.batches))))
                bar.update(self.step - before)
                if before == first:  # Compilation would spoil the first estimates.
                    bar.unpause()
                    self._last_line = self.step, time.monotonic()
                elif bar.disable and time.monotonic() - self._last_line[1] > _SECONDS_BETWEEN_LINES:
                    self._report({})
                is_last = self.signal or self.step == run.numb_steps
                saves = self.step > self._saved.step and (is_last or not self.step % run.save_freq)
                self._pause(may_display=self.step > before, saves=bool(saves))
        except Diverged as error:
            raise Diverged(
                f"{error}. Training has stopped, and {run.save_ckpt} holds step "
                f"{self._saved.step}. Check that batch's labels, or lower start_lr"
            ) from None
        finally:
            bar.close()

    def model(self) -> Model:
        return replace(self._saved.model, params=self._as_stored(self._state.params))

    def save(self) -> None:
        model, (mean, square) = self.model(), map(self._as_stored, self._state[1:3])
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((model.params, mean, square))):
            raise Diverged(f"the weights or their moments are not finite at step {self.step}")
        run, now = self._config.training, replace(self._saved, step=self.step)
        if self._devices.writes_files:
            moments = {"first_moment": mean, "second_moment": square}
            whole = replace(now, model=model, edges=_on_host(self._edges), **moments)
            kept = save_checkpoint(whole, Path(run.save_ckpt), run.max_ckpt_keep)
            now = replace(now, kept_steps=kept)
        self._saved = now

    def _as_stored(self, tree: Any) -> Any:
        return self._saved.model.architecture.fitting.unstacked(_on_host(tree))

    def _block(self, page: Page, control: Control) -> Report:
        """Run the steps, and go on after any for which the table had to be refined."""
        if self._placed[0] is not page:
            self._placed = page, self._devices.replicate((page.store, page.steps))
        (store, steps), program, sums = self._placed[1], self._program, []
        self._measured += 0 if control.applies else control.end - control.first
        if not control.applies and self._measured > _BORROWED_STEPS * len(program.plans):
            program = replace(program, with_gradient=False)
        call = self._programs.jit(train_block, "program", donate_argnums=0)

        def run() -> Report:
            nonlocal control
            operands = self._statistics, self._edges, store or self._store, steps
            rows = self._devices.row_for_each(np.array(control, np.int32))
            self._state, report = call(self._state, *operands, rows, program=program)
            report = jax.device_get(report)
            self.step += control.applies * (int(report.reached) - control.first)
            self.signal = self.signal or int(report.signal)
            control = control._replace(first=int(report.reached))
            sums.append(report.sums)
            return report

        def refine(report: Report) -> bool:
            error, _, largest_input = map(float, report.table_error)
            if is_inexact := not error <= TOLERANCE:  # Every process finds the same edges.
                edges = Refiner(self.model()).refined(
                    np.array(self._edges), error / TOLERANCE, largest_input, f"step {self.step}: "
                )
                self._edges = self._devices.replicate(edges)
            return is_inexact

        return until_sufficient(run, refine)._replace(sums=sum(sums))

    def _require_finite(self, page: Page, report: Report) -> None:
        if not np.isfinite(report.loss):
            where = self._feed.where(page.batches[self.step % self._feed.page_steps])
            raise Diverged(
                f"the loss is {report.loss} at step {self.step}, on the batch that starts with "
                f"{where}"
            )

    def _pause(self, may_display: bool, saves: bool) -> None:
        config, run = self._config, self._config.training
        displays = may_display and run.disp_training and self.step % run.disp_freq == 0
        if not (displays or saves):
            return
        # Weights count as good, and are saved, only once they have given a finite loss.
        page, place = self._feed.training(self.step)
        report = self._block(page, Control(place, place + 1, False, 0))
        self._require_finite(page, report)
        if displays:
            rate = schedule.learning_rate(config.learning_rate, run.numb_steps, self.step)
            prefactors = schedule.prefactors(config, rate)
            errors = [_errors(report.sums, page.terms[place], prefactors)]
            if config.validation_data:
                errors.insert(0, self._validate(config.validation_data.numb_btch, prefactors))
            if self._devices.writes_files:
                self._curve.append(self.step, rate, *errors)
            self._report(errors[0])
        if saves:
            self.save()

    def _validate(self, batches: int, prefactors: np.ndarray) -> dict[str, float]:
        """Each column's mean over the batches that have its label, weighted by frame size."""
        first = self.step // self._config.training.disp_freq * batches
        errors, sizes, missing = [], [], []
        for position in range(first, first + batches):
            sums, terms, atoms, frames = 0, 0, 0, 0
            for page in self._feed.validation(position):
                sums += self._block(page, Control(0, len(page.batches), False, 0)).sums
                terms, atoms = terms + page.terms.sum(axis=0), atoms + page.atoms
                frames += sum(map(len, page.batches))
            errors.append(_errors(sums, terms, prefactors))
            sizes.append(atoms / frames)
            missing.append(np.append(False, terms == 0))
        table = np.ma.masked_array([[*x.values()] for x in errors], missing)
        return dict(zip(errors[0], np.ma.average(table, 0, sizes).filled(np.nan), strict=True))

    def _report(self, errors: Mapping[str, float]) -> None:
        """Log a line with these errors, and the pace since the last line."""
        run, (last_step, last_time), now = self._config.training, self._last_line, time.monotonic()
        known = {column: x for column, x in errors.items() if not math.isnan(x)}
        words = [f"step {self.step}/{run.numb_steps}"]
        words += [text.format(known[name]) for name, text in _QUANTITIES.items() if name in known]
        if self.step > last_step:
            pace = (now - last_time) / (self.step - last_step)
            words += [f"{pace * 1000:.1f} ms/step"] * run.time_training
            words += [f"ETA {tqdm.format_interval(pace * (run.numb_steps - self.step))}"]
        self._last_line = self.step, now
        _log.info("  ".join(words))


def _errors(sums: Any, terms: Any, prefactors: np.ndarray) -> dict[str, float]:
    """A batch's root mean squares by column name, NaN for a missing label."""
    for_loss, for_curve = sums / np.maximum(terms, 1)
    roots: Iterable[float] = np.where(terms > 0, np.sqrt(for_curve), np.nan)
    errors = dict(zip(map(column_of, TERMS), roots, strict=True))
    return {"rmse": math.sqrt(prefactors @ for_loss), **errors}


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)
