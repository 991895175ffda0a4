"""The learning rate and the loss prefactors as functions of the step."""

import numpy as np

from jaxops.deepmd._input import LearningRateInput, LossInput


def learning_rate(settings: LearningRateInput, total_steps: int, step: int) -> float:
    """The rate at ``step``, counted from 0: a linear warm-up, then exponential decay.

    >>> settings = LearningRateInput(start_lr=1e-2, stop_lr=1e-4, decay_steps=50)
    >>> [round(learning_rate(settings, 100, step), 6) for step in (0, 49, 50, 100)]
    [0.01, 0.01, 0.001, 0.0001]
    """
    if step < settings.warmup_steps:
        first = settings.warmup_start_factor
        return settings.start_lr * (first + (1 - first) * step / settings.warmup_steps)
    step -= settings.warmup_steps
    span = max(total_steps - settings.warmup_steps, 1)
    period = settings.decay_steps
    if period >= span:
        period = 100 if span // 10 > 100 else span // 100 + 1
    decay = settings.decay_rate
    if decay is None:
        decay = (max(settings.stop_lr, 1e-10) / settings.start_lr) ** (period / span)
    periods = step / period if settings.smooth else step // period
    with np.errstate(over="ignore"):  # A rate above 1 overflows, which ends as a non-finite loss.
        return max(settings.stop_lr, settings.start_lr * float(np.float64(decay) ** periods))


def prefactors(loss: LossInput, rate_fraction: float) -> np.ndarray:
    """The weight of each term, in the order of `LABELS`, at this fraction of the first rate."""
    start = np.array([loss.start_pref_e, loss.start_pref_f, loss.start_pref_v, loss.start_pref_ae])
    limit = np.array([loss.limit_pref_e, loss.limit_pref_f, loss.limit_pref_v, loss.limit_pref_ae])
    return limit + (start - limit) * rate_fraction
