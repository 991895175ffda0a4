"""Replace a file all at once, or not at all."""

import contextlib
import os
import secrets
from pathlib import Path

from jaxops.deepmd._errors import InputError


def write_atomically(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    """Write `content` to `path`, so that a crash or a full disk leaves any earlier file whole.

    Callers build the content in memory: HDF5 does not recover from a failed write of its own.
    """
    target = Path(os.path.realpath(path))  # Write through a symbolic link, and keep the link.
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
