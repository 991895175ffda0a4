"""A process among the ranks of a job: its place, its share of the machine, and its messages.

The place comes from the launcher's variables. A collective call could wait for ever, as the
partitions of a job need not all load a model.
"""

import atexit
import contextlib
import ctypes
import logging
import math
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime import settings
from jaxops.deepmd._runtime.outputs import locked

# Each launcher's variables for the rank and the ranks, and for both on this machine. Schedulers
# come last, as an mpirun in their allocation inherits theirs.
_WORLD = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_LAUNCHERS = (
    *([f"{mpi}_COMM_WORLD_{name}" for name in _WORLD] for mpi in ("OMPI", "MV2", "MVP")),
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
    ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_NNODES"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES"],
)
_COMPILING = "/jax/core/compile/backend_compile_duration"  # It includes the use of JAX's cache.
_LONGEST_WAIT = 120.0  # In seconds. The process that compiles may belong to a suspended job.

_log = logging.getLogger("jaxops.deepmd")
_done: set[str] = set()  # What a process does only once.
until_exit = contextlib.ExitStack()
atexit.register(until_exit.close)


class Place(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def find_place(rank: int | None = None, ranks: int | None = None) -> Place | None:
    """By the first launcher that agrees with what is known. Any other started only an ancestor."""
    for names in _LAUNCHERS:
        if names[0] in os.environ and names[2] in os.environ:
            defaults = (0, ranks or 1, 0, 1)
            place = Place(*map(int, map(os.environ.get, names, defaults)))
            if names[3].endswith("NODES"):
                place = place._replace(local_ranks=math.ceil(place.ranks / place.local_ranks))
            if rank in (None, place.rank) and ranks in (None, place.ranks):
                return place
    return None


def prepare_process(rank: int, ranks: int) -> None:
    """Call this before JAX starts a back end, which fixes its threads and its memory."""
    if "prepared" in _done:
        return
    _done.add("prepared")
    if not _log.hasHandlers():  # A Python script's own logging wins.
        handler, speaker = logging.StreamHandler(), _speaker(rank, ranks)
        handler.setFormatter(logging.Formatter(f"{speaker}: %(levelname)s: %(message)s"))
        _log.handlers, _log.propagate = [handler], False
        _log.setLevel(logging.WARNING if rank else logging.INFO)
    settings.keep_freed_memory()
    until_exit.enter_context(settings.compilation_cache())
    until_exit.enter_context(settings.announced_compilations())
    if ranks == 1:
        return
    # Launchers mostly fill one machine after another, so the rank will do for an unknown one.
    _, _, local_rank, local_ranks = find_place(rank, ranks) or (rank, ranks, rank, ranks)
    # The launcher binds ranks to cores, but often several to one socket. This sizes XLA's pools.
    with contextlib.suppress(AttributeError, OSError):  # Only Linux tells a process's cores.
        own, launchers = (len(os.sched_getaffinity(process)) for process in (0, os.getppid()))
        os.environ.setdefault("PJRT_NPROC", str(max(1, min(own, launchers // local_ranks))))
    # Or each rank would claim most of the memory of every GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if len(devices := jax.local_devices()) > 1:
        jax.config.update("jax_default_device", devices[local_rank % len(devices)])
    values = jax.config.values
    if folder := values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"]:
        _compile_in_one_process(Path(folder, "compiling"))


def _compile_in_one_process(lock: Path) -> None:
    """While one process compiles, the others wait, and then find its program in the cache."""
    thread = threading.local()

    def start(event: str, value: float, **_: Any) -> None:
        if event == _COMPILING:
            thread.held = contextlib.ExitStack()
            if not thread.held.enter_context(locked(lock)):
                with locked(lock, _LONGEST_WAIT):
                    pass

    def stop(event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILING:
            thread.held.close()

    jax.monitoring.register_scalar_listener(start)
    jax.monitoring.register_event_duration_secs_listener(stop)


def _speaker(rank: int, ranks: int) -> str:
    return f"jaxops on rank {rank}" if ranks > 1 else "jaxops"


def warn_once(topic: str, message: str) -> None:
    """Once for all ranks of a machine, which have their launcher as their parent."""
    if topic not in _done:
        _done.add(topic)
        claim = Path(tempfile.gettempdir(), f"jaxops-{topic}-{os.getppid()}")
        if find_place() is None or until_exit.enter_context(locked(claim)):
            _log.warning("%s This is reported only once.", message)


@contextlib.contextmanager
def ending_job_on_error() -> Iterator[None]:
    """LAMMPS meets an exception with a barrier, at which the other ranks would never arrive."""
    try:
        yield
    except BaseException as error:
        world = mpi_world()
        rank, ranks = (world.rank, world.size) if world else (find_place() or (0, 1))[:2]
        if ranks == 1:
            if isinstance(error, InputError):
                raise InputError(str(error)) from None  # LAMMPS prints the traceback.
            raise
        try:
            message = f"{error}\n" if isinstance(error, InputError) else traceback.format_exc()
            print(f"{_speaker(rank, ranks)}: ERROR: {message}", end="", file=sys.stderr, flush=True)
            ctypes.CDLL(None).fflush(None)  # LAMMPS's log and dumps.
            if world:
                world.Abort(1)
        finally:
            os._exit(1)  # A launcher ends the job of a rank that leaves without MPI_Finalize.


def mpi_world() -> Any:
    """None unless mpi4py is there and uses the MPI that LAMMPS has started."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return MPI.COMM_WORLD if MPI.Is_initialized() else None
