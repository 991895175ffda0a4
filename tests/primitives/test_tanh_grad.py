import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import tanh, tanh_double_grad, tanh_grad, tanh_triple_grad
from tests.calculus import derivatives

pytestmark = pytest.mark.usefixtures("x64")

OUT, G, GG, P, Q = np.random.default_rng(0).uniform(-0.95, 0.95, (5, 16))


def first(out, g):
    return jnp.sum(g * (out - out**3 / 3))  # Its derivative in out is g·(1 - out²).


def second(out, g, gg):
    return jnp.vdot(gg, jax.grad(first)(out, g))


def third(out, g, gg, p, q):
    by_out, by_g = jax.grad(second, (0, 1))(out, g, gg)
    return jnp.vdot(p, by_out) + jnp.vdot(q, by_g)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-15)


def test_first_and_second_kernels_equal_nested_grad():
    assert_close(tanh_grad(OUT, G), jax.jit(jax.grad(first))(OUT, G))
    assert_close(tanh_double_grad(OUT, G, GG), jax.jit(jax.grad(second, (0, 1)))(OUT, G, GG))


@pytest.mark.parametrize(("p", "q"), [(P, Q), (None, Q), (P, None), (None, None)])
def test_third_kernel_equals_nested_grad(p, q):
    filled = [np.zeros(16) if x is None else x for x in (p, q)]
    expected = jax.jit(jax.grad(third, (0, 1, 2)))(OUT, G, GG, *filled)
    assert_close(tanh_triple_grad(OUT, G, GG, p, q), expected)


@pytest.mark.parametrize("function", [tanh, jnp.tanh])
def test_kernels_chain_into_the_derivatives_in_x(function):
    x = np.linspace(-2, 2, 16)
    out = np.tanh(x)
    d1 = tanh_grad(out, 1.0)
    by_out, _ = tanh_double_grad(out, 1.0, 1.0)
    d2 = tanh_grad(out, by_out)
    # d2 depends on out directly and through by_out.
    direct, by_by_out = tanh_double_grad(out, by_out, 1.0)
    indirect, _, _ = tanh_triple_grad(out, 1.0, 1.0, by_by_out, None)
    d3 = tanh_grad(out, direct + indirect)
    assert_close([d1, d2, d3], derivatives(function, x, (1, 2, 3)))


def test_paddles_worked_example():
    assert tanh_triple_grad(0.5, 2.0, 3.0, None, 7.0) == (-21, 0, 5.25)


def test_complex_slope_is_conjugated_and_differentiable():
    out, g = OUT + 1j * P, G + 1j * Q

    def reference(out, g):
        return g * jnp.conj(1 - out * out)

    got, expected = (jax.vjp(f, out, g) for f in (tanh_grad, reference))
    assert_close(got[0], expected[0])
    assert_close(got[1](out), expected[1](out))


def test_slope_keeps_its_digits_near_one():
    assert tanh_grad(1 - 2.0**-30, 1.0) == 2.0**-29 - 2.0**-60
