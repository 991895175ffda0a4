"""Writing files without losing any: checks beforehand, whole replacements, and growing text."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from jaxops.deepmd._errors import InputError


def write_atomically(
    path: str | os.PathLike[str], content: bytes | memoryview, *, through_link: bool = True
) -> None:
    """Write `content` to `path`, so that a crash or a full disk leaves any earlier file whole.

    Callers build the content in memory: HDF5 does not recover from a failed write of its own.
    """
    target = Path(os.path.realpath(path) if through_link else path)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Any earlier file of that name is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
    """Write and close, so that the text survives a kill, and a full disk names its file."""
    try:
        with path.open("a" if append else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
