"""The devices and processes that share a training run, and the signals that stop it."""

import contextlib
import signal
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops.deepmd._errors import InputError

AXIS = "devices"


class Devices:
    """A one-dimensional mesh over all devices, or over the first few of each process."""

    def __init__(self, per_process: int | None = None) -> None:
        if per_process is not None and per_process > (found := jax.local_device_count()):
            raise InputError(f"--devices is {per_process}, but JAX finds only {found} here")
        chosen = []
        for process in range(jax.process_count()):
            chosen += [d for d in jax.devices() if d.process_index == process][:per_process]
        self.mesh = Mesh(np.array(chosen), (AXIS,))
        self.count = len(chosen)
        self.writes_files = jax.process_index() == 0

    def __str__(self) -> str:
        processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        kind = self.mesh.devices[0].device_kind
        return f"{self.count} {kind} device{'s' * (self.count > 1)}{processes}"

    def replicate(self, tree: Any) -> Any:
        """Give every device the whole of each array."""
        return self._place(tree, PartitionSpec())

    def row_for_each(self, row: np.ndarray) -> Any:
        """An array with a row for each device, which for this process's devices is `row`."""
        rows = np.tile(row, (len(self.mesh.local_devices), 1))
        # A jitted call takes NumPy's arrays faster than device_put does.
        return rows if self.count == 1 else self._place(rows, PartitionSpec(AXIS))

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        # Across processes, device_put would compare every array among them at every step.
        return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))


def shared_random_seed() -> int:
    """A fresh seed, the same in every process."""
    seed = np.random.default_rng().integers(2**31, dtype=np.int32)
    return int(multihost_utils.broadcast_one_to_all(seed) if jax.process_count() > 1 else seed)


def check_processes_agree(description: str) -> None:
    """Wait for all processes, and refuse to go on unless they have the same description."""
    if jax.process_count() == 1:
        return
    checksums = multihost_utils.process_allgather(np.uint32(zlib.crc32(description.encode())))
    if others := np.flatnonzero(checksums != checksums[0]).tolist():
        fault = "have another input, other data or another checkpoint than process 0"
        rule = "all must read the same files, and agree on --exact"
        raise InputError(f"the processes {others} {fault}; {rule}")


@dataclass
class StopRequest:
    """The number of the signal that asked for a stop, or 0."""

    signal: int = 0


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[StopRequest]:
    """Record the first SIGINT or SIGTERM instead of acting on it. A second Ctrl-C acts at once."""
    request = StopRequest()

    def record(number: int, _frame: FrameType | None) -> None:
        # Schedulers and their wrappers often both send SIGTERM, so that one may repeat.
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = int(number)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, record))
        yield request


@contextlib.contextmanager
def fatal_interrupts() -> Iterator[None]:
    """Let either signal end the process while it joins a cluster job."""
    with contextlib.ExitStack() as settings:
        # That service would take over SIGTERM for good, and only note it.
        name = "jax_enable_preemption_service"
        settings.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, False)
        # Python cannot raise KeyboardInterrupt while JAX waits for the other processes.
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
            settings.callback(signal.signal, signal.SIGINT, handler)
        yield
