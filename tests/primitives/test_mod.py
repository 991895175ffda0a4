import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops import LoDTensor, elementwise_mod, floor_divide, mod
from jaxops.primitives.mod import _quotient, _remainder

FLOATS = [np.float16, jnp.bfloat16, np.float32, np.float64]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

both = jax.jit(lambda x, y: (mod(x, y), floor_divide(x, y)))


def numpy_both(x, y):
    # NumPy computes float16 in float32; bfloat16 is held to the same.
    wide = np.float32 if x.dtype == jnp.bfloat16 else x.dtype
    with np.errstate(all="ignore"):
        return [
            f(x.astype(wide), y.astype(wide)).astype(x.dtype) for f in (np.mod, np.floor_divide)
        ]


def subnormal(x):
    if x.dtype == np.float16:  # These are normal in float32, so they must come out right.
        return np.zeros(x.shape, bool)
    return (x != 0) & (np.abs(x) < jnp.finfo(x.dtype).tiny)


def assert_bit_equal(results, x, y):
    x, y = np.broadcast_arrays(x, y)
    for got, expected in zip(map(np.asarray, results), numpy_both(x, y), strict=True):
        assert got.dtype == expected.dtype
        with np.errstate(all="ignore"):
            kept = ~(subnormal(x) | subnormal(y) | subnormal(expected))
            same = got.view(f"u{x.itemsize}") == expected.view(f"u{x.itemsize}")
            wrong = kept & ~same & ~(np.isnan(got) & np.isnan(expected))
        assert not wrong.any(), (x[wrong][:3], y[wrong][:3], got[wrong][:3], expected[wrong][:3])


