"""The blocked kernels at every block size, on offsets that fall anywhere in a block."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxops.primitives.sequence import segments
from tests.primitives.sequence import loops

SEQUENCES = 6


@jax.jit
def _kernels(x, offsets):
    reduced = [segments.reduce_rows(x, offsets, reduction) for reduction in ("add", "max")]
    return segments.owners(offsets, len(x)), *reduced


@pytest.mark.parametrize("rows", [0, 7, 15, 31, 64, 203])  # Blocks of 1, 1, 2, 4, 8 and 16.
@given(cuts=st.lists(st.floats(0, 1), min_size=SEQUENCES, max_size=SEQUENCES))
@example(cuts=[0, 0, 0, 0, 0, 1])
@example(cuts=[1, 1, 1, 1, 1, 1])
@example(cuts=[0, 0, 0, 0, 0, 0])
@example(cuts=[0.25, 0.5, 0.5, 0.75, 1, 1])
def test_kernels_match_loops(rows, cuts):
    offsets = np.array([0, *sorted(round(cut * rows) for cut in cuts)], np.int32)
    x = np.random.default_rng(rows).integers(-(10**6), 10**6, (rows, 2), np.int32)
    owners, sums, maxima = _kernels(x, offsets)
    np.testing.assert_array_equal(owners, np.searchsorted(offsets, np.arange(rows), "right") - 1)
    np.testing.assert_array_equal(sums, loops.pool(x, offsets, "sum"))
    np.testing.assert_array_equal(maxima, loops.pool(x, offsets, "max", -(2**31)))


def test_working_memory_is_a_fraction_of_the_rows():
    x = jax.ShapeDtypeStruct((2**20 + 5, 4), np.float32)
    offsets = jax.ShapeDtypeStruct((2**15 + 1,), np.int32)
    compiled = jax.jit(lambda x, o: segments.reduce_rows(x, o, "add")).lower(x, offsets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * 4 / 5
