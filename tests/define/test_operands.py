"""What a call accepts and refuses."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, define
from tests.define.operators import growth, hypot, product_and_factor, segment_sum

X = np.ones(3, np.float32)
TENSOR = LoDTensor(np.float32([3, 6, 9]), [[0, 1, 3]])


def product(x, y):
    return product_and_factor(x, y)[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hypot(X), TypeError, "hypot: the operand y is missing"),
        (lambda: hypot(X, X, x=X), TypeError, "hypot: the operand x was given twice"),
        (
            lambda: growth(X, 2.0),
            TypeError,
            r"growth: the operands are \(x\), but 2 .* rate by key",
        ),
        (lambda: hypot(X, [1, 2, 3]), TypeError, "hypot: y must be an array .* jnp.asarray"),
        (lambda: hypot(None, X), TypeError, "hypot: x must be an array .* None"),
        (lambda: hypot(np.array(["a"]), X), TypeError, "hypot: x must be an array"),
        (lambda: hypot(X.astype(">f4"), X), TypeError, "hypot: x must be .* dtype >f4; convert"),
        (lambda: hypot(X, jax.random.key(0)), TypeError, "hypot: y must be numeric"),
        (lambda: hypot(X, 1j), TypeError, "hypot: y must be real, got dtype complex64"),
        (lambda: hypot(X, X[:2]), ValueError, r"hypot: cannot combine x \(shape \(3,\).*\(2,\)"),
        (lambda: hypot(X, 10**400), ValueError, "hypot: y holds an integer of 1329 bits"),
        (lambda: growth(X, speed=1), TypeError, "growth: there is no parameter speed"),
        (lambda: growth(X, rate=X), TypeError, "growth: rate must be a static value"),
        (lambda: jax.jit(lambda r: growth(X, rate=r))(1.0), TypeError, "growth: rate must be a s"),
        (lambda: segment_sum(X, [0, 3]), TypeError, "segment_sum: offsets must be an array"),
        (lambda: hypot(TENSOR, np.ones((2, 3))), ValueError, "hypot: broadcasting x .* its LoD"),
    ],
)
def test_bad_operand(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.array([1, 2**40]), 1, "x holds 1099511627776, which does not fit int32; turn on"),
        (1, -(2**31) - 1, "y holds -2147483649, which does not fit int32"),
        (np.uint64(2**32), np.uint32(1), "x holds 4294967296, which does not fit uint32"),
        (np.uint32(2**31), np.int32(1), "x holds 2147483648, which does not fit int32"),
        (np.int8(1), 128, "y holds 128, which does not fit int8$"),
        (np.uint8(1), -1, "y holds -1, which does not fit uint8"),
        (np.ones((), jnp.int4), 8, "y holds 8, which does not fit int4"),
        (np.int64(2**40), 1.0, "x holds 1099511627776"),
    ],
)
def test_an_integer_that_would_be_cut_is_refused(x, y, message):
    with pytest.raises(ValueError, match=f"^product_and_factor: {message}"):
        product(x, y)


@pytest.mark.filterwarnings("error")
def test_an_integer_that_fits_is_kept():
    assert product(np.array([-(2**31)]), 1) == -(2**31)
    assert int(product(np.uint32(1), 2**32 - 1)) == 2**32 - 1
    assert product(np.float64(1), 2**40) == 2.0**40
    with jax.enable_x64(True):
        assert product(np.int64(2**40), 3) == 3 * 2**40


def test_a_structured_operand_is_not_cut_either():
    with pytest.raises(ValueError, match=r"^segment_sum: offsets holds 4294967299"):
        segment_sum(X, np.array([0, 2**32 + 3]))


def test_integers_and_bools_become_floats_unless_the_operator_keeps_them():
    assert jax.eval_shape(hypot, np.int16(3), True).dtype == np.float32
    assert jax.eval_shape(product, np.int16(3), True).dtype == np.int16
    assert jax.eval_shape(product, True, True).dtype == np.int32


def test_subclasses_of_numbers_are_numbers():
    passed_on, _ = jax.vjp(lambda x: x, 3.0)  # JAX's own subclass of float.
    assert hypot(passed_on, enum.IntEnum("Side", {"LONG": 4}).LONG) == 5


def test_strict_promotion_is_obeyed():
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match=r"^hypot: cannot"):
        hypot(X, X.astype(np.float16))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match=r"^hypot: cannot"):
        hypot(X, X[None])


def test_every_result_keeps_the_lod_of_the_first_operand():
    other = LoDTensor(2 * X, [[0, 3]])
    for call in (product_and_factor, jax.jit(product_and_factor)):
        results = call(TENSOR, other)
        assert [y.data.tolist() for y in results] == [[6, 12, 18], [2, 2, 2]]
        assert [y.lod[0].tolist() for y in results] == [[0, 1, 3]] * 2
    assert isinstance(product(X, TENSOR), jax.Array)


@pytest.mark.parametrize(
    ("setting", "operand", "found"),
    [(jax.debug_nans, 0.0, "nan"), (jax.debug_infs, 1.0, "inf")],
)
def test_debug_settings_name_the_operator(setting, operand, found):
    with setting(True), pytest.raises(FloatingPointError, match=rf"\({found}\) .* in growth"):
        growth(operand, rate=np.inf)


def test_operands_may_come_by_keyword_or_by_default():
    difference = define.elementwise("difference", lambda x, y=1.0: x - y, jvp=None)
    assert [difference(5.0), difference(5.0, y=2.0), difference(y=5.0, x=2.0)] == [4, 3, -3]
