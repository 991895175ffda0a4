"""Builds a `TrainingInput`, and checks the rules that tie one key to another."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxops.deepmd._config import keys
from jaxops.deepmd._config.model_section import ModelInput
from jaxops.deepmd._config.sections import (
    DataInput,
    LearningRateInput,
    LossInput,
    OptimizerInput,
    RunInput,
    TrainingInput,
)
from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._models.protocols import Kind
from jaxops.deepmd._parsing import checking
from jaxops.deepmd._parsing.checking import Keys
from jaxops.deepmd._parsing.document import load_document
from jaxops.deepmd._parsing.values import choice, closest

# For "descriptor" and "fitting_net", values that take the place of the usual defaults.
Implied = dict[str, dict[str, Any]]

checked_entries = functools.partial(checking.checked_entries, sections=keys.SECTIONS)


def read_input(path: str | os.PathLike[str], implied: Implied | None = None) -> TrainingInput:
    """Read a JSON or YAML input of either version. Any fault is an `InputError` that names it."""
    try:
        return parse_input(load_document(Path(path)), implied)
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def parse_input(document: Any, implied: Implied | None = None) -> TrainingInput:
    """`read_input` for a document that is already in memory."""
    top = checked_entries(document, keys.TOP, required=("model", "training"))
    is_flat = _has_flat_data_keys(top["training"])
    # Only deepmd-kit 2 and later know validation_data, so such an input has their defaults.
    version = 1 if is_flat and top["training"].get("validation_data") is None else 2
    run, training_data, validation_data = _training(top["training"], is_flat)
    rate = _merged(top.get("learning_rate"), keys.LEARNING_RATE, run, keys.WARMUP_KEYS)
    optimizer = _merged(top.get("optimizer"), keys.OPTIMIZER, run, keys.ADAM_KEYS)
    optimizer["gradient_max_norm"] = run.pop("gradient_max_norm", None) or None
    config = TrainingInput(
        version=version,
        model=read_model_section(top["model"], version, implied),
        learning_rate=_learning_rate(rate, version, is_flat),
        loss=_loss(top.get("loss")),
        optimizer=OptimizerInput(**optimizer),
        training=_run(run),
        training_data=training_data,
        validation_data=validation_data,
    )
    return config if config.training.numb_epoch else config.with_steps(config.training.numb_steps)


def read_model_section(
    section: Any, version: int = 2, implied: Implied | None = None
) -> ModelInput:
    """The ``model`` section alone."""
    entries = checked_entries(section, keys.MODEL, required=("descriptor", "fitting_net"))
    names = entries.get("type_map") or ()
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"model.type_map names {name} more than once")
    descriptor, fitting = (
        _part(kinds, entries.pop(name), version, (implied or {}).get(name, {}))
        for name, kinds in (("descriptor", DESCRIPTORS), ("fitting_net", FITTINGS))
    )
    return ModelInput(descriptor=descriptor, fitting=fitting, **_without_nulls(entries))


def _has_flat_data_keys(training: Any) -> bool:
    """Whether the keys of the training data sit directly in ``training``, as in version 1."""
    if not isinstance(training, dict):
        return False
    if "systems" in training and "training_data" in training:
        raise InputError(
            "training.systems (version 1) cannot be combined with training.training_data "
            "(version 2); move systems into training.training_data"
        )
    # With a misspelt "systems" too, so that it is the key that gets reported.
    return "training_data" not in training and bool(closest("systems", map(str, training)))


def _merged(
    section: Any, table: Keys, run: dict[str, Any], moved: tuple[str, ...]
) -> dict[str, Any]:
    """A section's entries that are not null, with the `moved` keys taken over from ``training``."""
    entries = _without_nulls(checked_entries(section, table))
    for key in moved:
        if key in run and entries.setdefault(key, value := run.pop(key)) != value:
            raise InputError(
                f"training.{key} and {table.path}.{key} are two names of one setting, "
                "but their values differ; keep one"
            )
    return entries


def _without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def _part(kinds: Sequence[Kind[Any]], section: Any, version: int, implied: dict[str, Any]) -> Any:
    """A descriptor's or a fitting's section, read by the kind that its type names."""
    by_name = {name: kind for kind in kinds for name in kind.names}
    given = (implied | section).get("type") if isinstance(section, dict) else None
    kind = by_name.get(str(given).strip().lower(), kinds[0])
    table = replace(kind.keys, supported={"type": choice(*by_name), **kind.keys.supported})
    defaults = {key: value for key, value in implied.items() if key != "type"}
    return kind.read_input(defaults | checked_entries(section, table), version)


def _learning_rate(entries: dict[str, Any], version: int, is_flat: bool) -> LearningRateInput:
    if version == 2 and "start_lr" not in entries:
        raise InputError("the required key learning_rate.start_lr is missing")
    for key, ratio in (("stop_lr", "stop_lr_ratio"), ("warmup_steps", "warmup_ratio")):
        if entries.get(key) and ratio in entries:
            raise InputError(f"learning_rate has both {key} and {ratio}; keep one")
    stop_ratio = entries.pop("stop_lr_ratio", None)
    if version == 1:
        entries.setdefault("stop_lr", 1e-8)
    rate = LearningRateInput(**entries, decay_rate_sets_stop_lr=is_flat and "decay_rate" in entries)
    if stop_ratio is not None:
        rate = replace(rate, stop_lr=rate.start_lr * stop_ratio)
    if rate.stop_lr > rate.start_lr and not rate.decay_rate_sets_stop_lr:
        raise InputError(
            f"learning_rate.stop_lr is {rate.stop_lr}, "
            f"but it cannot exceed start_lr, which is {rate.start_lr}"
        )
    return rate


def _loss(section: Any) -> LossInput:
    loss = LossInput(**checked_entries(section, keys.LOSS))
    if not loss.labels:
        raise InputError("every prefactor in loss is 0, so there is nothing to train on")
    return loss


def _training(section: Any, is_flat: bool) -> tuple[dict[str, Any], DataInput, DataInput | None]:
    """The entries that are not about data, the training data and the validation data."""
    table, source = (keys.TRAINING_V1, "systems") if is_flat else (keys.TRAINING, "training_data")
    entries = _without_nulls(checked_entries(section, table, required=(source,)))
    entries.pop("opt_type", None)
    validation = None
    if is_flat:
        data_keys = entries.keys() & keys.TRAINING_DATA.supported.keys()
        training = DataInput(**{key: entries.pop(key) for key in data_keys})
        validation = replace(training, batch_size=entries.pop("numb_test", 1))
    else:
        training = _data(entries.pop("training_data"), keys.TRAINING_DATA)
    if "validation_data" in entries:
        validation = _data(entries.pop("validation_data"), keys.VALIDATION_DATA)
    return entries, training, validation


def _run(entries: dict[str, Any]) -> RunInput:
    if "numb_steps" in entries and "numb_epoch" in entries:
        raise InputError("both training.numb_steps and training.numb_epoch are given; keep one")
    if "numb_steps" not in entries and "numb_epoch" not in entries:
        raise InputError("the required key training.numb_steps, or training.numb_epoch, is missing")
    run = RunInput(**entries)
    if run.stat_file_mode == "read" and run.stat_file is None:
        raise InputError('training.stat_file_mode is "read", but there is no training.stat_file')
    return run


def _data(section: Any, table: Keys) -> DataInput:
    return DataInput(**checked_entries(section, table, required=("systems",)))
