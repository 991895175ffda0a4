"""The loss, as sums over frames that devices can add up, and the errors of the learning curve."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._data import Frames
from jaxops.deepmd._input import TERMS, LossInput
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
    atoms = np.count_nonzero(frames.atype >= 0)
    present = [all(getattr(frames, x) is not None for x in loss.needs(term)) for term in TERMS]
    return present / np.array([len(frames), 3 * atoms, 9 * len(frames), atoms, 3 * atoms])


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
