"""Locks that keep two trainings from writing the same file.

The system releases a lock when its process ends in any way, so a lock file means nothing by itself.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxops.deepmd._errors import InputError

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Hold the name `path`, or raise `refusal` if another run holds it."""
    # The file itself cannot carry the lock, because each save replaces it.
    lock = path.with_name(f".{path.name[:200]}.lock")
    file = None
    try:
        file = _locked(lock)
    except BlockingIOError:
        raise InputError(refusal) from None
    except OSError as error:  # Some cluster file systems are mounted without locks.
        warnings.warn(
            f"cannot lock {lock} ({error.strerror}), so a second training here would go unnoticed",
            stacklevel=1,
        )
    try:
        yield
    finally:
        if file:
            with file, contextlib.suppress(OSError):
                lock.unlink()


def _locked(lock: Path) -> BinaryIO | None:
    if sys.platform == "win32":
        return None
    while True:
        with contextlib.ExitStack() as unless_held:
            file = unless_held.enter_context(lock.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have deleted the file between these two calls.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    unless_held.pop_all()
                    return file
