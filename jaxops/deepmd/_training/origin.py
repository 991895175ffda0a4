"""The model that a run starts from: a new one, or an existing one made to suit the input."""

import json
import logging
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._config.document import Implied
from jaxops.deepmd._data import BatchStream, Frames, System
from jaxops.deepmd._data.folders import type_by_name
from jaxops.deepmd._engine.plan import Plan
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.survey import Survey, over_pairs, search
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files.checkpoint import (
    Checkpoint,
    checkpoint_file,
    is_checkpoint,
    read_checkpoint,
)
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Architecture, Model, Operands, listed_pairs, new_params
from jaxops.deepmd._models.network import Params, Statistics, as_dtype
from jaxops.deepmd._models.pairs import Pairs, renumbered_pairs
from jaxops.deepmd._models.short_range import SWITCH_KEYS, load_pair_table
from jaxops.deepmd._runtime.settings import own_settings
from jaxops.deepmd._training import bias, statistics
from jaxops.deepmd._training.devices import shared_random_seed

_log = logging.getLogger(__name__)

_SAMPLE_ATOMS = 8_000  # A quarter is held out, and the rest is several for each of 1,600 features.
# Directions in which the features vary less than this share of the most are left alone.
_RIDGE = 3e-4


@dataclass(frozen=True)
class Source:
    """The options that name an earlier model or checkpoint. Without one, the model is new."""

    restart: Path | None = None
    init_model: Path | None = None
    finetune: Path | None = None
    use_pretrain_script: bool = False
    model_branch: str | None = None  # If given, the fitting net is new.

    def __post_init__(self) -> None:
        given = [name for name in ("restart", "init_model", "finetune") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"train takes {given[0]} or {given[1]}, but both were given")
        if self.use_pretrain_script and not given:
            raise InputError("--use-pretrain-script needs a model, as from --finetune")
        if self.model_branch and (self.model_branch != "RANDOM" or not self.finetune):
            raise InputError(
                f"--model-branch is {self.model_branch!r}, but it applies only to --finetune, and "
                "only as RANDOM, a new fitting net: multi-task models are not supported"
            )

    @property
    def path(self) -> Path | None:
        return self.restart or self.init_model or self.finetune


def read_model_or_checkpoint(path: Path) -> Model:
    path = checkpoint_file(path)
    return read_checkpoint(path).model if is_checkpoint(path) else read_model(path)


@own_settings()
def implied_keys(source: Source) -> Implied:
    """What the input's sel and trainable depend on, if it leaves the rest to the model."""
    if not (source.use_pretrain_script and source.path):
        return {}
    a = read_model_or_checkpoint(source.path).architecture
    descriptor = {"type": a.descriptor.names[0]}
    return {"descriptor": descriptor, "fitting_net": {"neuron": a.fitting.neuron}}


def matched(config: TrainingInput, source: Source) -> tuple[TrainingInput, Checkpoint | None]:
    """The input and any state to start from, with the same types. Another model is refused.

    Unless it is a restart, the input may choose the precision, what trains, a larger sel and a
    short-range table.
    """
    if source.path is None:
        return config, None
    saved = read_checkpoint(source.path) if source.restart else None
    model = saved.model if saved else read_model_or_checkpoint(source.path)
    section = replace(config.model, type_map=_spelt_as(config.model.type_map, model, source))
    if source.finetune and section.type_map not in ((), model.architecture.type_map):
        model = _with_types(model, section.type_map, source, config.training.seed or 0)
    a, sel = model.architecture, section.descriptor.sel
    has_room = len(sel) == len(a.descriptor.sel) and all(map(operator.ge, sel, a.descriptor.sel))
    if source.use_pretrain_script:
        given, own = section.as_json(), {"trainable", "seed", "rcond"}
        own |= {"sel"} if has_room or not sel else set()
        for name, part in (("descriptor", a.descriptor), ("fitting_net", a.fitting)):
            given[name] = part.settings() | {k: x for k, x in given[name].items() if k in own}
        section = Architecture.read(given)
    if a.short_range and not section.short_range:
        needed = json.dumps({key: getattr(a, key) for key in ("use_srtab", *SWITCH_KEYS)})
        fault = f"{source.path} has a short-range table, which cannot be dropped"
        raise InputError(f"{fault}; give the input's model section {needed[1:-1]}")
    theirs = a.settings()
    ours = {"type_map": [*(section.type_map or a.type_map)]}
    ours |= {"descriptor.type": section.descriptor.settings()["type"]}
    if all(ours[key] == theirs[key] for key in ours):  # Otherwise its sel means something else.
        ours = section.completed(a.type_map, None, a).settings()
    free = (".precision", ".trainable", *SWITCH_KEYS, *[".sel"] * has_room)
    for key, value in ours.items():
        is_free = key.endswith(free) or (source.model_branch and key.startswith("fitting_net."))
        if value != theirs.get(key) and (source.restart or not is_free):
            hint = "; --use-pretrain-script takes the model's" * ("." in key and not source.restart)
            hint = "; sel can only grow, with --init-model or --finetune" if ".sel" in key else hint
            raise InputError(
                f"the input describes another model than {source.path}: {key} is "
                f"{json.dumps(value)} in the input, but {json.dumps(theirs.get(key))} there{hint}"
            )
    start = replace(saved, model=model) if saved else Checkpoint(0, model, {}, {}, None, {})
    return replace(config, model=section), start


