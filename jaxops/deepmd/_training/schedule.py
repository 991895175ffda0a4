"""The length of a run, and its learning rate and loss prefactors as functions of the step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxops.deepmd._config import TERMS, LearningRateInput, TrainingInput
from jaxops.deepmd._data import BatchStream
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.schema import MAX_INTEGER


def steps_of_epochs(epochs: float, stream: BatchStream) -> int:
    """An epoch lasts until each system that is drawn can be expected to have given every batch."""
    drawn = stream.probabilities > 0
    draws = (stream.batch_counts[drawn] / stream.probabilities[drawn]).max()
    epoch = np.ceil(draws / stream.draws_per_batch * (1 - 1e-14))  # Rounding must not add a step.
    steps = epochs * float(epoch)
    if steps > MAX_INTEGER:
        length = f"training.numb_epoch is {epochs:g} and an epoch has {epoch:.0f} steps"
        raise InputError(f"{length}, but a run may have at most {MAX_INTEGER}")
    return math.ceil(steps)


def learning_rate(settings: LearningRateInput, total_steps: int, step: int) -> float:
    """The rate at ``step``, counted from 0: a linear warm-up, then exponential decay.

    >>> settings = LearningRateInput(start_lr=1e-2, stop_lr=1e-4, decay_steps=50)
    >>> [round(learning_rate(settings, 100, step), 6) for step in (0, 49, 50, 100)]
    [0.01, 0.01, 0.001, 0.0001]
    """
    if step < settings.warmup_steps:
        first = settings.warmup_start_factor
        return settings.start_lr * (first + (1 - first) * step / settings.warmup_steps)
    if settings.decay_rate is not None and settings.decay_rate_sets_stop_lr:
        reached = settings.start_lr * settings.decay_rate ** (total_steps / settings.decay_steps)
        settings = replace(settings, stop_lr=reached, decay_rate=None)
    decay, period = settings.decay_rate, settings.decay_steps
    if decay is None:
        span = max(total_steps - settings.warmup_steps, 1)
        if period >= span:  # deepmd-kit's rule for a run that would end before its first decay.
            period = 100 if span // 10 > 100 else span // 100 + 1
        decay = min(max(settings.stop_lr, 1e-10) / settings.start_lr, 1) ** (period / span)
    step -= settings.warmup_steps
    periods = step / period if settings.smooth else step // period
    with np.errstate(over="ignore"):  # A rate above 1 overflows, which ends as a non-finite loss.
        return max(settings.stop_lr, settings.start_lr * float(np.float64(decay) ** periods))


def prefactors(config: TrainingInput, rate: Any) -> np.ndarray:
    """The weight of each of `TERMS`, along the last axis, at this learning rate."""
    start, limit = np.transpose([config.loss.prefactors(term) for term in TERMS])
    return limit + (start - limit) * (rate / config.learning_rate.start_lr)
