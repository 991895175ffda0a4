"""`differential` beside nested reverse mode, and what its pass costs."""

import collections
import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxops
from jaxops import differential
from tests.compiling import gpu_jit, quick_jit
from tests.differential.nested import assert_trees_close

pytestmark = pytest.mark.quick

RANDOM = np.random.default_rng(0)
WEIGHTS = [RANDOM.normal(size=shape) for shape in [(3, 5), (5, 3)]]
POINTS = {"t": RANDOM.normal(size=4), "x": RANDOM.normal(size=(4, 2))}
POINT = {name: values[0] for name, values in POINTS.items()}


def flow(z, weights, nu=None):
    y = jnp.tanh(z["t"][..., None] * weights[0][0] + z["x"] @ weights[0][1:]) @ weights[1]
    return {"v": y[..., :2], "p": y[..., 2] * y[..., 0]}


class Nested:
    """The interface of ``u`` for one array, by `jax.jacrev` on a function of z."""

    def __init__(self, f, z):
        self.f, self.z = f, z

    def _then(self, function):
        return Nested(lambda z: function(self.f(z)), self.z)

    def __getitem__(self, index):
        return self._then(lambda y: y[index])

    @property
    def value(self):
        return self.f(self.z)

    def grad(self, name):
        return Nested(lambda z: jax.jacrev(lambda x: self.f(z | {name: x}))(z[name]), self.z)

    def d(self, variable, *others):
        first = self.grad("t") if variable == "t" else self.grad("x")[..., variable[1]]
        return first.d(*others) if others else first

    def hessian(self, name):
        return self.grad(name).grad(name)

    def div(self, name):
        return self.grad(name)._then(lambda y: jnp.trace(y, axis1=-2, axis2=-1))

    def laplacian(self, name, along=None):
        metric = np.eye(len(self.z[name])) if along is None else along @ along.T
        return self.hessian(name)._then(lambda y: (y * metric).sum(axis=(-2, -1)))

    def curl(self, name):
        if self.value.ndim == 0:
            return self.grad(name)._then(lambda y: jnp.stack([y[1], -y[0]]))
        return self.grad(name)._then(lambda y: y[..., 1, 0] - y[..., 0, 1])


def nested(equation):
    return lambda f: lambda z, *args: equation(Nested(lambda z: f(z, *args), z), z, *args)


def random_chain(choose):
    """Steps from u to a derivative of order 3 at most."""
    name = choose.choice("vp")
    steps, rank, order = (
        [("__getitem__", name)],
        int(name == "v"),
        choose.choice([0, 1, 1, 2, 2, 3]),
    )
    while order > 0:
        options = [("d", "t", 1, 0), ("d", ("x", 1), 1, 0), ("grad", "x", 1, 1)]
        options += [("curl", "x", 1, -1 if rank else 1)]
        options += [("div", "x", 1, -1), ("__getitem__", 1, 0, -1)] * (rank > 0)
        options += [("__getitem__", np.s_[..., ::-1], 0, 0)] * (rank > 0)
        options += [("laplacian", "x", 2, 0), ("hessian", "x", 2, 2)] * (order > 1)
        method, argument, cost, axes = choose.choice(options)
        steps, rank, order = [*steps, (method, argument)], rank + axes, order - cost
    return steps


def random_equation(seed):
    choose = random.Random(seed)
    chains = [random_chain(choose) for _ in range(4)]
    a, b, c = (choose.uniform(-2, 2) for _ in range(3))

    def equation(u, z, weights, nu):
        def follow(steps):
            return functools.reduce(lambda x, step: getattr(x, step[0])(step[1]), steps, u)

        first, second, third, fourth = (follow(steps).value for steps in chains)
        sigma = jnp.outer(jnp.sin(z["x"]), weights[0][0, :3])
        diffusion = u["p"].d("t").value + a * u["p"].laplacian("x", along=sigma).value
        linear = a * first - (jnp.sin(third) + second / b) * c + u["v"].d("t").value
        return linear - b * u["v"].laplacian("x").value, (nu + 2j) * fourth + diffusion

    return equation


