"""The model that a run starts from: a new one, or an existing one made to suit the input."""

import functools
import json
import logging
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._config.document import Implied
from jaxops.deepmd._data import BatchStream, Frames, System, TrainingData
from jaxops.deepmd._data.folders import type_by_name
from jaxops.deepmd._engine.survey import Survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import (
    checkpoint_file,
    is_checkpoint,
    read_checkpoint,
)
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.fitting import Fitting
from jaxops.deepmd._models.model import Architecture, Model, new_params
from jaxops.deepmd._models.network import as_dtype
from jaxops.deepmd._models.pairs import renumbered_pairs
from jaxops.deepmd._models.short_range import SWITCH_KEYS, ShortRangeKeys, load_pair_table
from jaxops.deepmd._runtime.settings import own_settings
from jaxops.deepmd._training.bias import (
    Mode,
    check_bias,
    describe_change,
    fit_bias,
    pinned_bias,
    with_bias,
)
from jaxops.deepmd._training.devices import shared_random_seed
from jaxops.deepmd._training.larger_sel import with_larger_sel
from jaxops.deepmd._training.statistics import (
    cached_sample,
    sample_data,
    sample_parameters,
    sampled_batches,
)

_log = logging.getLogger(__name__)

_NEW_FITTING = "RANDOM"


@dataclass(frozen=True)
class Source:
    """At most one of the three paths is given. With none, the run makes a new model."""

    restart: Path | None = None
    init_model: Path | None = None
    finetune: Path | None = None
    use_pretrain_script: bool = False
    model_branch: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("restart", "init_model", "finetune") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"train takes {given[0]} or {given[1]}, but both were given")
        if self.use_pretrain_script and not given:
            raise InputError(
                "--use-pretrain-script needs a model: give --finetune, --init-model or --restart"
            )
        if self.model_branch and self.model_branch != _NEW_FITTING:
            raise InputError(
                f"--model-branch is {self.model_branch!r}, but the only branch is {_NEW_FITTING}, "
                "a new fitting net: multi-task models are not supported"
            )
        if self.model_branch and not self.finetune:
            raise InputError("--model-branch applies only to --finetune")

    @property
    def path(self) -> Path | None:
        return self.restart or self.init_model or self.finetune

    @property
    def has_new_fitting(self) -> bool:
        return self.model_branch == _NEW_FITTING


def fresh_model(config: TrainingInput, data: TrainingData, survey: Survey, writes: bool) -> Model:
    """An untrained model, with the types, ``sel`` and statistics that the data gives it."""
    architecture = section = config.model.completed(data.type_map, survey.neighbors)
    run = config.training
    measure = functools.partial(sample_data, architecture, config, data.training)
    if run.stat_file is None:
        sample = measure()
    else:
        sample = cached_sample(
            Path(run.stat_file), run.stat_file_mode, architecture, measure, writes
        )
    params = new_params(architecture, *_seeds(config))
    statistics = architecture.descriptor.statistics(sample.sums) | {"bias": sample.bias}
    statistics |= sample_parameters(architecture.fitting, section, data.training)
    return with_table(Model(architecture, params, statistics, section.as_json()), section)


def inherited_model(
    config: TrainingInput,
    data: TrainingData,
    survey: Survey,
    model: Model,
    source: Source,
    exact: bool,
) -> Model:
    """An existing model, which has passed `check_described`, made ready for this run."""
    earlier, type_map = model.architecture.descriptor, model.architecture.type_map
    if source.restart:
        section = with_stored_keys(config.model, model)
        return adopted_model(section.completed(type_map, None, model.architecture), model)
    section = config.model.completed(type_map, survey.neighbors, model.architecture)
    model = with_table(model, section)
    if source.finetune:
        model = with_measured_new_types(model, config, data.training)
    if source.has_new_fitting:
        a = replace(model.architecture, descriptor=section.descriptor).with_dtype(section.dtype)
        grown = section.descriptor.grown_from(earlier, model.statistics)[0]
        model = replace(model, architecture=a, statistics=grown)
        model = with_new_fitting(model, section.fitting, _seeds(config)[1])
        measured = sample_parameters(section.fitting, section, data.training)
        model = replace(model, statistics=model.statistics | measured)
    elif section.descriptor.sel != earlier.sel:
        larger = replace(earlier, sel=section.descriptor.sel)
        model = with_larger_sel(model, larger, data.training.systems, survey)
    model = adopted_model(section, model)
    if source.finetune:
        mode: Mode = "set" if source.has_new_fitting else "change"
        model = with_fitted_bias(model, section, data.training, mode, exact)
    return with_shift(model, section)


