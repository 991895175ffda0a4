"""How far a committee's models disagree, as deepmd-kit defines it, and the lines of model_devi.out.

The models lie along the first axis of every argument. Any axes after it, such as frames, are kept.
A `label` takes the place of the models' mean, which turns a deviation into an error.
"""

from collections.abc import Iterable

import numpy as np

# LAMMPS's file has these columns after the step. The command's file adds ENERGY_HEADING.
HEADINGS = tuple(f"{kind}_devi_{of}" for of in "vf" for kind in ("max", "min", "avg"))
ENERGY_HEADING = "devi_e"
ATOMS_HEADING = "atm_devi_f(N)"


def spread(values: np.ndarray, label: np.ndarray | None = None) -> np.ndarray:
    """Each element's root mean square distance from the models' mean."""
    return np.sqrt(np.mean(np.square(values - _centre(values, label)), axis=0))


def force_deviation(
    forces: np.ndarray, label: np.ndarray | None = None, relative: float | None = None
) -> np.ndarray:
    """Each atom's deviation (..., N), from forces (M, ..., N, 3)."""
    deviation = np.linalg.norm(spread(forces, label), axis=-1)
    if relative is None:
        return deviation
    return deviation / (np.linalg.norm(_centre(forces, label), axis=-1) + relative)


def virial_deviation(
    virials: np.ndarray,
    label: np.ndarray | None = None,
    relative: float | None = None,
    *,
    by_component: bool = False,
) -> np.ndarray:
    """Each component's deviation (..., 9), from virials per atom (M, ..., 9).

    A relative deviation is measured against the whole virial's norm, or else, as in LAMMPS,
    `by_component`.
    """
    deviation = spread(virials, label)
    if relative is None:
        return deviation
    centre = _centre(virials, label)
    size = np.abs(centre) if by_component else np.linalg.norm(centre, axis=-1, keepdims=True)
    return deviation / (size + relative)


def virial_columns(deviation: np.ndarray) -> np.ndarray:
    """The largest, the least and the root mean square (..., 3) of the components."""
    mean = np.sqrt(np.mean(np.square(deviation), axis=-1))
    return np.stack([deviation.max(axis=-1), deviation.min(axis=-1), mean], axis=-1)


def force_columns(deviation: np.ndarray, is_real: np.ndarray | bool = True) -> np.ndarray:
    """The largest, the least and the mean (..., 3) over the atoms that are not padding."""
    largest = deviation.max(axis=-1, where=is_real, initial=0.0)
    least = deviation.min(axis=-1, where=is_real, initial=np.inf)
    return np.stack([largest, least, deviation.mean(axis=-1, where=is_real)], axis=-1)


def heading_line(headings: Iterable[str]) -> str:
    return f"#{'step':>11}" + "".join(f"{heading:>19}" for heading in headings) + "\n"


def row_line(step: int, values: Iterable[float]) -> str:
    return f"{step:12d}" + "".join(f"{value:19.6e}" for value in values) + "\n"


def _centre(values: np.ndarray, label: np.ndarray | None) -> np.ndarray:
    return values.mean(axis=0) if label is None else label
