"""Giving a trained model a larger ``sel``, and keeping its results as far as can be.

The features change with ``sel``: by a factor, and also by what the added empty slots contribute.
The fitting's first layer undoes the factor exactly, and the rest as a linear fit on the data.
"""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxops.deepmd._data import Frames, System
from jaxops.deepmd._engine.neighbor_list import NeighborSearch
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.tiles import sort_into_tiles
from jaxops.deepmd._inference.batches import Batcher
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Architecture, Model, Operands, listed_pairs
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._models.protocols import Descriptor

_log = logging.getLogger(__name__)

_SAMPLE_ATOMS = 12_000
_TILE = 32
# Directions in which the features vary less than this share of the most are left alone.
_RIDGE = 3e-4


def with_larger_sel(old: Model, descriptor: Descriptor, systems: Sequence[System]) -> Model:
    """`old` with a descriptor that differs only in ``sel``. It says how far the results moved."""
    a = old.architecture
    statistics, factors, is_exact = descriptor.grown_from(a.descriptor, old.statistics)
    new = replace(old, architecture=replace(a, descriptor=descriptor), statistics=statistics)
    sample = _sample(systems)
    fitted, held_out = sample[::2], sample[1::2] or sample
    nets = 1 if descriptor.mixes_types else a.ntypes
    maps = [(np.diag(1 / factors), np.zeros(descriptor.width))] * nets
    if not is_exact:
        for kind, (before, after) in _features_by_net([old, new], fitted).items():
            matrix, offset = _linear_fit(after / factors, before)
            maps[kind] = matrix / factors[:, None], offset
    new = replace(new, params=a.fitting.with_mapped_features(old.params, maps))
    _report(old, new, held_out)
    return new


def _sample(systems: Sequence[System]) -> list[Frames]:
    """Single frames, in like numbers of atoms from each system, the same in every process."""
    frames: list[Frames] = []
    random, atoms = np.random.RandomState(0), 0
    for place, index in enumerate(random.permutation(len(systems))):
        system, share = systems[index], (_SAMPLE_ATOMS - atoms) / (len(systems) - place)
        if atoms >= _SAMPLE_ATOMS and len(frames) > 1:
            break
        for part in system.shuffled_chunks(random, max(2, math.ceil(share / system.natoms))):
            frames += [part[row : row + 1] for row in range(len(part))]
            atoms += part.atype.size
    return frames


def _features_by_net(models: Sequence[Model], frames: Sequence[Frames]) -> dict[int, np.ndarray]:
    """For each fitting net that the atoms use, their features (models, atoms, width)."""
    a = models[0].architecture
    programs = [programs_for(model.architecture) for model in models]
    operands = [Operands(model.params, model.compact_statistics()) for model in models]
    found: dict[int, list[np.ndarray]] = {}
    for _, listed in NeighborSearch(a.rcut).over((None, frame) for frame in frames):
        atype = listed.geometry.atype
        _, types, xyz = listed.rows(len(atype), listed.slots.index.shape[1])
        for tile, kind in zip(*sort_into_tiles(atype, _TILE), strict=True):
            pairs = Pairs(xyz[:, None, tile].astype(a.dtype), types[None, tile], kind[None])
            with jax.enable_x64(a.can_use_float64):
                both = [p.jit(_features)(x, pairs) for p, x in zip(programs, operands, strict=True)]
            net = 0 if a.descriptor.mixes_types else int(kind)
            found.setdefault(net, []).append(np.array(both, np.float64)[:, 0, tile >= 0])
    return {kind: np.concatenate(tiles, axis=1) for kind, tiles in found.items()}


def _features(architecture: Architecture, model: Operands, pairs: Pairs) -> jax.Array:
    pairs = listed_pairs(architecture, pairs)
    return architecture.descriptor(model.params, model.statistics, pairs, None)[0]


def _linear_fit(given: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix near the identity, and the offset, with ``given @ matrix + offset ≈ wanted``."""
    centred, identity = given - given.mean(axis=0), np.eye(given.shape[1])
    gram = centred.T @ centred
    # The second term serves a perfect crystal, whose features do not vary at all.
    ridge = _RIDGE**2 * (np.trace(gram) + _RIDGE * np.square(given).sum()) or 1.0
    matrix = identity + np.linalg.solve(gram + ridge * identity, centred.T @ (wanted - given))
    return matrix, wanted.mean(axis=0) - given.mean(axis=0) @ matrix


def _report(old: Model, new: Model, frames: Sequence[Frames]) -> None:
    evaluators = [Evaluator(model, exact=True) for model in (old, new)]
    batcher, energies, forces = Batcher(new.architecture), [], []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That sel is too small.
        for frame in frames:
            before, after = evaluate_frames(evaluators, batcher, frame, atom_virial=False)
            is_real = frame.atype >= 0
            energies.append((after[0] - before[0])[is_real].mean())
            forces.append((after[1] - before[1])[is_real])
    force = np.concatenate(forces)
    _log.info(
        "sel grows from %s to %s. On %d frames of the training data, that moves the energy by "
        "%.1e eV/atom and the forces by %.1e eV/Å (RMS; at most %.1e)",
        *(list(model.architecture.descriptor.sel) for model in (old, new)),
        len(frames),
        *(np.sqrt(np.mean(np.square(x))) for x in (energies, force)),
        np.abs(force).max(),
    )