def _seeds(config: TrainingInput) -> list[int]:
    """For the descriptor's weights and for the fitting's."""
    seed = shared_random_seed() if config.training.seed is None else config.training.seed
    parts = config.model.descriptor, config.model.fitting
    return [seed if part.seed is None else part.seed for part in parts]


_OWN_KEYS = ("trainable", "seed", "rcond")


def read_model_or_checkpoint(path: Path) -> Model:
    path = checkpoint_file(path)
    return read_checkpoint(path).model if is_checkpoint(path) else read_model(path)


@own_settings()
def implied_keys(source: Source) -> Implied:
    """What the input's sel and trainable depend on, if it leaves the rest to the model."""
    if not (source.use_pretrain_script and source.path):
        return {}
    a = read_model_or_checkpoint(source.path).architecture
    return {
        "descriptor": {"type": a.descriptor.names[0]},
        "fitting_net": {"neuron": a.fitting.neuron},
    }


def with_stored_sections(section: Architecture, model: Model) -> Architecture:
    """The model's descriptor and fitting, but for the input's say on how they train and on sel."""
    a, given = model.architecture, section.as_json()
    stored = {"descriptor": a.descriptor.settings(), "fitting_net": a.fitting.settings()}
    sel = given["descriptor"]["sel"]
    if isinstance(sel, str) or _holds(sel, a.descriptor.sel):
        stored["descriptor"]["sel"] = sel
    for name, settings in stored.items():
        given[name] = settings | {key: given[name][key] for key in _OWN_KEYS if key in given[name]}
    return Architecture.read(given)


def check_described(section: Architecture, model: Model, path: Path, source: Source) -> None:
    """Refuse an input that describes another model.

    Unless it is a restart, the input may choose the precision, what trains, a larger sel and a
    short-range table. It may not drop such a table.
    """
    stored = model.architecture
    type_map = section.type_map or stored.type_map
    _require_same([("type_map", type_map, stored.type_map)], path)
    _require_same(
        [("descriptor.type", section.descriptor.names[0], stored.descriptor.names[0])], path
    )
    wanted = section.completed(type_map, None, stored)
    ours, theirs = wanted.settings(), stored.settings()
    if stored.short_range and not wanted.short_range:
        needed = {key: getattr(stored, key) for key in ("use_srtab", *SWITCH_KEYS)}
        raise InputError(
            f"{path} has a short-range table, which cannot be dropped; give the input's model "
            f"section {json.dumps(needed)[1:-1]}"
        )
    ignored = set()
    if not source.restart:
        ignored = {key for key in ours if key.endswith((".precision", ".trainable", *SWITCH_KEYS))}
        if _holds(wanted.descriptor.sel, stored.descriptor.sel):
            ignored.add("descriptor.sel")
    if source.has_new_fitting:
        ignored.update(key for key in ours if key.startswith("fitting_net."))
    else:
        _warn_if_atom_ener_is_missed(model, path)
    _require_same([(key, ours[key], theirs.get(key)) for key in ours if key not in ignored], path)


def adopted_model(section: Architecture, model: Model) -> Model:
    """The model as a completed section with the same ``sel`` describes it."""
    params = as_dtype(model.params, section.dtype)
    return replace(model, architecture=section, params=params, model_def_script=section.as_json())


def _holds(sel: Sequence[int], earlier: Sequence[int]) -> bool:
    """Whether `sel` has a slot for every neighbour that an earlier one has."""
    return len(sel) == len(earlier) and all(map(operator.ge, sel, earlier))


