"""The files that a command writes: checks before it starts, and text that grows as it works."""

import os
from collections.abc import Mapping
from pathlib import Path

from jaxops.deepmd._errors import InputError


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
