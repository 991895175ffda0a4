"""What only one rank should do. The locks are on files, and end with their process.

Where a file cannot be locked, every rank goes ahead.
"""

import atexit
import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

# JAX's event around a compilation, which includes reading and writing its cache.
_COMPILING = "/jax/core/compile/backend_compile_duration"
_LONGEST_WAIT = 120.0  # In seconds. The holder may belong to a job that has been suspended.
_POLL_SECONDS = 0.05


def is_first_to_claim(path: Path) -> bool:
    """Whether no other living process has claimed this file."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        return True
    if not _lock(descriptor, fcntl.LOCK_EX):
        os.close(descriptor)
        return False
    atexit.register(path.unlink, missing_ok=True)
    return True


@contextlib.contextmanager
def one_compiles(path: Path) -> Iterator[None]:
    """While one process compiles, the others wait, and then find its program in the cache."""
    held = threading.local()

    def start(event: str, value: float, **_: Any) -> None:
        if event != _COMPILING:
            return
        with contextlib.suppress(OSError):
            held.file = path.open("a+b")
            if not _lock(held.file.fileno(), fcntl.LOCK_EX):
                deadline = time.monotonic() + _LONGEST_WAIT
                while not _lock(held.file.fileno(), fcntl.LOCK_SH) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                held.file.close()

    def stop(event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILING and hasattr(held, "file"):
            held.file.close()

    jax.monitoring.register_scalar_listener(start)
    jax.monitoring.register_event_duration_secs_listener(stop)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(start)
        jax.monitoring.unregister_event_duration_listener(stop)


def _lock(descriptor: int, kind: int) -> bool:
    """False only if another process is in the way."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
