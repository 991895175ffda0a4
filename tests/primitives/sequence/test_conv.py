import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, sequence_conv
from jaxops.testing import check_accuracy
from tests.primitives.sequence import loops

pytestmark = pytest.mark.quick

OFFSETS = loops.offsets_of([0, 1, 9, 0, 2, 5, 0])
HELD, SPARE = OFFSETS[-1], 3
# Columns and filters that reach each way of computing the result and the gradients.
WIDTHS = [(1, 3), (3, 2), (2, 3), (16, 16)]


def whole_numbers(seed, *shape):
    """Their sums of products are exact, in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


@functools.partial(jax.jit, static_argnames="start")
def value_and_vjp(x, filter, bias, offsets, cotangent, start=None):
    def conv(x, filter, bias):
        return sequence_conv(LoDTensor(x, [offsets], spare_rows=True), filter, bias, start).data

    y, vjp = jax.vjp(conv, x, filter, bias)
    return y, *vjp(cotangent)


def gradient_of_linear(function, like, cotangent):
    """One element at a time, from the function alone."""
    basis = np.eye(like.size, dtype=like.dtype).reshape(-1, *like.shape)
    return np.reshape([(function(e) * cotangent).sum() for e in basis], like.shape)


def test_the_windows_of_paddles_documentation():
    x = LoDTensor(np.repeat([[1], [2], [3], [4]], 2, axis=1), [[0, 2], [0, 3, 4]])
    y = sequence_conv(x, np.eye(6))
    assert y.data.tolist() == [
        [0, 0, 1, 1, 2, 2],
        [1, 1, 2, 2, 3, 3],
        [2, 2, 3, 3, 0, 0],
        [0, 0, 4, 4, 0, 0],
    ]
    assert [level.tolist() for level in y.lod] == [[0, 2], [0, 3, 4]]


@pytest.mark.parametrize(
    ("columns", "filters", "size", "start"),
    [(*widths, 3, None) for widths in WIDTHS]
    + [(3, 2, 4, None), (2, 3, 1, None), (17, 2, 2, 1), (2, 2, 3, -4), (1, 1, 11, -9)]
    + [(2, 2, 2, 2**40)],
)
def test_values_and_gradients_with_traced_offsets_and_spare_rows(columns, filters, size, start):
    x, cotangent = whole_numbers(0, HELD, columns), whole_numbers(1, HELD, filters)
    filter, bias = whole_numbers(2, size * columns, filters), whole_numbers(3, filters)

    def conv(x, filter):
        return loops.conv(x, OFFSETS, filter, -(size // 2) if start is None else start)

    def with_spare(rows, fill):
        return np.pad(rows, [(0, SPARE), (0, 0)], constant_values=fill)

    got = value_and_vjp(
        with_spare(x, np.nan), filter, bias, OFFSETS, with_spare(cotangent, np.nan), start
    )
    expected = [
        with_spare(conv(x, filter) + bias, 0),
        with_spare(gradient_of_linear(lambda x: conv(x, filter), x, cotangent), 0),
        gradient_of_linear(lambda filter: conv(x, filter), filter, cotangent),
        cotangent.sum(0),
    ]
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(("columns", "filters"), WIDTHS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite_stay_in_their_sequence(columns, filters, bad):
    x, cotangent = whole_numbers(0, HELD + SPARE, columns), whole_numbers(1, HELD + SPARE, filters)
    operands = whole_numbers(2, 3 * columns, filters), whole_numbers(3, filters), OFFSETS
    clean = value_and_vjp(x, *operands, cotangent, None)
    inside = (np.arange(HELD + SPARE) >= 1) & (np.arange(HELD + SPARE) < 10)
    x, cotangent = (np.where(inside[:, None], np.float32(bad), rows) for rows in (x, cotangent))
    for got, expected in zip(value_and_vjp(x, *operands, cotangent, None)[:2], clean, strict=False):
        np.testing.assert_array_equal(got[~inside], expected[~inside])
        assert not np.isfinite(got[inside]).any()


@pytest.mark.parametrize(("columns", "filters"), WIDTHS)
def test_spare_rows_are_zero_whatever_the_filter_holds(columns, filters):
    x, cotangent = whole_numbers(0, HELD + SPARE, columns), whole_numbers(1, HELD + SPARE, filters)
    filter, bias = np.full((3 * columns, filters), np.inf, "f"), np.full(filters, np.nan, "f")
    for rows in value_and_vjp(x, filter, bias, OFFSETS, cotangent, None)[:2]:
        np.testing.assert_array_equal(rows[HELD:], 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_to_order_4(dtype):
    offsets, rng = [0, 1, 3], np.random.default_rng(0)
    check_accuracy(
        lambda x, filter, bias: sequence_conv(LoDTensor(x, [offsets]), filter, bias),
        lambda x, filter, bias: loops.conv(x, offsets, filter, -1) + bias,
        rng.normal(size=(2, 3, 2)) * [[[1]], [[1e-20]]],
        rng.normal(size=(2, 6, 1)) * [[[1]], [[1e20]]],
        [[0.5]],
        dtype=dtype,
        bound=4,
    )


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (("int32", "int32"), "float32"),
        (("bfloat16", "bfloat16"), "bfloat16"),
        (("float16", "float32"), "float32"),
        (("float32", "complex64"), "complex64"),
    ],
)
def test_dtypes(dtypes, expected):
    y = sequence_conv(LoDTensor(jnp.ones((2, 1), dtypes[0]), [[0, 2]]), jnp.ones((2, 1), dtypes[1]))
    assert (y.dtype, y.data.tolist()) == (expected, [[1], [2]])


@pytest.mark.parametrize(("rows", "columns", "filters"), [(0, 2, 3), (2, 0, 3), (2, 17, 0)])
def test_axes_of_size_zero(rows, columns, filters):
    operands = np.ones((rows, columns)), np.ones((3 * columns, filters)), np.ones(filters)
    y, *gradients = value_and_vjp(*operands, np.int32([0, rows]), np.ones((rows, filters)))
    np.testing.assert_array_equal(y, np.ones((rows, filters), "f"), strict=True)
    assert [g.shape for g in gradients] == [x.shape for x in operands]


def test_one_export_serves_any_number_of_rows_and_sequences():
    filter = whole_numbers(2, 10, 3)
    rows, count = jax.export.symbolic_shape("rows, count")
    exported = jax.export.export(
        jax.jit(lambda x, offsets: sequence_conv(LoDTensor(x, [offsets]), filter).data)
    )(jax.ShapeDtypeStruct((rows, 2), "float32"), jax.ShapeDtypeStruct((count + 1,), "int32"))
    for offsets in (OFFSETS, np.int32([0, 1])):
        x = whole_numbers(0, offsets[-1], 2)
        np.testing.assert_array_equal(exported.call(x, offsets), loops.conv(x, offsets, filter, -2))
