"""Writing files without losing any: checks beforehand, whole replacements, and growing text."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from jaxops.deepmd._errors import InputError


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A hidden file that takes the name `target` if the block succeeds, and else is removed."""
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str], *, through_link: bool = True) -> Iterator[BinaryIO]:
    """Write `path` in pieces, so that a crash or a full disk leaves any earlier file whole."""
    target = Path(os.path.realpath(path) if through_link else path)
    try:
        # A pipe or a device, such as /dev/null, must not be replaced.
        is_stream = Path(path).is_fifo() or Path(path).is_char_device()
        with Path(path).open("wb") if is_stream else replacing(target) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Any earlier file of that name is unchanged."
        ) from error


def write_atomically(
    path: str | os.PathLike[str], content: bytes | memoryview, *, through_link: bool = True
) -> None:
    """Write all of `content` to `path`, or nothing.

    Callers build the content in memory: HDF5 does not recover from a failed write of its own.
    """
    with whole_file(path, through_link=through_link) as file:
        file.write(content)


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