def training_step(residual):
    def loss(weights, nu, points):
        values = jax.vmap(residual, (0, None, None))(points, weights, nu)
        return sum(jnp.sum(jnp.abs(y) ** 2) for y in values), values

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize("seed", range(5))
def test_random_equations_agree_with_nested_grad(seed, x64):
    ours, theirs = (
        training_step(way(random_equation(seed))(flow)) for way in (differential, nested)
    )
    expected = quick_jit(theirs)(WEIGHTS, 0.3, POINTS)
    axis = [None, None, AxisType.Auto, AxisType.Explicit, "gpu"][seed]
    if not isinstance(axis, AxisType):
        return assert_trees_close(
            (gpu_jit if axis else quick_jit)(ours)(WEIGHTS, 0.3, POINTS), expected
        )
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("i",), (axis,))):
        points = jax.device_put(POINTS, NamedSharding(mesh, PartitionSpec("i")))
        assert_trees_close(quick_jit(ours)(WEIGHTS, 0.3, points), expected)


def navier_stokes(u, z, weights, nu):
    v = u["v"]
    momentum = v.d("t") + v.grad("x") @ v.value + u["p"].grad("x") - nu * v.laplacian("x")
    return momentum, v.div("x")


def test_the_taylor_green_vortex_solves_navier_stokes(x64):
    def vortex(z, weights, nu):
        (x, y), decay = z["x"], jnp.exp(-2 * nu * z["t"])
        velocity = jnp.stack([jnp.cos(x) * jnp.sin(y), -jnp.sin(x) * jnp.cos(y)]) * decay
        return {"v": velocity, "p": -weights * (jnp.cos(2 * x) + jnp.cos(2 * y)) * decay**2 / 4}

    residual = jax.vmap(differential(navier_stokes)(vortex), (0, None, None))
    mesh, split = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), PartitionSpec("i")
    shared = jax.shard_map(
        lambda z: residual(z, 1.0, 0.3), mesh=mesh, in_specs=split, out_specs=split
    )
    for momentum, divergence in (quick_jit(residual)(POINTS, 1.0, 0.3), quick_jit(shared)(POINTS)):
        np.testing.assert_allclose([*momentum.T, divergence], 0, atol=1e-14)
    assert np.abs(quick_jit(residual)(POINTS, 2.0, 0.3)[0]).min() > 1e-3


def test_variables_and_indices_of_every_kind(x64):
    def f(x):
        return jnp.stack([x[0] * x[1] ** 2, x[1] * x[2] ** 3, x[0] ** 2 * x[2]])

    def equation(u, x):
        first, _, third = u
        return {
            "curl": u.curl(),
            "double curl": u.curl().curl() - u.div().grad() + u.laplacian(),
            "part": (first.laplacian(1, 2), third.grad(slice(1, None)), u[1].d(-1, -1, 1)),
            "elements": (u.grad()[1, 2].d(2), u.grad()[None, :2, 1], u.hessian(0, 2)[2]),
            "picked": u[jnp.array([2, 0])],
        }

    got = quick_jit(differential(equation)(f))(np.array([2.0, 3.0, 5.0]))
    expected = {
        "curl": [-225, -20, -12],
        "double curl": [0, 0, 0],
        "part": (4, [0, 4], 30),
        "elements": (90, [[12, 125]], [[10, 4], [4, 0]]),
        "picked": [20, 18],
    }
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(got)) == expected


def test_pytrees_of_results_and_of_variables():
    Pair = collections.namedtuple("Pair", "left right")

    def f(z):
        return Pair(z["a"] ** 2 * z["b"], [z["b"] ** 3, z["a"]])

    def equation(u, z):
        cube, _ = u.right
        assert len(u) == 2
        return u.d("b").d("b"), u.left.grad(), cube.laplacian(), u.value.left, u[0].hessian()["a"]

    assert quick_jit(differential(equation)(f))({"a": 2.0, "b": 3.0}) == (
        *(Pair(0, [18, 0]), {"a": 12, "b": 4}, 18, 12, {"a": 6, "b": 4}),
    )


def test_any_jax_code_may_follow():
    def equation(u, x, scale):
        slope = u.d()
        inside = lax.cond(x > 0, lambda: u.d(0, 0), lambda: slope)
        mapped = jax.vmap(lambda k: k * u.d().d())(jnp.arange(2.0))
        looped = lax.scan(lambda y, _: (y + slope, None), u.value, length=2)[0]
        inner = differential(lambda w, y: w.d())(lambda y: y * y * slope)(x)
        return lax.neg(slope), jaxops.relu(slope), inside, mapped[1], looped, inner, scale, "text"

    residual = differential(equation)(lambda x, scale: scale * x**3)
    assert residual(2.0, 1) == (-12, 12, 12, 12, 32, 48, 1, "text")
    with pytest.raises(jax.errors.UnexpectedTracerError):
        differential(lambda u, x: lambda: u + 1)(jnp.sin)(1.0)()


