"""One pass over all frames, which finds their faults and the sizes that training must allow for."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from jaxops.deepmd._data.geometry import Survey, survey_frames
from jaxops.deepmd._data.system import System


@dataclass(frozen=True)
class SystemSurvey:
    extremes: Survey
    smallest_box: np.ndarray | None


def survey_each(systems: Sequence[System], rcut: float, quiet: bool = False) -> list[SystemSurvey]:
    """Check every frame, holding only a chunk of them in memory."""
    # Systems that serve for both training and validation are read once.
    keys = [tuple(frame_set.name for frame_set in system.sets) for system in systems]
    distinct = dict(zip(keys, systems, strict=True))
    total = sum(system.nframes for system in distinct.values())
    with tqdm(
        desc="checking data", total=total, unit="frame", delay=2, leave=False, disable=quiet or None
    ) as bar:
        surveys = {key: _survey(system, rcut, bar) for key, system in distinct.items()}
    return [surveys[key] for key in keys]


def combined(surveys: Iterable[SystemSurvey]) -> Survey:
    return functools.reduce(operator.or_, (survey.extremes for survey in surveys))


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
