"""One pass over all frames, which finds their faults and the sizes that training must allow for."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from jaxops.deepmd._data import System
from jaxops.deepmd._geometry import Survey, survey_frames


@dataclass(frozen=True)
class SystemSurvey:
    extremes: Survey
    smallest_box: np.ndarray | None


def survey_each(systems: Sequence[System], rcut: float, quiet: bool = False) -> list[SystemSurvey]:
    """Check every frame, holding only a chunk of them in memory."""
    total = sum(system.nframes for system in systems)
    with tqdm(
        desc="checking data", total=total, unit="frame", delay=2, leave=False, disable=quiet or None
    ) as bar:
        return [_survey(system, rcut, bar) for system in systems]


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
