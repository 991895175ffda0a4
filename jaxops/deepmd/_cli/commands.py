"""The short subcommands of ``jaxops-dp``, and the data and checkpoints that options name."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxops.deepmd._cli import log, show_results
from jaxops.deepmd._cli.arguments import DEFAULT_MODEL
from jaxops.deepmd._config import KEYED_LABELS, read_label_keys
from jaxops.deepmd._data import Frames, System, find_systems, system_groups
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._data.stored_arrays import reading, some
from jaxops.deepmd._engine.parameters import check_parameters, parameter_statistics
from jaxops.deepmd._engine.survey import combined, survey_each
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files import checkpoint, containers
from jaxops.deepmd._inference import model_devi as devi
from jaxops.deepmd._inference.arguments import as_parameters
from jaxops.deepmd._lammps import pair_lines, python_lines, stored
from jaxops.deepmd._models.fitting import parameter_names
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.pairs import auto_sel
from jaxops.deepmd._runtime import outputs
from jaxops.deepmd._training.bias import describe_change, fit_bias, with_bias


def open_systems(options: Namespace, a: Architecture, labels: Iterable[str]) -> list[System]:
    """The data of ``-s`` or ``-f``, with these labels and the parameters that a model takes."""
    locations = options.system
    if not locations:
        with reading(str(options.datafile), "a list of systems in UTF-8 text"):
            lines = options.datafile.read_text(encoding="utf-8-sig").splitlines()
        entries = [line.strip().strip("\"'\x1a") for line in lines]
        locations = [entry for entry in entries if entry and not entry.startswith("#")]
    if not locations:
        raise InputError(f"{options.datafile}: it lists no system; give one path on each line")
    if output := vars(options).get("output"):
        for location in locations:
            outputs.check_distinct({"the data": split_location(location)[0], "--output": output})
    section = defaultdict(list)
    for label, _, key in (assignment.partition("=") for assignment in options.label_keys):
        section[label].append(key)
    try:
        keys = read_label_keys(section)
    except ValueError:
        rule = f"each entry must be LABEL=KEY, where LABEL is one of {', '.join(KEYED_LABELS)}"
        raise InputError(f"--label-keys is {' '.join(options.label_keys)}, but {rule}") from None
    labels = {*labels, *parameter_names(a.fitting)}
    return find_systems(locations, a.type_map, ntypes=a.ntypes, labels=labels, label_keys=keys)


def found_checkpoint(options: Namespace, given: Path) -> Path:
    """With ``--jax``, ``model.ckpt`` stands for ``model.ckpt.jax`` if there is one."""
    suffixed = Path(f"{checkpoint.checkpoint_file(given)}.jax")
    return suffixed if options.jax and suffixed.is_file() else given


def _frozen_name(options: Namespace) -> Path:
    """DP-GEN passes ``--jax``, and then fetches files by name without opening them."""
    return Path(f"frozen_model{containers.BORROWED_SUFFIX}") if options.jax else DEFAULT_MODEL


def _write_model(options: Namespace, model: Model, output: Path) -> None:
    suffixes = containers.MODEL_SUFFIXES + (containers.BORROWED_SUFFIX,) * options.jax
    containers.check_model_path(output, suffixes)
    outputs.Backup().keep(output)
    containers.write_model(model, output, suffixes)


def freeze(options: Namespace) -> None:
    source = checkpoint.checkpoint_file(found_checkpoint(options, options.checkpoint))
    output = _frozen_name(options) if options.output is DEFAULT_MODEL else options.output
    outputs.check_distinct({"--checkpoint": source, "--output": output})
    saved = checkpoint.read_checkpoint(source)
    _write_model(options, saved.model, output)
    log.info("wrote %s from step %d", output, saved.step)


def convert(options: Namespace) -> None:
    outputs.check_distinct({"--input": options.input, "--output": options.output})
    _write_model(options, containers.read_model(options.input), options.output)
    log.info("wrote %s", options.output)


def compress(options: Namespace) -> None:
    """Copy a model, for scripts that expect deepmd-kit's step of this name."""
    frozen = _frozen_name(options)
    options.input = options.input or frozen
    options.output = options.output or frozen.with_stem(f"{frozen.stem}_compressed")
    convert(options)
    log.info("that is only a copy: jaxops tabulates every model as it loads it")


def neighbor_stat(options: Namespace) -> None:
    if options.type_map and len(set(options.type_map)) < len(options.type_map):
        raise InputError(f"--type-map is {options.type_map}, but its names must all differ")
    systems = find_systems(options.system, options.type_map, labels=())
    survey = combined(survey_each(systems, options.rcut))
    closest, counts = survey.min_distance, survey.neighbors
    most = [counts.total] if options.mixed_type else list(counts.by_type)
    show_results(
        f"type_map: {list(systems[0].type_map)}",
        "min_nbor_dist: " + (f"{closest:f}" if math.isfinite(closest) else "beyond the cutoff"),
        f"max_nbor_size: {most}",
        f'sel with the margin of "auto": {list(auto_sel(most))}',
    )


