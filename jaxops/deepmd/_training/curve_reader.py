"""Reading a learning curve, ours or deepmd-kit's."""

import re
from pathlib import Path

import numpy as np

from jaxops.deepmd._errors import InputError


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
