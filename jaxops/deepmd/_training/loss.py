"""The loss, as sums over frames that devices can add up, and the errors of the learning curve."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._data import LABELS, Frames
from jaxops.deepmd._training.curve import COLUMN_OF_LABEL

_PER_FRAME = ("energy", "virial")


def squared_errors(
    predicted: Mapping[str, jax.Array],
    labels: Mapping[str, jax.Array],
    atype: jax.Array,
    relative_f: float | None,
) -> jax.Array:
    """Sums of squares (2, 4), with a column for each of `LABELS`.

    Energy and virial are divided by the atom count in the first row, which is for the loss, and
    by its square in the second, which is for the curve.
    """
    dtype = next(iter(predicted.values())).dtype
    real = atype >= 0
    inverse = 1 / jnp.maximum(real.sum(axis=1), 1).astype(dtype)
    columns = []
    for label in LABELS:
        if label not in predicted:
            columns.append(jnp.zeros(2, dtype))
            continue
        error = predicted[label] - labels[label]
        if label == "force" and relative_f:
            error /= jnp.linalg.norm(labels[label], axis=-1, keepdims=True) + relative_f
        squares = (error**2).reshape(len(atype), -1).sum(axis=1)
        scale = inverse if label in _PER_FRAME else 1
        columns.append(jnp.stack([(squares * scale).sum(), (squares * scale**2).sum()]))
    return jnp.stack(columns, axis=1)


def mean_factors(frames: Frames) -> np.ndarray:
    """What turns each sum into a mean: one over its terms, or zero if the label is missing."""
    atoms = np.count_nonzero(frames.atype >= 0)
    present = np.array([getattr(frames, label) is not None for label in LABELS])
    return present / np.array([len(frames), 3 * atoms, 9 * len(frames), atoms])


def curve_errors(sums: np.ndarray, frames: Frames, prefactors: np.ndarray) -> dict[str, float]:
    """A batch's root mean squares by column name, NaN for a missing label."""
    factors = mean_factors(frames)
    roots = np.where(factors > 0, np.sqrt(sums[1] * factors), np.nan)
    errors = {COLUMN_OF_LABEL[label]: float(x) for label, x in zip(LABELS, roots, strict=True)}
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
