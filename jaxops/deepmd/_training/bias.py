"""Fitting an existing model's energy bias to other data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from jaxops.deepmd._data import Frames
from jaxops.deepmd._inference.batches import Batcher
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._training.statistics import energy_equations

Mode = Literal["change", "set"]


class BiasFit(NamedTuple):
    model: Model
    counts: np.ndarray  # (F, T), the atoms of each type in the frames that have an energy.
    residuals: np.ndarray  # (F,), the energies that the bias was fitted to, less the fit.


def with_bias(model: Model, bias: np.ndarray) -> Model:
    return replace(model, statistics=model.statistics | {"bias": bias})


def fit_bias(
    model: Model, data: Iterable[Frames], mode: Mode, rcond: float | None, *, exact: bool
) -> BiasFit:
    """Fit the bias. The types that are excluded, or pinned by ``atom_ener``, keep theirs.

    "change" fits the model's errors and adds the result. "set" fits the labels themselves, as for
    a new model. Where the compositions leave the answer open, each takes the smallest.
    """
    a = model.architecture
    is_free = a.has_free_bias
    bias = np.array(model.bias) if mode == "change" else np.where(is_free, 0, model.bias)
    evaluators = [Evaluator(model, exact=exact)] if mode == "change" else []
    batcher, tables = Batcher(a), [np.zeros((0, a.ntypes + 1))]
    previous = None
    for frames in data:
        if frames is previous:  # A small system's sample repeats its batch.
            tables.append(tables[-1])
            continue
        table = np.reshape(energy_equations(frames, a.ntypes), (-1, a.ntypes + 1))
        if evaluators and len(table):
            [(energies, _, _)] = evaluate_frames(evaluators, batcher, frames, atom_virial=False)
            table[:, -1] -= energies.sum(axis=1)
        else:
            table[:, -1] -= table[:, :-1] @ bias
        tables.append(table)
        previous = frames
    table = np.concatenate(tables)
    counts, energies = table[:, :-1], table[:, -1]
    shift = np.linalg.lstsq(counts[:, is_free], energies, rcond)[0]
    bias[is_free] += shift
    return BiasFit(with_bias(model, bias), counts, energies - counts[:, is_free] @ shift)


def describe_change(old: Model, new: Model) -> str:
    names = new.architecture.type_map or range(new.architecture.ntypes)
    changes = map("{} {:.6f} -> {:.6f}".format, names, old.bias, new.bias)
    return f"energy bias in eV: {', '.join(changes)}"
