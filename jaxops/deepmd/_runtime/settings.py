"""The settings of JAX and of the process: for a call, for the compilation cache and for memory."""

import contextlib
import ctypes
import logging
import os
import platform
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 2**30  # A training step takes a few MB, so this holds hundreds of runs.
SLOW_SECONDS = 2.0  # A longer silence looks like a hang.
COMPILING = "/jax/core/compile/backend_compile_duration"  # JAX's event at both ends of XLA's work.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # mallopt's parameters, from glibc's malloc.h.


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """The settings that this package is written for, in this thread, for a block or a function.

    Every entry point runs under it. The 64-bit mode is not among them, as it depends on the model.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
        jax.threefry_partitionable(True),  # A seed gives the same initial weights everywhere.
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        # Compiled calls report faults as NaN or infinity, which the host then mends or explains.
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="warn", under="ignore"),
    ):
        yield


def keep_freed_memory() -> None:
    """glibc hands a block of over 32 MiB back to the system when it is freed.

    XLA allocates a step's working memory as one block, and faulting that in again can take half
    of the step. This lasts for the life of the process, so it is for programs, not the library.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def compilation_cache(enabled: bool = True, *, default_folder: bool = True) -> Iterator[None]:
    """Keep every compilation of the block on disk, and then restore JAX's settings.

    The settings are those of the whole process, so this is for programs and not for the library.
    A folder that the user gave to JAX wins, and nothing in it is ever deleted. Without one, and
    without ``default_folder``, nothing is kept.
    """
    with contextlib.ExitStack() as stack:
        settings: dict[str, Any] = {}
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            settings["jax_persistent_cache_min_compile_time_secs"] = 0.0
        values = jax.config.values
        if not (enabled and values["jax_enable_compilation_cache"]):
            settings["jax_enable_compilation_cache"] = False
        elif default_folder and not values["jax_compilation_cache_dir"]:
            settings["jax_compilation_cache_dir"] = stack.enter_context(_own_cache())
        stack.callback(_configure, {name: values[name] for name in settings})
        _configure(settings)
        yield


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads these settings only at its first compilation after a reset.


@contextlib.contextmanager
def _own_cache() -> Iterator[str | None]:
    """Make a cache, hold it to its size, and empty it if an entry proves to be damaged.

    JAX's own size limit is not used. It takes a file lock for each read and scans the folder for
    each write, and after a process is killed within a write, every later write fails.
    """
    root = os.environ.get("JAXOPS_CACHE_DIR") or platformdirs.user_cache_dir("jaxops")
    folder = Path(os.path.expanduser(root), "compiled").absolute()  # noqa: PTH111 (never raises)
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Entries are code, so keep others out.
    if not (folder.is_dir() and os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
        _log.info("cannot keep compiled programs in %s; JAXOPS_CACHE_DIR names another", folder)
        yield None
        return
    earlier, events = _trim(folder, MAX_CACHE_BYTES), list[str]()
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
    try:
        with warnings.catch_warnings():
            # JAX compiles as usual then. The entry may just be one that another process is writing.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield str(folder)
    finally:
        jax.monitoring.unregister_event_listener(listener)
        # JAX never replaces an entry, so a write that added no file met one that it cannot read.
        writes = events.count("/jax/compilation_cache/cache_misses")
        if writes and len(_trim(folder, MAX_CACHE_BYTES) - earlier) < writes:
            _trim(folder, -1)


def _trim(folder: Path, room: int) -> set[Path]:
    """Delete the least recently used entries past so many bytes, and return the others."""
    with contextlib.suppress(OSError):  # Another process is deleting them.
        found = {entry: entry.stat() for entry in folder.glob("*-cache")}
        for entry in sorted(found, key=lambda x: -max(found[x].st_atime, found[x].st_mtime)):
            if (room := room - found[entry].st_size) < 0:
                entry.unlink()
    return set(folder.glob("*-cache"))


@contextlib.contextmanager
def announced_compilations() -> Iterator[None]:
    """Log each compilation that passes `SLOW_SECONDS`, at that moment and again when it ends."""
    timers: dict[int, threading.Timer] = {}  # By the thread that compiles.

    def start(event: str, value: float, **details: Any) -> None:
        if event == COMPILING:
            message = "compiling %s ...", details.get("fun_name")
            timers[threading.get_ident()] = threading.Timer(SLOW_SECONDS, _log.info, message)
            timers[threading.get_ident()].start()

    def stop(event: str, duration_secs: float, **details: Any) -> None:
        if event == COMPILING and (timer := timers.pop(threading.get_ident(), None)):
            timer.cancel()
            if duration_secs >= SLOW_SECONDS:
                _log.info("compiled %s in %.1f s", details.get("fun_name"), duration_secs)

    jax.monitoring.register_scalar_listener(start)
    jax.monitoring.register_event_duration_secs_listener(stop)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(start)
        jax.monitoring.unregister_event_duration_listener(stop)
