"""The device that code is being traced for, and the one trick that only a CPU needs."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def platform() -> str:
    return default_device().platform


def accelerator_memory() -> int | None:
    """The bytes that JAX may use on the default device. None for a CPU, or if it does not say."""
    device = default_device()
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def cpu_barrier(arrays: Tree) -> Tree:
    """Keep XLA from fusing across these arrays on a CPU, where a fused lookup ends vectorisation.

    Elsewhere this is the identity, because there every barrier costs a kernel launch.
    """
    return jax.lax.optimization_barrier(arrays) if platform() == "cpu" else arrays
