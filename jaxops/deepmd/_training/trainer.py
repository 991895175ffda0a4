"""The state on the devices, and the steps that are issued to them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from jaxops.deepmd._capacity import until_sufficient
from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._files.checkpoint import Checkpoint
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._training import schedule
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.embedding import TRAINING_TOLERANCE, refined_edges
from jaxops.deepmd._training.feed import Work
from jaxops.deepmd._training.loss import mean_factors
from jaxops.deepmd._training.padding import targets
from jaxops.deepmd._training.shapes import Shape
from jaxops.deepmd._training.step import DRY_RUN, Control, Program, Report, State, train_step

# Dry runs borrow the training step, until a program without the gradient pays for its compilation.
_BORROWED_RUNS = 100


class Diverged(FloatingPointError):
    """The numbers have gone where training cannot follow."""


class Trainer:
    """Applies steps in order, and redoes one for which the embedding table was too coarse."""

    def __init__(
        self, config: TrainingInput, start: Checkpoint, devices: Devices, shapes: Sequence[Shape]
    ) -> None:
        self.step = start.step  # As far as reports have been read.
        self.signal = 0  # The stop signal that any process has passed to a step.
        self._config, self._devices = config, devices
        self._pending: deque[tuple[Work, Report]] = deque()
        self._dry_runs: Counter[Shape] = Counter()
        self._model = replace(start.model, params={})
        self._settings = start.settings
        self._dtype = start.model.architecture.dtype
        trees = [start.model.params, start.first_moment, start.second_moment]
        if shapes[0].tiling.fixed_types is None:
            trees = [start.model.architecture.fitting.stacked(tree, np) for tree in trees]
        adam = optax.ScaleByAdamState(np.int32(start.step), *trees[1:])
        # Copies, because the step overwrites its state in place.
        self._state = devices.replicate(jax.tree.map(np.array, State(trees[0], adam)))
        self._statistics = devices.replicate(start.model.compact_statistics())
        self._edges = devices.replicate(start.edges)

    @property
    def issued(self) -> int:
        """The number of the next step to `issue`."""
        return self.step + len(self._pending)

    def rate(self, step: int) -> float:
        total = self._config.training.numb_steps
        return schedule.learning_rate(self._config.learning_rate, total, step)

    def prefactors(self, step: int) -> np.ndarray:
        fraction = self.rate(step) / self._config.learning_rate.start_lr
        return schedule.prefactors(self._config.loss, fraction)

    def issue(self, work: Work, signal: int) -> None:
        """Start a step, and only then read the report of the last, so that no device idles."""
        self._pending.append((work, self._launch(work, self.issued, signal)))
        if len(self._pending) > 1:
            self._finish_step()

    def wait(self) -> None:
        """Finish all issued steps."""
        while self._pending:
            self._finish_step()

    def measure(self, work: Work) -> Report:
        """The errors of the present weights on some frames. All steps must be finished."""
        self._dry_runs[work.shape] += 1
        return self._settled(work, self._launch(work, DRY_RUN), DRY_RUN)

    def require_finite(self, work: Work, report: Report) -> None:
        if not np.isfinite(report.loss):
            raise Diverged(
                f"the loss is {report.loss} at step {self.step}, on the batch that starts with "
                f"{work.frames.where(0)}"
            )

    def model(self) -> Model:
        return replace(self._model, params=self._as_stored(self._state.params))

    def checkpoint(self) -> Checkpoint:
        """The present state. All steps must be finished."""
        model, (mu, nu) = self.model(), map(self._as_stored, self._state.adam[1:])
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((model.params, mu, nu))):
            raise Diverged(f"the weights or their moments are not finite at step {self.step}")
        return Checkpoint(self.step, model, mu, nu, _on_host(self._edges), self._settings)

    def _as_stored(self, tree: Params) -> Params:
        return self._model.architecture.fitting.unstacked(_on_host(tree))

    def _launch(self, work: Work, step: int, signal: int = 0) -> Report:
        config, shape, devices = self._config, work.shape, self._devices
        program = Program(
            self._model.architecture,
            config.optimizer,
            config.loss.relative_f,
            shape,
            devices.mesh,
            with_gradient=step != DRY_RUN or self._dry_runs[shape] <= _BORROWED_RUNS,
        )
        now = max(step, self.step)
        with np.errstate(over="ignore"):  # What overflows float32 is reported as a non-finite loss.
            known = targets(work.frames, shape, config.loss, self._model.bias, self._dtype)
            weights = self.prefactors(now) * mean_factors(work.frames, config.loss)
            rate, weights = (np.asarray(x, self._dtype) for x in (self.rate(now), weights))
        control = Control(np.int32(step), rate, weights, np.int32(signal))
        batch = devices.split((work.share, *devices.repeated((known, control))))
        self._state, report = train_step(program, self._state, self._statistics, self._edges, batch)
        return report

    def _finish_step(self) -> None:
        work, report = self._pending.popleft()
        report = _on_host(report)
        self.signal = self.signal or int(report.signal)
        if report.applied:
            self.step += 1
            return
        self.require_finite(work, self._settled(work, report, self.step))
        self.step += 1
        if self._pending:  # That step was out of turn behind the refused one.
            behind, _ = self._pending.pop()
            self._pending.append((behind, self._launch(behind, self.step)))

    def _settled(self, work: Work, report: Report, step: int) -> Report:
        """Redo the work until nothing but its loss can be at fault."""
        reports = [report]
        return until_sufficient(
            lambda: _on_host(reports.pop() if reports else self._launch(work, step)), self._refine
        )

    def _refine(self, report: Report) -> bool:
        if report.table_error.force <= TRAINING_TOLERANCE:
            return False
        edges = refined_edges(self.model(), np.array(self._edges), report.table_error, self.step)
        self._edges = self._devices.replicate(edges)
        return True


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)
