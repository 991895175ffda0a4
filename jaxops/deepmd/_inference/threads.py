"""Compiled calls side by side on a CPU, where one alone leaves most cores idle."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

import jax

from jaxops.deepmd._energy.chunks import default_device
from jaxops.deepmd._settings import own_settings

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 4  # Each has its own copy of the results, and XLA spreads it over further cores.
_is_worker = ContextVar("is_worker", default=False)


def thread_count() -> int:
    """It is one within `side_by_side`, which already keeps the cores busy."""
    if _is_worker.get() or default_device().platform != "cpu":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def side_by_side(call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if (workers := min(thread_count(), len(items))) == 1:
        return list(map(call, items))
    device, is_x64 = jax.config.jax_default_device, jax.enable_x64.value  # type: ignore[attr-defined]

    def run(item: Item) -> Result:
        # Each thread has its own settings.
        with own_settings(), jax.default_device(device), jax.enable_x64(is_x64):
            return call(item)

    with ThreadPoolExecutor(workers, initializer=_is_worker.set, initargs=(True,)) as threads:
        return list(threads.map(run, items))