def _warn_if_atom_ener_is_missed(model: Model, source: Path) -> None:
    """deepmd-kit and release 0.1.0 reach ``atom_ener`` only with ``set_davg_zero``."""
    a = model.architecture
    for name, wanted, energy in zip(a.type_map, a.fitting.atom_ener, model.bias, strict=False):
        if wanted is not None and not math.isclose(energy, wanted, abs_tol=1e-6):
            warnings.warn(
                f"in {source}, an isolated {name} atom has {energy:.9g} eV and not its atom_ener "
                f"of {wanted:.9g}, and training holds it there; only a new model would differ",
                stacklevel=1,
            )


def _require_same(comparisons: list[tuple[str, Any, Any]], source: Path) -> None:
    for key, ours, theirs in comparisons:
        if ours != theirs:
            raise InputError(
                f"the input describes another model than {source}: "
                f"{key} is {json.dumps(ours)} in the input, but {json.dumps(theirs)} there"
                + "; sel can only grow, with --init-model or --finetune"
                * (key == "descriptor.sel")
            )


def with_type_map(model: Model, type_map: tuple[str, ...], source: Path, seed: int) -> Model:
    """The model for the input's types. What it knows of a type goes with the type's name."""
    a = model.architecture
    if type_map == a.type_map:
        return model
    if not a.descriptor.mixes_types:
        raise InputError(
            f"model.type_map is {list(type_map)} in the input, but {list(a.type_map)} in {source}, "
            "whose descriptor has a net for each type and so cannot change them. Keep its type "
            "map: the data need not hold every type"
        )
    earlier = np.array([a.type_map.index(name) if name in a.type_map else -1 for name in type_map])
    if new := [name for name in type_map if name not in a.type_map]:
        _log.info("new types, which %s does not know: %s", source, ", ".join(new))
    descriptor, params, statistics = a.descriptor.with_types(
        earlier, model.params, model.statistics, seed
    )
    for name in statistics.keys() & {"bias", "table_shift"}:
        statistics[name] = np.append(statistics[name], 0)[earlier]
    fitting = a.fitting.with_types(earlier)
    architecture = replace(
        a,
        type_map=type_map,
        descriptor=descriptor,
        fitting_net=fitting,
        pair_exclude_types=renumbered_pairs(a.pair_exclude_types, earlier),
        atom_exclude_types=tuple(np.flatnonzero(np.isin(earlier, a.atom_exclude_types)).tolist()),
    )
    return replace(model, architecture=architecture, params=params, statistics=statistics)


def with_measured_new_types(model: Model, config: TrainingInput, stream: BatchStream) -> Model:
    """Fill in the statistics that `with_type_map` left open."""
    a, statistics = model.architecture, dict(model.statistics)
    if any(np.isnan(array).any() for array in statistics.values()):
        for name, measured in a.descriptor.statistics(sample_data(a, config, stream).sums).items():
            statistics[name] = np.where(np.isnan(statistics[name]), measured, statistics[name])
    return replace(model, statistics=statistics)


def with_new_fitting(model: Model, fitting: Fitting, seed: int) -> Model:
    """The trained descriptor under an untrained fitting, with the bias that ``atom_ener`` asks."""
    a = replace(model.architecture, fitting_net=fitting)
    kept = {key: model.params[key] for key in a.descriptor.trainable_flags()}
    model = replace(model, architecture=a, params=new_params(a, 0, seed) | kept)
    return with_bias(model, pinned_bias(a, model.bias))


def _sample(section: Architecture, stream: BatchStream) -> Iterator[Frames]:
    return (x for batches in sampled_batches(stream, section.data_stat_nbatch) for x in batches)


def check_energies(
    config: TrainingInput, stream: BatchStream, model: Model, source: Source
) -> None:
    """Refuse a bias that was not fitted to this data, and is far from its energies."""
    stat_file, has_energy = (
        config.training.stat_file,
        {"energy", "atom_energy"} & {*config.loss.terms},
    )
    if has_energy and (source.path or stat_file or model.architecture.pinned_types):
        fault = f"training.stat_file, {stat_file},", "name another file, and it is fitted again"
        if source.path:
            fault = str(source.path), "start from it with --finetune, which fits the bias first"
        sample = functools.partial(_sample, config.model, stream)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sel = ")  # The job checks sel.
            check_bias(model, sample, bool(source.path), *fault)


