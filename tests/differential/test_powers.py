"""Whole powers, and even powers of norms, at 0 and beside it."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from jaxops import biharmonic, derivatives, laplacian, norm, partials
from tests.compiling import quick_jit
from tests.differential.nested import assert_agrees

COEFFICIENTS = np.float32([1, 2, 3, 4])
# Each gives 1, x, x² and x³. The exponents k are traced.
MONOMIALS = {
    "integers": lambda x, k: x ** np.arange(4),
    "floats": lambda x, k: jnp.power(x, np.arange(4.0)),
    "traced integers": lambda x, k: lax.pow(jnp.full(4, x), k),
    "traced floats": lambda x, k: jnp.float_power(x, k),
    "scalars": lambda x, k: jnp.stack([x**0.0, x**1.0, jnp.square(x), x ** np.float32(3)]),
    "in a loop": lambda x, k: lax.map(lambda n: x**n, k),
    "vander": lambda x, k: jnp.vander(x[None], 4, increasing=True)[0],
    "complex": lambda x, k: ((x + 0j) ** k).real,
    "varying exponents": lambda x, k: x ** (k + 0 * x),
}


@pytest.mark.parametrize("monomials", MONOMIALS.values(), ids=MONOMIALS)
def test_a_polynomial_at_zero(monomials):
    function = derivatives(lambda x, k: jnp.sum(COEFFICIENTS * monomials(x, k)), 4)
    assert quick_jit(function)(0.0, np.arange(4)) == (1, 2, 6, 24, 0)


def test_training_through_a_polynomial_at_zero():
    def loss(shift):
        f = derivatives(lambda x: jnp.sum(COEFFICIENTS * (x - shift) ** np.arange(4.0)), 2)
        return sum(f(0.0))

    assert quick_jit(jax.grad(loss))(0.0) == -(2 + 6 + 24)
    assert quick_jit(jax.hessian(loss))(0.0) == 6 + 24


def test_a_learned_exponent(x64):
    gradient = jax.grad(lambda y, x: derivatives(lambda x: x**y, 3)(x)[3])
    expected = [0, *(float(mpmath.diff(mpmath.power, (0.7, y), (3, 1))) for y in (2, 3.5))]
    got = quick_jit(jax.vmap(gradient))(np.array([4, 2, 3.5]), np.array([0, 0.7, 0.7]))
    np.testing.assert_allclose(got, expected, rtol=1e-12)


def test_other_powers_stay_infinite_at_zero():
    assert quick_jit(derivatives(lambda x: x**0.5, 1))(0.0) == (0, np.inf)
    assert np.isnan(quick_jit(derivatives(lambda x: jnp.sqrt(x) ** 2, 1))(-1.0)).all()


# Each is ‖x‖². The exponent two is traced.
SQUARES = {
    "integer": lambda x, two: norm(x) ** 2,
    "float": lambda x, two: norm(x) ** 2.0,
    "traced": lambda x, two: norm(x) ** two,
    "array": lambda x, two: (norm(x) ** np.arange(3))[2],
    "square": lambda x, two: jnp.square(norm(x, keepdim=True))[0],
    "product": lambda x, two: norm(x + 0) * norm(x + 0),
    "scaled": lambda x, two: 0.5 * (r := norm(x)) * r + (-r / two) ** 2 * 2,
    "two roots": lambda x, two: (s := jnp.sqrt(1 + x[0] ** 2)) * (r := norm(x)) * r / s,
    "columns": lambda x, two: jnp.sum(norm(jnp.stack([x, 2 * x], 1), axis=0)[::-1] ** 2) / 5,
    "mapped": lambda x, two: jnp.sum(jax.vmap(norm)(jnp.stack([x, 2 * x])) ** 2) / 5,
    "joined": lambda x, two: jnp.sum(jnp.stack([norm(x[:1]), x[1], 0.0]) ** 2),
    "masked": lambda x, two: jnp.where(two > 0, norm(x), 1) ** 2,
    "nested": lambda x, two: norm(norm(x[:, None], axis=1)) ** 2,
    "frobenius": lambda x, two: norm(jnp.diag(x), "fro", (0, 1)) ** 2,
    "complex": lambda x, two: norm(lax.complex(*x)[None]) ** 2,
    "modulus": lambda x, two: jnp.abs(lax.complex(*x)) ** 2,
    "calls": lambda x, two: jax.jit(jnp.square)(jax.checkpoint(norm)(x)),
    "branch": lambda x, two: lax.cond(two > 0, lambda: norm(x) ** 2, lambda: x[0]),
    "jax.numpy's": lambda x, two: jnp.linalg.norm(x) ** 2,
    "hypot": lambda x, two: jnp.hypot(*x) ** 2,
    "inner product": lambda x, two: (r := norm(x[:, None], axis=1)) @ r,
    "by hand": lambda x, two: ((x @ x) ** 0.5) ** 2,
}


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_the_square_of_a_norm(square):
    function = jax.vmap(partials(square, (0, 0), (0, 1), {(2, 0): 1, (0, 2): 1}), (0, None))
    got = quick_jit(function)(np.float32([[0, 0], [3, 4]]), 2.0)
    np.testing.assert_allclose(got, [[0, 25], [0, 8], [4, 4]], rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: norm(x) ** 4, 64),
        (lambda x: (r := norm(x)) ** 3 * r, 64),
        (lambda x: jnp.exp(-(norm(x) ** 2)), 32),
        (lambda x: norm(x, 4) ** 4, 48),
        (lambda x: norm(x) ** 5, 0),
    ],
)
def test_higher_powers_of_a_norm_at_zero(f, expected):
    assert quick_jit(biharmonic(f))(np.zeros(2, "f")) == expected


def test_training_a_centre_that_lies_on_the_point():
    def loss(centre, width, norm):
        return laplacian(lambda x: jnp.exp(-((norm(x - centre) / width) ** 2)))(jnp.ones(3))

    for length in (norm, jnp.linalg.norm):
        got = quick_jit(jax.grad(loss, (0, 1)), static_argnums=2)(np.ones(3), 2.0, length)
        assert (got[0].tolist(), got[1]) == ([0, 0, 0], 12 / 2**3)


@pytest.mark.parametrize(
    ("p", "unit", "dtype"), [(2, 1e-10, "float32"), (4, 1e-12, "float32"), (2, 500, "float16")]
)
def test_a_scaled_norm_stays_in_range(p, unit, dtype):
    function = partials(lambda x, unit: (norm(x, p) / unit) ** 4, (0, 0), (1, 0))
    got = quick_jit(function)(np.array([unit, 0], dtype), np.array(unit, dtype))
    np.testing.assert_allclose(got, [1, 4 / unit], rtol=10 * np.finfo(dtype).eps)


def test_another_function_called_hypot_is_no_root():
    def hypot(a, b):
        return a + b

    assert partials(lambda x: jax.jit(hypot)(*x) ** 2, (1, 1))(np.ones(2)) == (2,)


def test_roots_that_do_not_cancel_or_only_in_part(x64):
    def f(x):
        a, b, c = norm(x), jnp.sqrt(1 + x**2), norm(x, 4)
        filled = b.at[np.array([0, 5])].get(mode="fill", fill_value=3.0)
        mixed = jnp.stack([a, c]) ** 2 + filled**2 + a ** np.array([3, -2])
        return (a * b) ** 3 * b + c**2 * c**3 * a + b * b[::-1] + mixed

    assert_agrees(f, [(0, 0), (1, 0)])