def float_pairs(dtype, count=200_000):
    """Any bit patterns, ordinary sizes, near multiples, the smallest normals and special values."""
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(2 * count * np.dtype(dtype).itemsize), dtype).reshape(2, -1)
    special = [0, 1, 2, 3, 0.1, 1 + float(info.eps), 2 - float(info.eps), info.tiny, info.max]
    special = np.array([*special, np.inf, np.nan], float)
    with np.errstate(all="ignore"):
        spread = rng.normal(size=(2, count)) * 2.0 ** rng.integers(
            0, min(60, info.maxexp), (2, count)
        )
        divisors = rng.normal(size=count).astype(dtype).astype(float)
        multiples = [divisors * np.round(2.0 ** rng.uniform(0, info.nmant + 3, count)), divisors]
        grid = np.reshape(np.meshgrid(*[np.r_[special, -special]] * 2), (2, -1))
        parts = [spread, np.array(multiples), spread * float(info.tiny), grid]
        return np.concatenate([patterns, *(part.astype(dtype) for part in parts)], axis=1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_bit_equal_to_numpy(dtype):
    x, y = float_pairs(dtype)
    with jax.enable_x64(dtype == np.float64):
        assert_bit_equal(both(x, y), x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalar_divisors_are_not_turned_into_reciprocals(dtype):
    x, divisors = float_pairs(dtype, 20_000)[0], (0.1, -3.0, 1.7 * float(np.finfo(dtype).tiny))
    with jax.enable_x64(dtype == np.float64):
        as_constants = jax.jit(lambda x: [both(x, y) for y in divisors])(x)
        for y, results in zip(divisors, as_constants, strict=True):
            assert_bit_equal(results, x, dtype(y))
            assert_bit_equal(both(x, y), x, dtype(y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_formulas_for_other_devices_are_bit_equal_too(dtype):
    x, y = float_pairs(dtype, 20_000)
    with np.errstate(all="ignore"):
        usable = ~subnormal(np.fmod(x, y))  # The CPU, which runs them here, flushes that step.
    x, y = x[usable], y[usable]
    with jax.enable_x64(dtype == np.float64):
        results = jax.jit(lambda x, y: (_remainder(x, y, False), _quotient(x, y, False)))(x, y)
    assert_bit_equal(results, x, y)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_equal_numpy(dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    x, y = rng.integers(info.min, info.max, (2, 50_000), dtype, endpoint=True)
    y >>= rng.integers(0, info.bits, y.size).astype(dtype)
    edges = [n for n in (info.min, info.min + 1, -7, -1, 0, 1, 3, 49, info.max) if n >= info.min]
    grid = np.meshgrid(*[np.array(edges, dtype)] * 2)
    x, y = np.r_[x, grid[0].ravel()], np.r_[y, grid[1].ravel()]
    with jax.enable_x64(dtype.itemsize == 8):
        got = jax.jit(lambda x, y: (*both(x, y), *both(x, 49)))(x, y)
    for result, expected in zip(got, numpy_both(x, y) + numpy_both(x, dtype.type(49)), strict=True):
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


normal_floats = st.floats(allow_nan=False, allow_infinity=False, allow_subnormal=False, width=32)


@given(normal_floats, normal_floats.filter(bool))
def test_remainder_is_the_rounded_exact_one(x, y):
    expected = np.float32(Fraction(x) % Fraction(y))
    assert mod(np.float32(x), np.float32(y)) == (0 if subnormal(expected) else expected)


def test_hard_cases():
    assert elementwise_mod(np.float32(1e9), np.float32(math.pi)) == 1.0241949558258057
    mixed = elementwise_mod(np.int32(7), 2.5)
    assert (mixed, mixed.dtype) == (2, np.float32)
    zeros = elementwise_mod(np.float32([-4, 4]), np.float32([2, -2]))
    assert (zeros.tolist(), np.signbit(zeros).tolist()) == ([0, 0], [False, True])
    assert elementwise_mod(np.int32(-(2**31)), np.int32(-1)) == 0
    assert elementwise_mod(jnp.ones((0, 2)), jnp.ones((1, 2))).shape == (0, 2)


def test_hard_cases_in_64_bits(x64):
    assert elementwise_mod(np.int64(-(2**63)), np.int64(-1)) == 0
    assert jax.grad(elementwise_mod, 1)(1.0, 0.1) == -9


def test_aliases():
    assert jaxops.remainder(-7, 3) == jaxops.floor_mod(-7, 3) == 2


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis", "x_placed", "y_placed"),
    [
        ((2, 3, 4, 5), (3, 4), 1, None, (3, 4, 1)),
        ((2, 3, 4, 5), (3, 1), 1, None, (3, 1, 1)),
        ((2, 3, 4, 5), (3, 4, 1), 1, None, None),
        ((2, 3, 4, 5), (2,), 0, None, (2, 1, 1, 1)),
        ((2, 3, 4, 5), (), 2, None, None),
        ((2, 3, 4, 5), (4, 5), 2, None, None),
        ((2, 3, 4, 5), (4, 5), -1, None, None),
        ((3, 4), (2, 3, 4, 5), 1, (3, 4, 1), None),
        ((2, 1, 4), (3,), 1, None, (3, 1)),
        ((2, 3), (2, 1), 0, None, None),
        ((2, 3), (2, 3), 1, None, None),
    ],
)
def test_legacy_axis(x_shape, y_shape, axis, x_placed, y_placed):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-99, 99, x_shape), rng.integers(2, 9, y_shape)
    expected = np.mod(x.reshape(x_placed or x_shape), y.reshape(y_placed or y_shape))
    np.testing.assert_array_equal(elementwise_mod(x, y, axis), expected)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        ((2, 3, 4, 5), (3, 4), -1),
        ((2, 3, 4, 5), (4,), -2),
        ((2, 3), (3,), 2),
        ((2, 3), (3, 1), 1),
        ((2, 3, 4), (4, 5), 2),
        ((2, 3, 4), (4, 1), 2),
        ((2, 3, 4), (4,), 1),
    ],
)
def test_legacy_axis_errors(x_shape, y_shape, axis):
    with pytest.raises(ValueError, match=r"^elementwise_mod: .*shape"):
        elementwise_mod(np.ones(x_shape), np.ones(y_shape), axis)


@pytest.mark.parametrize("op", [mod, elementwise_mod, floor_divide])
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (1j, 2.0, TypeError, "x must be real"),
        (np.arange(3), 0, ValueError, "y must not be 0"),
        (7, 0, ValueError, "y must not be 0"),
        (np.array([2**40]), 3, ValueError, f"x holds {2**40}"),
        (np.arange(3), 2**31, ValueError, f"y holds {2**31}"),
        (np.array([2**40]), 3.0, ValueError, f"x holds {2**40}"),
        (np.uint32([2**31]), np.int32([3]), ValueError, f"x holds {2**31}"),
        (np.int8([5]), 300, ValueError, "y holds 300"),
        (np.uint8([5]), -3, ValueError, "y holds -3"),
        ([1, 2], 3, TypeError, "x must be an array"),
    ],
)
def test_refusals(op, x, y, error, message):
    with pytest.raises(error, match=f"^{op.__name__}: {message}"):
        op(x, y)


def test_large_literals_that_fit_are_accepted():
    assert mod(np.uint32(4_000_000_000), 3_000_000_000) == 1_000_000_000
    assert mod(np.float32(2**41 + 2**20), 2**40) == 2**20
    assert np.isnan(mod(1.0, 0))


def test_only_the_lod_of_x_is_kept():
    x, y = LoDTensor(np.arange(3), [[0, 1, 3]]), LoDTensor(np.full(3, 2), [[0, 3]])
    assert mod(x, y).lod[0].tolist() == [0, 1, 3]
    assert mod(x.data, y).tolist() == [0, 1, 0]


def test_a_mismatch_at_an_axis_is_reported_with_the_callers_shapes():
    with pytest.raises(ValueError, match=r"x \(shape \(2, 3\)\) and y \(shape \(3,\)\) at axis 0"):
        elementwise_mod(np.ones((2, 3)), np.ones(3), axis=0)
