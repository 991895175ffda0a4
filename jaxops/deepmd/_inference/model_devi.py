"""How far a committee's models disagree, as deepmd-kit defines it, and model_devi.out's lines."""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.arguments import as_frames
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._inference.evaluator import evaluate_frames
from jaxops.deepmd._models.model import Model
from jaxops.deepmd._runtime.outputs import check_writable, write_text
from jaxops.deepmd._runtime.settings import own_settings

Member = DeepPot | str | os.PathLike[str]

_HEAD_BYTES = 8192  # Enough for a system's path and the headings.


def spread(
    values: np.ndarray, label: Any = None, relative: float | None = None, by_component: bool = False
) -> np.ndarray:
    """Each element's RMS distance from the mean of the models (the first axis), or from a label.

    A `relative` one is measured against the last axis's norm or, as LAMMPS's virial, by component.
    """
    centre = values.mean(axis=0) if label is None else label
    deviation = np.sqrt(np.mean(np.square(values - centre), axis=0))
    size = np.abs(centre) if by_component else np.linalg.norm(centre, axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):  # A level of 0 meets a force of 0.
        return deviation if relative is None else deviation / (size + relative)


def summary(of_virial: np.ndarray, of_force: np.ndarray, is_real: Any = True) -> list[np.ndarray]:
    """The six columns, from the virial's nine deviations and those of the atoms that are real."""
    virial = of_virial.max(-1), of_virial.min(-1), np.sqrt(np.square(of_virial).mean(-1))
    most, mean = of_force.max(-1, where=is_real, initial=0), of_force.mean(-1, where=is_real)
    return [*virial, most, of_force.min(-1, where=is_real, initial=np.inf), mean]


def heading_line(atomic: bool, *further: str) -> str:
    names = [f"{kind}_devi_{of}" for of in "vf" for kind in ("max", "min", "avg")]
    names += [*further, *["atm_devi_f(N)"] * atomic]
    return f"#{'step':>11}" + "".join(f"{name:>19}" for name in names) + "\n"


def as_lines(steps: Iterable[int], rows: np.ndarray) -> str:
    lines = ("".join(f"{value:19.6e}" for value in row) for row in rows.tolist())
    return "".join(map("{:12d}{}\n".format, steps, lines))


@dataclass(frozen=True)
class Columns:
    """What a row holds after its step."""

    real_error: bool = False
    atomic: bool = False
    relative: float | None = None
    relative_v: float | None = None

    def __post_init__(self) -> None:
        for name, level in [("relative", self.relative), ("relative_v", self.relative_v)]:
            if not (level is None or (isinstance(level, numbers.Real) and 0 <= level < math.inf)):
                raise InputError(f"{name} must be a number that is not negative, got {level!r}")

    def heading(self, title: str) -> str:
        return f"# {' '.join(title.splitlines())}\n{heading_line(self.atomic, 'devi_e')}"


def check_alike(names: Sequence[str], models: Sequence[Model]) -> None:
    """Refuse models that cannot take the same frames, or that cannot disagree."""
    each = [model.architecture for model in models]
    types: list[Any] = [list(a.type_map) or a.ntypes for a in each]
    counts = [(a.fitting.numb_fparam, a.fitting.numb_aparam) for a in each]
    for what, values in [("types", types), ("numb_fparam and numb_aparam", counts)]:
        for name, own in zip(names, values, strict=True):
            if own != values[0]:
                raise InputError(
                    f"the models need the same {what}, but those of {names[0]} are {values[0]} "
                    f"and those of {name} are {own}"
                )
    # Rounded, so that a model's float32 copy counts as that model.
    weights = [np.concatenate(jax.tree.leaves(x.params), None, dtype=np.float32) for x in models]
    for first, second in itertools.combinations(range(len(models)), 2):
        if np.array_equal(weights[first], weights[second]):
            raise InputError(
                f"{names[first]} and {names[second]} have equal weights, so they never disagree. "
                "Train each with its own seeds; a seed in the descriptor or the fitting_net "
                "overrides training.seed"
            )


