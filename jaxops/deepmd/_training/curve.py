"""Writing and reading the learning curve, in deepmd-kit's columns."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from jaxops.deepmd._config import TERMS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import write_atomically, write_text

# The order of deepmd-kit's default back end, TensorFlow.
_TERMS_IN_ORDER = ("energy", "atom_energy", "force", "virial", "weighted_force")


def column_of(term: str) -> str:
    return f"rmse_{TERMS[term].suffix}"


class Curve:
    """Appends rows to a learning curve. Each is on disk when `append` returns."""

    def __init__(self, path: Path, terms: Iterable[str], version: int, validated: bool) -> None:
        self._path = path
        self._quantities = ["rmse", *map(column_of, sorted(terms, key=_TERMS_IN_ORDER.index))]
        first, held_out = ("batch", "_tst") if version == 1 else ("step", "_val")
        suffixes = [held_out, "_trn"] if validated else ["_trn"]
        names = "  ".join("".join(f" {q + end:>11}" for end in suffixes) for q in self._quantities)
        self._header = f"# {first:<7}{names}   {'lr':<8}\n# nan marks a label that the data lacks\n"

    def start(self, step: int) -> None:
        """Begin at ``step``. Of an earlier run, only the whole rows before that step stay."""
        if step == 0 or not self._path.is_file():
            write_text(self._path, self._header, append=False)
            return

        def is_earlier(line: bytes) -> bool:
            first = line.split()[:1]
            is_later = first and first[0].isdigit() and int(first[0]) >= step
            return line.endswith(b"\n") and not is_later

        with self._path.open("rb") as lines:
            kept = list(itertools.takewhile(is_earlier, lines))
        headers = [line for line in kept if b"rmse_trn" in line]
        if not headers or headers[-1].split() != self._header.splitlines()[0].encode().split():
            write_atomically(self._path, b"".join([*kept, self._header.encode()]))
        else:
            os.truncate(self._path, sum(map(len, kept)))

    def append(self, step: int, rate: float, *errors: Mapping[str, float]) -> None:
        """Write a row from the validation errors, if there are any, and the training errors."""
        values = "  ".join("".join(f" {own[q]:11.2e}" for own in errors) for q in self._quantities)
        write_text(self._path, f"{step:7d}  {values}   {rate:8.1e}\n", append=True)


def last_step(path: Path) -> int:
    """The largest step that begins a row of the file, or 0."""
    steps = re.findall(rb"^ *(\d+) ", path.read_bytes(), re.MULTILINE)
    return max(map(int, steps), default=0)


def read_curve(path: Path) -> dict[str, np.ndarray]:
    """The columns of a learning curve by name, the step first.

    A restart may have added a header with other columns. These are NaN where they were absent.
    """
    names: list[str] = []
    rows = []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        words = line.strip().lstrip("#").lower().split()
        if words[:1] in (["step"], ["batch"]):
            names = ["step", *words[1:]]
        elif names and words and not line.lstrip().startswith("#"):
            try:
                rows.append(dict(zip(names, map(float, words), strict=True)))
            except ValueError:
                if number == len(lines) and not text.endswith("\n"):
                    break  # A running or killed job has not finished this row.
                raise InputError(
                    f"{path}, line {number}: expected {len(names)} numbers separated by spaces, "
                    f"one for each column of the header, but found {line.strip()[:80]!r}"
                ) from None
    if not rows:
        raise InputError(f"{path} holds no learning curve: no rows follow a '# step ...' header")
    columns = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in columns}
