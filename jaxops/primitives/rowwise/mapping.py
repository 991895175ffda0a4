"""Run a function of one row over an array, keeping the sharding of the other axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec


def map_rows(function: Callable[..., jax.Array], axes: Sequence[int], x: Any, *rest: Any) -> Any:
    """Apply ``function(row, *rest)`` to each row, which is ``x`` flattened along ``axes``.

    Each of the rest has the shape of ``x``, or size 1 along ``axes``, and is flattened too. The
    function returns a row, or a number, for which ``axes`` get size 1. If ``axes`` is one axis,
    those after it may stay, so that the function gets rows side by side and must work along axis 0.
    """
    operands, count = (x, *rest), len(axes)
    # Mapping over the later axes would transpose the data, which only their sharding is worth.
    later = x.shape[axes[0] + 1 :] if count == 1 else ()
    if later and any(any(jax.typeof(y).sharding.spec.partitions[axes[0] + 1 :]) for y in operands):
        later = ()
    batch_rank = x.ndim - count - len(later)
    after_batch = range(batch_rank, batch_rank + count)
    row_shape = [x.shape[axis] for axis in axes]

    def on_row(*rows: jax.Array) -> jax.Array:
        result = function(*(row.reshape(math.prod(row.shape[:count]), *later) for row in rows))
        return result.reshape((*(row_shape if result.ndim > len(later) else [1] * count), *later))

    mapped: Callable[..., jax.Array] = on_row
    for _ in range(batch_rank):
        mapped = jax.vmap(mapped)
    moved = _with_whole_rows([jnp.moveaxis(y, axes, after_batch) for y in operands], batch_rank)
    return jnp.moveaxis(mapped(*moved), after_batch, axes)


def _with_whole_rows(operands: list[jax.Array], batch_rank: int) -> list[jax.Array]:
    """Shard the batch axes alike, as ``vmap`` needs, and gather the others."""
    shardings = [jax.typeof(x).sharding for x in operands]
    sharded = [s for s in shardings if any(axis is not None for axis in s.spec.partitions)]
    if not sharded:
        return operands
    batch_specs = [s.spec.partitions[:batch_rank] for s in sharded]
    split = next((spec for spec in batch_specs if any(spec)), batch_specs[0])
    whole = [None] * (operands[0].ndim - batch_rank)
    target = sharded[0].update(spec=PartitionSpec(*split, *whole))
    return [
        x if sharding.spec == target.spec else jax.reshard(x, target)
        for x, sharding in zip(operands, shardings, strict=True)
    ]
