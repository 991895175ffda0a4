"""One pass over all frames, which finds their faults and the sizes that training must allow for."""

import functools
import operator
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from jaxops.deepmd._data.geometry import Survey, check_frames, survey_frames
from jaxops.deepmd._data.system import System
from jaxops.deepmd._errors import InputError

# Water has 90 neighbours within 6 Å, and this many within 36 Å.
_IMPLAUSIBLE_NEIGHBORS = 20_000
_MOST_IMPLAUSIBLE_PAIRS = 1e9


@dataclass(frozen=True)
class SystemSurvey:
    extremes: Survey
    smallest_box: np.ndarray | None


def survey_each(systems: Sequence[System], rcut: float, quiet: bool = False) -> list[SystemSurvey]:
    """Check every frame, holding only a chunk of them in memory."""
    # Systems that serve for both training and validation are read once.
    keys = [tuple(frame_set.name for frame_set in system.sets) for system in systems]
    distinct = dict(zip(keys, systems, strict=True))
    _check_cutoff(distinct.values(), rcut)
    total = sum(system.nframes for system in distinct.values())
    with tqdm(
        desc="checking data", total=total, unit="frame", delay=2, leave=False, disable=quiet or None
    ) as bar:
        surveys = {key: _survey(system, rcut, bar) for key, system in distinct.items()}
    return [surveys[key] for key in keys]


def combined(surveys: Iterable[SystemSurvey]) -> Survey:
    return functools.reduce(operator.or_, (survey.extremes for survey in surveys))


def _check_cutoff(systems: Iterable[System], rcut: float) -> None:
    """Notice a mistyped cutoff from each system's density, before any neighbour is counted."""
    message, pairs = "", 0.0
    for system in systems:
        first = system.read(0, np.array([0]))
        if first.box is None:
            continue
        check_frames(first, rcut)
        atoms = (first.atype >= 0).sum()
        neighbors = atoms / abs(np.linalg.det(first.box[0])) * 4 / 3 * np.pi * rcut**3
        if neighbors > _IMPLAUSIBLE_NEIGHBORS:
            pairs += neighbors * atoms * system.nframes
            message = message or (
                f"rcut is {rcut:g} Å, which gives each atom of {system.name} about "
                f"{round(neighbors, -3):,.0f} neighbours, where a few hundred are usual. "
                "Is rcut as meant, and are the lengths in Å?"
            )
    if pairs > _MOST_IMPLAUSIBLE_PAIRS:
        raise InputError(message)
    if message:
        warnings.warn(message, stacklevel=1)


def _survey(system: System, rcut: float, bar: tqdm) -> SystemSurvey:
    ntypes = len(system.type_map)
    extremes, smallest = Survey.empty(ntypes), None
    for frames in system.chunks():
        extremes |= survey_frames(frames, rcut, ntypes)
        if frames.box is not None:
            boxes = frames.box if smallest is None else np.concatenate([frames.box, [smallest]])
            smallest = boxes[np.abs(np.linalg.det(boxes)).argmin()].copy()
        bar.update(len(frames))
    return SystemSurvey(extremes, smallest)
