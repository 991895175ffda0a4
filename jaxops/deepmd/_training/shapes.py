"""The few static shapes into which all batches are padded, so that compilations are bounded."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxops._neighbors.plan import Plan, plan_search
from jaxops.deepmd._data.survey import SystemSurvey, combined
from jaxops.deepmd._model.architecture import Architecture

MAX_SHAPES = 8


@dataclass(frozen=True, eq=False)
class Demand:
    """The largest batch that one system yields."""

    frames: int
    natoms: int
    survey: SystemSurvey

    @property
    def periodic(self) -> bool:
        return self.survey.smallest_box is not None


@dataclass(frozen=True)
class Shape:
    """One device's part of a padded batch.

    The frames are dealt to `groups` of devices. The `sharers` in one group hold the same frames
    and divide their atoms, so that even a batch of one frame occupies every device.
    """

    frames: int
    natoms: int
    periodic: bool
    capacities: tuple[int, ...]  # Centre atoms of each type.
    groups: int
    sharers: int


def choose_shapes(
    demands: Sequence[Demand], architecture: Architecture, devices: int, ordered: bool
) -> tuple[list[Shape], dict[Shape, Plan]]:
    """A shape for each demand, at most `MAX_SHAPES` in all, and a first search plan for each."""
    shape_of: dict[Demand, Shape] = {}
    members: dict[Shape, list[Demand]] = defaultdict(list)
    for similar in _classes(demands):
        shape = _covering_shape(similar, devices)
        members[shape] += similar
        shape_of.update(dict.fromkeys(similar, shape))
    plans = {
        shape: plan_search(
            shape.natoms,
            np.array([d.survey.smallest_box for d in similar]) if shape.periodic else None,
            rcut=architecture.rcut,
            sel=architecture.sel,
            ordered=ordered,
            counts=combined(demand.survey for demand in similar).max_neighbors,
        )
        for shape, similar in members.items()
    }
    return [shape_of[demand] for demand in demands], plans


def _classes(demands: Sequence[Demand]) -> list[list[Demand]]:
    """Demands of similar size, in the finest classes of which there are few enough."""
    ratio = 1.0
    while True:
        classes = defaultdict(list)
        for demand in demands:
            classes[_class_key(demand, ratio)].append(demand)
        if len(classes) <= MAX_SHAPES:
            return list(classes.values())
        ratio *= 1.1


def _class_key(demand: Demand, ratio: float) -> Hashable:
    if ratio == 1:  # No padding at all.
        return demand.periodic, demand.frames, demand.natoms, demand.survey.extremes.max_type_counts
    sizes = (demand.natoms, demand.frames * demand.natoms)
    return demand.periodic, *(math.floor(math.log(size, ratio)) for size in sizes)


def _covering_shape(demands: Sequence[Demand], devices: int) -> Shape:
    frames = max(demand.frames for demand in demands)
    groups = math.gcd(frames, devices)
    sharers = devices // groups
    centres = np.max(
        [
            math.ceil(d.frames / groups) * np.array(d.survey.extremes.max_type_counts)
            for d in demands
        ],
        axis=0,
    )
    return Shape(
        frames=frames // groups,
        natoms=max(demand.natoms for demand in demands),
        periodic=demands[0].periodic,
        capacities=tuple(math.ceil(count / sharers) for count in centres),
        groups=groups,
        sharers=sharers,
    )
