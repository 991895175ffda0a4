"""LAMMPS's process, in which this package is the program: its settings, messages and errors."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._lammps import ranks
from jaxops.deepmd._lammps.locks import is_first_to_claim, one_compiles
from jaxops.deepmd._runtime.settings import (
    announced_compilations,
    cache_folder,
    compilation_cache,
    keep_freed_memory,
)

_log = logging.getLogger("jaxops.deepmd")

_THREADS = "PJRT_NPROC"  # The size of XLA's pools of threads.
_warned: set[str] = set()


@functools.cache
def prepare_process() -> None:
    """Call this before JAX starts a back end, which fixes its threads and its memory."""
    place = ranks.find_place(os.environ)
    _show_messages(place)
    keep_freed_memory()
    if _THREADS not in os.environ and hasattr(os, "sched_setaffinity"):
        _take_cores(place)
    if place.local_ranks > 1:
        # Or each rank would claim most of the memory of every GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if len(devices := jax.local_devices()) > 1:
            jax.config.update("jax_default_device", ranks.own_device(place, devices))
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    stack.enter_context(compilation_cache())
    stack.enter_context(announced_compilations())
    values = jax.config.values
    folder = values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"]
    if folder and place.ranks > 1:
        stack.enter_context(one_compiles(Path(folder) / "compiling.lock"))


def _show_messages(place: ranks.Place) -> None:
    """Rank 0 speaks for the others, except in warnings. A Python script's own logging wins."""
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{_speaker(place)}: %(levelname)s: %(message)s"))
        _log.addHandler(handler)
        _log.setLevel(logging.WARNING if place.rank else logging.INFO)
        _log.propagate = False


def _speaker(place: ranks.Place) -> str:
    return f"jaxops on rank {place.rank}" if place.ranks > 1 else "jaxops"


def _take_cores(place: ranks.Place) -> None:
    if place == ranks.Place() and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return  # No launcher has bound it, and there is nobody to share with.
    with contextlib.suppress(OSError):
        launchers = ranks.cores_of(os.getppid())
        cores, threads = ranks.share_of_cores(place, ranks.cores_of(0), launchers)
        os.sched_setaffinity(0, cores)
        os.environ[_THREADS] = str(threads)
        if 2 * threads * place.local_ranks <= len(launchers):
            _log.info(
                "the launcher's binding leaves %d of this machine's %d cores idle; start more "
                "ranks, or give mpirun `--bind-to none`",
                len(launchers) - threads * place.local_ranks,
                len(launchers),
            )


def warn_once(topic: str, message: str) -> None:
    """Once for the whole job, if its machines share the cache folder, and else once for each."""
    if topic in _warned:
        return
    _warned.add(topic)
    job = hashlib.sha256(ranks.job_name(os.environ).encode()).hexdigest()[:16]
    is_alone = ranks.find_place(os.environ).ranks == 1
    if is_alone or is_first_to_claim(cache_folder() / f"{topic}-{job}.lock"):
        _log.warning("%s This is reported only once.", message)


@contextlib.contextmanager
def ending_job_on_error() -> Iterator[None]:
    """LAMMPS meets an exception with a barrier, at which the other ranks would never arrive."""
    try:
        yield
    except BaseException as error:
        world, place = _mpi_world(), ranks.find_place(os.environ)
        if (place.ranks if world is None else world.size) == 1:
            if isinstance(error, InputError):
                raise InputError(str(error)) from None  # LAMMPS prints the traceback.
            raise
        try:
            message = f"{error}\n" if isinstance(error, InputError) else traceback.format_exc()
            print(f"{_speaker(place)}: ERROR: {message}", end="", file=sys.stderr, flush=True)
            ctypes.CDLL(None).fflush(None)  # LAMMPS's log and dumps.
            if world is not None:
                world.Abort(1)
        finally:
            os._exit(1)  # A launcher ends the job of a rank that leaves without MPI_Finalize.


def _mpi_world() -> Any:
    """None unless mpi4py is there and uses the MPI that LAMMPS has started."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return MPI.COMM_WORLD if MPI.Is_initialized() else None
