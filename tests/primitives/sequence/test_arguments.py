import jax
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.compiling import quick_jit
from tests.primitives.sequence import loops

pytestmark = pytest.mark.quick

X = loops.column()
INTEGERS = LoDTensor(np.uint8([[1]]), [[0, 1]])
COMPLEX = LoDTensor(np.complex64([1]), [[0, 1]])
BATCH = np.zeros((2, 3))
WIDE = LoDTensor(BATCH, [[0, 2]])


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("sequence_pool", (X.data, "sum"), TypeError, "x must be a LoDTensor"),
        ("sequence_pool", (LoDTensor(X.data, []), "sum"), ValueError, "x must have a level"),
        ("sequence_pool", (X, "min"), ValueError, "pool_type must be one of.*'min'"),
        ("sequence_pool", (X, None), ValueError, "pool_type must be one of.*None"),
        ("sequence_pool", (X, "sum", [1, 2]), ValueError, r"pad_value.*got shape \(2,\)"),
        ("sequence_pool", (X, "sum", "0"), TypeError, "pad_value must be an array or a number"),
        ("sequence_pool", (X, "sum", True), TypeError, "pad_value must be a number.*is_test"),
        ("sequence_pool", (COMPLEX, "max"), TypeError, "x must be real"),
        ("sequence_softmax", (WIDE,), ValueError, "x must hold one value"),
        ("sequence_softmax", (COMPLEX,), TypeError, "x must be real"),
        ("sequence_reverse", ([1, 2],), TypeError, "x must be a LoDTensor"),
        ("sequence_conv", (X.data, BATCH), TypeError, "x must be a LoDTensor"),
        ("sequence_conv", (COMPLEX, BATCH), ValueError, r"x must have shape.*got shape \(1,\)"),
        ("sequence_conv", (X, 3), ValueError, r"filter must have shape.*got shape \(\)"),
        ("sequence_conv", (X, BATCH[:0]), ValueError, r"filter must .*got shape \(0, 3\)"),
        ("sequence_conv", (WIDE, BATCH), ValueError, r"filter must .*\* 3, .*shape \(2, 3\)"),
        ("sequence_conv", (X, BATCH, 3), ValueError, r"bias must have shape \(3,\).*shape \(\)"),
        ("sequence_conv", (X, BATCH, None, 0.5), TypeError, "padding_start must be a static.*0.5"),
        ("sequence_pad", (X, 0, 2), ValueError, "maxlen must be at least 3, got 2"),
        ("sequence_pad", (X, 0, 3.0), TypeError, "maxlen must be an integer, got 3.0"),
        ("sequence_pad", (X, 0, 2**40), ValueError, "maxlen must fit in int32"),
        ("sequence_pad", (X, 1j), TypeError, "pad_value must be real"),
        ("sequence_pad", (INTEGERS, 0.5), ValueError, "pad_value must fit.*uint8, got 0.5"),
        ("sequence_pad", (INTEGERS, -1), ValueError, "pad_value must fit.*uint8, got -1"),
        ("sequence_pad", (COMPLEX, 0), ValueError, "x must have rank 2"),
        ("sequence_unpad", (BATCH[0], [1]), ValueError, "padded must have shape"),
        ("sequence_unpad", (BATCH, [1]), ValueError, r"lengths must have shape \(2,\)"),
        ("sequence_unpad", (BATCH, [1.0, 2.0]), TypeError, "lengths must be integers"),
        ("sequence_unpad", (BATCH, [1, [2]]), TypeError, "lengths must be an array"),
        ("sequence_unpad", (BATCH, [1, 4]), ValueError, "lengths must be from 0.*got 4"),
        ("sequence_unpad", (BATCH, [-1, 3]), ValueError, "lengths must be from 0.*got -1"),
        ("sequence_expand", (BATCH, X), ValueError, "x has 2 rows, but y has 3 lengths"),
        ("sequence_expand", (X, BATCH), TypeError, "y must be a LoDTensor"),
        ("sequence_expand", (1.0, X), ValueError, "x must have an axis of rows"),
        ("sequence_expand", (X, X, 1), ValueError, "ref_level must.*from -1 to 0, got 1"),
        ("sequence_expand", (LoDTensor([1], [[0, 1]] * 2), X), ValueError, "x must have one level"),
        ("sequence_mask", ([1], -2), ValueError, "maxlen must be at least 0, got -2"),
        ("sequence_mask", ([np.nan],), ValueError, "x must be finite"),
        ("sequence_mask", ([1j],), TypeError, "x must be real"),
        ("sequence_mask", ([1], 2, "text"), TypeError, "dtype must be numeric or bool"),
        ("lod_reset", (X,), ValueError, "y or target_lod must give"),
        ("lod_reset", (X, None, [0, 1, 4]), ValueError, "target_lod.*end at the 5 rows, got 4"),
        ("lod_reset", (X, [0.0, 5.0]), ValueError, "y gives no valid LoD.*integers"),
    ],
)
def test_bad_input_is_refused_by_name(name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(jaxops, name)(*arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("sequence_pad", (X, 0.0), "maxlen"),
        ("sequence_pad", (X, 0.0, 3), "maxlen"),
        ("sequence_unpad", (BATCH, np.int32([1, 2])), "rows"),
        ("sequence_expand", (X, X), "rows"),
        ("sequence_mask", (np.int32([1, 2]),), "maxlen"),
    ],
)
def test_a_size_that_depends_on_traced_values_must_be_static(name, arguments, size):
    with pytest.raises(TypeError, match=f"^{name}: .*pass {size} as a Python int.*static argument"):
        jax.jit(getattr(jaxops, name))(*arguments)


