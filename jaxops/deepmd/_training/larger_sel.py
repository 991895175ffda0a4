"""Giving a trained model a larger ``sel``, and keeping its results as far as can be.

The features change with ``sel``: by a factor, and also by what the added empty slots contribute.
The fitting's first layer undoes the factor exactly, and the rest as a linear fit. That covers the
new data and also stand-ins for the model's own, which is no longer at hand and is often less dense.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._data import Frames, System
from jaxops.deepmd._engine.plan import Plan
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.survey import Survey, over_pairs, search
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Architecture, Model, Operands, listed_pairs
from jaxops.deepmd._models.network import Params, Statistics
from jaxops.deepmd._models.pairs import Pairs

_log = logging.getLogger(__name__)

_SAMPLE_ATOMS = 8_000  # A quarter is held out, and the rest is several for each of 1,600 features.
# Directions in which the features vary less than this share of the most are left alone.
_RIDGE = 3e-4


def with_larger_sel(
    old: Model, wanted: Architecture, systems: Sequence[System], survey: Survey
) -> tuple[Params, Statistics]:
    """The arrays of `old` for the `wanted` ``sel``. It logs how far the results move."""
    a = old.architecture
    descriptor = replace(a.descriptor, sel=wanted.descriptor.sel)
    statistics, factors, is_exact = descriptor.grown_from(a.descriptor, old.statistics)
    new = replace(old, architecture=replace(a, descriptor=descriptor), statistics=statistics)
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
    return new.params, statistics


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
