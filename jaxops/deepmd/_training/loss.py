"""The loss, as sums over frames that devices can add up, and the errors of the learning curve."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._config import TERMS, LossInput
from jaxops.deepmd._data import Frames
from jaxops.deepmd._training.curve import column_of

_PER_FRAME = ("energy", "virial")


def squared_errors(
    predicted: Mapping[str, jax.Array],
    labels: Mapping[str, jax.Array],
    natoms: jax.Array,
    relative_f: float | None,
) -> jax.Array:
    """Sums of squares in two rows, with a column for each of `TERMS`.

    Forces and atomic energies have a row for each atom of the batch, and `natoms` one for each
    frame. Energy and virial are divided by it in the first row, which is for the loss, and by its
    square in the second, which is for the curve.
    """
    dtype = next(iter(predicted.values())).dtype
    inverse = 1 / natoms
    # Where a label is NaN, the prediction stands in for it.
    labels = dict(labels) | {
        name: jnp.where(jnp.isnan(labels[name]), jax.lax.stop_gradient(values), labels[name])
        for name, values in predicted.items()
    }
    errors = {label: predicted[label] - labels[label] for label in predicted}
    if relative_f and "force" in errors:
        errors["force"] /= jnp.linalg.norm(labels["force"], axis=-1, keepdims=True) + relative_f
    columns = []
    for term, (_, needed) in TERMS.items():
        if not labels.keys() >= set(needed):
            columns.append(jnp.zeros(2, dtype))
            continue
        squares = errors[needed[0]] ** 2
        if "atom_pref" in needed:
            squares *= labels["atom_pref"][..., None]
        squares = squares.reshape(len(squares), -1).sum(axis=1)
        scale = inverse if term in _PER_FRAME else 1
        columns.append(jnp.stack([(squares * scale).sum(), (squares * scale**2).sum()]))
    return jnp.stack(columns, axis=1)


def mean_factors(frames: Frames, loss: LossInput) -> np.ndarray:
    """What turns each sum into a mean: one over its terms, or zero if a label is missing."""
    atoms, factors = np.count_nonzero(frames.atype >= 0, axis=1), []
    for term, size in zip(TERMS, [1, 3 * atoms, 9, atoms, 3 * atoms], strict=True):
        labelled = np.ones(len(frames), bool)
        for values in (getattr(frames, label) for label in loss.needs(term)):
            labelled &= values is not None and ~np.isnan(values.reshape(len(frames), -1)[:, 0])
        factors.append(1 / (labelled * size).sum() if labelled.any() else 0.0)
    return np.array(factors)


def curve_errors(sums: np.ndarray, factors: np.ndarray, prefactors: np.ndarray) -> dict[str, float]:
    """A batch's root mean squares by column name, NaN for a missing label."""
    roots = np.where(factors > 0, np.sqrt(sums[1] * factors), np.nan)
    errors = {column_of(term): float(root) for term, root in zip(TERMS, roots, strict=True)}
    return {"rmse": float(np.sqrt(np.sum(prefactors * factors * sums[0]))), **errors}


def weighted_mean(
    errors: Sequence[Mapping[str, float]], atoms: Sequence[float]
) -> dict[str, float]:
    """Each column's mean over the batches that have its label, weighted by their atom counts."""
    means = {}
    for column in errors[0]:
        values = np.array([batch[column] for batch in errors])
        known = ~np.isnan(values)
        weights = np.array(atoms)[known]
        means[column] = float(np.average(values[known], weights=weights)) if known.any() else np.nan
    return means
