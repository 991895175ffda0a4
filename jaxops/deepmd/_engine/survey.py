"""One pass over all frames, which finds their faults and the sizes that training must allow for."""

import functools
import math
import operator
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from jaxops.deepmd._data.system import System
from jaxops.deepmd._engine.geometry import Geometry, sphere
from jaxops.deepmd._engine.neighbor_list import NeighborList, NeighborSearch
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.pairs import NeighborCounts

# Water has 90 neighbours within 6 Å, and this many within 36 Å.
_IMPLAUSIBLE_NEIGHBORS = 20_000
_MOST_IMPLAUSIBLE_PAIRS = 1e9


@dataclass(frozen=True)
class Survey:
    """Extremes over some frames. ``a | b`` covers the frames of both."""

    neighbors: NeighborCounts
    max_type_counts: tuple[int, ...]  # Atoms of each type in one frame.
    most_types: int  # In one frame.
    min_distance: float = math.inf  # Infinite if no pair is within the cutoff.

    def __or__(self, other: "Survey") -> "Survey":
        return Survey(
            self.neighbors | other.neighbors,
            tuple(map(max, self.max_type_counts, other.max_type_counts)),
            max(self.most_types, other.most_types),
            min(self.min_distance, other.min_distance),
        )


def survey_each(systems: Sequence[System], rcut: float, quiet: bool = False) -> list[Survey]:
    """Check every frame, holding only a batch of them in memory.

    `min_distance` is that of the whole batches that hold a system's frames.
    """
    # Systems that serve for both training and validation are read once.
    keys = [tuple(frame_set.name for frame_set in system.sets) for system in systems]
    distinct = dict(zip(keys, systems, strict=True))
    _check_cutoff(distinct.values(), rcut)
    tagged = ((key, part) for key, system in distinct.items() for part in system.chunks())
    total = sum(system.nframes for system in distinct.values())
    surveys: dict[tuple[str, ...], Survey] = {}
    with tqdm(
        desc="checking data", total=total, unit="frame", delay=2, leave=False, disable=quiet or None
    ) as bar:
        for tags, found in NeighborSearch(rcut).over(tagged):
            for key, survey in zip(
                tags, survey_frames(found, len(systems[0].type_map)), strict=True
            ):
                surveys[key] = surveys.get(key, survey) | survey
            bar.update(len(tags))
    return [surveys[key] for key in keys]


def combined(surveys: Iterable[Survey]) -> Survey:
    return functools.reduce(operator.or_, surveys)


def survey_frames(found: NeighborList, ntypes: int) -> list[Survey]:
    """A survey of each frame, from a list without a skin whose centres are all the atoms."""
    atype, starts = found.geometry.atype, found.geometry.frame_start[:-1]
    index = np.asarray(found.slots.index)[: len(atype), : found.extremes.listed]
    types = np.append(atype, np.int32(-1)).astype(np.int16)[index]
    counts = np.zeros((len(atype), 2 * ntypes + 1), np.int32)
    for kind in np.unique(atype[atype >= 0]):
        counts[:, kind], counts[:, -ntypes + kind] = (types == kind).sum(axis=1), atype == kind
    counts[:, ntypes] = counts[:, :ntypes].sum(axis=1)
    most = np.maximum.reduceat(counts[:, : ntypes + 1], starts)
    atoms = np.add.reduceat(counts[:, ntypes + 1 :], starts).tolist()
    closest = float(found.extremes.closest)
    return [
        Survey(NeighborCounts.of(x), tuple(y), len(y) - y.count(0), closest)
        for x, y in zip(most, atoms, strict=True)
    ]


def _check_cutoff(systems: Iterable[System], rcut: float) -> None:
    """Notice a mistyped cutoff from each system's density, before any neighbour is counted."""
    message, pairs = "", 0.0
    for system in systems:
        first = system.read(0, np.array([0]))
        if first.box is None:
            continue
        atoms = (first.atype >= 0).sum()
        if atoms * sphere(rcut) > _IMPLAUSIBLE_NEIGHBORS * abs(np.linalg.det(first.box[0])):
            neighbors = Geometry([first], rcut).density[0] * sphere(rcut)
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
