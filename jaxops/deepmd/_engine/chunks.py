"""Atoms are evaluated a chunk at a time, to fit a CPU's cache or an accelerator's memory."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from jaxops.deepmd._engine.partition import MAX_PIECES
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.network import count_weights
from jaxops.deepmd._table.table import TERMS

State = TypeVar("State")

# The gradients in the cell and the weights are running sums along a loop over chunks. Short loops
# within loops make those as accurate as pairwise sums.
_LONGEST_LOOP = 16
_USUAL_TILE = 64


def fold_chunks(add: Callable[[Any, State], State], state: State, count: int) -> State:
    """Call ``add(chunk, state)`` for each chunk. `count` must come from `whole_loops`.

    The loop is differentiable, and a gradient's memory is bounded too, because each chunk is
    computed again for it.
    """
    if count == 1:
        return add(0, state)
    recomputed = jax.checkpoint(add, prevent_cse=False)

    def loop(state: State, chunks: jax.Array) -> tuple[State, None]:
        return lax.scan(loop, state, chunks) if chunks.ndim else (recomputed(chunks, state), None)

    return loop(state, np.arange(count, dtype=np.int32).reshape(_loop_lengths(count)))[0]  # type: ignore[arg-type]


def whole_loops(chunks: int) -> int:
    """The least count from `chunks` on that nested short loops make.

    >>> [_loop_lengths(whole_loops(chunks)) for chunks in (1, 16, 17, 369)]
    [(), (16,), (5, 4), (8, 7, 7)]
    """
    while (passes := math.prod(_loop_lengths(chunks))) != chunks:
        chunks = passes
    return chunks


def _loop_lengths(chunks: int) -> tuple[int, ...]:
    if chunks == 1:
        return ()
    length = math.ceil(chunks ** (1 / math.ceil(math.log(chunks, _LONGEST_LOOP))))
    return length, *_loop_lengths(math.ceil(chunks / length))


def default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def device_memory() -> int | None:
    """The bytes that JAX may use on the default device. None for a CPU, or if it does not say."""
    device = default_device()
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def atoms_in_memory(architecture: Architecture, neighbors: int, share: float) -> int | None:
    """The atoms whose forces can be found at once in `share` of an accelerator; None on a CPU."""
    memory = device_memory()
    return memory and max(1, int(share * memory / _bytes_per_atom(architecture, neighbors)))


def atoms_on_cpu(architecture: Architecture, neighbors: int, pairs: int, values: int) -> int:
    """A chunk of at most so many `pairs`, and for a descriptor without a table so many `values`."""
    d, atoms = architecture.descriptor, pairs // neighbors
    return max(
        1, atoms if d.embedding_count else min(atoms, values // d.values_per_atom(neighbors))
    )


def _bytes_per_atom(a: Architecture, neighbors: int) -> int:
    """An estimate from above for either embedding, as if in float64 and with little fusion."""
    direct = 5 * a.descriptor.values_per_atom(neighbors)
    tabulated = 4 * TERMS * (2 * neighbors + 2 * a.ntypes * MAX_PIECES)
    fitting = 4 * sum(layer.n_in for layer in a.fitting.layers)
    copied_weights = count_weights(a.fitting.layers) // _USUAL_TILE
    return 8 * (32 * neighbors + max(direct, tabulated) + fitting + copied_weights)
