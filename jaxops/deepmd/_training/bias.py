"""The energy bias: one fit for new and trained models, and a check that it suits the data."""

import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jaxops.deepmd._data import Frames
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Architecture, Model

_log = logging.getLogger(__name__)

Mode = Literal["change", "set"]

# In eV an atom. An untrained net is off by up to about this much, which training soon absorbs.
_LARGEST_MISS = 3.0
# Above ``atom_ener`` the net must supply the binding energy, and no solid's is half of this.
_LARGEST_BINDING = 20.0


class BiasFit(NamedTuple):
    model: Model
    counts: np.ndarray  # (F, T), the atoms of each type in the frames that have an energy.
    residuals: np.ndarray  # (F,), the energies that the bias was fitted to, less the fit.


def with_bias(model: Model, bias: np.ndarray) -> Model:
    return replace(model, statistics=model.statistics | {"bias": bias})


def pinned_bias(a: Architecture, bias: np.ndarray) -> np.ndarray:
    """`bias`, but for the types that ``atom_ener`` pins or that are excluded."""
    bias = bias.copy()
    bias[list(a.pinned_types)] = [energy for energy in a.fitting.atom_ener if energy is not None]
    bias[list(a.atom_exclude_types)] = 0
    return bias


def energy_rows(frames: Frames, ntypes: int) -> np.ndarray:
    """For each frame, the count of each type and then the energy, or NaN if none is to be used."""
    rows = np.full((len(frames), ntypes + 1), np.nan)
    rows[:, :-1] = [np.bincount(atype[atype >= 0], minlength=ntypes) for atype in frames.atype]
    if frames.energy is not None:
        rows[:, -1] = frames.energy
    elif frames.atom_energy is not None:
        rows[:, -1] = frames.atom_energy.sum(axis=1)
    if frames.weight is not None:
        rows[frames.weight[:, 0] == 0, -1] = np.nan
    return rows


