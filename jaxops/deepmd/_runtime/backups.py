"""Keeping the files of an earlier run, which a command is about to replace."""

import contextlib
import itertools
import logging
import shutil
from pathlib import Path

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import replacing

_log = logging.getLogger(__name__)


class Backup:
    """One command's folder ``backup-N``, which is made beside a file only if that needs keeping."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}

    def keep(self, *paths: Path) -> None:
        """Copy those of the files that exist, each whole or not at all."""
        files = [path for path in paths if path.is_file()]
        for path in files:
            try:
                _copy(path, self._folder_for(path))
            except OSError as error:
                folder = self._folders.get(path.parent, "a backup folder")
                raise InputError(
                    f"cannot keep a copy of {path} in {folder}: {error.strerror}. "
                    "It is unchanged; move it away to go on"
                ) from error
        for parent, group in itertools.groupby(files, lambda path: path.parent):
            names = ", ".join(path.name for path in group)
            _log.info("kept the earlier %s in %s", names, self._folders[parent])

    def _folder_for(self, path: Path) -> Path:
        folder = self._folders.get(path.parent)
        if folder is None or not folder.is_dir() or (folder / path.name).exists():
            folder = self._folders[path.parent] = _new_folder(path.parent)
        return folder


def _copy(path: Path, folder: Path) -> None:
    try:
        with replacing(folder / path.name) as copy:
            shutil.copy2(path, copy.name)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # This removes it only if it is empty.


def _new_folder(parent: Path) -> Path:
    """Making it is what claims its name, against a command that runs at the same time."""
    number = 1
    while True:
        folder = parent / f"backup-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder
