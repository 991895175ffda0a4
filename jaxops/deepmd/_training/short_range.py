"""Giving a run's model its short-range table, and checking that the table covers the data."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxops.deepmd._config import ModelInput
from jaxops.deepmd._data import System
from jaxops.deepmd._engine.survey import Survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.batches import Batcher
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._models.pair_table import load_pair_table


def with_table(model: Model, section: ModelInput) -> Model:
    """The model with the table that the input names, if it names one."""
    if section.use_srtab is None or (mixing := section.short_range()) is None:
        return model
    a = replace(model.architecture, short_range=mixing)
    table = load_pair_table(section.use_srtab, a.type_map, a.ntypes, a.rcut, mixing.sw_rmax)
    earlier, rows = model.model_def_script.get("type_map"), table["pair_table"]
    is_reordered = earlier and tuple(earlier) != a.type_map and np.ptp(rows[:, 1:], axis=1).any()
    if is_reordered and np.array_equal(rows, model.statistics.get("pair_table", ())):
        raise InputError(
            f"{section.use_srtab} is the model's table for the types {earlier}, but "
            f"model.type_map is {list(a.type_map)}; put its columns in the new order"
        )
    return with_shift(replace(model, architecture=a, statistics=model.statistics | table), section)


def with_shift(model: Model, section: ModelInput) -> Model:
    """The table's term with or without the present energy bias, as ``srtab_add_bias`` asks."""
    if not model.architecture.short_range:
        return model
    shift = model.bias * (not section.srtab_add_bias)
    return replace(model, statistics=model.statistics | {"table_shift": shift})


def with_stored_keys(section: ModelInput, resumed: Model) -> ModelInput:
    """A restart goes on with the checkpoint's table, whatever the input now says."""
    if not resumed.architecture.short_range:
        return section
    stored = {key: resumed.model_def_script[key] for key in ("use_srtab", "srtab_add_bias")}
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
        evaluators, batcher = [Evaluator(model, exact=True)], Batcher(model.architecture)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The job checks sel.
            for frames in (frames for system in suspects for frames in system.chunks()):
                evaluate_frames(evaluators, batcher, frames, atom_virial=False)
