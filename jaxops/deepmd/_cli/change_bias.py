"""``jaxops-dp change-bias``: move a model's energy for each type, and nothing else."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxops.deepmd._cli.accuracy import label_keys, system_locations
from jaxops.deepmd._cli.messages import log, show_results
from jaxops.deepmd._config import ModelInput
from jaxops.deepmd._data import Frames, find_systems, system_groups
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._engine.parameters import parameter_statistics
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import (
    checkpoint_file,
    is_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from jaxops.deepmd._files.containers import (
    MODEL_SUFFIXES,
    check_model_path,
    read_model,
    write_model,
)
from jaxops.deepmd._models.fitting import parameter_names
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.outputs import Backup, check_distinct, check_writable
from jaxops.deepmd._runtime.settings import own_settings
from jaxops.deepmd._training.bias import describe_change, fit_bias, with_bias

_ENERGIES = ("energy", "atom_energy")


def paths(options: Namespace) -> tuple[Path, Path]:
    source = checkpoint_file(options.model)
    return source, options.output or source.with_stem(f"{source.stem}_updated")


@own_settings()
def run(options: Namespace) -> int:
    source, output = paths(options)
    checkpoint = read_checkpoint(source) if is_checkpoint(source) else None
    old = checkpoint.model if checkpoint else read_model(source)
    if output.suffix in MODEL_SUFFIXES or checkpoint is None:
        checkpoint = None
        check_model_path(output)
    check_writable(output)
    if options.bias_value:
        new = _given(old, options.bias_value, source)
    else:
        new = _fitted(old, options, output)
    Backup().keep(output)
    if checkpoint:
        write_checkpoint(replace(checkpoint, model=new, kept_steps=()), output)
    else:
        write_model(new, output)
    show_results(describe_change(old, new))
    log.info("wrote %s", output)
    return 0


def _given(model: Model, values: list[float], source: Path) -> Model:
    a = model.architecture
    if len(values) != a.ntypes:
        raise InputError(
            f"--bias-value has {len(values)} values, but {source} needs one for each of its "
            f"{a.ntypes} types {list(a.type_map)}"
        )
    if any(values[kind] != a.fitting.atom_ener[kind] for kind in a.pinned_types):
        log.warning("an isolated atom now has its bias, and no longer the model's atom_ener")
    return with_bias(model, np.array(values))


def _fitted(model: Model, options: Namespace, output: Path) -> Model:
    a, locations = model.architecture, system_locations(options)
    for location in locations:
        check_distinct({"the data": split_location(location)[0], "--output": output})
    keys = label_keys(options.label_keys)
    labels = {*_ENERGIES, *parameter_names(a.fitting)}
    systems = find_systems(locations, a.type_map, ntypes=a.ntypes, labels=labels, label_keys=keys)

    def frames() -> Iterator[Frames]:
        for system in system_groups(systems):
            yield from system.chunks(options.numb_batch or None)

    if options.mode == "set":
        least_std = model.model_def_script.get("data_stat_protect", ModelInput.data_stat_protect)
        measured = parameter_statistics(a.fitting, frames(), least_std)
        model = replace(model, statistics=model.statistics | measured)
    rcond = model.model_def_script.get("fitting_net", {}).get("rcond")
    fit = fit_bias(model, frames(), options.mode, rcond, exact=options.exact)
    if not len(fit.counts):
        raise InputError(f"{locations[0]} has no energies to fit the bias to")
    for kind in np.flatnonzero(~fit.counts.any(axis=0)):
        name, bias = systems[0].type_map[kind], fit.model.bias[kind]
        log.warning("the data has no %s atoms; their bias is %.6f eV", name, bias)
    error = np.sqrt(np.mean(np.square(fit.residuals / fit.counts.sum(axis=1))))
    log.info("fitted the energies of %d frames, to %.3e eV/atom (RMS)", len(fit.counts), error)
    return fit.model
