"""The random bits behind every sampler: Threefry-2x32 of each element's row-major index.

JAX's own version is a loop on the CPU, which XLA cannot fuse with what follows. Unrolled, a whole
draw is one pass over memory. Users depend on this stream, so it must never change.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Words = tuple[jax.Array, jax.Array]

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
# The counter's top bits number the streams, and the others the elements.
_STREAM_SHIFT = 24
MOST_ELEMENTS = 2 ** (32 + _STREAM_SHIFT)


def random_words(key: jax.Array, shape: tuple[int, ...], sharding: Any, stream: int) -> Words:
    """Two uint32 arrays of shape ``key.shape + shape``."""
    data = jax.random.key_data(key)
    words = [jnp.expand_dims(data[..., i], range(-len(shape), 0)) for i in range(data.shape[-1])]
    words += [jnp.zeros_like(words[0])] * (len(words) % 2)
    folded = words[0], words[1]
    for i in range(2, len(words), 2):  # Keys of other generators, such as rbg, are longer.
        folded = _threefry(folded, (words[i], words[i + 1]))
    high, low = map(_hidden, _counter(shape, key.ndim, sharding))
    return _threefry(folded, (high + np.uint32(stream << _STREAM_SHIFT), low))


def _counter(shape: tuple[int, ...], key_rank: int, sharding: Any) -> Words:
    """Each element's index, summed from one iota per axis so that shards need no exchange."""
    size = math.prod(shape)
    wide = jax.export.is_symbolic_dim(size) or size >= 2**32
    padded = (1,) * key_rank + shape
    with jax.enable_x64(wide):
        dtype = np.uint64 if wide else np.uint32
        index = jnp.zeros(padded, dtype, out_sharding=sharding)
        for axis in range(key_rank, len(padded) if size != 0 else 0):
            position = lax.broadcasted_iota(dtype, padded, axis, out_sharding=sharding)
            index = index * jnp.asarray(padded[axis], dtype) + position
        high = (index >> 32).astype(np.uint32) if wide else jnp.zeros((1,) * index.ndim, np.uint32)
        return high, index.astype(np.uint32)


def _hidden(counter: jax.Array) -> jax.Array:
    """The same counter, behind a maximum with a zero that the compiler cannot foresee.

    The LLVM in JAX 0.11.1 to 0.12.0 follows a loop's index along every path through the loop's
    arithmetic, which for a sampler takes for ever. It stops at a maximum.
    """

    def behind_maximum(counter: jax.Array) -> jax.Array:
        return jnp.maximum(counter, lax.optimization_barrier(jnp.zeros((), np.uint32)))

    return lax.platform_dependent(counter, cpu=behind_maximum, default=lambda same: same)


def _threefry(key: Words, counter: Words) -> Words:
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = left ^ ((right << np.uint32(rotation)) | (right >> np.uint32(32 - rotation)))
        left = left + schedule[block % 3]
        right = right + (schedule[(block + 1) % 3] + np.uint32(block))
    return left, right
