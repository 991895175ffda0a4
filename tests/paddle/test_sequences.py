import numpy as np
import pytest

from tests.paddle.agreement import assert_same, assert_same_gradients
from tests.paddle.differences import ORDER_OF
from tests.primitives.sequence.loops import POOL_TYPES

FLAT = [[0, 0, 3, 3, 12, 13]]
NESTED = [[0, 2, 2, 5], *FLAT]
# Whole numbers, so that maxima tie.
ROWS = np.random.default_rng(0).integers(-2, 3, (13, 2)).astype(float)


def compare(ours, theirs, name, function, rows, lod):
    def on_rows(library, x):
        return function(library, library.with_lod(x, lod))

    assert_same(ours, theirs, lambda library: on_rows(library, library.tensor(rows)), 1e-14)
    assert_same_gradients(ours, theirs, on_rows, [rows], ORDER_OF[name])


@pytest.mark.parametrize(
    ("pool_type", "lod"), [(pool_type, FLAT) for pool_type in POOL_TYPES] + [("sum", NESTED)]
)
def test_pool(ours, theirs, pool_type, lod):
    def pool(library, x):
        return library.sequence_pool(x, pool_type, pad_value=9.0)

    compare(ours, theirs, "sequence_pool", pool, ROWS, lod)


@pytest.mark.parametrize(("rows", "lod"), [(ROWS[:, 0], FLAT), (ROWS[:, :1], NESTED)])
def test_softmax(ours, theirs, rows, lod):
    def softmax(library, x):
        return library.sequence_softmax(x)

    compare(ours, theirs, "sequence_softmax", softmax, rows.copy(), lod)


@pytest.mark.parametrize(
    ("rows", "lod", "ref_level"),
    [(13, FLAT, -1), (13, [[0, 4, 6, 13]], 0), (5, [], 1), (3, [], 0)],
)
def test_expand(ours, theirs, rows, lod, ref_level):
    def expand(library, x):
        y = library.with_lod(library.tensor(np.zeros((13, 1))), NESTED)
        return library.sequence_expand(x, y, ref_level)

    compare(ours, theirs, "sequence_expand", expand, ROWS[:rows], lod)


@pytest.mark.parametrize(
    ("size", "start", "lod", "order"),
    [
        *((size, None, FLAT, 1) for size in (1, 3, 4)),
        (3, -2, FLAT, 1),
        # Paddle's gradient in the filter is wrong if a sequence ends before its first window.
        (2, 1, [[0, 5, 13]], 1),
        (3, -4, FLAT, 0),  # Its gradient raises if a window ends before its own row.
    ],
)
def test_conv(ours, theirs, paddle, size, start, lod, order):
    rng = np.random.default_rng(1)
    operands = [ROWS, rng.normal(size=(2 * size, 3)), rng.normal(size=3)]
    operands = [x.astype(np.float32) for x in operands]  # The only dtype of Paddle's kernel.

    def conv(library, x, filter, bias):
        x = library.with_lod(x, lod)
        if library is ours:
            return ours.sequence_conv(x, filter, bias, start)
        # Paddle's layer, which supplies the default and the bias, runs in the old static mode only.
        context_start = -(size // 2) if start is None else start
        y = paddle._C_ops.sequence_conv(x, None, filter, size, False, context_start, 1)
        return y + bias

    assert_same(ours, theirs, lambda lib: conv(lib, *map(lib.tensor, operands)), 1e-5)
    assert_same_gradients(ours, theirs, conv, operands, order, 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"maxlen": -1}, {"maxlen": 3}, {"maxlen": 7, "dtype": "float32"}]
)
def test_mask(ours, theirs, options):
    lengths = [[2, -1], [0, 5]]
    assert_same(ours, theirs, lambda x: x.sequence_mask(x.tensor(lengths), **options))


@pytest.mark.parametrize("source", ["lod", "values", "target_lod"])
def test_lod_reset(ours, theirs, source):
    def reset(library):
        y = {
            "lod": library.with_lod(library.tensor(ROWS), NESTED),
            "values": library.tensor([0, 6, 13], np.int32),
            "target_lod": None,
        }[source]
        return library.lod_reset(library.with_lod(library.tensor(ROWS), FLAT), y, [0, 1, 13])

    assert_same(ours, theirs, reset)


def test_which_results_keep_a_lod(ours, theirs):
    def results(library):
        x = library.with_lod(library.tensor(ROWS), NESTED)
        y = library.with_lod(library.tensor(ROWS + 3.5), [[0, 13]])
        plain = library.tensor(ROWS)
        kept = [library.tanh(x), library.sigmoid(x), library.mod(x, y)]
        return [*kept, library.mod(plain, y), library.is_empty(x)]

    assert_same(ours, theirs, results, 1e-14)


@pytest.mark.parametrize(
    "lod", [[[0]], [[1, 13]], [[0, 5, 4, 13]], [[0, 12]], [[0, 3], [0, 6, 13]]], ids=str
)
def test_both_refuse_invalid_offsets(ours, theirs, lod):
    for library in (ours, theirs):
        with pytest.raises(ValueError, match=r"(?i)lod"):
            library.with_lod(library.tensor(ROWS), lod)