def test_directions_may_depend_on_the_function(x64):
    def equation(u, z, weights):
        p = u["p"]
        sigma = p.grad("x").value[:, None]
        fixed = p.laplacian("x", along=jnp.outer(z["x"], z["x"])).d("t")
        return p.laplacian("x", along=sigma).value + p.d("t").value, fixed.value

    got = quick_jit(differential(equation)(flow))(POINT, WEIGHTS)
    assert_trees_close(got, quick_jit(nested(equation)(flow))(POINT, WEIGHTS))


def black_scholes(u, z, weights):
    sigma = z["x"][..., None] * weights[0][1:, :9]
    drift = (z["x"] * u.grad("x").value).sum(axis=-1) - u.value
    return u.d("t").value + 0.5 * u.laplacian("x", along=sigma).value + 0.05 * drift


def price(z, weights):
    return jnp.tanh(z["t"][..., None] * weights[0][0] + z["x"] @ weights[0][1:]) @ weights[1]


def test_many_dimensions_alone_and_in_a_batch(x64):
    weights = [RANDOM.normal(size=(9, 10)), RANDOM.normal(size=10)]
    points = {"t": RANDOM.normal(size=3), "x": RANDOM.normal(size=(3, 8))}

    def step(residual):
        return quick_jit(jax.value_and_grad(lambda w: jnp.sin(residual(points, w)).sum()))(weights)

    expected = step(jax.vmap(nested(black_scholes)(price), (0, None)))
    assert_trees_close(step(jax.vmap(differential(black_scholes)(price), (0, None))), expected)
    assert_trees_close(step(differential(black_scholes, batch_ndim=1)(price)), expected)


def test_long_gradients_and_hessians(x64):
    def f(x):
        return (
            jnp.sin(x @ x) * x[0],
            jnp.cumsum(x**2),
            lax.while_loop(lambda y: y < 9, jnp.exp, x[3]),
        )

    x = np.linspace(0.1, 1, 8)
    for equation, expected in [
        (lambda u, x: u.grad(), jax.jacfwd(f)),
        (lambda u, x: u[0].hessian(), jax.hessian(lambda x: f(x)[0])),
        (lambda u, x: u[1].div(), lambda x: 2 * x.sum()),
    ]:
        assert_trees_close(quick_jit(differential(equation)(f))(x), quick_jit(expected)(x))


def test_a_separable_function_on_a_grid(x64):
    x, y = np.linspace(0, 1, 70), np.linspace(1, 2, 3)
    wave = differential(lambda u, x, y: (u.laplacian(), u.grad(1, 0)), 1, argnum=(0, 1))
    got = quick_jit(wave(lambda x, y: jnp.outer(jnp.sin(x), y**3)))(x, y)
    slopes = [np.outer(np.sin(x), 3 * y**2), np.outer(np.cos(x), y**3)]
    assert_trees_close(got, (np.outer(np.sin(x), 6 * y - y**3), np.stack(slopes, axis=-1)))


@pytest.mark.parametrize("count", [2, 3])
def test_an_axis_of_a_grid_is_not_taken_for_components(count):
    def stream(z):
        return jnp.einsum("ik,jk->ij", z["x"][:, None] ** 2, z["y"][:, None])

    z = {"x": np.array([1.0, 2.0, 3.0]), "y": np.arange(1.0, count + 1)}
    x, y = np.meshgrid(*z.values(), indexing="ij")
    curl = quick_jit(differential(lambda u, z: u.curl("x", "y"), 1)(stream))
    np.testing.assert_array_equal(curl(z), np.stack([x**2, -2 * x * y], axis=-1))
    with pytest.raises(ValueError, match="for div of u, u must end in components"):
        differential(lambda u, z: u.div("x", "y"), 1)(stream)(z)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(axis=0),
        lambda y: y / y.T.max(axis=1),
        lambda y: jax.nn.softmax(y @ y.T) @ y,
        lambda y: jnp.cumsum(y[:, :2], axis=0),
        lambda y: y[::-1],
    ],
)
def test_a_function_that_mixes_a_batch_is_refused(mix):
    def slopes(f):
        return jax.eval_shape(differential(lambda u, x: u.grad(), 1)(f), np.ones((4, 4), "f"))

    with pytest.raises(ValueError, match=r"f must keep the points apart, .* the 4 of them"):
        slopes(lambda x: mix(jaxops.tanh(x @ np.eye(4))))
    assert slopes(jax.vmap(lambda x: mix(jnp.outer(x, x)))).shape[-1] == 4
    assert slopes(lambda x: mix(lax.stop_gradient(x)) * x[:, :1]).shape[-1] == 4


