"""A whole training job: claim its files, check the data, get the model, train it and write it."""

import contextlib
import filecmp
import functools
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
from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data import BatchStream, TrainingData, load_data
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._engine.refiner import Refiner
from jaxops.deepmd._engine.survey import Survey, combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files import checkpoint
from jaxops.deepmd._files.checkpoint import Checkpoint
from jaxops.deepmd._files.containers import check_model_path, warn_if_not_portable, write_model
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._runtime.outputs import Backup, check_distinct, check_writable, exclusive
from jaxops.deepmd._training import bias, curve, origin, schedule, statistics
from jaxops.deepmd._training.devices import Devices, check_processes_agree, deferred_interrupts
from jaxops.deepmd._training.feed import Feed
from jaxops.deepmd._training.loop import Loop
from jaxops.deepmd._training.origin import Source

_log = logging.getLogger(__name__)

_warn = functools.partial(warnings.warn, stacklevel=1)
_DECISIVE_SECTIONS = ("learning_rate", "loss", "optimizer")


def train(
    config: TrainingInput, output: Path, devices: Devices, source: Source, *, exact: bool = False
) -> int:
    """Train, and write the model to `output`. Return the signal that stopped it early, or 0."""
    with contextlib.ExitStack() as stack:
        if devices.writes_files:
            _claim_outputs(config, output, stack)
        config, earlier = origin.matched(config, source)  # Before any data is read.
        # Positions are float64 wherever the hardware has it, also for a float32 model.
        stack.enter_context(jax.enable_x64(config.model.dtype == "float64" or platform() != "tpu"))
        config, start, feed = _prepare(config, devices, source, earlier, exact)
        run, loop, backup = config.training, Loop(config, start, feed, devices), Backup()
        del earlier, start  # The devices have their own copy.
        with contextlib.closing(feed), deferred_interrupts() as stop:
            if devices.writes_files:
                _save_first(loop, config, source.restart, backup)
            else:
                loop.save()
            loop.run(stop)
            if loop.step < run.numb_steps:
                name = shlex.quote(run.save_ckpt)
                _log.info("stopped at step %d; go on with --restart %s", loop.step, name)
                return loop.signal
            if devices.writes_files:
                backup.keep(output)
                write_model(loop.model(), output)
                _log.info("wrote %s", output)
    return 0


def _prepare(
    config: TrainingInput, devices: Devices, source: Source, earlier: Checkpoint | None, exact: bool
) -> tuple[TrainingInput, Checkpoint, Feed]:
    """The input with all that it leaves to the data, the state to start from, and the batches."""
    old = earlier.model.architecture if earlier else None
    data = load_data(config, old.type_map if old else None)
    stream, type_map = data.training, (old or data).type_map
    if epochs := config.training.numb_epoch:
        config = config.with_steps(schedule.steps_of_epochs(epochs, stream))
        _log.info("numb_epoch %g is %d steps", epochs, config.training.numb_steps)
    if earlier and earlier.step > config.training.numb_steps:
        raise InputError(
            f"{source.restart} is at step {earlier.step}, past the input's numb_steps of "
            f"{config.training.numb_steps}; raise that, or use `freeze` or --init-model"
        )
    _check_memory(config.model.completed(type_map, None, old), devices)
    systems = [*stream.systems, *(data.validation.systems if data.validation else ())]
    check_parameters(config.model.fitting, systems)
    surveys = survey_each(systems, config.model.rcut, quiet=not devices.writes_files)
    by_role = surveys[: len(stream.systems)], surveys[len(stream.systems) :]
    survey = combined(by_role[0])
    counts = None if source.restart else survey.neighbors
    config = replace(config, model=config.model.completed(type_map, counts, old))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sel = ")  # It is checked once below, for all the data.
        if earlier is None:
            model = origin.fresh_model(config, stream, devices.writes_files)
        elif source.restart:
            model = origin.resumed_model(config.model, earlier.model)
        else:
            model = origin.inherited_model(earlier.model, config, stream, survey, source)
        # A pair may lie below the start of a short-range table. Running the model names the frame.
        for system, own in zip(systems, surveys, strict=True) if config.model.short_range else ():
            if own.min_distance < model.statistics["pair_table"][0, 0]:
                for frames in system.chunks():
                    evaluate_frames([Evaluator(model, exact=True)], frames)
        if {"energy", "atom_energy"} & {*config.loss.terms}:
            sample = functools.partial(statistics.sample, config.model, stream)
            bias.check_bias(model, sample, source.path, config.training.stat_file)
    closest = min(survey.min_distance, model.min_nbor_dist or math.inf)
    model = replace(model, min_nbor_dist=closest if math.isfinite(closest) else None)
    start = _starting_point(config, stream, model, earlier if source.restart else None, exact)
    feed = Feed(config, data, by_role, model, devices.count)

    config.model.warn_if_truncated(combined(surveys).neighbors)
    warn_if_not_portable(model)
    _describe(config, data, survey, f"{config.model.dtype} on {devices}, from step {start.step}")
    cadence = (config.training.disp_training, config.training.disp_freq, config.training.save_freq)
    agreed = [start.step, start.settings, cadence, start.edges is None]
    # These differ if only some processes find the stat_file.
    agreed += [zlib.crc32((x.round(4) + 0.0).tobytes()) for x in jax.tree.leaves(model.statistics)]
    check_processes_agree(json.dumps([*agreed, repr(model.architecture), repr(feed.plans)]))
    return config, start, feed


