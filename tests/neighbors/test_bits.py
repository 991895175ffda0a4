import jax
import numpy as np
import pytest

from jaxops._neighbors import bits


# One word, one group of words, several groups, and past the sum by a matrix.
@pytest.mark.parametrize("columns", [1, 11, 54, 300])
def test_locate_finds_every_set_bit(columns):
    density = np.array([0, 0.01, 0.5, 1])[:, None, None]
    mask = np.random.default_rng(columns).random((4, columns, 32)) < density
    _, column, place = np.nonzero(mask)
    counts = mask.sum(axis=(1, 2))
    rank = np.arange(counts.max(), dtype=np.int32)

    *places, total = jax.jit(lambda mask: bits.locate(bits.pack(mask), rank))(mask)

    found = *(np.asarray(x)[rank < counts[:, None]] for x in places), total
    for actual, expected in zip(found, (column, place, counts), strict=True):
        np.testing.assert_array_equal(actual, expected)
