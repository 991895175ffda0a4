"""model_devi.out, as ``pair_style deepmd`` writes it, and the keywords of the ``python`` line."""

import contextlib
import functools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.model_devi import as_lines, heading_line, spread, summary
from jaxops.deepmd._lammps.process import until_exit
from jaxops.deepmd._lammps.simulation import Simulation, pair_sums
from jaxops.deepmd._runtime.outputs import Backup, check_writable, exclusive, write_text


@dataclass(frozen=True)
class Keywords:
    out_freq: int = 100
    out_file: Path = Path("model_devi.out")
    atomic: bool = False
    relative: float | None = None
    relative_v: float | None = None
    heat_flux: bool = False


def parse_keywords(text: str) -> Keywords:
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise InputError(f"cannot read the keywords {text!r}: {error}") from error
    given: dict[str, Any] = {}
    for key in words:
        if key not in (known := [field.name for field in fields(Keywords)]):
            raise InputError(f"unknown keyword {key!r}; there are {', '.join(known)}")
        if key in ("atomic", "heat_flux"):
            given[key] = True
        elif not (value := next(words, "")):
            raise InputError(f"the keyword {key} needs a value")
        else:
            given[key] = Path(value) if key == "out_file" else _number(key, value)
    return Keywords(**given)


def _number(key: str, text: str) -> float:
    kind, name = (int, "an integer") if key == "out_freq" else (float, "a number")
    with contextlib.suppress(ValueError):
        if 0 <= kind(text) < math.inf:
            return kind(text)
    raise InputError(f"the keyword {key} must be {name} from 0 on, not {text!r}")


@functools.cache
def _claim(path: Path) -> None:
    refusal = f"another job or partition is writing {path}; give each its own out_file"
    if path.is_file() or not path.exists():  # Many may write to /dev/null.
        until_exit.enter_context(exclusive(path, refusal))


class DeviationFile:
    """All ranks make each call together, and rank 0 writes."""

    def __init__(self, simulation: Simulation, keywords: Keywords) -> None:
        self._simulation, self.keywords = simulation, keywords
        self._is_restart, self._is_open = simulation.step > 0, False

    def is_due(self) -> bool:
        frequency, step = self.keywords.out_freq, self._simulation.step
        if frequency and not self._is_open and self._simulation.rank == 0:
            self._open(self.keywords.out_file, step)  # Not sooner: reset_timestep may have come.
        return frequency > 0 and step % frequency == 0

    def _open(self, path: Path, step: int) -> None:
        """A restarted run keeps the rows up to its step. A file that loses any is backed up."""
        check_writable(path)
        _claim(path.resolve())
        lines = [heading_line(self.keywords.atomic)]
        earlier = path.read_text("utf-8", "replace").splitlines(True) if path.is_file() else []
        if self._is_restart and step > 0 and earlier and earlier[0].split() == lines[0].split():
            lines = earlier.copy()
            # The earlier run may have gone on past its restart file, or been killed within a row.
            while len(lines) > 1 and not _is_row_up_to(lines[-1], step):
                lines.pop()
        if lines != earlier:
            Backup().keep(path)
            write_text(path, "".join(lines), append=False)
        self._is_open = True

    def add_row(self, data: Any, gradients: Sequence[np.ndarray]) -> None:
        """From ML-IAP's `data`, and each model's gradient in its pairs."""
        keywords, simulation = self.keywords, self._simulation
        sums = pair_sums(data, np.hstack(gradients))
        ids, forces = simulation.sum_over_ghosts(np.subtract(*sums))
        listed = data.iatoms if data.nlistatoms else []
        forces = forces[listed].reshape(-1, len(gradients), 3).swapaxes(0, 1)
        by_atom = np.linalg.norm(spread(forces, None, keywords.relative), axis=-1)
        rij = data.rij if data.npairs else np.zeros((0, 3))
        virials = np.array([-(gradient.T @ rij).ravel() for gradient in gradients])
        parts = simulation.gather((ids[listed], by_atom, virials))
        if not any(len(ids) for ids, _, _ in parts):
            return
        all_ids, all_deviations, all_virials = zip(*parts, strict=True)
        by_atom = np.concatenate(all_deviations)[np.concatenate(all_ids).argsort()]
        virials = np.sum(all_virials, axis=0) / len(by_atom)
        of_virial = spread(virials, None, keywords.relative_v, by_component=True)
        row = np.hstack([*summary(of_virial, by_atom), *[by_atom] * keywords.atomic])
        write_text(keywords.out_file, as_lines([simulation.step], row[None]), append=True)


def _is_row_up_to(line: str, step: int) -> bool:
    first = line.lstrip().partition(" ")[0]
    return line.endswith("\n") and first.isdecimal() and int(first) <= step
