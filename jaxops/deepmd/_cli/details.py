"""The files of ``jaxops-dp test -d``: a row of labels and predictions for each frame or atom."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxops.deepmd._cli.comparison import QUANTITIES, Pairs
from jaxops.deepmd._data import SystemGroup
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import check_writable, whole_file


def detail_paths(prefix: str) -> dict[str, Path]:
    if prefix.endswith(("/", os.sep)):
        raise InputError(f"-d is {prefix!r}, but it must end in a file prefix, as {prefix}test")
    return {name: Path(f"{prefix}.{name}.out") for name in QUANTITIES}


class Details:
    """Gathers rows in nameless files, so that a test that fails or is killed leaves nothing."""

    def __init__(self, prefix: str) -> None:
        self._paths = detail_paths(prefix)
        self._drafts: dict[str, BinaryIO] = {}
        self._last_system: dict[str, SystemGroup] = {}
        check_writable(self._paths["e"])

    def add(self, system: SystemGroup, pairs: Pairs) -> None:
        for name, (label, predicted) in pairs.items():
            label = np.full_like(predicted, np.nan) if label is None else label
            lines = [" ".join(map("{:.18e}".format, row)) for row in np.hstack([label, predicted])]
            if self._last_system.get(name) is not system:
                columns = QUANTITIES[name].columns.split()
                names = [f"{side}_{column}" for side in ("data", "pred") for column in columns]
                lines.insert(0, f"# {' '.join(system.name.splitlines())}: {' '.join(names)}")
            self._append(name, "\n".join(lines) + "\n")
            self._last_system[name] = system

    def save(self) -> None:
        """No file takes its name until all are written, so that two tests' files do not mix."""
        with contextlib.ExitStack() as files:
            for name, draft in self._drafts.items():
                file = files.enter_context(whole_file(self._paths[name]))
                draft.seek(0)
                shutil.copyfileobj(draft, file)
                file.flush()
                draft.close()

    def close(self) -> None:
        for draft in self._drafts.values():
            with contextlib.suppress(OSError):  # Closing repeats a write that failed.
                draft.close()

    def _append(self, name: str, text: str) -> None:
        path = self._paths[name]
        try:
            if name not in self._drafts:
                self._drafts[name] = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
            self._drafts[name].write(text.encode(errors="replace"))
            self._drafts[name].flush()
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. Any earlier files of -d are unchanged."
            ) from error
