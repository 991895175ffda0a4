"""A whole training job: check the data, make or load the model, train it and write it."""

import json
import logging
import shlex
import warnings
from pathlib import Path

import jax

from jaxops.deepmd._backups import Backup
from jaxops.deepmd._data import TrainingData, load_data
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._data.geometry import Survey
from jaxops.deepmd._data.survey import combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._input import TrainingInput
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model_files.containers import (
    check_model_path,
    warn_if_converted_wrongly,
    write_model,
)
from jaxops.deepmd._outputs import check_distinct, check_writable
from jaxops.deepmd._training import earlier_run, origin
from jaxops.deepmd._training.checkpoint import Checkpoint, read_checkpoint
from jaxops.deepmd._training.devices import Devices, check_processes_agree
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.interrupts import deferred_interrupts
from jaxops.deepmd._training.loop import Loop

_log = logging.getLogger(__name__)


def train(
    config: TrainingInput,
    output: Path,
    devices: Devices,
    *,
    restart: Path | None = None,
    init_model: Path | None = None,
    exact: bool = False,
) -> int:
    """Train, and write the model to `output`. Return the signal that stopped it early, or 0."""
    run = config.training
    outputs = output_paths(config, output)
    if devices.writes_files:
        _prepare_outputs(config, outputs)
    backup = Backup()
    with jax.enable_x64(origin.precision(config.model) == "float64"):
        start, feed = _prepare(config, devices, restart, init_model, exact)
        if devices.writes_files:
            earlier_run.set_aside(config, restart, start.step, backup)
        loop = Loop(config, start, feed, devices)
        del start  # The devices have their own copy.
        with deferred_interrupts() as stop:
            loop.run(stop)
            step = loop.trainer.step
            if step < run.numb_steps:
                checkpoint = shlex.quote(run.save_ckpt)
                _log.info("stopped at step %d; go on with --restart %s", step, checkpoint)
                return loop.trainer.signal
            if devices.writes_files:
                backup.keep(output)
                write_model(loop.trainer.model(), output)
                _log.info("wrote %s", output)
    return 0


def output_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """The files that a job writes, by the option or key that names each."""
    paths = {"--output": output, "training.save_ckpt": Path(config.training.save_ckpt)}
    if config.training.disp_training:
        paths["training.disp_file"] = Path(config.training.disp_file)
    return paths


def _prepare_outputs(config: TrainingInput, outputs: dict[str, Path]) -> None:
    check_model_path(outputs["--output"])
    check_distinct(outputs)
    for section in filter(None, (config.training_data, config.validation_data)):
        for location in section.systems:
            if (file := split_location(location)[0]).is_file():
                check_distinct({"the data": file, **outputs})
    outputs["training.save_ckpt"].parent.mkdir(parents=True, exist_ok=True)
    for path in outputs.values():
        check_writable(path)


def _prepare(
    config: TrainingInput,
    devices: Devices,
    restart: Path | None,
    init_model: Path | None,
    exact: bool,
) -> tuple[Checkpoint, Feed]:
    resumed = model = None
    if restart:
        resumed = read_checkpoint(restart)
        model = origin.adopted_model(config.model, resumed.model, restart, restart=True)
        if resumed.step > config.training.numb_steps:
            raise InputError(
                f"{restart} is at step {resumed.step}, past the input's numb_steps of "
                f"{config.training.numb_steps}; raise that, or use `freeze` or --init-model"
            )
    elif init_model:
        stored = origin.read_model_or_checkpoint(init_model)
        model = origin.adopted_model(config.model, stored, init_model, restart=False)

    data = load_data(config, model.architecture.type_map if model else None)
    systems = [*data.training.systems, *(data.validation.systems if data.validation else ())]
    surveys = survey_each(systems, config.model.descriptor.rcut, quiet=not devices.writes_files)
    count = len(data.training.systems)
    training, validation = surveys[:count], surveys[count:]
    model = model or origin.fresh_model(config, data, combined(training))
    start = origin.starting_point(config, data, combined(training), model, resumed, exact)
    feed = Feed(data, training, validation, model, devices.count)

    model.architecture.warn_if_truncated(combined(surveys).max_neighbors)
    _warn_about_absent_types(model.architecture, combined(training))
    _warn_about_labels(config, data)
    warn_if_converted_wrongly(model.architecture)
    _describe(data, model.architecture, start.step, devices)
    schedule = (config.training.disp_training, config.training.disp_freq, config.training.save_freq)
    agreed = [start.step, start.settings, schedule, start.edges is None]
    check_processes_agree(json.dumps([*agreed, repr(model.architecture), repr(feed.plans)]))
    return start, feed


def _warn_about_absent_types(architecture: Architecture, survey: Survey) -> None:
    counts = zip(architecture.type_map, survey.max_type_counts, strict=False)
    if absent := [name for name, count in counts if not count]:
        warnings.warn(
            f"the training data has no atoms of the types {', '.join(absent)}, so the model learns "
            "nothing about them; check each system's type.raw and type_map.raw",
            stacklevel=1,
        )


def _warn_about_labels(config: TrainingInput, data: TrainingData) -> None:
    sets = [frame_set for system in data.training.systems for frame_set in system.sets]
    for label in sorted(config.loss.labels):
        if lacking := [frame_set.name for frame_set in sets if label not in frame_set.labels]:
            warnings.warn(
                f"{len(lacking)} of the {len(sets)} training sets have no {label} labels, so that "
                f"term of the loss is zero on them (the first is {lacking[0]})",
                stacklevel=1,
            )


def _describe(data: TrainingData, architecture: Architecture, step: int, devices: Devices) -> None:
    for role, stream in (("training", data.training), ("validation", data.validation)):
        if stream:
            frames = sum(system.nframes for system in stream.systems)
            systems = f"{len(stream.systems)} system{'s' * (len(stream.systems) > 1)}"
            _log.info("%s data: %d frames in %s", role, frames, systems)
    slots = ", ".join(map("{} {}".format, architecture.type_map, architecture.sel))
    _log.info("sel: %s; %s on %s, from step %d", slots, architecture.dtype, devices, step)