def test_one_result_does_not_lose_its_digits_to_anothers_small_coefficient():
    def equation(u, x):
        return u[0].d(0) - 1e-6 * u[0].d(2, 2), u[1].laplacian(1, 2)

    residual = differential(equation)(lambda x: jnp.array([x[0], x[0] + 0.01 * x[1] ** 2]))
    np.testing.assert_allclose(quick_jit(residual)(np.ones(3, "f")), [1, 0.02], rtol=1e-6)


def test_a_small_coefficient_does_not_overflow_a_net_in_half_precision():
    heat = differential(lambda u, x: u.d(0) - 1e-5 * u.d(1, 1))
    got = quick_jit(heat(lambda x: jnp.sum(x.astype("f2") ** 2).astype("f")))(np.ones(2, "f"))
    np.testing.assert_allclose(got, 2 - 2e-5, rtol=1e-6)


def test_what_an_equation_takes_under_no_grad_is_a_constant():
    def equation(u, x, w):
        with jaxops.no_grad():
            lagged, value = u.d(), u.value
        return lagged + 10 * u.d() + value

    slope = quick_jit(jax.grad(differential(equation)(lambda x, w: w * x**2), 1))
    assert slope(3.0, 2.0) == 60
    with jaxops.no_grad():
        assert slope(3.0, 2.0) == 60


def test_directions_in_a_branch_and_the_divergence_of_a_flux():
    def equation(u, x):
        sigma = jnp.diag(x)
        return lax.cond(x[0] > 0, lambda: u.laplacian(along=sigma), lambda: u.value)

    def cube(x):
        return jnp.sum(x**3)

    x = np.array([1.0, 2.0], "f")
    with jax.checking_leaks():
        assert quick_jit(differential(equation)(cube))(x) == 54
    flux = differential(lambda u, x: x[0] * u.grad())(cube)
    assert quick_jit(differential(lambda u, x: u.div())(flux))(x) == 21
    assert quick_jit(differential(lambda u, x: u.grad().div())(cube))(np.ones(200, "f")) == 1200


def arrays_carried(equation, size=2, **options):
    """By the operations in a wide layer's products, of which each array takes as many."""
    batch = (16,) * options.get("batch_ndim", 0)
    z = {"t": np.ones(batch, "f"), "x": np.ones((*batch, size), "f")}

    def f(z, w):
        first = (z["t"] * w[2, 0] + z["x"] @ w[1, :size])[..., None]
        return jnp.exp(jnp.exp(first * w[0]) @ w)[..., 0]

    residual = differential(lambda u, z, w: equation(u, z), **options)(f)
    cost = quick_jit(residual).lower(z, np.ones((2048, 2048), "f")).compile().cost_analysis()
    return round(cost["flops"] / (2 * 2048**2 * z["t"].size))


X0 = "x", 0


@pytest.mark.parametrize(
    ("equation", "arrays", "options"),
    [
        (lambda u, z: u.d("t") - 0.01 * u.d(X0, X0), 3, {}),
        (lambda u, z: u.d("t") - 0.01 * u.d(X0, X0), 3, {"batch_ndim": 1}),
        (lambda u, z: (u.d("t") + u * u.d(X0) + u.d(X0, X0) + u.d(*[X0] * 4)) ** 2, 5, {}),
        (lambda u, z: (u.hessian("x"), u.grad("x")[1])[1], 2, {}),
        (lambda u, z: u.grad("x").div("x") - u.d("t") / 3, 4, {}),
        (lambda u, z: u.laplacian("x").laplacian("x"), 9, {}),
        (lambda u, z: u.laplacian("x").laplacian("x"), 14, {"size": 3}),
        (lambda u, z: u.laplacian("x"), 52, {"size": 50}),
        (lambda u, z: u.laplacian("x", along=jnp.outer(z["x"], z["x"][:3])), 5, {"size": 99}),
        (lambda u, z: u.grad("x"), 2, {"size": 99}),
    ],
)
def test_the_pass_carries_the_fewest_arrays(equation, arrays, options):
    assert arrays_carried(equation, **options) == arrays