def _spelt_as(given: tuple[str, ...], model: Model, source: Source) -> tuple[str, ...]:
    """The input's type map with each type spelt as the model has it, since CU is Cu."""
    known = model.architecture.type_map
    if given not in ((), known) and all(name.startswith("Type_") for name in known):
        raise InputError(
            f"{source.path} does not name its types, so they cannot be matched with "
            f"model.type_map {list(given)}; leave that out, and number the data's as the model does"
        )
    names = tuple([*known, name][type_by_name(name, given, known)] for name in given)
    if len(set(names)) < len(names):
        raise InputError(f"model.type_map, {list(given)}, names a type of {source.path} twice")
    if names != given:
        _log.info("model.type_map is taken as %s, as %s spells it", ", ".join(names), source.path)
    return names


def _with_types(model: Model, type_map: tuple[str, ...], source: Source, seed: int) -> Model:
    """The model for other types. What it knows of a type goes with the type's name."""
    a = model.architecture
    if not a.descriptor.mixes_types:
        raise InputError(
            f"model.type_map is {list(type_map)} in the input, but {list(a.type_map)} in "
            f"{source.path}, whose descriptor has a net for each type and so cannot change them. "
            "Keep its type map: the data need not hold every type"
        )
    old = np.array([a.type_map.index(name) if name in a.type_map else -1 for name in type_map])
    if new := [name for name in type_map if name not in a.type_map]:
        _log.info("new types, which %s does not know: %s", source.path, ", ".join(new))
    descriptor, params, known = a.descriptor.with_types(old, model.params, model.statistics, seed)
    for name in known.keys() & {"bias", "table_shift"}:
        known[name] = np.append(known[name], 0)[old]
    a = replace(
        a,
        type_map=type_map,
        descriptor=descriptor,
        fitting_net=a.fitting.with_types(old),
        pair_exclude_types=renumbered_pairs(a.pair_exclude_types, old),
        atom_exclude_types=tuple(np.flatnonzero(np.isin(old, a.atom_exclude_types)).tolist()),
    )
    return replace(model, architecture=a, params=params, statistics=known)


def fresh_model(config: TrainingInput, stream: BatchStream, writes: bool) -> Model:
    """An untrained model, with the statistics that the data or the ``stat_file`` gives it."""
    a, (sums, energies, _) = config.model, statistics.stored_or_measured(config, stream, writes)
    measured = a.descriptor.statistics(sums) | statistics.of_parameters(a, stream)
    model = Model(a, _new_params(config), measured | {"bias": energies}, a.as_json())
    return _with_table(model, a)


def resumed_model(a: Architecture, model: Model) -> Model:
    """A restart goes on with the checkpoint's table and bias, whatever the input now says."""
    kept = {key: getattr(model.architecture, key) for key in ("use_srtab", "srtab_add_bias")}
    faults = [f"model.{key} as {x!r}" for key, x in kept.items() if getattr(a, key) != x]
    if not np.allclose(model.bias, bias.pinned_bias(a, model.bias), rtol=0, atol=1e-6):
        faults.append(f"isolated atoms at {model.bias.tolist()} eV and not at their atom_ener")
    for fault in faults:
        warnings.warn(f"a restart keeps {fault}; use --init-model to change that", stacklevel=1)
    return replace(model, architecture=(a := replace(a, **kept)), model_def_script=a.as_json())


