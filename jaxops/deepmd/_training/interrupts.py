"""Ctrl-C and SIGTERM: they end a run that is starting, and stop a later one between two steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import jax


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
