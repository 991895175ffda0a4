"""Builds a `TrainingInput`, and checks the rules that tie one key to another."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import keys
from jaxops.deepmd._input.checking import checked_entries
from jaxops.deepmd._input.document import load_document
from jaxops.deepmd._input.sections import (
    DataInput,
    DescriptorInput,
    FittingInput,
    LearningRateInput,
    LossInput,
    ModelInput,
    OptimizerInput,
    RunInput,
    TrainingInput,
)
from jaxops.deepmd._input.values import closest


def read_input(path: str | os.PathLike[str]) -> TrainingInput:
    """Read a JSON or YAML input of either version. Any fault is an `InputError` that names it."""
    try:
        return parse_input(load_document(Path(path)))
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def parse_input(document: Any) -> TrainingInput:
    """`read_input` for a document that is already in memory."""
    top = checked_entries(document, keys.TOP, required=("model", "training"))
    version = _version(top["training"])
    read_training = _training_v1 if version == 1 else _training_v2
    run, training_data, validation_data = read_training(top["training"])
    return TrainingInput(
        version=version,
        model=read_model_section(top["model"], version),
        learning_rate=_learning_rate(top.get("learning_rate"), version, run.numb_steps),
        loss=_loss(top.get("loss")),
        optimizer=OptimizerInput(**checked_entries(top.get("optimizer"), keys.OPTIMIZER)),
        training=run,
        training_data=training_data,
        validation_data=validation_data,
    )


def read_model_section(section: Any, version: int = 2) -> ModelInput:
    """The ``model`` section alone."""
    entries = checked_entries(section, keys.MODEL, required=("descriptor", "fitting_net"))
    names = entries.get("type_map") or ()
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"model.type_map names {name} more than once")
    descriptor = _descriptor(entries.pop("descriptor"), version)
    fitting = _fitting(entries.pop("fitting_net"), version)
    return ModelInput(descriptor=descriptor, fitting=fitting, **entries)


def _version(training: Any) -> int:
    if not isinstance(training, dict):
        return 2
    if "systems" in training and ("training_data" in training or "validation_data" in training):
        raise InputError(
            "training.systems (version 1) cannot be combined with training.training_data or "
            "training.validation_data (version 2); move systems into training.training_data"
        )
    if "training_data" in training:
        return 2
    # With a misspelt "systems" too, so that it is the key that gets reported.
    return 1 if closest("systems", map(str, training)) else 2


def _descriptor(section: Any, version: int) -> DescriptorInput:
    entries = checked_entries(section, keys.DESCRIPTOR, required=("sel",) if version == 1 else ())
    if isinstance(entries.get("sel"), float):
        entries["sel_ratio"] = entries.pop("sel")
    descriptor = DescriptorInput(**entries)
    if descriptor.rcut_smth > descriptor.rcut:
        raise InputError(
            f"model.descriptor.rcut_smth is {descriptor.rcut_smth}, "
            f"but it cannot exceed rcut, which is {descriptor.rcut}"
        )
    if descriptor.axis_neuron > descriptor.neuron[-1]:
        raise InputError(
            f"model.descriptor.axis_neuron is {descriptor.axis_neuron}, "
            f"but it cannot exceed the last width in neuron, which is {descriptor.neuron[-1]}"
        )
    return descriptor


def _fitting(section: Any, version: int) -> FittingInput:
    defaults: dict[str, Any] = {"rcond": 1e-3} if version == 1 else {}
    fitting = FittingInput(**defaults | checked_entries(section, keys.FITTING))
    if isinstance(fitting.trainable, tuple) and len(fitting.trainable) != len(fitting.neuron) + 1:
        raise InputError(
            f"model.fitting_net.trainable has {len(fitting.trainable)} entries, but it "
            f"needs {len(fitting.neuron) + 1}: one for each hidden layer and one for the output"
        )
    return fitting


def _learning_rate(section: Any, version: int, steps: int) -> LearningRateInput:
    given = checked_entries(section, keys.LEARNING_RATE, () if version == 1 else ("start_lr",))
    entries = {key: value for key, value in given.items() if value is not None}
    for key, ratio in (("stop_lr", "stop_lr_ratio"), ("warmup_steps", "warmup_ratio")):
        if entries.get(key) and ratio in entries:
            raise InputError(f"learning_rate has both {key} and {ratio}; keep one")
    stop_ratio, warmup_ratio = entries.pop("stop_lr_ratio", None), entries.pop("warmup_ratio", None)
    if version == 1:
        entries.setdefault("stop_lr", 1e-8)
    rate = LearningRateInput(**entries)
    if stop_ratio is not None:
        rate = replace(rate, stop_lr=rate.start_lr * stop_ratio)
    if warmup_ratio is not None:
        rate = replace(rate, warmup_steps=int(warmup_ratio * steps))
    if rate.stop_lr > rate.start_lr:
        raise InputError(
            f"learning_rate.stop_lr is {rate.stop_lr}, "
            f"but it cannot exceed start_lr, which is {rate.start_lr}"
        )
    if rate.warmup_steps and rate.warmup_steps >= steps:
        raise InputError(
            f"learning_rate.warmup_steps is {rate.warmup_steps}, "
            f"but it must be below training.numb_steps, which is {steps}"
        )
    return rate


def _loss(section: Any) -> LossInput:
    loss = LossInput(**checked_entries(section, keys.LOSS))
    if not loss.labels:
        raise InputError("every prefactor in loss is 0, so there is nothing to train on")
    return loss


def _training_v2(section: Any) -> tuple[RunInput, DataInput, DataInput | None]:
    entries = checked_entries(section, keys.TRAINING, required=("numb_steps", "training_data"))
    training = _data(entries.pop("training_data"), keys.TRAINING_DATA)
    given = entries.pop("validation_data", None)
    validation = None if given is None else _data(given, keys.VALIDATION_DATA)
    return RunInput(**entries), training, validation


def _training_v1(section: Any) -> tuple[RunInput, DataInput, DataInput]:
    entries = checked_entries(section, keys.TRAINING_V1, required=("numb_steps", "systems"))
    data = DataInput(**{k: entries.pop(k) for k in keys.TRAINING_DATA.supported if k in entries})
    held_out = replace(data, batch_size=entries.pop("numb_test", 1))
    return RunInput(**entries), data, held_out


def _data(section: Any, table: keys.Keys) -> DataInput:
    return DataInput(**checked_entries(section, table, required=("systems",)))
