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


# The parameters of mallopt, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc hands a block of over 32 MiB back to the system when it is freed.

    XLA allocates a step's working memory as one block, and faulting that in again can take half
    of the step. This lasts for the life of the process, so it is for programs, not the library.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(parameter, value)


MAX_CACHE_BYTES = 2**30
SLOW_SECONDS = 2.0

_ENTRIES = "*-cache"
_CACHE_WRITE = "/jax/compilation_cache/cache_misses"
_TRACING = "/jax/core/compile/jaxpr_trace_duration"
_LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILING = "/jax/core/compile/backend_compile_duration"
_STAGES = (_TRACING, _LOWERING, _COMPILING)


def cache_folder() -> Path:
    """Where compiled programs are kept, unless JAX has been given a folder."""
    root = os.environ.get("JAXOPS_CACHE_DIR") or platformdirs.user_cache_dir("jaxops")
    return Path(os.path.expanduser(root)).absolute() / "compiled"  # noqa: PTH111 (never raises)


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
            folder = cache_folder()
            if _make_writable_folder(folder):
                stack.enter_context(_maintained(folder))
                settings["jax_compilation_cache_dir"] = str(folder)
        stack.callback(_configure, {name: values[name] for name in settings})
        _configure(settings)
        yield


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads these settings only at its first compilation after a reset.


def _make_writable_folder(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Entries are code, so keep others out.
        if os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            return True
    _log.info("cannot keep compiled programs in %s; JAXOPS_CACHE_DIR names another folder", folder)
    return False


@contextlib.contextmanager
def _maintained(folder: Path) -> Iterator[None]:
    """Hold a cache to its size, and empty it if an entry proves to be damaged.

    JAX's own size limit is not used. It takes a file lock for each read and scans the folder for
    each write, and after a process is killed within a write, every later write fails.
    """
    earlier, writes = _trim(folder), []

    def count_writes(event: str, **_: Any) -> None:
        if event == _CACHE_WRITE:
            writes.append(event)

    jax.monitoring.register_event_listener(count_writes)
    try:
        with warnings.catch_warnings():
            # JAX compiles as usual then. The entry may just be one that another process is writing.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield
    finally:
        jax.monitoring.unregister_event_listener(count_writes)
        # JAX never replaces an entry, so a write that added no file met one that it cannot read.
        if writes and len(_trim(folder) - earlier) < len(writes):
            _log.debug("emptying %s, in which a compiled program could not be stored", folder)
            for entry in earlier:
                with contextlib.suppress(OSError):
                    entry.unlink()


def _trim(folder: Path) -> set[Path]:
    """Delete the least recently used entries past the size limit, and return the others."""
    entries = []
    with contextlib.suppress(OSError):
        for entry in folder.glob(_ENTRIES):
            with contextlib.suppress(OSError):  # Another process may be deleting it.
                status = entry.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry))
    kept, total = set(), 0
    for _, size, entry in sorted(entries, reverse=True):
        total += size
        if total <= MAX_CACHE_BYTES:
            kept.add(entry)
        else:
            with contextlib.suppress(OSError):
                entry.unlink()
    return kept


class _Stopwatch(threading.local):
    """Adds up the stages of each thread's compilation, from JAX's events at their two ends."""

    depth = 0  # Tracing a function traces those that it calls.
    seconds = 0.0
    timer: threading.Timer | None = None

    def start(self, event: str, value: float, **details: Any) -> None:
        if event not in _STAGES:
            return
        self.depth += 1
        if self.depth > 1:
            return
        if event == _TRACING:
            self.seconds = 0.0
        if self.seconds < SLOW_SECONDS:
            message = ("compiling %s ...", _function_name(details))
            self.timer = threading.Timer(SLOW_SECONDS - self.seconds, _log.info, message)
            self.timer.daemon = True
            self.timer.start()

    def stop(self, event: str, duration_secs: float, **details: Any) -> None:
        if event not in _STAGES or not self.depth:
            return
        self.depth -= 1
        if self.depth:
            return
        if self.timer:
            self.timer.cancel()
        self.seconds += duration_secs
        if event == _COMPILING:
            if self.seconds >= SLOW_SECONDS:
                _log.info("compiled %s in %.1f s", _function_name(details), self.seconds)
            self.seconds = 0.0


def _function_name(details: dict[str, Any]) -> str:
    return str(details.get("fun_name", "a program")).removeprefix("jit(").removesuffix(")")


_announcing = threading.Lock()  # Held by the outermost block, so that nothing is said twice.


@contextlib.contextmanager
def announced_compilations() -> Iterator[None]:
    """Log each compilation that passes `SLOW_SECONDS`, at that moment and again when it ends.

    The log gives the name of the jitted function. Blocks may nest, and change no setting.
    """
    with contextlib.ExitStack() as stack:
        if _announcing.acquire(blocking=False):
            stack.callback(_announcing.release)
            stopwatch, monitoring = _Stopwatch(), jax.monitoring
            monitoring.register_scalar_listener(stopwatch.start)
            stack.callback(monitoring.unregister_scalar_listener, stopwatch.start)
            monitoring.register_event_duration_secs_listener(stopwatch.stop)
            stack.callback(monitoring.unregister_event_duration_listener, stopwatch.stop)
        yield