class Committee:
    """Models of the same types, of which like ones share a neighbour search."""

    def __init__(self, models: Sequence[Member], *, exact: bool = False) -> None:
        names = [f"model {i}" if isinstance(x, DeepPot) else str(x) for i, x in enumerate(models)]
        members = [x if isinstance(x, DeepPot) else DeepPot(x, exact=exact) for x in models]
        check_alike(names, [each._model for each in members])
        self._evaluators = [each._evaluator for each in members]
        self.architecture = members[0]._model.architecture

    def rows(self, frames: Frames, columns: Columns) -> np.ndarray:
        """A row for each frame. With `real_error`, a missing label gives NaN."""
        if len(self._evaluators) == 1 and not columns.real_error:
            raise InputError("one model always agrees with itself; give several, or labels")
        results = evaluate_frames(self._evaluators, frames)
        energies, forces, virials = (np.stack(each) for each in zip(*results, strict=True))
        atoms = (is_real := frames.atype >= 0).sum(axis=1, keepdims=True)

        def deviation(name: str, values: np.ndarray, per: Any, level: float | None) -> np.ndarray:
            if not columns.real_error:
                return spread(values / per, None, level)
            label = getattr(frames, name)
            label = np.full(values[0].shape, np.nan) if label is None else label
            return spread(values / per, label.reshape(values[0].shape) / per, level)

        of_energy = deviation("energy", energies.sum(axis=2, keepdims=True), atoms, None)
        virials = virials.reshape(len(results), len(frames), 9)
        of_virial = deviation("virial", virials, atoms, columns.relative_v)
        of_force = np.linalg.norm(deviation("force", forces, 1, columns.relative), axis=-1)
        by_atom = [np.where(is_real, of_force, 0)] if columns.atomic else []
        return np.column_stack([*summary(of_virial, of_force, is_real), of_energy, *by_atom])


def check_appendable(path: Path) -> None:
    """Rows are appended, as in deepmd-kit, which would spoil any other kind of file."""
    check_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not (head.startswith(b"#") and b"max_devi_f" in head):
            raise InputError(f"cannot append to {path}: it is not a file of model deviations")


def calc_model_devi(
    coords: ArrayLike,
    cells: ArrayLike | None,
    atom_types: ArrayLike,
    models: Sequence[Member],
    fname: str | os.PathLike[str] | None = None,
    frequency: int = 1,
    mixed_type: bool = False,
    fparam: ArrayLike | None = None,
    aparam: ArrayLike | None = None,
    real_data: Mapping[str, ArrayLike] | None = None,
    atomic: bool = False,
    relative: float | None = None,
    relative_v: float | None = None,
) -> np.ndarray:
    """How far models disagree on F frames of N atoms, as in deepmd-kit's function of this name.

    Args:
        coords: As for `DeepPot.eval`.
        cells: Likewise.
        atom_types: Likewise.
        models: `DeepPot` objects or paths, with one type map. A path is read at every call.
        fname: A file to append the rows to.
        frequency: The steps between two frames, for the first column.
        mixed_type: ``atom_types`` is (F, N), and -1 marks a padding atom, which does not count.
        fparam: As for `DeepPot.eval`.
        aparam: Likewise.
        real_data: Labels to take the place of the models' mean: "force" (F, N, 3), and "energy"
            (F,) and "virial" (F, 9), both **per atom**. The columns of a missing one are NaN.
        atomic: Add each atom's force deviation.
        relative: Divide an atom's force deviation by this level plus the size of its force.
        relative_v: Divide the virial's deviation by this level plus its norm per atom.

    Returns:
        An array (F, 8), or (F, 8 + N) if ``atomic``, with the columns step, max_devi_v,
        min_devi_v, avg_devi_v, max_devi_f, min_devi_f, avg_devi_f and devi_e. Those of the virial
        and the energy are in eV per atom, and those of the force in eV/Å.

    Raises:
        InputError: If the type maps differ, if two models have equal weights, and for whatever
            `DeepPot.eval` refuses.
    """
    members = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else []
    if not members or not all(isinstance(x, DeepPot | str | os.PathLike) for x in members):
        raise InputError(f"models must be a list of DeepPot objects or paths, got {models!r}")
    if not (isinstance(frequency, numbers.Integral) and frequency > 0):
        raise InputError(f"frequency must be a whole number above 0, got {frequency!r}")
    columns = Columns(real_data is not None, bool(atomic), relative, relative_v)
    if fname:
        check_appendable(Path(fname))
    with own_settings():
        a = (committee := Committee(members)).architecture
        frames = as_frames(a, coords, cells, atom_types, mixed_type, fparam, aparam)
        frames = frames if real_data is None else _labelled(frames, real_data)
        rows = committee.rows(frames, columns)
    steps = range(0, len(rows) * frequency, frequency)
    if fname:
        write_text(Path(fname), columns.heading("") + as_lines(steps, rows), append=True)
    return np.column_stack([steps, rows])


def _labelled(frames: Frames, real_data: Mapping[str, ArrayLike]) -> Frames:
    count, atoms = len(frames), (frames.atype >= 0).sum(axis=1, keepdims=True)
    sizes = {"energy": 1, "force": 3 * frames.natoms, "virial": 9}
    if not real_data or not real_data.keys() <= sizes.keys():
        raise InputError(f"real_data has the keys {list(real_data)}; it takes {list(sizes)}")
    labels: dict[str, Any] = {}
    for name, given in real_data.items():
        values, size = np.asarray(given, np.float64), sizes[name]
        if values.size != count * size:
            raise InputError(
                f"real_data[{name!r}] has shape {values.shape}, but each of the {count} frames "
                f"needs {size} values"
            )
        labels[name] = values.reshape(count, size) * (1 if name == "force" else atoms)
    return replace(frames, **labels)
