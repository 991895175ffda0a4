"""model_devi.out, as ``pair_style deepmd`` writes it for several models."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference import deviation
from jaxops.deepmd._lammps.instance import Instance
from jaxops.deepmd._lammps.script import DEVIATION_FUNCTION
from jaxops.deepmd._runtime.outputs import Backup, check_writable, write_text


@dataclass(frozen=True)
class Keywords:
    out_freq: int = 100
    out_file: Path = Path("model_devi.out")
    atomic: bool = False
    relative: float | None = None
    relative_v: float | None = None


def parse_keywords(text: str) -> Keywords:
    """Those that follow the models in ``pair_style deepmd``."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise InputError(f"{DEVIATION_FUNCTION}: cannot read {text!r}: {error}") from error
    given: dict[str, Any] = {}
    for key in words:
        if key == "atomic":
            given[key] = True
        elif key not in ("out_freq", "out_file", "relative", "relative_v"):
            raise InputError(
                f"{DEVIATION_FUNCTION}: unknown keyword {key!r}; there are out_freq, out_file, "
                "atomic, relative and relative_v"
            )
        elif not (value := next(words, "")):
            raise InputError(f"{DEVIATION_FUNCTION}: {key} needs a value")
        else:
            given[key] = Path(value) if key == "out_file" else _number(key, value)
    return Keywords(**given)


def _number(key: str, text: str) -> float:
    kind, name = (int, "an integer") if key == "out_freq" else (float, "a number")
    try:
        if 0 <= kind(text) < math.inf:
            return kind(text)
    except ValueError:
        pass
    raise InputError(f"{DEVIATION_FUNCTION}: {key} must be {name} from 0 on, not {text!r}")


class DeviationFile:
    """All ranks make each call together, and rank 0 writes."""

    def __init__(self, instance: Instance, keywords: Keywords) -> None:
        self._instance, self._keywords = instance, keywords
        if instance.rank == 0 and keywords.out_freq:
            headings = deviation.HEADINGS + (deviation.ATOMS_HEADING,) * keywords.atomic
            check_writable(keywords.out_file)
            Backup().keep(keywords.out_file)
            write_text(keywords.out_file, deviation.heading_line(headings), append=False)

    def is_due(self) -> bool:
        frequency = self._keywords.out_freq
        return frequency > 0 and self._instance.step % frequency == 0

    def add_row(self, data: Any, gradients: Sequence[np.ndarray]) -> None:
        """From ML-IAP's `data`, and each model's gradient in its pairs."""
        keywords = self._keywords
        ids, forces = self._whole_forces(*self._partial_forces(data, gradients))
        by_atom = deviation.force_deviation(forces, relative=keywords.relative)
        rij = data.rij if data.npairs else np.zeros((0, 3))
        virials = np.array([-(gradient.T @ rij).ravel() for gradient in gradients])
        parts = self._instance.gather((ids, by_atom, virials))
        if not any(len(ids) for ids, _, _ in parts):
            return
        all_ids, all_deviations, all_virials = zip(*parts, strict=True)
        by_atom = np.concatenate(all_deviations)[np.concatenate(all_ids).argsort()]
        by_component = deviation.virial_deviation(
            np.sum(all_virials, axis=0) / len(by_atom),
            relative=keywords.relative_v,
            by_component=True,
        )
        row = [*deviation.virial_columns(by_component), *deviation.force_columns(by_atom)]
        line = deviation.row_line(self._instance.step, [*row, *by_atom] if keywords.atomic else row)
        write_text(keywords.out_file, line, append=True)

    def _partial_forces(
        self, data: Any, gradients: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The IDs (n,) of the atoms and ghosts in this rank's list, and its forces (n, M, 3)."""
        count = data.ntotal
        forces, is_listed = np.zeros((count, len(gradients), 3)), np.zeros(count, bool)
        if data.nlistatoms:
            is_listed[data.iatoms] = True
        if data.npairs:
            centre, neighbor = data.pair_i, data.pair_j
            is_listed[neighbor] = True
            for model, axis in np.ndindex(forces.shape[1:]):
                slope = gradients[model][:, axis]
                forces[:, model, axis] = np.bincount(centre, slope, count)
                forces[:, model, axis] -= np.bincount(neighbor, slope, count)
        return self._instance.atom_ids(count)[is_listed], forces[is_listed]

    def _whole_forces(self, ids: np.ndarray, forces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each ID's shares meet on one rank. Returns those IDs (n,) and their forces (M, n, 3)."""
        ranks = self._instance.ranks
        order = np.argsort(ids % ranks)
        starts = np.searchsorted(ids[order] % ranks, np.arange(1, ranks))
        parts = [(ids[rows], forces[rows]) for rows in np.split(order, starts)]
        ids, forces = map(np.concatenate, zip(*self._instance.exchange(parts), strict=True))
        own_ids, row = np.unique(ids, return_inverse=True)
        whole = np.zeros((len(own_ids), *forces.shape[1:]))
        np.add.at(whole, row, forces)
        return own_ids, whole.swapaxes(0, 1)
