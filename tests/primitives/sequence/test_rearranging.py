"""The operators that only move rows or offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import (
    LoDTensor,
    lod_reset,
    sequence_expand,
    sequence_mask,
    sequence_pad,
    sequence_reverse,
    sequence_unpad,
)
from tests.primitives.sequence import loops

pytestmark = pytest.mark.quick

NESTED = [[0, 2, 3], [0, 2, 2, 5]]


def lod_of(x):
    return [level.tolist() for level in x.lod]


@jax.jit
def _with_everything_traced(data, lengths, repeats):
    x = LoDTensor.from_lengths(data, [lengths], spare_rows=True)
    padded, found = sequence_pad(x, -1, maxlen=12)
    y = LoDTensor.from_lengths(jnp.zeros(12), [repeats], spare_rows=True)
    return (
        sequence_reverse(x),
        padded,
        sequence_unpad(padded, found, rows=48),
        sequence_expand(x, y, rows=144),
        sequence_expand(data[:4], y),
        sequence_mask(found, maxlen=5),
    )


@given(
    lengths=st.lists(st.integers(0, 12), min_size=4, max_size=4),
    repeats=st.lists(st.integers(0, 3), min_size=4, max_size=4),
)
def test_traced_offsets_match_loops(lengths, repeats):
    def then_zeros(rows, total):
        return np.pad(rows, ((0, total - len(rows)), (0, 0)))

    data, offsets = np.arange(1, 97, dtype=np.int32).reshape(48, 2), loops.offsets_of(lengths)
    used = offsets[-1]
    flipped, padded, unpadded, expanded, by_row, mask = _with_everything_traced(
        data, np.int32(lengths), np.int32(repeats)
    )
    np.testing.assert_array_equal(flipped.data, [*loops.reverse(data, offsets), *data[used:]])
    np.testing.assert_array_equal(padded, loops.pad(data, offsets, -1, 12))
    np.testing.assert_array_equal(unpadded.data, then_zeros(data[:used], 48))
    assert lod_of(flipped) == lod_of(unpadded) == [offsets.tolist()]
    copies = loops.expand(data, offsets, repeats)
    np.testing.assert_array_equal(expanded.data, then_zeros(copies, 144))
    copied_lengths = np.pad(np.repeat(lengths, repeats), (0, 12 - sum(repeats)))
    assert lod_of(expanded) == [loops.offsets_of(copied_lengths).tolist()]
    np.testing.assert_array_equal(by_row, then_zeros(np.repeat(data[:4], repeats, 0), 12))
    assert mask.tolist() == [[int(j < n) for j in range(5)] for n in lengths]
    assert _with_everything_traced._cache_size() == 1


def test_nested_tensors_use_their_innermost_level():
    x = LoDTensor(loops.column().data, NESTED)
    flipped = sequence_reverse(x)
    assert (flipped.data[:, 0].tolist(), lod_of(flipped)) == ([2, 1, 5, 4, 3], NESTED)
    padded, lengths = sequence_pad(x, 0)
    assert padded[..., 0].tolist() == [[1, 2, 0], [0, 0, 0], [3, 4, 5]]
    assert lengths.tolist() == [2, 0, 3]


def test_expand_follows_the_chosen_level():
    y = LoDTensor(np.zeros(5), NESTED)
    assert sequence_expand(np.int32([1, 2, 3]), y).tolist() == [1, 1, 3, 3, 3]
    assert sequence_expand(np.int32([1, 2]), y, ref_level=0).tolist() == [1, 1, 2]


def test_sizes_are_inferred_under_jit_from_offsets_that_are_not_traced():
    def chain(data):
        padded, lengths = sequence_pad(LoDTensor(data, [[0, 2, 2, 5]]), 0)
        x = sequence_unpad(padded * sequence_mask(lengths)[..., None], lengths)
        return sequence_pad(sequence_expand(x, LoDTensor(np.zeros(3), [[0, 2, 2, 3]])), 0)[0]

    assert jax.jit(chain)(loops.column().data)[..., 0].tolist() == [[1, 2, 0], [1, 2, 0], [3, 4, 5]]


def test_padding_takes_a_whole_row_and_its_gradient():
    x = LoDTensor.from_lengths(np.ones((1, 2)), [[1, 0]])
    padded, pull = jax.vjp(lambda row: sequence_pad(x, row, 2)[0], jnp.array([8.0, 9.0]))
    assert padded.tolist() == [[[1, 1], [8, 9]], [[8, 9], [8, 9]]]
    assert pull(jnp.ones_like(padded))[0].tolist() == [3, 3]


def test_unpad_ignores_what_the_padding_holds():
    padded = jnp.array([[1, np.nan], [2, 3]])
    gradient = jax.jit(jax.grad(lambda p: (sequence_unpad(p, [1, 2]).data ** 2).sum()))(padded)
    assert gradient.tolist() == [[2, 0], [4, 6]]


def test_traced_sizes_that_do_not_fit_give_nan():
    @jax.jit
    def results(x, lengths):
        batch = jnp.ones((3, 3))
        return (
            sequence_pad(x, 0, maxlen=2)[0][::2],
            sequence_expand(x, x, rows=12).data,
            sequence_unpad(batch, lengths, rows=4).data,
            sequence_unpad(batch, lengths + 1, rows=9).data,
            sequence_unpad(batch, lengths - 1, rows=9).data,
        )

    for result in results(loops.column(), np.int32([2, 0, 3])):
        assert np.isnan(result).all()


def test_no_rows_at_all():
    def shapes(data):
        x = LoDTensor(data, [[0, 0, 0]])
        padded, lengths = sequence_pad(x, 0)
        expanded = sequence_expand(LoDTensor(np.ones((3, 2)), [[0, 1, 3]]), x)
        assert lod_of(expanded) == [[0, 0]]
        results = sequence_reverse(x), sequence_unpad(padded, lengths), expanded
        return padded, sequence_pad(x, 4, 1)[0], *(result.data for result in results)

    padded, filled, *others = jax.jit(shapes)(np.zeros((0, 2)))
    assert (padded.shape, filled.tolist()) == ((2, 0, 2), [[[4, 4]], [[4, 4]]])
    assert [x.shape for x in others] == [(0, 2)] * 3


@pytest.mark.parametrize(
    ("lengths", "maxlen", "expected"),
    [
        ([[3], [-1]], 2, [[[1, 1]], [[0, 0]]]),
        (2, None, [1, 1]),
        (2, -1, [1, 1]),
        ([-1], None, [[]]),
        ([1.5, 0.0], None, [[1, 1], [0, 0]]),
        (np.int8([100]), 300, [[1] * 100 + [0] * 200]),
    ],
)
def test_mask(lengths, maxlen, expected):
    assert sequence_mask(lengths, maxlen).tolist() == expected


def test_mask_dtype(x64):
    assert jax.eval_shape(lambda: sequence_mask([1])).dtype == np.int64
    assert jax.eval_shape(lambda: sequence_mask([1], dtype=bool)).dtype == np.bool_


def test_lod_reset_prefers_ys_lod_then_its_values_then_target_lod():
    x, target = loops.column(), [0, 1, 5]
    assert lod_of(lod_reset(x, LoDTensor(np.zeros(5), NESTED), target)) == NESTED
    assert lod_of(lod_reset(x, np.int32([0, 4, 5]), target)) == [[0, 4, 5]]
    assert lod_of(lod_reset(x, target_lod=target)) == [target]
    traced = jax.jit(lod_reset)(x, np.int32([0, 3, 5]))
    assert (lod_of(traced), traced.data.tolist()) == ([[0, 3, 5]], x.data.tolist())


def test_lod_reset_takes_the_lod_of_a_tensor_with_spare_rows():
    y = sequence_unpad(np.ones((2, 3)), [1, 2], rows=5)
    for rows in (3, 5):
        assert lod_of(lod_reset(np.zeros((rows, 1)), y)) == [[0, 1, 3]]
