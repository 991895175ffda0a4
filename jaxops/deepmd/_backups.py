"""Keeping the files of an earlier run, which a command is about to replace."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from jaxops.deepmd._errors import InputError

_log = logging.getLogger(__name__)


class Backup:
    """One command's folder ``backup-N``, which is made beside a file only if that needs keeping."""

    def __init__(self, outputs: Iterable[Path]) -> None:
        parents = {path.parent for path in outputs}
        names = (f"backup-{number}" for number in itertools.count(1))
        self._name = next(n for n in names if not any(os.path.lexists(p / n) for p in parents))

    def keep(self, *paths: Path) -> None:
        """Copy those of the files that exist."""
        files = [path for path in paths if path.is_file()]
        for path in files:
            try:
                (path.parent / self._name).mkdir(exist_ok=True)
                shutil.copy2(path, path.parent / self._name)
            except OSError as error:
                raise InputError(
                    f"cannot keep a copy of {path} in {self._name}: {error.strerror}. "
                    "It is unchanged; move it away to go on"
                ) from error
        for parent, group in itertools.groupby(files, lambda path: path.parent):
            names = ", ".join(path.name for path in group)
            _log.info("kept the earlier %s in %s", names, parent / self._name)