def inherited_model(
    model: Model, config: TrainingInput, stream: BatchStream, survey: Survey, source: Source
) -> Model:
    """A `matched` model made into the one that the input describes, for a run from step 0."""
    a, earlier, params = config.model, model.architecture, model.params
    known = _with_table(model, a).statistics.copy()
    grows = a.descriptor.sel != earlier.descriptor.sel
    if any(np.isnan(array).any() for array in known.values()):  # Those of new types.
        sums = statistics.measured(earlier, config, stream)[0]
        for name, measured in earlier.descriptor.statistics(sums).items():
            known[name] = np.where(np.isnan(known[name]), measured, known[name])
    if source.model_branch:
        known = a.descriptor.grown_from(earlier.descriptor, known)[0] if grows else known
        known |= statistics.of_parameters(a, stream)
        params = _new_params(config) | {key: params[key] for key in a.descriptor.trainable_flags()}
    elif grows:
        params, known = with_larger_sel(replace(model, statistics=known), a, stream.systems, survey)
    # deepmd-kit's isolated atoms reach their atom_ener only with set_davg_zero.
    known |= {"bias": bias.pinned_bias(a, model.bias)}
    new = Model(a, as_dtype(params, a.dtype), known, a.as_json(), model.min_nbor_dist)
    if source.finetune:
        mode: bias.Mode = "set" if source.model_branch else "change"
        new = bias.fit_bias(new, statistics.sample(a, stream), mode).model
    if source.finetune or (new.bias != model.bias).any():
        _log.info("%s", bias.describe_change(model, new))
    return _with_table(new, a)  # Its shift follows the bias.


def _new_params(config: TrainingInput) -> Params:
    seed = shared_random_seed() if config.training.seed is None else config.training.seed
    parts = config.model.descriptor, config.model.fitting
    return new_params(config.model, *(seed if x.seed is None else x.seed for x in parts))


def _with_table(model: Model, a: Architecture) -> Model:
    """The model with the arrays of the short-range table that `a` names, if it names one."""
    if not a.short_range:
        return model
    earlier, table = model.model_def_script.get("type_map"), load_pair_table(a)
    rows = table["pair_table"]
    is_reordered = earlier and tuple(earlier) != a.type_map and np.ptp(rows[:, 1:], axis=1).any()
    if is_reordered and np.array_equal(rows, model.statistics.get("pair_table", ())):
        fault = f"is the model's table for the types {earlier}, but model.type_map is"
        raise InputError(f"{a.use_srtab} {fault} {[*a.type_map]}; put its columns in the new order")
    shift = model.bias * (not a.srtab_add_bias)
    return replace(model, statistics=model.statistics | table | {"table_shift": shift})


def with_larger_sel(
    old: Model, wanted: Architecture, systems: Sequence[System], survey: Survey
) -> tuple[Params, Statistics]:
    """The arrays of `old` for the `wanted` ``sel``. It logs how far the results move.

    The features change with ``sel``: by a factor, and by what the added empty slots contribute.
    The fitting's first layer undoes the factor exactly, and the rest as a linear fit. That covers
    the new data, and stand-ins for the model's own, which is not at hand and is often less dense.
    """
    a = old.architecture
    descriptor = replace(a.descriptor, sel=wanted.descriptor.sel)
    grown, factors, is_exact = descriptor.grown_from(a.descriptor, old.statistics)
    new = replace(old, architecture=replace(a, descriptor=descriptor), statistics=grown)
    groups = [sample := [*_sample(systems)], _stand_ins(sample, old, survey)]
    fitted = [frame for group in groups for index, frame in enumerate(group) if index % 4 != 1]
    maps = [(np.diag(1 / factors), np.zeros(descriptor.width))] * a.fitting.net_count
    if not is_exact:
        for kind, (before, after) in _features_by_net([old, new], fitted).items():
            matrix, offset = _linear_fit(after / factors, before)
            maps[kind] = matrix / factors[:, None], offset
    new = replace(new, params=a.fitting.with_mapped_features(old.params, maps))
    _log.info(
        "sel grows from %s to %s. That moves %s on the training data, and %s on its frames at the "
        "densities and with the types that the model may have known",
        *(list(each.sel) for each in (a.descriptor, descriptor)),
        *(_describe_shift(old, new, group[1::4] or group) for group in groups),
    )
    return new.params, grown


