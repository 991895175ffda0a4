"""Derivatives in every float operand, against JAX's own of the formulas written out plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import prod_env_mat_a, prod_force_se_a, prod_virial_se_a
from tests.compiling import quick_jit
from tests.primitives.environment import plain

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.quick]


def assert_close(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        scale = np.abs(np.asarray(theirs)).max()
        assert scale > 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-11 * scale)


def score(results):
    """A scalar that is curved in every entry, and weighs each differently."""
    return sum(
        jnp.sin(0.1 * x + np.arange(x.size).reshape(x.shape)).sum()
        for x in jax.tree.leaves(results)
    )


def three_orders(function, operands):
    """The gradient, reverse mode over that, and forward mode over both."""
    first = jax.grad(lambda xs: score(function(*xs)))

    def second(xs):
        return jax.grad(lambda xs: (score(g := first(xs)), g), has_aux=True)(xs)

    return quick_jit(lambda xs: jax.jvp(second, (xs,), (jax.tree.map(jnp.cos, xs),)))(operands)


@pytest.mark.slow
def test_the_environments_third_derivative_is_the_slope_of_its_second():
    """The generic tests compare the first two with the formula's."""
    coord, atype, *rest = plain.environment_operands()
    rng = np.random.default_rng(0)
    lines = [(x, rng.normal(0, 0.1, x.shape)) for x in (coord, *rest)]

    def along(t):
        coord, *rest = (x + t * direction for x, direction in lines)
        results = prod_env_mat_a(coord, atype, *rest, **plain.SETTINGS)[:3]
        return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results)

    def slope(function):
        return lambda t: jax.jvp(function, (t,), (1.0,))

    second_and_third = quick_jit(slope(lambda t: slope(jax.grad(along))(t)[1]))
    step = 1e-5
    difference = (second_and_third(step)[0] - second_and_third(-step)[0]) / (2 * step)
    assert abs(difference) > 1e-3
    np.testing.assert_allclose(second_and_third(0.0)[1], difference, rtol=1e-7)


def test_force_and_virial_to_third_order():
    *floats, nlist = plain.product_operands()

    def orders(force, virial):
        return three_orders(
            lambda net, deriv, rij: (force(net, deriv, nlist), virial(net, deriv, rij, nlist)),
            tuple(floats),
        )

    assert_close(orders(prod_force_se_a, prod_virial_se_a), orders(plain.force, plain.virial))


@pytest.mark.slow
def test_the_operators_give_the_energys_gradient_hessian_and_response_to_strain():
    coord, atype, box, davg, dstd = plain.environment_operands()

    def both_ways(coord):
        def energy(coord, strain):
            stretch = jnp.eye(3) + strain
            results = prod_env_mat_a(
                coord @ stretch, atype, box @ stretch, davg, dstd, **plain.SETTINGS
            )
            return -score(results[0]), results

        by_grad, (descrpt, deriv, rij, nlist) = jax.grad(energy, (0, 1), has_aux=True)(
            coord, jnp.zeros_like(box)
        )
        net = jax.grad(score)(descrpt)
        virial = prod_virial_se_a(net, deriv, rij, nlist)[0].mT  # The score is not isotropic.
        return (prod_force_se_a(net, deriv, nlist), virial), by_grad

    slopes, values = quick_jit(jax.jacfwd(lambda x: (both_ways(x),) * 2, has_aux=True))(coord)
    assert_close(*values)
    assert_close(*slopes)
