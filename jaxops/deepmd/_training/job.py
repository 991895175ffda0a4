"""A whole training job: check the data, make or load the model, train it and write it."""

import contextlib
import json
import logging
import shlex
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

import jax

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data import TrainingData, load_data
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._engine.survey import Survey, combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import Checkpoint, read_checkpoint
from jaxops.deepmd._files.containers import warn_if_converted_wrongly, write_model
from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.backups import Backup
from jaxops.deepmd._runtime.compilation import announced_compilations
from jaxops.deepmd._training import adoption, earlier_run, finetuning, origin, short_range
from jaxops.deepmd._training.devices import Devices, check_processes_agree
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.interrupts import deferred_interrupts
from jaxops.deepmd._training.loop import Loop
from jaxops.deepmd._training.memory import check_model_fits
from jaxops.deepmd._training.run_files import claimed_outputs
from jaxops.deepmd._training.schedule import steps_of_epochs
from jaxops.deepmd._training.source import Source

_log = logging.getLogger(__name__)


def train(
    config: TrainingInput, output: Path, devices: Devices, source: Source, *, exact: bool = False
) -> int:
    """Train, and write the model to `output`. Return the signal that stopped it early, or 0."""
    backup = Backup()
    with (
        claimed_outputs(config, output) if devices.writes_files else contextlib.nullcontext(),
        announced_compilations(),
        contextlib.ExitStack() as precision,
    ):
        config, model, resumed = _read_source(config, source)
        precision.enter_context(jax.enable_x64(config.model.precision == "float64"))
        config, start, feed = _prepare(config, devices, source, model, resumed, exact)
        del model, resumed
        run, loop = config.training, Loop(config, start, feed, devices)
        del start  # The devices have their own copy.
        with contextlib.closing(feed), deferred_interrupts() as stop:
            set_aside = earlier_run.set_aside(config, source.restart, loop.trainer.step, backup)
            # Saving at once lets a run that is killed early restart, and not from another's file.
            with set_aside if devices.writes_files else contextlib.nullcontext():
                loop.save()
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


def _read_source(
    config: TrainingInput, source: Source
) -> tuple[TrainingInput, Model | None, Checkpoint | None]:
    """The input, the model to start from and a restart's checkpoint, checked before any data."""
    if (path := source.path) is None:
        return config, None, None
    resumed = read_checkpoint(path) if source.restart else None
    model = resumed.model if resumed else adoption.read_model_or_checkpoint(path)
    if source.finetune and config.model.type_map:
        model = finetuning.with_type_map(
            model, config.model.type_map, path, config.training.seed or 0
        )
    if source.use_pretrain_script:
        config = replace(config, model=adoption.with_stored_sections(config.model, model))
    adoption.check_described(config.model, model, path, source)
    return config, model, resumed


def _prepare(
    config: TrainingInput,
    devices: Devices,
    source: Source,
    model: Model | None,
    resumed: Checkpoint | None,
    exact: bool,
) -> tuple[TrainingInput, Checkpoint, Feed]:
    """The input with its number of steps, the state to start from, and the batches."""
    data = load_data(config, model.architecture.type_map if model else None)
    if epochs := config.training.numb_epoch:
        config = config.with_steps(steps_of_epochs(epochs, data.training))
        _log.info("numb_epoch %g is %d steps", epochs, config.training.numb_steps)
    if resumed and resumed.step > config.training.numb_steps:
        raise InputError(
            f"{source.restart} is at step {resumed.step}, past the input's numb_steps of "
            f"{config.training.numb_steps}; raise that, or use `freeze` or --init-model"
        )
    if model is None:
        check_model_fits(config.model, len(data.type_map), config.model.precision, devices)
    systems = [*data.training.systems, *(data.validation.systems if data.validation else ())]
    check_parameters(config.model.parts(len(data.type_map))[1], systems)
    surveys = survey_each(systems, config.model.descriptor.rcut, quiet=not devices.writes_files)
    count = len(data.training.systems)
    training, validation = surveys[:count], surveys[count:]
    if model is None:
        model = origin.fresh_model(config, data, combined(training), devices.writes_files)
    else:
        model = origin.inherited_model(config, data, combined(training), model, source, exact)
    short_range.check_table_covers(model, systems, surveys)
    start = origin.starting_point(config, data, combined(training), model, resumed, exact)
    feed = Feed(data, training, validation, model, devices)

    model.architecture.warn_if_truncated(combined(surveys).neighbors)
    _warn_about_absent_types(model.architecture, combined(training))
    _warn_about_labels(config, data)
    warn_if_converted_wrongly(model)
    _describe(data, model.architecture, start.step, devices)
    schedule = (config.training.disp_training, config.training.disp_freq, config.training.save_freq)
    agreed = [start.step, start.settings, schedule, start.edges is None]
    # These differ if only some processes find the stat_file.
    agreed += [zlib.crc32((x.round(4) + 0.0).tobytes()) for x in jax.tree.leaves(model.statistics)]
    check_processes_agree(json.dumps([*agreed, repr(model.architecture), repr(feed.shapes)]))
    return config, start, feed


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
    for label in sorted({label for term in config.loss.terms for label in config.loss.needs(term)}):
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
    names = ("all types",) if architecture.descriptor.mixes_types else architecture.type_map
    slots = ", ".join(map("{} {}".format, names, architecture.descriptor.sel))
    _log.info("sel: %s; %s on %s, from step %d", slots, architecture.dtype, devices, step)
