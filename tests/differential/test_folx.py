"""folx's forward Laplacian through jaxops's operators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.compiling import quick_jit

pytestmark = pytest.mark.quick

folx = pytest.importorskip("folx", exc_type=ImportError)


def test_tanh_keeps_its_tails():
    def f(x):
        return jaxops.tanh(x[0] + 2 * x[1])

    got = folx.forward_laplacian(f)(np.float32([4, 3])).laplacian
    np.testing.assert_allclose(got, -8.2446144e-8, rtol=1e-6)


@pytest.mark.parametrize(("size", "sparsity"), [(3, 0), (8, 0), (8, 4)])
@pytest.mark.slow
def test_operators_have_rules_that_agree_with_hessians(size, sparsity, caplog, x64):
    def f(x):
        u = jaxops.mod(3 * jaxops.silu(x[:3]), jaxops.softplus(x[-3:], beta=2.0))
        shares = jaxops.sequence_softmax(LoDTensor.from_lengths(jnp.sin(u), [[3]])).data
        return shares * jaxops.tanh_double_grad(u, x[:3], u)[0]

    x = np.linspace(-0.8, 0.9, size)
    got = folx.forward_laplacian(f, sparsity)(x)
    jacobian, hessian = quick_jit(lambda x: (jax.jacrev(f)(x), jax.hessian(f)(x)))(x)
    np.testing.assert_allclose(got.jacobian.dense_array, jacobian.T, atol=1e-12)
    np.testing.assert_allclose(got.laplacian, np.trace(hessian, axis1=1, axis2=2), atol=1e-12)
    assert "not in registry" not in caplog.text


def test_no_primitive_has_the_name_of_one_of_jaxs():
    ours = jax.make_jaxpr(jaxops.tanh)(1.0).eqns[0].primitive
    declared = jaxops.define.elementwise("sin", lambda x: 2 * x, jvp=None)
    assert (ours.name, declared.primitive.name) == ("jaxops_tanh", "jaxops_sin")
