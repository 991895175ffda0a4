"""A whole training job: check the data, make or load the model, train it and write it."""

import contextlib
import json
import logging
import math
import shlex
import warnings
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._device import platform
from jaxops.deepmd._config import (
    LearningRateInput,
    LossInput,
    OptimizerInput,
    TrainingInput,
)
from jaxops.deepmd._data import TrainingData, load_data
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._engine.refiner import Refiner
from jaxops.deepmd._engine.survey import Survey, combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import Checkpoint, read_checkpoint
from jaxops.deepmd._files.containers import warn_if_not_portable, write_model
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._runtime.outputs import Backup
from jaxops.deepmd._training import origin
from jaxops.deepmd._training.devices import Devices, check_processes_agree, deferred_interrupts
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.loop import Loop
from jaxops.deepmd._training.origin import Source
from jaxops.deepmd._training.run_files import claimed_outputs, set_aside
from jaxops.deepmd._training.schedule import steps_of_epochs

_log = logging.getLogger(__name__)


def train(
    config: TrainingInput, output: Path, devices: Devices, source: Source, *, exact: bool = False
) -> int:
    """Train, and write the model to `output`. Return the signal that stopped it early, or 0."""
    backup = Backup()
    with (
        claimed_outputs(config, output) if devices.writes_files else contextlib.nullcontext(),
        contextlib.ExitStack() as precision,
    ):
        config, model, resumed = _read_source(config, source)
        # Positions are float64 wherever the hardware has it, also for a float32 model.
        precision.enter_context(
            jax.enable_x64(config.model.dtype == "float64" or platform() != "tpu")
        )
        config, start, feed = _prepare(config, devices, source, model, resumed, exact)
        del model, resumed
        run, loop = config.training, Loop(config, start, feed, devices)
        del start  # The devices have their own copy.
        with contextlib.closing(feed), deferred_interrupts() as stop:
            cleared = set_aside(config, source.restart, loop.step, backup)
            # Saving at once lets a run that is killed early restart, and not from another's file.
            with cleared if devices.writes_files else contextlib.nullcontext():
                loop.save()
            loop.run(stop)
            step = loop.step
            if step < run.numb_steps:
                checkpoint = shlex.quote(run.save_ckpt)
                _log.info("stopped at step %d; go on with --restart %s", step, checkpoint)
                return loop.signal
            if devices.writes_files:
                backup.keep(output)
                write_model(loop.model(), output)
                _log.info("wrote %s", output)
    return 0


def _read_source(
    config: TrainingInput, source: Source
) -> tuple[TrainingInput, Model | None, Checkpoint | None]:
    """The input, the model to start from and a restart's checkpoint, checked before any data."""
    if (path := source.path) is None:
        return config, None, None
    resumed = read_checkpoint(path) if source.restart else None
    model = resumed.model if resumed else origin.read_model_or_checkpoint(path)
    config = replace(config, model=origin.with_model_spelling(config.model, model, path))
    if source.finetune and config.model.type_map:
        model = origin.with_type_map(model, config.model.type_map, path, config.training.seed or 0)
    if source.use_pretrain_script:
        config = replace(config, model=origin.with_stored_sections(config.model, model))
    origin.check_described(config.model, model, path, source)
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
        check_model_fits(config.model.completed(data.type_map, None), devices)
    systems = [*data.training.systems, *(data.validation.systems if data.validation else ())]
    check_parameters(config.model.fitting, systems)
    surveys = survey_each(systems, config.model.descriptor.rcut, quiet=not devices.writes_files)
    count = len(data.training.systems)
    training, validation = surveys[:count], surveys[count:]
    if model is None:
        model = origin.fresh_model(config, data, combined(training), devices.writes_files)
    else:
        model = origin.inherited_model(config, data, combined(training), model, source, exact)
    origin.check_table_covers(model, systems, surveys)
    origin.check_energies(config, data.training, model, source)
    start = _starting_point(config, data, combined(training), model, resumed, exact)
    feed = Feed(config, data, (training, validation), model, devices.count)

    model.architecture.warn_if_truncated(combined(surveys).neighbors)
    _warn_about_absent_types(model.architecture, combined(training))
    _warn_about_labels(config, data)
    warn_if_not_portable(model)
    _describe(data, model.architecture, start.step, devices)
    schedule = (config.training.disp_training, config.training.disp_freq, config.training.save_freq)
    agreed = [start.step, start.settings, schedule, start.edges is None]
    # These differ if only some processes find the stat_file.
    agreed += [zlib.crc32((x.round(4) + 0.0).tobytes()) for x in jax.tree.leaves(model.statistics)]
    check_processes_agree(json.dumps([*agreed, repr(model.architecture), repr(feed.plans)]))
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


_STATE_COPIES = 3  # The weights, and Adam's two moments.


def check_model_fits(section: Architecture, devices: Devices) -> None:
    """Ask the system for the least memory that training will need, and give it back untouched."""
    # While a checkpoint is saved, the host holds the state as arrays and as the file's bytes.
    holders = 2 + sum(device.platform == "cpu" for device in devices.mesh.local_devices)
    weights, ntypes = section.count_weights(), section.ntypes
    size = weights * np.dtype(section.dtype).itemsize * _STATE_COPIES * holders
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise InputError(
            f"out of memory: model.fitting_net.neuron {list(section.fitting.neuron)} and "
            f"model.descriptor.neuron {list(section.descriptor.neuron)} give {weights:,} weights "
            f"for {ntypes} types. Training them takes at least {size / 2**30:.1f} GiB, which this "
            "machine or its ulimit does not allow; use narrower nets"
        ) from None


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


def _starting_point(
    config: TrainingInput,
    data: TrainingData,
    survey: Survey,
    model: Model,
    resumed: Checkpoint | None,
    exact: bool,
) -> Checkpoint:
    """The checkpoint that the run goes on from. Without `resumed`, that of step 0."""
    closest = min(survey.min_distance, model.min_nbor_dist or math.inf)
    model = replace(model, min_nbor_dist=closest if math.isfinite(closest) else None)
    settings = decisive_settings(config, data)
    edges = None if exact else resumed.edges if resumed else Refiner(model).first()
    if resumed is None:
        zeros = jax.tree.map(np.zeros_like, model.params)
        return Checkpoint(0, model, zeros, zeros, edges, settings)
    if edges is None and not exact and model.architecture.descriptor.embedding_count:
        _log.info("using the direct embedding, as the run that wrote the checkpoint did")
    warn_of_changes(resumed, config, settings)
    return replace(resumed, model=model, edges=edges, settings=settings)