def test_a_traced_lod_of_other_rows_is_refused():
    with pytest.raises(ValueError, match=r"lod_reset: x must have the 5 rows of y.*\(2, 3\)"):
        jax.jit(jaxops.lod_reset)(BATCH, X)


def test_too_few_rows_are_refused():
    with pytest.raises(ValueError, match="sequence_unpad: rows must be at least 3, got 2"):
        jaxops.sequence_unpad(BATCH, [1, 2], rows=2)
    with pytest.raises(ValueError, match="sequence_expand: rows must be at least 13, got 12"):
        jaxops.sequence_expand(X, X, rows=12)


CALLS = {
    "sum": lambda x: jaxops.sequence_pool(x, "sum"),
    "max": lambda x: jaxops.sequence_pool(x, "max"),
    "last": lambda x: jaxops.sequence_pool(x, "last"),
    "softmax": lambda x: jaxops.sequence_softmax(x).data,
    "reverse": lambda x: jaxops.sequence_reverse(x).data,
    "conv": lambda x: jaxops.sequence_conv(x, np.ones((3, 2)), np.ones(2)).data,
    "pad": lambda x: jaxops.sequence_pad(x, 0.0, 9)[0],
    "expand": lambda x: jaxops.sequence_expand(x, X, rows=40).data,
    "expand by": lambda y: jaxops.sequence_expand(y.data[:3], y),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_offsets_that_do_not_fit_give_nan_when_traced_and_raise_when_concrete(call):
    @quick_jit
    def value_and_gradient(data, offsets):
        return jax.value_and_grad(lambda data: call(LoDTensor(data, [offsets])).sum())(data)

    value, gradient = value_and_gradient(X.data, np.int32([0, 1, 3, 5]))
    assert np.isfinite(value) and np.isfinite(gradient).all()
    too_short, all_empty = [0, 1, 3, 4], [[1, 1, 1, 1], [0, 0, 0, 0], [0, -2, -2, -2]]
    for offsets in ([0, 2, 3, 7], [0, 4, 3, 5], [1, 2, 3, 5], too_short, *all_empty):
        value, gradient = value_and_gradient(X.data, np.int32(offsets))
        assert np.isnan(value) and np.isnan(gradient).any(), offsets
    spare = quick_jit(lambda offsets: call(LoDTensor(X.data, [offsets], spare_rows=True)))
    assert np.isfinite(spare(np.int32(too_short))).all()
    with pytest.raises(ValueError, match=r"^sequence_\w+: [xy]\.lod\[0\] must end at the 5 rows"):
        call(jax.tree.map(lambda leaf: 2 * leaf, X))
    with pytest.raises(
        ValueError, match=r"^sequence_\w+: [xy]\.lod must .* 1-D sequence of integers"
    ):
        call(jax.tree.map(lambda leaf: leaf.astype(np.float16), X))


@pytest.mark.parametrize(("dtype", "mark"), [(np.int32, -(2**31)), (np.uint8, 255)])
def test_integers_that_do_not_fit_are_marked_when_traced(dtype, mark):
    @quick_jit
    def results(offsets):
        x = LoDTensor(np.ones((5, 1), dtype), [offsets])
        pooled = [jaxops.sequence_pool(x, kind) for kind in ("max", "last")]
        return jaxops.sequence_pad(x, 0, 3)[0], jaxops.sequence_reverse(x).data, *pooled

    assert all(y.max() == 1 and y.min() >= 0 for y in results(np.int32([0, 2, 5])))
    assert all((y == mark).all() for y in results(np.int32([0, 2, 7])))
    assert (results(np.int32([0, 1, 5]))[0][1] == mark).all()  # Longer than maxlen.


MOST = 2**31 - 1
# In 32 bits each adds up to 5, or is cut to lengths that do.
WRAPPING = [
    np.int32([MOST, MOST, 7]),
    np.int32([-(2**31), -(2**31), 5]),
    np.uint32([2**31, 2**31, 5]),
    np.int64([2**32 + 1, 1, 3]),
    np.int64([1 - 2**32, 1, 3]),
    np.uint64([2**63 + 1, 1, 3]),
]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_traced_lengths_whose_sum_wraps_give_nan(call):
    value, gradient = quick_jit(
        jax.value_and_grad(lambda data, n: call(LoDTensor.from_lengths(data, [n])).sum())
    )(X.data, WRAPPING[0])
    assert np.isnan(value) and np.isnan(gradient).any()


@pytest.mark.parametrize("lengths", WRAPPING, ids=str)
def test_no_way_in_cuts_traced_lengths_or_offsets(lengths, x64):
    @quick_jit
    def sums(lengths, offsets):
        tensors = [
            LoDTensor.from_lengths(X.data, [lengths]),
            LoDTensor(X.data, [offsets]),
            jax.tree.unflatten(jax.tree.structure(X), [X.data, offsets]),
            jaxops.lod_reset(X, offsets),
            jaxops.sequence_unpad(np.ones((3, 5)), lengths, rows=5),
        ]
        return [jaxops.sequence_pool(x, "sum") for x in tensors]

    def of(lengths):
        return sums(lengths, np.cumulative_sum(lengths, dtype=lengths.dtype, include_initial=True))

    assert np.isnan(of(lengths)).all()
    assert np.isfinite(of(np.array([1, 1, 3], lengths.dtype))).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_narrow_traced_lengths_may_add_up_past_their_dtype(dtype):
    @quick_jit
    def sums(lengths):
        tensors = [
            LoDTensor.from_lengths(np.ones((300, 1)), [lengths]),
            jaxops.sequence_unpad(np.ones((3, 200)), lengths, rows=300),
        ]
        masked = jaxops.sequence_mask(lengths, 300).sum(1, keepdims=True)
        return masked, *(jaxops.sequence_pool(x, "sum") for x in tensors)

    np.testing.assert_array_equal(sums(dtype([100, 80, 120])), [[[100], [80], [120]]] * 3)


def test_a_mask_takes_traced_lengths_past_int32(x64):
    mask = quick_jit(lambda lengths: jaxops.sequence_mask(lengths, 2))
    for lengths in (np.int64([2**32, 1 - 2**32]), np.uint32([2**31, 0]), np.float32([1e30, -1e30])):
        assert mask(lengths).tolist() == [[1, 1], [0, 0]]


def test_an_expansion_whose_total_wraps_gives_nan():
    x, y = (LoDTensor(np.ones(2**16, np.float32), [[0, 2**16]]),) * 2  # 2³² rows wrap to none.

    def total(data, x, y):
        return jaxops.sequence_expand(x.with_data(data), y, rows=8).data.sum()

    value, gradient = quick_jit(jax.value_and_grad(total))(x.data, x, y)
    assert np.isnan(value) and np.isnan(gradient).all()


def test_spare_rows_of_an_expansion_do_not_excuse_offsets_past_y():
    expand = quick_jit(
        lambda offsets: jaxops.sequence_expand(BATCH, LoDTensor(X.data, [offsets]), rows=9)
    )
    assert np.isfinite(expand(np.int32([0, 2, 5]))).all()
    for offsets in ([0, 2, 7], [0, 2, 4]):
        assert np.isnan(expand(np.int32(offsets))).all()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_valid_offsets_make_no_nan_on_the_way(call):
    with jax.debug_nans(True), jax.disable_jit():
        gradient = jax.grad(lambda data: call(X.with_data(data)).sum())(X.data)
    assert np.isfinite(gradient).all()