def model_devi(options: Namespace) -> None:
    columns = devi.Columns(options.real_error, options.atomic, options.relative, options.relative_v)
    devi.check_appendable(options.output)
    committee = devi.Committee(options.models, exact=options.exact)
    labels = ("energy", "force", "virial") * options.real_error
    systems = open_systems(options, committee.architecture, labels)
    check_parameters(committee.architecture.fitting, systems)
    sets = [frame_set for system in systems for frame_set in system.sets]
    if labels and (bare := [x.name for x in sets if x.labels.isdisjoint(labels)]):
        raise InputError(f"--real_error compares with labels, but {bare[0]} has none")
    for label in labels:
        if lacking := [frame_set.name for frame_set in sets if label not in frame_set.labels]:
            log.warning("no %s labels in %s: those columns are nan", label, some(lacking, 1))
    verb, total = "appended" if options.output.is_file() else "wrote", 0
    for system in system_groups(systems):
        heading, done = columns.heading(system.name), 0
        for frames in system.chunks():
            counted = (options.frequency * index for index in range(done, done + len(frames)))
            steps = counted if frames.step is None else frames.step
            text = devi.as_lines(steps, committee.rows(frames, columns))
            outputs.write_text(options.output, heading + text, append=True)
            heading, done = "", done + len(frames)
        total += done
    log.info("%s the deviations of %d frames to %s", verb, total, options.output)


def change_bias(options: Namespace) -> None:
    source = checkpoint.checkpoint_file(options.model)
    suffix = ".dp" if source.suffix.lower() in containers.READERS else source.suffix
    output = options.output or source.with_name(f"{source.stem}_updated{suffix}")
    outputs.check_writable(output)
    saved = checkpoint.read_checkpoint(source) if checkpoint.is_checkpoint(source) else None
    old = saved.model if saved else containers.read_model(source)
    if output.suffix in containers.MODEL_SUFFIXES or not saved:
        saved = None
        containers.check_model_path(output)
    a, values = old.architecture, options.bias_value
    if values and len(values) != a.ntypes:
        rule = f"{options.model} needs one for each of its {a.ntypes} types {list(a.type_map)}"
        raise InputError(f"--bias-value has {len(values)} values, but {rule}")
    if values and any(values[kind] != a.fitting.atom_ener[kind] for kind in a.pinned_types):
        log.warning("an isolated atom now has its bias, and no longer the model's atom_ener")
    new = with_bias(old, np.array(values)) if values else _fitted_bias(old, options)
    if saved:
        outputs.Backup().keep(output)
        checkpoint.write_checkpoint(replace(saved, model=new, kept_steps=()), output)
    else:
        _write_model(options, new, output)
    show_results(describe_change(old, new))
    log.info("wrote %s", output)


def _fitted_bias(model: Model, options: Namespace) -> Model:
    systems = open_systems(options, model.architecture, ("energy", "atom_energy"))

    def frames() -> Iterator[Frames]:
        for system in system_groups(systems):
            yield from system.chunks(options.numb_batch or None)

    if options.mode == "set":
        least_std = model.architecture.data_stat_protect
        measured = parameter_statistics(model.architecture.fitting, frames(), least_std)
        model = replace(model, statistics=model.statistics | measured)
    fit = fit_bias(model, frames(), options.mode, exact=options.exact)
    if not len(fit.counts):
        raise InputError(f"{systems[0].name} has no energies to fit the bias to")
    for kind in np.flatnonzero(~fit.counts.any(axis=0)):
        name, bias = systems[0].type_map[kind], fit.model.bias[kind]
        log.warning("the data has no %s atoms; their bias is %.6f eV", name, bias)
    error = np.sqrt(np.mean(np.square(fit.residuals / fit.counts.sum(axis=1))))
    log.info("fitted the energies of %d frames, to %.3e eV/atom (RMS)", len(fit.counts), error)
    return fit.model


def lammps(options: Namespace) -> None:
    """Write the file that LAMMPS loads, and print the lines that use it."""
    paths, output = options.models, options.output
    for path in paths:
        outputs.check_distinct({"--model": path, "--output": output})
    outputs.check_writable(output)
    models = [containers.read_model(path) for path in paths]
    devi.check_alike(list(map(str, paths)), models)
    try:
        as_parameters(models[0].architecture, options.fparam, options.aparam, 1, 1)
    except InputError as error:
        raise InputError(f"--{error}") from None
    # LAMMPS gives a .pt or .pth to PyTorch, and takes EXISTS for a keyword.
    is_models = output.name.endswith((*containers.READERS, *containers.MODEL_SUFFIXES))
    if is_models or str(output) == "EXISTS":
        raise InputError(f"--output is {output}, but the file is a pickle; end its name in .pkl")
    lines = pair_lines(str(output), models[0].architecture) + python_lines(len(models))
    outputs.Backup().keep(output)
    content = stored.to_pickle(models, options.exact, options.fparam, options.aparam)
    outputs.write_atomically(output, content)
    note = "in which pair_coeff names the element of each LAMMPS type, in LAMMPS's order"
    log.info("wrote %s. Use it with these lines, %s:", output, note)
    show_results(*lines)