def with_model_spelling(section: Architecture, model: Model, path: Path) -> Architecture:
    """The section with each type spelt as the model has it, since CU is Cu."""
    given, known = section.type_map or (), model.architecture.type_map
    if given and given != known and all(name.startswith("Type_") for name in known):
        raise InputError(
            f"{path} does not name its types, so they cannot be matched with model.type_map "
            f"{list(given)}; leave that out, and number the data's types as the model does"
        )
    places = [type_by_name(name, given, known) for name in given]
    names = tuple(known[t] if t >= 0 else name for name, t in zip(given, places, strict=True))
    if names == given:
        return section
    if len(set(names)) < len(names):
        raise InputError(f"model.type_map is {list(given)}, which names a type of {path} twice")
    _log.info("model.type_map is taken as %s, as %s spells it", ", ".join(names), path)
    return replace(section, type_map=names)


def with_fitted_bias(
    model: Model, section: Architecture, stream: BatchStream, mode: Mode, exact: bool
) -> Model:
    """Fit the bias on the batches from which a new model takes its statistics."""
    sample = _sample(section, stream)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The job checks sel.
        fit = fit_bias(model, sample, mode, section.fitting.rcond, exact=exact)
    if not len(fit.counts):
        _log.info("the training data has no energies, so the energy bias stays as it is")
        return model
    _log.info("%s", describe_change(model, fit.model))
    return fit.model


def with_table(model: Model, section: Architecture) -> Model:
    """The model with the table that the input names, if it names one."""
    if not section.short_range:
        return model
    a = replace(
        model.architecture, **{key: getattr(section, key) for key in ShortRangeKeys.fields()}
    )
    table = load_pair_table(a)
    earlier, rows = model.model_def_script.get("type_map"), table["pair_table"]
    is_reordered = earlier and tuple(earlier) != a.type_map and np.ptp(rows[:, 1:], axis=1).any()
    if is_reordered and np.array_equal(rows, model.statistics.get("pair_table", ())):
        raise InputError(
            f"{section.use_srtab} is the model's table for the types {earlier}, but "
            f"model.type_map is {list(a.type_map)}; put its columns in the new order"
        )
    return with_shift(replace(model, architecture=a, statistics=model.statistics | table), section)


def with_shift(model: Model, section: Architecture) -> Model:
    """The table's term with or without the present energy bias, as ``srtab_add_bias`` asks."""
    if not model.architecture.short_range:
        return model
    shift = model.bias * (not section.srtab_add_bias)
    return replace(model, statistics=model.statistics | {"table_shift": shift})


def with_stored_keys(section: Architecture, resumed: Model) -> Architecture:
    """A restart goes on with the checkpoint's table, whatever the input now says."""
    if not resumed.architecture.short_range:
        return section
    stored = {key: getattr(resumed.architecture, key) for key in ("use_srtab", "srtab_add_bias")}
    for key, value in stored.items():
        if getattr(section, key) != value:
            warnings.warn(
                f"model.{key} is {getattr(section, key)!r}, but a restart keeps the checkpoint's "
                f"{value!r}; use --init-model to change it",
                stacklevel=1,
            )
    return replace(section, **stored)


def check_table_covers(model: Model, systems: Sequence[System], surveys: Sequence[Survey]) -> None:
    """Run the model where a pair may lie below the table's start, which names any such frame."""
    if not model.architecture.short_range:
        return
    start = model.statistics["pair_table"][0, 0]
    if suspects := [x for x, own in zip(systems, surveys, strict=True) if own.min_distance < start]:
        evaluators = [Evaluator(model, exact=True)]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The job checks sel.
            for frames in (frames for system in suspects for frames in system.chunks()):
                evaluate_frames(evaluators, frames)