def bias_shift(
    a: Architecture, bias: np.ndarray, counts: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """What to add to `bias` to fit these errors. It logs what the compositions leave open."""
    is_free, rcond = a.has_free_bias & counts.any(axis=0), a.fitting.rcond
    free, is_open = counts[:, is_free], np.zeros(a.ntypes, bool)
    is_open[is_free] = np.diag(np.linalg.pinv(free, rcond or 1e-10) @ free) < 1 - 1e-9
    if is_open.any():
        names = np.array(a.type_map or range(a.ntypes), str)
        new, known = (", ".join(names[is_open & x]) for x in (_is_new(bias), ~_is_new(bias)))
        rule = f"the open part goes to the new types ({new}) and not to the known ones ({known})"
        fact = f"the compositions leave the energy bias of {', '.join(names[is_open])} undetermined"
        _log.info("%s, so %s", fact, rule if new and known else "it moves as little as fits")
    return _least_squares(counts, errors, is_free, _is_new(bias), rcond)


def _is_new(bias: np.ndarray) -> np.ndarray:
    """The types of which no energy has been seen. They have 0, here as in deepmd-kit."""
    return np.abs(bias) < 1e-8


def _least_squares(
    counts: np.ndarray, errors: np.ndarray, free: np.ndarray, new: np.ndarray, rcond: float | None
) -> np.ndarray:
    """Of the best shifts of the free types, the one that moves the known types least."""
    shift, new, known = np.zeros(len(free)), free & new, free & ~new
    # The known types get only the part of the errors that the new ones cannot explain.
    both = np.column_stack([counts[:, known], errors])
    both -= counts[:, new] @ np.linalg.lstsq(counts[:, new], both, rcond)[0]
    # What is left of their counts may be mere rounding, so the cut is set by the whole counts.
    cut = (rcond or 1e-10) * max(np.linalg.norm(counts[:, free]), 1)
    inverse = np.linalg.pinv(both[:, :-1], cut / max(np.linalg.norm(both[:, :-1]), cut))
    shift[known] = inverse @ both[:, -1]
    shift[new] = np.linalg.lstsq(counts[:, new], errors - counts @ shift, rcond)[0]
    return shift


def _errors(model: Model, data: Iterable[Frames], mode: Mode, exact: bool) -> list[np.ndarray]:
    """The counts (F, T), and the labels (F,) less the model's energies, or for "set" its bias."""
    a, previous = model.architecture, None
    evaluators = [Evaluator(model, exact=exact)] if mode == "change" else []
    parts = [np.zeros((0, a.ntypes + 1))]
    for frames in data:
        if frames is not previous:  # A small system's sample repeats its batch.
            previous, rows = frames, energy_rows(frames, a.ntypes)
            if evaluators and not np.isnan(rows[:, -1]).all():
                [(energies, _, _)] = evaluate_frames(evaluators, frames)
                rows[:, -1] -= energies.sum(axis=1)
            else:
                rows[:, -1] -= rows[:, :-1] @ model.bias
        parts.append(rows[~np.isnan(rows[:, -1])])
    rows = np.concatenate(parts)
    return [rows[:, :-1], rows[:, -1]]


def fit_bias(model: Model, data: Iterable[Frames], mode: Mode, *, exact: bool = True) -> BiasFit:
    """Fit the bias to the model's errors ("change"), or to the labels themselves ("set").

    The types that are absent, excluded, or pinned by ``atom_ener`` keep theirs.
    """
    counts, errors = _errors(model, data, mode, exact)
    shift = bias_shift(model.architecture, model.bias, counts, errors)
    return BiasFit(with_bias(model, model.bias + shift), counts, errors - counts @ shift)


def check_bias(
    model: Model, data: Callable[[], Iterable[Frames]], source: Path | None, stat_file: str | None
) -> None:
    """Refuse a bias that a fit would greatly improve: the net would learn that, and not forces."""
    a, is_new, giver = model.architecture, _is_new(model.bias), source or stat_file
    if not (giver or a.pinned_types):
        return

    def miss(is_free: np.ndarray) -> np.ndarray:
        """By type, after a fit. The upper quartile passes over a few frames of collisions."""
        rest = errors - counts @ _least_squares(counts, errors, is_free, is_new, a.fitting.rcond)
        natoms = counts.sum(axis=1, keepdims=True)
        # A few atoms that have no bias yet must not hide among many that have one.
        atoms = np.where(counts > 0, np.where(is_new, np.sqrt(natoms * counts), natoms), np.nan)
        return np.nanquantile(np.abs(rest)[:, None] / atoms[:, counts.any(axis=0)], 0.75, axis=0)

    for mode in ("set", "change") if source else ("set",):
        counts, errors = _errors(model, data(), mode, exact=True)
        if not counts.any():
            return
        given, fitted = miss(is_new & False), miss(a.has_free_bias)
        # Where labels disagree, fits that weigh them differently leave different misses.
        is_missed = giver and (given - 1.5 * fitted).max() > _LARGEST_MISS
        # Running the model costs a compilation, which is spared if the bias alone suits the labels.
        if not (is_missed or counts[:, is_new].any()):
            break
    size = np.max(np.abs(errors) / np.maximum(counts.sum(axis=1), 1))
    fault = f"misses the training data by up to {size:.3g} eV an atom, which spoils the forces"
    if is_missed:
        remedy = "start from it with --finetune" if source else "name another training.stat_file"
        raise InputError(f"the energy bias of {giver} {fault}; {remedy}")
    if a.pinned_types and (fitted - miss(is_new | True)).max() > _LARGEST_BINDING:
        warnings.warn(f"atom_ener {fault}; is it from the labels' method?", stacklevel=1)


def describe_change(old: Model, new: Model) -> str:
    names = new.architecture.type_map or range(new.architecture.ntypes)
    changes = map("{} {:.6f} -> {:.6f}".format, names, old.bias, new.bias)
    return f"energy bias in eV: {', '.join(changes)}"
