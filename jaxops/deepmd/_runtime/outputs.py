"""Writing files without losing any: checks, locks, whole replacements and backups."""

import contextlib
import itertools
import logging
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from jaxops.deepmd._errors import InputError

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A hidden file that takes the name `target` if the block succeeds, and else is removed."""
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        _remove(partial)


def write_atomically(
    path: str | os.PathLike[str], content: bytes | memoryview, *, through_link: bool = True
) -> None:
    """Write all of `content` or nothing, so that a crash or a full disk leaves a file whole.

    Callers build the content in memory: HDF5 does not recover from a failed write of its own.
    """
    target = Path(os.path.realpath(path) if through_link else path)
    try:
        # A pipe or a device, such as /dev/null, must not be replaced.
        is_stream = Path(path).is_fifo() or Path(path).is_char_device()
        with Path(path).open("wb") if is_stream else _replacing(target) as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; nothing is lost") from error


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")


def check_distinct(paths: Mapping[str, Path]) -> None:
    """Refuse two roles for one file, since one would overwrite the other."""
    roles: dict[Path, str] = {}
    for role, path in paths.items():
        earlier = roles.setdefault(path.resolve(), role)
        if earlier != role:
            raise InputError(f"{earlier} and {role} are both {path}; give each its own file")


def write_text(path: Path, text: str, append: bool) -> None:
    """Write or append all of `text`, or none of it. The file is closed, so it survives a kill."""
    if not (append and path.is_file()):
        write_atomically(path, text.encode(errors="replace"))
        return
    size = path.stat().st_size
    try:
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, size)  # Half a number would read as another number.
        raise InputError(f"cannot write {path}: {error.strerror}") from error


class Backup:
    """One command's folder ``backup-N``, which is made beside a file only if that needs keeping."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}

    def keep(self, *paths: Path) -> None:
        """Copy those of the files that exist, each whole or not at all."""
        files = [path for path in paths if path.is_file()]
        for parent, group in itertools.groupby(files, lambda path: path.parent):
            names = [path.name for path in group]
            folder = self._folders.get(parent, parent)
            try:
                # At first the names are taken by the files themselves.
                if any((folder / name).exists() for name in names) or not folder.is_dir():
                    for number in itertools.count(1):
                        with contextlib.suppress(FileExistsError):
                            # Making it claims its name, against another command.
                            (folder := parent / f"backup-{number}").mkdir()
                            break
                    self._folders[parent] = folder
                for name in names:
                    with _replacing(folder / name) as copy:
                        shutil.copy2(parent / name, copy.name)
            except OSError as error:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # This removes it only if it is empty.
                raise InputError(
                    f"cannot keep a copy of {', '.join(names)} in {parent / 'backup-N'}: "
                    f"{error.strerror}. Nothing has changed; move them away to go on"
                ) from error
            _log.info("kept the earlier %s in %s", ", ".join(names), folder)


@contextlib.contextmanager
def locked(path: Path, wait: float = 0) -> Iterator[bool]:
    """Hold the name `path`, and give False if another still holds it after `wait` seconds.

    The system releases a lock when its process ends in any way, so one that is left over on disk
    holds nothing up.
    """
    import filelock  # It is slow to import, and inference has no need of it.

    # The file itself cannot carry the lock, because each save replaces it.
    name = path.with_name(f".{path.name[:200]}.lock")
    is_ours = True
    with contextlib.ExitStack() as held:
        try:
            # A soft lock would outlive a killed run, and bar the job's restart on another machine.
            held.enter_context(filelock.FileLock(name, wait, fallback_to_soft=False))
            held.callback(_remove, name)
        except filelock.Timeout:
            is_ours = False
        except OSError as error:  # Some cluster file systems are mounted without locks.
            fault = f"cannot lock {name} ({error.strerror})"
            warnings.warn(f"{fault}, so a second run here would go unnoticed", stacklevel=1)
        yield is_ours


@contextlib.contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Hold the name `path`, or raise `refusal` if another run holds it."""
    with locked(path) as is_ours:
        if not is_ours:
            raise InputError(refusal)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
