"""How many atoms are evaluated at a time: what fits a CPU's cache, or an accelerator's memory."""

import math

import jax

from jaxops._neighbors.bits import WORD
from jaxops._neighbors.plan import Plan
from jaxops.deepmd._energy.partition import MAX_PIECES
from jaxops.deepmd._energy.table import TERMS
from jaxops.deepmd._model.architecture import Architecture

# Neighbour slots in a chunk on the CPU: 266 atoms of the usual water model.
_CACHED_SLOTS = 36 * 1024


def device_memory() -> int | None:
    """The bytes that JAX may use on the default device. None for a CPU, or if it does not say."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def chunk_atoms(architecture: Architecture, plan: Plan, natoms: int, share: float) -> int:
    """The atoms in a chunk, which on an accelerator takes up to `share` of the memory.

    `natoms` is the size of a frame.
    """
    fitting = atoms_in_memory(architecture, plan, natoms, share)
    return max(1, _CACHED_SLOTS // sum(plan.room) if math.isinf(fitting) else int(fitting))


def atoms_in_memory(architecture: Architecture, plan: Plan, natoms: int, share: float) -> float:
    """The atoms whose forces can be found at once in `share` of the memory; infinite on a CPU."""
    memory = device_memory()
    return share * memory / _bytes_per_atom(architecture, plan, natoms) if memory else math.inf


def _bytes_per_atom(architecture: Architecture, plan: Plan, natoms: int) -> int:
    """An estimate from above for either embedding, as if in float64 and with little fusion."""
    a = architecture
    candidates = plan.images * (plan.bin_capacity or natoms)
    search = 4 * candidates + sum(plan.room) * (32 + candidates // WORD)
    direct = 4 * sum(a.sel) * sum(layer.n_out for layer in a.embedding)
    direct += a.ntypes * sum(layer.n_in * layer.n_out for layer in a.embedding)
    tabulated = 4 * TERMS * (2 * sum(a.sel) + 2 * a.ntypes * MAX_PIECES)
    fitting = 4 * sum(layer.n_in for layer in a.fitting)
    return 8 * (search + max(direct, tabulated) + fitting)
