"""Identities that tie the activations to each other, on seeded random input."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxops.primitives import activations as act

EPS = np.finfo(np.float32).eps
MODERATE = arrays(np.float32, 16, elements=st.floats(-80, 80, width=32, allow_subnormal=False))
FINITE = arrays(np.float32, 16, elements=st.floats(-(2.0**126), 2.0**126, width=32))


def slope(function):
    return jax.vmap(jax.grad(function))


def exact_softplus(x):
    return act.softplus(x, threshold=math.inf)


@jax.jit
def odd_parts(x):
    gated = [exact_softplus, act.silu, act.swish, act.gelu, lambda x: act.gelu(x, True)]
    return [f(x) - f(-x) for f in [*gated, act.relu, act.hardswish, act.log_sigmoid]]


@given(FINITE)
def test_a_symmetric_gate_leaves_x_as_the_odd_part(x):
    for difference in odd_parts(x):
        np.testing.assert_allclose(difference, x, rtol=8 * EPS, atol=8 * EPS)


@jax.jit
def equal_pairs(x):
    return [
        (slope(exact_softplus)(x), act.sigmoid(x)),
        (slope(act.log_sigmoid)(x), act.sigmoid(-x)),
        (slope(act.sigmoid)(x), act.sigmoid(x) * act.sigmoid(-x)),
        (act.silu(x), x * act.sigmoid(x)),
        (act.mish(x), x * jnp.tanh(exact_softplus(x))),
        (act.celu(x), act.elu(x)),
        (act.tanhshrink(x) + act.stanh(x, 1, 1), x),
        (act.softshrink(x) + act.hardtanh(x, -0.5, 0.5), x),
    ]


@given(MODERATE)
def test_relatives_agree_in_relative_terms(x):
    for left, right in equal_pairs(x):
        np.testing.assert_allclose(left, right, rtol=16 * EPS, atol=1e-37)


@jax.jit
def values_and_slopes(x):
    functions = [getattr(act, name) for name in act.__all__]
    return jnp.array([jax.vmap(jax.value_and_grad(f))(x) for f in functions])


@given(FINITE)
def test_finite_input_gives_finite_values_and_slopes(x):
    assert np.isfinite(values_and_slopes(x)).all()
