"""Identities that tie the activations to each other, on seeded random input."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from tests.primitives.activations.cases import ACTIVATIONS

EPS = np.finfo(np.float32).eps
MODERATE = arrays(np.float32, 16, elements=st.floats(-80, 80, width=32, allow_subnormal=False))
FINITE = arrays(np.float32, 16, elements=st.floats(-(2.0**126), 2.0**126, width=32))


def slope(function):
    return jax.vmap(jax.grad(function))


def exact_softplus(x):
    return jaxops.softplus(x, threshold=math.inf)


@jax.jit
def odd_parts(x):
    gated = [exact_softplus, jaxops.silu, jaxops.swish, jaxops.gelu, lambda x: jaxops.gelu(x, True)]
    return [f(x) - f(-x) for f in [*gated, jaxops.relu, jaxops.hardswish, jaxops.log_sigmoid]]


@given(FINITE)
def test_a_symmetric_gate_leaves_x_as_the_odd_part(x):
    for difference in odd_parts(x):
        np.testing.assert_allclose(difference, x, rtol=8 * EPS, atol=8 * EPS)


@jax.jit
def equal_pairs(x):
    return [
        (slope(exact_softplus)(x), jaxops.sigmoid(x)),
        (slope(jaxops.log_sigmoid)(x), jaxops.sigmoid(-x)),
        (slope(jaxops.sigmoid)(x), jaxops.sigmoid(x) * jaxops.sigmoid(-x)),
        (jaxops.silu(x), x * jaxops.sigmoid(x)),
        (jaxops.mish(x), x * jnp.tanh(exact_softplus(x))),
        (jaxops.celu(x), jaxops.elu(x)),
        (jaxops.tanhshrink(x) + jaxops.stanh(x, 1, 1), x),
        (jaxops.softshrink(x) + jaxops.hardtanh(x, -0.5, 0.5), x),
    ]


@given(MODERATE)
def test_relatives_agree_in_relative_terms(x):
    for left, right in equal_pairs(x):
        np.testing.assert_allclose(left, right, rtol=16 * EPS, atol=1e-37)


@jax.jit
def values_and_slopes(x):
    functions = [getattr(jaxops, name) for name in ACTIVATIONS]
    return jnp.array([jax.vmap(jax.value_and_grad(f))(x) for f in functions])


@given(FINITE)
def test_finite_input_gives_finite_values_and_slopes(x):
    assert np.isfinite(values_and_slopes(x)).all()