def _sample(systems: Sequence[System]) -> Iterator[Frames]:
    """Single frames, in like numbers of atoms from each system, the same in every process."""
    random, wanted = np.random.RandomState(0), _SAMPLE_ATOMS
    for done, index in enumerate(random.permutation(len(systems))):
        count = math.ceil(wanted / (len(systems) - done) / systems[index].natoms)
        for part in systems[index].shuffled_chunks(random, max(2, count)) if wanted > 0 else ():
            yield from (part[row : row + 1] for row in range(len(part)))
            wanted -= part.atype.size


def _stand_ins(frames: Sequence[Frames], old: Model, survey: Survey) -> list[Frames]:
    """The frames over the densities that suit the old ``sel``, and with the types that they lack.

    The stretch is from where that ``sel`` is just full, or the atoms as close as the model has
    seen, to where it is half full.
    """
    a, random = old.architecture, np.random.default_rng(0)
    full = np.cbrt(survey.neighbors.total / sum(a.descriptor.sel))
    least = min(1, max(full, (old.min_nbor_dist or 1e9) / min(survey.min_distance, a.rcut)))
    stretches = np.linspace(least, np.cbrt(2) * max(1, full), len(frames))
    is_present = np.array(survey.max_type_counts) > 0
    absent, stand_ins = np.flatnonzero(~is_present & (old.bias != 0)), []
    for frame, stretch in zip(frames, random.permutation(stretches), strict=True):
        atype, box = frame.atype.copy(), None if frame.box is None else frame.box * stretch
        if len(absent):
            replaced = (atype >= 0) & (random.random(atype.shape) < random.uniform(-0.2, 1.2))
            atype[replaced] = random.choice(random.choice(absent, 2), replaced.sum())
        stand_ins.append(replace(frame, coord=frame.coord * stretch, box=box, atype=atype))
    return stand_ins


def _features_by_net(models: Sequence[Model], frames: Sequence[Frames]) -> dict[int, np.ndarray]:
    """For each fitting net that the atoms use, their features (models, atoms, width)."""
    programs = [programs_for(model.architecture).jit(_features, "plan") for model in models]
    operands = [Operands(model.params, model.compact_statistics()) for model in models]
    a, features, types = models[0].architecture, [], []
    for _, found in search(((None, frame) for frame in frames), a.rcut, a.ntypes):
        features.append([*map(found.per_atom, programs, operands)])
        types.append(np.minimum(found.atype, 0) if a.descriptor.mixes_types else found.atype)
    every, net = np.concatenate(features, axis=1, dtype=np.float64), np.concatenate(types)
    return {kind: every[:, net == kind] for kind in np.unique(net[net >= 0]).tolist()}


def _features(a: Architecture, model: Operands, source: Any, plan: Plan) -> jax.Array:
    def features(pairs: Pairs) -> jax.Array:
        return a.descriptor(model.params, model.statistics, listed_pairs(a, pairs), None)[0]

    return over_pairs(features, plan, source, a.dtype)


def _linear_fit(given: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix near the identity, and the offset, with ``given @ matrix + offset ≈ wanted``."""
    centred, identity = given - given.mean(axis=0), np.eye(given.shape[1])
    gram = centred.T @ centred
    # The second term serves a perfect crystal, whose features do not vary at all.
    ridge = _RIDGE**2 * (np.trace(gram) + _RIDGE * np.square(given).sum()) or 1.0
    matrix = identity + np.linalg.solve(gram + ridge * identity, centred.T @ (wanted - given))
    return matrix, wanted.mean(axis=0) - given.mean(axis=0) @ matrix


def _describe_shift(old: Model, new: Model, frames: Sequence[Frames]) -> str:
    evaluators = [Evaluator(model, exact=True) for model in (old, new)]
    energies, forces = [], []
    for frame in frames:
        before, after = evaluate_frames(evaluators, frame)
        energies.append((after[0] - before[0])[frame.atype >= 0].mean())
        forces.append((after[1] - before[1])[frame.atype >= 0])
    energy, force = np.abs(energies).max(), np.sqrt(np.mean(np.square(np.concatenate(forces))))
    return f"the energy by up to {energy:.1e} eV/atom and the forces by {force:.1e} eV/Å (RMS)"
