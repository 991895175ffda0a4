"""The samplers' random words, from JAX's own Threefry instead of the library's."""

import jax
import numpy as np
from jax.extend.random import threefry_2x32


def words(key, size):
    counters = np.stack([np.zeros(size, np.uint32), np.arange(size, dtype=np.uint32)])
    return np.asarray(threefry_2x32(jax.random.key_data(key), counters)).astype(np.int64)
