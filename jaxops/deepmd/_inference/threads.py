"""Compiled calls side by side on a CPU, where one alone leaves most cores idle."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

import jax

from jaxops.deepmd._engine.chunks import default_device
from jaxops.deepmd._runtime.settings import own_settings

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 4  # Each has its own copy of the results, and XLA spreads it over further cores.
_share: ContextVar[int] = ContextVar("share")


def thread_count() -> int:
    """Within `side_by_side`, the caller's share of the threads."""
    if default_device().platform != "cpu":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _share.get(min(cores or 1, _MAX_THREADS))


def side_by_side(call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if (workers := min(thread_count(), len(items))) == 1:
        return list(map(call, items))
    device, is_x64 = jax.config.jax_default_device, jax.enable_x64.value  # type: ignore[attr-defined]

    def run(item: Item) -> Result:
        # Each thread has its own settings.
        with own_settings(), jax.default_device(device), jax.enable_x64(is_x64):
            return call(item)

    share = math.ceil(thread_count() / workers)
    with ThreadPoolExecutor(workers, initializer=_share.set, initargs=(share,)) as threads:
        return list(threads.map(run, items))