@pytest.mark.parametrize("epsilon", [1e-37, 1e-6, 0.0, 1e30])
def test_any_coefficient_keeps_the_first_derivative(epsilon):
    def f(z):
        return jnp.exp(50 * z["t"]) + z["x"] ** 2

    got = differential(lambda u, z: u.d("t") - epsilon * u.d("x", "x"))(f)({"t": 0.0, "x": 1.0})
    np.testing.assert_allclose(got, 50 - 2 * epsilon, rtol=1e-6)


def test_a_gpu_gets_one_product_for_a_small_layer_and_one_per_channel_for_a_large():
    def products(points, platform):
        def loss(w, x):
            return jax.vmap(jaxops.laplacian(lambda x: jnp.sin(jnp.sin(x) @ w)))(x).sum()

        shapes = (jax.ShapeDtypeStruct(shape, "f") for shape in [(2, 256), (points, 2)])
        traced = jax.jit(jax.grad(loss)).trace(*shapes)
        return traced.lower(lowering_platforms=(platform,)).as_text().count("dot_general")

    assert [products(64, "cuda"), products(64, "cpu"), products(2**16, "cuda")] == [1, 8, 8]


def on_flow(equation, z=POINT, **options):
    return lambda: differential(lambda u, z, w: equation(u), **options)(flow)(z, WEIGHTS)


MANY = {"t": np.ones(64), "x": np.ones((64, 2))}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: differential(3), "equation must be callable, got 3"),
        (lambda: differential(len)(3), "f must be callable, got 3"),
        (lambda: differential(len, -1), "batch_ndim must be a whole number, got -1"),
        (on_flow(len, batch_ndim=1), r"batch_ndim is 1, but x\['t'\] has shape \(\)"),
        (on_flow(lambda u: u["q"]), "u has no output 'q'; it has 'p', 'v'"),
        (on_flow(lambda u: u.v), "u has no output 'v'; it has 'p', 'v'"),
        (on_flow(lambda u: u["v"]["x"]), r"for \['x'\] of u\['v'\], .* shape \(2,\)"),
        (on_flow(lambda u: u["v"][2]), r"for \[2\] of u\['v'\], .* shape \(2,\)"),
        (on_flow(lambda u: u.d("y")), r"x has no variable 'y'; it has 't', 'x' of shape \(2,\)"),
        (on_flow(lambda u: u.d(("x", 2))), r"x has no variable \('x', 2\)"),
        (on_flow(lambda u: u.d("x")), r"'x' must name one element, but has 2; .* \('x', 0\)"),
        (on_flow(lambda u: u.div("x")), r"for div of u\['p'\], .* \(2,\), but has shape \(\)"),
        (on_flow(lambda u: u["v"].div()), "the order of x's elements is ambiguous"),
        (on_flow(lambda u: u.curl("x")), "curl takes one array, but u has 'p', 'v'"),
        (on_flow(lambda u: (2 * u["v"]).div("x")), "only u, .* have the method div, .* flux"),
        (on_flow(lambda u: u["v"].curl("t")), "curl needs two or three variables, got 1"),
        (on_flow(lambda u: u["v"].curl("t", "x")), r"for curl of u\['v'\], .* axis of 3"),
        (on_flow(lambda u: u.d(*"t" * 33)), "the order may be at most 32, got 33"),
        (on_flow(lambda u: u.laplacian("x", along=np.ones(2))), r"along must .* got shape \(2,\)"),
        (on_flow(lambda u: u.laplacian("x", along=1j * np.eye(2))), "along must be real"),
        (
            on_flow(lambda u: u["p"].laplacian("x", along=u["v"][:, None]).d("t")),
            "a Laplacian is differentiated in an array of x on which its `along` depends",
        ),
        (on_flow(lambda u: u.grad("x"), MANY), r"x of shape \(64, 2\) .* batch_ndim=1"),
        (
            on_flow(lambda u: u.laplacian("x"), {"t": np.ones((9, 9)), "x": np.ones((9, 9, 2))}),
            r"x of shape \(9, 9, 2\) .* batch of 81 points",
        ),
        (
            on_flow(lambda u: u.laplacian("t", along=MANY["t"]), MANY, batch_ndim=1),
            r"along has the batch's shape \(64,\), .* along\[..., None\]",
        ),
        (
            on_flow(lambda u: jax.vmap(lambda s: u.laplacian("t", along=s))(np.eye(2))),
            "along must be computed by the equation itself",
        ),
        (on_flow(len, POINT | {"t": 1}), r"x\['t'\] must be real and floating"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, LookupError, AttributeError)) as caught:
        call()
    assert re.match(f"differential: {message}", caught.value.args[0])
