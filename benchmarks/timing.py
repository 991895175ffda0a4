"""Time competitors fairly and print the results."""

import ctypes
import importlib.util
import os
import platform
import statistics
import time
from pathlib import Path

import jax

SECONDS_PER_ROUND = 0.015


def keep_freed_memory():
    """Stop glibc from returning large buffers to the system.

    Whether the next call faults them in again is a matter of chance, and can triple its time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings, most_arenas = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (most_mappings, 0), (most_arenas, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def blocking(function, *arguments):
    """A call that waits for its result."""
    arguments = jax.device_put(arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def seconds_per_call(calls, rounds=11):
    """The median time of each named call. They take turns, so that drift hits all alike."""
    repeats = {}
    for name, call in calls.items():
        call()  # Compiles.
        repeats[name] = max(1, round(SECONDS_PER_ROUND / _time(call, 1)))
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.005)  # Lets the previous library's threads stop spinning.
            samples[name].append(_time(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def installed(name):
    """The peer's module, or None."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def describe_machine(*modules):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in modules if m)
    return f"{(names or [platform.processor()])[0]}, {os.cpu_count()} cores; {versions}"


def print_header(*columns):
    print_row(*columns)
    print_row("---", *["--:"] * (len(columns) - 1))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ratio(seconds, peer):
    """How many times as fast as the peer jaxops is."""
    if peer not in seconds:
        return "–"
    value = seconds[peer] / seconds["jaxops"]
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