def _check_memory(a: Architecture, devices: Devices) -> None:
    """Ask for the least memory that training will need, since XLA would abort without a word."""
    # The weights and Adam's two moments, on each device, and twice more while they are saved.
    copies = 3 * (2 + sum(device.platform == "cpu" for device in devices.mesh.local_devices))
    size = a.count_weights() * np.dtype(a.dtype).itemsize * copies
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise InputError(
            f"out of memory: model.fitting_net.neuron {list(a.fitting.neuron)} and "
            f"model.descriptor.neuron {list(a.descriptor.neuron)} give {a.count_weights():,} "
            f"weights for {a.ntypes} types, which take {size / 2**30:.1f} GiB; use narrower nets"
        ) from None


def _starting_point(
    config: TrainingInput, stream: BatchStream, model: Model, saved: Checkpoint | None, exact: bool
) -> Checkpoint:
    """The checkpoint that the run goes on from, with the settings that decide its weights."""
    sizes = [(s.natoms, [frame_set.nframes for frame_set in s.sets]) for s in stream.systems]
    sampling = json.dumps([sizes, stream.batch_sizes, stream.probabilities.round(12).tolist()])
    parts = [sampling.encode(), str(stream.draws_per_batch).encode() * (stream.draws_per_batch > 1)]
    copies = (frame_set.copies for system in stream.systems for frame_set in system.sets)
    parts += [x.astype("<i8").tobytes() for x in copies if (x != 1).any()]
    settings: dict[str, Any] = {key: asdict(getattr(config, key)) for key in _DECISIVE_SECTIONS}
    settings |= {"numb_steps": config.training.numb_steps, "seed": config.training.seed}
    settings["training_data"] = zlib.crc32(b"".join(parts))

    edges = None if exact else saved.edges if saved else Refiner(model).first()
    if saved is None:
        zeros = jax.tree.map(np.zeros_like, model.params)
        return Checkpoint(0, model, zeros, zeros, edges, settings)
    if edges is None and not exact and model.architecture.descriptor.embedding_count:
        _log.info("using the direct embedding, as the run that wrote the checkpoint did")
    # A checkpoint ran with the defaults of the keys that came after it.
    defaults = {key: asdict(type(getattr(config, key))()) for key in _DECISIVE_SECTIONS}
    before = {key: own | saved.settings.get(key, {}) for key, own in defaults.items()}
    if changed := [key for key, x in settings.items() if x != (saved.settings | before).get(key)]:
        since = f"and apply from step {saved.step} on: {', '.join(changed)}"
        _warn(f"these differ from the run that wrote the checkpoint, {since}")
    return replace(saved, model=model, edges=edges, settings=settings)


