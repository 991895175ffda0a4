"""The settings that decide a run's weights, and the warnings of a restart that changes them."""

import json
import math
import warnings
import zlib
from dataclasses import asdict, replace
from typing import Any

from jaxops.deepmd._config import LearningRateInput, LossInput, OptimizerInput, TrainingInput
from jaxops.deepmd._data import TrainingData
from jaxops.deepmd._files.checkpoint import Checkpoint
from jaxops.deepmd._training.schedule import fitted_period, learning_rate


def decisive_settings(config: TrainingInput, data: TrainingData) -> dict[str, Any]:
    stream = data.training
    sizes = [(s.natoms, [frame_set.nframes for frame_set in s.sets]) for s in stream.systems]
    sampling = json.dumps([sizes, stream.batch_sizes, stream.probabilities.round(12).tolist()])
    checksum = zlib.crc32(sampling.encode())
    if stream.draws_per_batch > 1:
        checksum = zlib.crc32(str(stream.draws_per_batch).encode(), checksum)
    for frame_set in (frame_set for system in stream.systems for frame_set in system.sets):
        if (frame_set.copies != 1).any():  # Earlier releases took every frame once.
            checksum = zlib.crc32(frame_set.copies.astype("<i8").tobytes(), checksum)
    return {
        "learning_rate": asdict(config.learning_rate),
        "loss": asdict(config.loss),
        "optimizer": asdict(config.optimizer),
        "numb_steps": config.training.numb_steps,
        "seed": config.training.seed,
        "training_data": checksum,
    }


def warn_of_changes(resumed: Checkpoint, config: TrainingInput, settings: dict[str, Any]) -> None:
    """Say in what the rest of the run will differ from the one that wrote the checkpoint."""
    rate = config.learning_rate
    # An earlier release could not record the keys that it did not know.
    defaults: dict[str, Any] = {
        "learning_rate": LearningRateInput(decay_rate_sets_stop_lr=rate.decay_rate_sets_stop_lr),
        "loss": LossInput(),
        "optimizer": OptimizerInput(),
    }
    earlier = dict(resumed.settings)
    for key, section in defaults.items():
        earlier[key] = asdict(section) | earlier.get(key, {})
    if changed := [key for key in settings if settings[key] != earlier.get(key)]:
        warnings.warn(
            f"these differ from the run that wrote the checkpoint, and apply from step "
            f"{resumed.step} on: {', '.join(changed)}",
            stacklevel=1,
        )
    is_from_0_1_0 = "decay_rate_sets_stop_lr" not in resumed.settings.get("learning_rate", {})
    if is_from_0_1_0 and rate.decay_rate is not None:
        _warn_if_schedule_was_corrected(rate, config.training.numb_steps, resumed.step)


def _warn_if_schedule_was_corrected(rate: LearningRateInput, total: int, step: int) -> None:
    """Release 0.1.0 shortened the period of a ``decay_rate`` too, and never let it set stop_lr."""
    old = replace(rate, decay_steps=fitted_period(rate, total), decay_rate_sets_stop_lr=False)
    before, now = (learning_rate(settings, total, total) for settings in (old, rate))
    if not math.isclose(before, now, rel_tol=1e-9):
        warnings.warn(
            f"jaxops 0.1.0 wrote the checkpoint, and applied decay_rate wrongly. From step {step} "
            f"on, the learning rate is deepmd-kit's, and ends at {now:.2e} instead of {before:.2e}",
            stacklevel=1,
        )
