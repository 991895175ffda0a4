"""The state on the devices, and the steps that are issued to them."""

import logging
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from jaxops._neighbors.plan import Plan
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import TrainingInput
from jaxops.deepmd._model.model import Model
from jaxops.deepmd._training import schedule
from jaxops.deepmd._training.checkpoint import Checkpoint
from jaxops.deepmd._training.devices import Devices
from jaxops.deepmd._training.embedding import TOLERANCE, refined_edges
from jaxops.deepmd._training.feed import Work
from jaxops.deepmd._training.loss import mean_factors
from jaxops.deepmd._training.padding import pad_frames
from jaxops.deepmd._training.shapes import Shape
from jaxops.deepmd._training.step import DRY_RUN, Control, Program, Report, State, train_step

_log = logging.getLogger(__name__)

# Dry runs borrow the training step, until a program without the gradient pays for its compilation.
_BORROWED_RUNS = 100
_MAX_REDOS = 50


class Diverged(FloatingPointError):
    """The numbers have gone where training cannot follow."""


class Trainer:
    """Applies steps in order, and redoes one that the search or the embedding was too small for."""

    def __init__(
        self,
        config: TrainingInput,
        start: Checkpoint,
        plans: Mapping[Shape, Plan],
        devices: Devices,
    ) -> None:
        self.step = start.step  # As far as reports have been read.
        self.signal = 0  # The stop signal that any process has passed to a step.
        self._config, self._devices = config, devices
        self._plans = {
            shape: _restored(plan, start.searches, shape) for shape, plan in plans.items()
        }
        self._flying: deque[tuple[Work, Report]] = deque()
        self._dry_runs: Counter[Shape] = Counter()
        self._model = replace(start.model, params={})
        self._settings = start.settings
        self._dtype = start.model.architecture.dtype
        adam = optax.ScaleByAdamState(np.int32(start.step), start.first_moment, start.second_moment)
        # Copies, because the step overwrites its state in place.
        self._state = devices.replicate(jax.tree.map(np.array, State(start.model.params, adam)))
        self._statistics = devices.replicate(
            jax.tree.map(lambda array: np.asarray(array, self._dtype), start.model.statistics)
        )
        self._edges = devices.replicate(start.edges)

    @property
    def issued(self) -> int:
        """The number of the next step to `issue`."""
        return self.step + len(self._flying)

    def rate(self, step: int) -> float:
        total = self._config.training.numb_steps
        return schedule.learning_rate(self._config.learning_rate, total, step)

    def prefactors(self, step: int) -> np.ndarray:
        fraction = self.rate(step) / self._config.learning_rate.start_lr
        return schedule.prefactors(self._config.loss, fraction)

    def issue(self, work: Work, signal: int) -> None:
        """Start a step, and only then read the report of the last, so that no device idles."""
        self._flying.append((work, self._launch(work, self.issued, signal)))
        if len(self._flying) > 1:
            self._land()

    def wait(self) -> None:
        """Finish all issued steps."""
        while self._flying:
            self._land()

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
        return replace(self._model, params=_on_host(self._state.params))

    def checkpoint(self) -> Checkpoint:
        """The present state. All steps must be finished."""
        model, (_, mu, nu) = self.model(), _on_host(self._state.adam)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((model.params, mu, nu))):
            raise Diverged(f"the weights or their moments are not finite at step {self.step}")
        searches = {
            _search_key(shape): [plan.images, plan.bin_capacity, plan.room]
            for shape, plan in self._plans.items()
        }
        return Checkpoint(self.step, model, mu, nu, _on_host(self._edges), self._settings, searches)

    def _launch(self, work: Work, step: int, signal: int = 0) -> Report:
        config, shape, devices = self._config, work.shape, self._devices
        program = Program(
            self._model.architecture,
            config.optimizer,
            config.loss.relative_f,
            self._plans[shape],
            devices.mesh,
            shape.sharers,
            with_gradient=step != DRY_RUN or self._dry_runs[shape] <= _BORROWED_RUNS,
        )
        bias, now = self._model.statistics.bias, max(step, self.step)
        with np.errstate(over="ignore"):  # What overflows float32 is reported as a non-finite loss.
            batch = pad_frames(work.frames, shape, config.loss.labels, bias, self._dtype)
            weights = self.prefactors(now) * mean_factors(work.frames, config.loss)
            control = Control(
                step=np.full(devices.count, step, np.int32),
                rate=np.full(devices.count, self.rate(now), self._dtype),
                weights=np.full((devices.count, len(weights)), weights, self._dtype),
                signal=np.full(devices.count, signal, np.int32),
            )
        self._state, report = train_step(
            program, self._state, self._statistics, self._edges, *devices.split((batch, control))
        )
        return report

    def _land(self) -> None:
        work, report = self._flying.popleft()
        report = _on_host(report)
        self.signal = self.signal or int(report.signal)
        if report.applied:
            self.step += 1
            return
        self.require_finite(work, self._settled(work, report, self.step))
        self.step += 1
        if self._flying:  # That step was out of turn behind the refused one.
            behind, _ = self._flying.pop()
            self._flying.append((behind, self._launch(behind, self.step)))

    def _settled(self, work: Work, report: Report, step: int) -> Report:
        """Redo the work until nothing but its loss can be at fault."""
        for _ in range(_MAX_REDOS):
            report = _on_host(report)
            if not self._adapt(work, report):
                return report
            report = self._launch(work, step)
        raise Diverged(f"step {self.step} is still inexact after {_MAX_REDOS} refinements")

    def _adapt(self, work: Work, report: Report) -> bool:
        """Enlarge whatever was too small for this report, and say whether anything was."""
        if not report.valid:
            raise InputError(
                f"the batch that starts with {work.frames.where(0)} has atoms that coincide or a "
                f"cell that is singular in {self._dtype}; move the atoms nearer to the origin"
            )
        plan = self._plans[work.shape]
        self._plans[work.shape] = plan.grown(report.needed)
        if self._plans[work.shape] != plan:
            _log.info("step %d: enlarging the neighbour search", self.step)
            return True
        if report.force_error <= TOLERANCE:
            return False
        bound = float(report.force_error), float(report.reach)
        edges = refined_edges(self.model(), np.array(self._edges), *bound, self.step)
        self._edges = self._devices.replicate(edges)
        return True


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


def _search_key(shape: Shape) -> str:
    return (
        f"{shape.frames}x{shape.natoms} {shape.capacities} {'cell' if shape.periodic else 'open'}"
    )


def _restored(plan: Plan, searches: Mapping[str, Any], shape: Shape) -> Plan:
    """The plan as it had grown, since another one would add up the forces in another order."""
    if _search_key(shape) not in searches:
        return plan
    images, bin_capacity, room = searches[_search_key(shape)]
    return replace(plan, images=images, bin_capacity=bin_capacity, room=tuple(room))