def _describe(config: TrainingInput, data: TrainingData, survey: Survey, where: str) -> None:
    """Log the data and the model, with a warning for each type or label that the data lacks."""
    a, counts = config.model, survey.max_type_counts
    if absent := [name for name, count in zip(a.type_map, counts, strict=False) if not count]:
        fault = f"the training data has no atoms of the types {', '.join(absent)}"
        remedy = "check each system's type.raw and type_map.raw"
        _warn(f"{fault}, so the model learns nothing about them; {remedy}")
    sets = [frame_set for system in data.training.systems for frame_set in system.sets]
    for label in sorted({label for term in config.loss.terms for label in config.loss.needs(term)}):
        if lacking := [frame_set.name for frame_set in sets if label not in frame_set.labels]:
            fault = f"{len(lacking)} of the {len(sets)} training sets have no {label} labels"
            _warn(f"{fault}, so that term of the loss is zero on them (the first is {lacking[0]})")
    for role, stream in (("training", data.training), ("validation", data.validation)):
        if stream:
            frames, count = sum(system.nframes for system in stream.systems), len(stream.systems)
            _log.info("%s data: %d frames in %d system%s", role, frames, count, "s" * (count > 1))
    names = ("all types",) if a.descriptor.mixes_types else a.type_map
    _log.info("sel: %s; %s", ", ".join(map("{} {}".format, names, a.descriptor.sel)), where)


def named_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """The files that a job writes, by the option or key that names each."""
    run = config.training
    paths = {"--output": str(output), "training.save_ckpt": run.save_ckpt}
    paths["training.disp_file"] = run.disp_file if run.disp_training else ""
    paths["training.stat_file"] = run.stat_file or ""
    return {role: Path(path) for role, path in paths.items() if path}


def _claim_outputs(config: TrainingInput, output: Path, locks: contextlib.ExitStack) -> None:
    """Check the files that this training writes, and keep any other from them."""
    check_model_path(output)
    check_distinct(named := named_paths(config, output))
    for section in filter(None, (config.training_data, config.validation_data)):
        for location in section.systems:
            if (file := split_location(location)[0]).is_file():
                check_distinct({"the data": file, **named})
    Path(config.training.save_ckpt).parent.mkdir(parents=True, exist_ok=True)
    named.pop("training.stat_file", None)  # It may be a folder, and runs may share it.
    for role, path in named.items():
        check_writable(path)
        if path.is_file() or not path.exists():  # Many runs may write to /dev/null.
            # A checkpoint replaces a link, whereas the other files are written through one.
            target = path if role == "training.save_ckpt" else path.resolve()
            refusal = f"another training is running and writes {path} ({role}); stop it first"
            locks.enter_context(exclusive(target, refusal))


def _save_first(loop: Loop, config: TrainingInput, restart: Path | None, backup: Backup) -> None:
    """Save at once, so that a run that is killed early restarts, and not from another's file.

    All checkpoints and the curve are backed up, unless the run goes on from where they all end.
    Only after the save are the files removed that would pass for the new run's.
    """
    run, step = config.training, loop.step
    newest, curve_file = Path(run.save_ckpt), Path(run.disp_file)
    curves = [curve_file] if run.disp_training and curve_file.is_file() else []
    numbered = checkpoint.numbered_checkpoints(newest)
    checkpoints = [path for path in (newest, *numbered) if path.is_file()]
    source = restart and checkpoint.checkpoint_file(restart)
    copies = [path for path in checkpoints if source and filecmp.cmp(source, path, shallow=False)]
    # This run would have saved by then, so later rows are from one that shares the file.
    is_ahead = any(curve.last_step(path) > step + run.save_freq for path in curves)
    if is_ahead or not (newest in copies and checkpoints[-1] in copies):
        backup.keep(*checkpoints, *curves)
    loop.save()
    is_another_run = bool(checkpoints) and not copies
    for path, number in numbered.items():
        if number > step or (is_another_run and not number == step > 0):
            path.unlink(missing_ok=True)
    if is_another_run and curves:
        curve_file.write_bytes(b"")
