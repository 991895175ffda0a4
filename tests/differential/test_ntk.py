"""The tangent kernel beside the product of whole Jacobians."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxops
from jaxops import ntk
from tests.compiling import quick_jit
from tests.differential.nested import assert_trees_close

pytestmark = pytest.mark.quick

RANDOM = np.random.default_rng(0)
SHAPES = {"first": (2, 24), "square": (24, 24), "bias": (24,), "last": (24, 2)}
WEIGHTS = {name: RANDOM.normal(size=shape) / 3 for name, shape in SHAPES.items()}
POINTS = RANDOM.normal(size=(6, 2))


def by_jacobian(residual, weights, points):
    flat, unravel = ravel_pytree(weights)

    def rows(point):
        return jax.jacrev(lambda flat: ravel_pytree(residual(unravel(flat), point))[0])(flat)

    jacobian = np.asarray(quick_jit(jax.vmap(rows))(points)).reshape(-1, flat.size)
    return jacobian @ jacobian.T


def net(w, x):
    return jnp.tanh(jnp.tanh(x @ w["first"]) @ w["square"] + w["bias"]) @ w["last"]


def stokes(w, x):
    return jaxops.differential(lambda u, x: (u.laplacian(), u.div()))(lambda x: net(w, x))(x)


def tied(w, x):
    hidden = jax.jit(jnp.matmul)(w["square"], jnp.sin(x @ w["first"]))
    return jax.checkpoint(lambda h: jnp.sin(h) @ w["square"])(hidden)[3]


def in_reverse(w, x):
    return jax.grad(lambda x: net(w, x)[0])(x)


def other_uses(w, x):
    hidden = jnp.sin(x @ (w["first"] / jnp.linalg.norm(w["first"])))
    looped = lax.scan(lambda h, _: (jnp.sin(h @ w["square"]), None), hidden, length=2)[0]
    return looped @ w["last"] + w["last"][0]


def over_tokens(w, x):
    tokens = jnp.sin(jnp.arange(6.0).reshape(2, 3, 1) + x @ w["first"])
    return jnp.einsum("kn,akb->nab", w["square"], tokens.mT)[:2] ** 2


def both(residual):
    return quick_jit(lambda *given: (ntk(residual)(*given), ntk(residual, True)(*given)))


@pytest.mark.parametrize("residual", [stokes, tied, in_reverse, other_uses, over_tokens])
def test_the_kernel_is_the_product_of_the_jacobians(residual, x64):
    expected = by_jacobian(residual, WEIGHTS, POINTS)
    assert_trees_close(both(residual)(WEIGHTS, POINTS), (expected, np.diag(expected)))


@pytest.mark.parametrize("axis", [AxisType.Auto, AxisType.Explicit])
def test_sharded_points(axis, x64):
    expected = by_jacobian(net, WEIGHTS, POINTS)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("i",), (axis,))):
        got = both(net)(WEIGHTS, jax.device_put(POINTS, NamedSharding(mesh, PartitionSpec("i"))))
    assert_trees_close(got, (expected, np.diag(expected)))


def test_each_device_gets_the_diagonal_of_its_points(x64):
    mesh, split = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), PartitionSpec("i")
    specs = {"mesh": mesh, "in_specs": (PartitionSpec(), split), "out_specs": split}
    got = quick_jit(jax.shard_map(ntk(net, diagonal=True), **specs))(WEIGHTS, POINTS)
    assert_trees_close(got, np.diag(by_jacobian(net, WEIGHTS, POINTS)))


def test_a_whole_model_with_named_points_and_further_arguments(x64):
    model = eqx.nn.MLP(2, 1, 8, 2, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)

    def residual(model, point, scale=2.0):
        return scale * model(point["x"]) * point["kind"]

    points = {"x": POINTS, "kind": np.arange(6)}
    expected = by_jacobian(lambda p, z: residual(eqx.combine(p, static), z, 3), params, points)
    assert_trees_close(eqx.filter_jit(ntk(residual))(model, points, 3), expected)


def test_weights_too_many_to_hold_for_all_points_go_in_chunks():
    points = np.linspace(-1, 1, 35, dtype="f")
    whole, diagonal = both(lambda w, x: jnp.sum(w * x))(np.ones(2**20, "f"), points)
    np.testing.assert_allclose(whole, 2**20 * np.outer(points, points), rtol=2e-3, atol=1e-6)
    np.testing.assert_allclose(diagonal, 2**20 * points**2, rtol=1e-4)


def test_no_gradient_of_a_wide_layer_is_formed():
    weights, points = np.ones((1024, 1024), "f"), np.ones((8, 1024), "f")
    residual = jaxops.laplacian(lambda w, x, t: jnp.sin(jnp.sin(t * x) @ w).sum(), argnum=2)
    compiled = both(lambda w, x: residual(w, x, x[0])).lower(weights, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * weights.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ntk(3), "residual must be callable, got 3"),
        (lambda: ntk(net)(np.arange(2), POINTS), "weights must hold a floating array"),
        (lambda: ntk(net)(WEIGHTS, 1.0), r"points must be arrays .* got shapes \(\)"),
        (lambda: ntk(net)(WEIGHTS, [POINTS, POINTS[1:]]), r"points must .* \(5, 2\)"),
        (lambda: ntk(lambda w, x: 1j * w)(1.0, POINTS), "residual must return real .* imaginary"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^ntk: {message}"):
        call()
