import functools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import given
from hypothesis import strategies as st

from jaxops import tanh
from jaxops.testing import check_accuracy
from tests.calculus import derivatives, nested_grad


@functools.cache
def polynomial_in_tanh(order):
    """Exact coefficients from t′ = 1 - t², highest power first: not the library's form."""
    if order == 0:
        return np.array([1, 0], object)
    return np.convolve(np.polyder(polynomial_in_tanh(order - 1)), np.array([-1, 0, 1], object))


def exact(points, orders):
    """One row per order. 400 digits survive the cancellation at x = 300."""
    with mpmath.workdps(400):
        t = np.array([mpmath.tanh(x) for x in points.tolist()])
        rows = [np.polyval(polynomial_in_tanh(order), t) for order in orders]
        return np.array(rows, float)


def scan_points(dtype, largest):
    rng = np.random.default_rng(0)
    sizes = [np.geomspace(1e-30, largest, 300), rng.uniform(0, 3, 500), rng.uniform(0, 40, 400)]
    sizes = np.concatenate(sizes)
    return (sizes * rng.choice([-1, 1], sizes.size)).astype(dtype)


class Accuracy(parameterized.TestCase):
    @parameterized.parameters((np.float32, 40), (np.float64, 300))
    def test_orders_0_to_8_against_mpmath(self, dtype, largest):
        x = scan_points(dtype, largest)
        check_accuracy(tanh, mpmath.tanh, x, dtype=dtype, order=8, bound=256)

    @parameterized.parameters((np.float32, 40), (np.float64, 300))
    def test_orders_0_to_2_are_within_8_ulp_and_all_have_their_limits(self, dtype, largest):
        x = scan_points(dtype, largest)
        with jax.enable_x64(dtype == np.float64):
            got = np.array(derivatives(tanh, np.r_[x, dtype([np.inf, -np.inf])], range(9)))
        true = exact(x, range(3))
        ulp = np.spacing(np.abs(true).astype(dtype)).astype(float)
        np.testing.assert_array_less(np.abs(got[:3, :-2] - true), 8 * ulp)
        np.testing.assert_array_equal(got[:, -2:], [[1, -1]] + [[0, 0]] * 8)

    @parameterized.parameters(np.complex64, np.complex128)
    def test_complex_against_mpmath(self, dtype):
        rng = np.random.default_rng(1)
        real = np.r_[rng.normal(size=60), 30, -30, 1e-20, 0, 1e-3]
        z = (real + 1j * np.r_[rng.normal(size=60) * 3, 1, 2, 1e-20, 1, np.pi / 2]).astype(dtype)
        check_accuracy(tanh, mpmath.tanh, z, dtype=dtype, order=4, bound=16)

    @parameterized.parameters(jnp.float16, jnp.bfloat16)
    def test_half_precision_is_within_an_ulp(self, dtype):
        x = np.linspace(-4, 4, 65).astype(dtype)
        got = np.array(derivatives(tanh, x, range(3)))
        self.assertEqual(got.dtype, dtype)
        true = exact(x.astype(float), range(3))
        np.testing.assert_allclose(got.astype(float), true, rtol=float(jnp.finfo(dtype).eps))


def test_taylor_mode_has_the_same_accuracy_in_float32():
    x = scan_points(np.float32, 40)[::8]
    check_accuracy(tanh, mpmath.tanh, x, order=4, bound=8, mode="taylor")


@pytest.mark.slow
def test_taylor_mode_to_order_20():
    x = [-3.0, 1e-3, 0.1, 0.7, 25.0]
    check_accuracy(tanh, mpmath.tanh, x, dtype="float64", order=20, bound=256, mode="taylor")


def test_derivative_survives_where_the_output_saturates():
    assert jax.grad(tanh)(np.float32(-9)) == pytest.approx(6.0919917e-8, rel=2e-7, abs=0)


def test_second_derivative_does_not_cancel_near_zero(x64):
    assert nested_grad(tanh, 2)(1e-300) == pytest.approx(-2e-300, rel=1e-15, abs=0)


def test_derivative_underflows_to_zero_not_nan():
    assert jax.grad(tanh)(np.float32(200)) == 0


def test_high_order_is_right_where_the_first_has_underflowed():
    got = derivatives(tanh, np.float32([45]), [6])[0]
    np.testing.assert_allclose(got, -(2.0**7) * math.exp(-90), rtol=1e-6)


def test_special_values():
    got = np.array(derivatives(tanh, np.float32([-0.0, np.nan]), range(4)))
    assert np.signbit(got[0, 0])
    assert np.isnan(got[:, 1]).all()
    np.testing.assert_array_equal(got[:, 0], [0, 1, 0, -2])


def test_integers_become_floats():
    np.testing.assert_allclose(tanh(np.arange(3)), np.tanh([0, 1, 2]), rtol=1e-6)


def test_each_derivative_is_one_primitive():
    names = [e.primitive.name for e in jax.make_jaxpr(jax.grad(tanh))(1.0).eqns]
    assert names == ["jaxops_tanh", "tanh_derivative", "mul"]


low_orders = jax.jit(lambda x: [nested_grad(tanh, n)(x) for n in range(3)])


@given(st.floats(allow_nan=False, width=32))
def test_parity_and_range(x):
    value, slope, curvature = low_orders(np.float32(x))
    assert low_orders(np.float32(-x)) == [-value, slope, -curvature]
    assert abs(value) <= 1
    assert 0 <= slope <= 1


def test_an_infinite_real_part_gives_the_limit_at_any_angle():
    z = np.complex64([complex(np.inf, np.inf), complex(-np.inf, np.nan), complex(np.inf, 2)])
    value, slope = jax.jit(lambda z: jax.jvp(tanh, (z,), (jnp.ones_like(z),)))(z)
    assert value.tolist() == [1, -1, 1]
    assert slope.tolist() == [0, 0, 0]
