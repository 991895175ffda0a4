"""The public differential operators: exact results, composition, models and refusals."""

import collections
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import sympy
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxops
from jaxops import biharmonic, derivatives, laplacian, partials
from tests.compiling import quick_jit
from tests.differential.nested import POINT, assert_trees_close

WEIGHTS = np.random.default_rng(1).normal(size=(2, 3))


def net(x, w):
    return jnp.sum(jaxops.tanh(x @ w) * x[0])


def trace_of_hessian(f):
    return lambda x, *args: jnp.trace(jax.hessian(f)(x, *args), axis1=-2, axis2=-1)


def formula(m, x):
    """In SymPy or in jax.numpy."""
    return m.tanh(x[0] * x[-1] + sum(x) / 3) * m.exp(-x[1]) / m.sqrt(1 + x[0] ** 2)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_laplacian_and_biharmonic_equal_mpmaths(size, x64):
    x = np.linspace(-0.4, 0.8, size)
    unit = np.eye(size, dtype=int)
    with mpmath.workdps(30):
        exact = functools.partial(mpmath.diff, lambda *x: formula(mpmath, x), x.tolist())
        second = sum(exact((2 * a).tolist()) for a in unit)
        fourth = sum(exact((2 * (a + b)).tolist()) for a in unit for b in unit)
    f = functools.partial(formula, jnp)
    got = quick_jit(lambda x: (laplacian(f)(x), biharmonic(f)(x)))(x)
    np.testing.assert_allclose(got, [float(second), float(fourth)], rtol=1e-12)


def test_partials_equal_sympys(x64):
    t, y = sympy.symbols("t y")
    u = sympy.sin(t * y) * sympy.log(2 + y) + t**5 * y
    exact = [u, u.diff(t), u.diff(y, 6), u.diff(t, 2) - 4 * u.diff(y, 2), u.diff(t, 3, y, 2) + u]
    terms = (0, 0), [1, 0], (0, 6), {(2, 0): 1.0, (0, 2): -4}, {(3, 2): 1, (0, 0): 1}
    f = sympy.lambdify([(t, y)], u, "jax")
    expected = [float(e.subs(zip((t, y), POINT, strict=True))) for e in exact]
    np.testing.assert_allclose(quick_jit(partials(f, *terms))(POINT), expected, rtol=1e-12)


@pytest.mark.parametrize("tanh", [jaxops.tanh, jnp.tanh])
def test_the_tails_of_tanh(tanh):
    def f(x):
        return tanh(x[0] + 2 * x[1])

    x = np.float32([4, 3])
    got = [laplacian(f)(x), biharmonic(f)(x)]
    np.testing.assert_allclose(got, [-8.2446144e-8, -1.6489228e-6], rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "exact", "x"),
    [
        (jaxops.tanh, mpmath.tanh, [-30, 1e-6, 0.7, 12]),
        (jax.nn.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), [-60, 1e-6, 25]),
        (jnp.expm1, mpmath.expm1, [-40, 1e-6]),
        (jaxops.gelu, lambda x: x * mpmath.ncdf(x), [-9, 0.3, 7]),
        (jnp.sqrt, mpmath.sqrt, [1e-10, 1e10]),
        (lambda x: 1e30 / x, lambda x: 1e30 / x, [1e12]),
    ],
)
def test_derivatives_keep_their_digits_far_out(f, exact, x):
    x = np.float32(x)
    with mpmath.workdps(80):
        expected = [[float(mpmath.diff(exact, float(p), n)) for p in x] for n in range(5)]
    np.testing.assert_allclose(jax.jit(derivatives(f, 4))(x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (lambda v: jaxops.softmax(v)[0], lambda a: 1 / (1 + mpmath.exp(-a))),
        (lambda v: jaxops.log_softmax(v)[0], lambda a: -mpmath.log1p(mpmath.exp(-a))),
        (jaxops.logsumexp, lambda a: mpmath.log1p(mpmath.exp(a))),
        (lambda v: jaxops.logaddexp(v[0], v[1]), lambda a: mpmath.log1p(mpmath.exp(a))),
    ],
)
def test_the_tails_of_softmax_and_its_relatives(f, exact):
    got = quick_jit(partials(f, (2, 0, 0), (4, 0, 0)))(np.float32([20, 0, -np.inf]))
    with mpmath.workdps(50):
        np.testing.assert_allclose(got, [float(mpmath.diff(exact, 20, n)) for n in (2, 4)], 1e-5)


@pytest.mark.parametrize(
    "f",
    [jaxops.softmax, lambda x: x - x.mean(), lambda x: x * x[::-1], lambda x: jnp.roll(x, 8) ** 2],
)
def test_derivatives_refuses_a_function_that_mixes_elements(f):
    assert np.isnan(quick_jit(derivatives(f, 2))(np.zeros(16, "f"))).all()


def test_derivatives_accepts_any_function_that_keeps_them_apart():
    def f(x):
        noise = jnp.sin(x) ** 2 + jnp.cos(x) ** 2
        return jnp.exp(x[..., None] * WEIGHTS[0]) @ WEIGHTS[1], noise

    x = np.linspace(-1, 1, 21, dtype="f").reshape(3, 7)
    got = [y for y, _ in quick_jit(derivatives(f, 3))(x)]
    expected = [
        np.exp(x[..., None] * WEIGHTS[0]) @ (WEIGHTS[0] ** n * WEIGHTS[1]) for n in range(4)
    ]
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def test_derivatives_of_tanh_share_one_exponential():
    names = [e.primitive.name for e in jax.make_jaxpr(derivatives(jaxops.tanh, 8))(0.5).eqns]
    text = jax.jit(derivatives(jaxops.tanh, 8)).lower(0.5).compile().as_text()
    assert "tanh_derivative" not in names[2:] and text.count("round-nearest-even(") == 1


def test_auxiliary_results_and_several_arguments():
    def f(x, label, y):
        return x**3 * y**2, {"sum": x + y, "label": label, "rank": jnp.argmax(jnp.stack([x, y]))}

    aux = {"sum": 5, "label": "text", "rank": 1}
    assert laplacian(f, (0, 2), has_aux=True)(2.0, "text", 3.0) == (124, aux)
    assert biharmonic(f, (-1, 0), has_aux=True)(2.0, "text", 3.0) == (48, aux)
    assert partials(f, (1, 0), argnum=(2, 0), has_aux=True)(2.0, "text", 3.0) == ((48,), aux)
    assert jax.grad(lambda y: laplacian(f, has_aux=True)(2.0, "", y)[1]["sum"] ** 2)(3.0) == 10


def test_pytrees_shapes_and_other_arguments():
    def f(label, x, *, power):
        assert label == "text"
        return {"sum": jnp.sum(x["a"] ** power) + x["b"] ** 2, "rest": (x["a"] * x["b"] ** 2, 1.0)}

    a = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    got = laplacian(f, argnum=-1)("text", {"a": a, "b": 3.0}, power=3)
    assert_trees_close(got, {"sum": 6 * a.sum() + 2, "rest": (2 * a, np.float32(0))}, 1e-6)


def test_terms_by_name():
    def f(z):
        return z["x"] ** 3 * z["y"] + 10 * z["y"] + 100 * z["nu"]

    terms = (), ("x",), ["x", "x"], ("nu",), {("x", "y"): 1, ("y", "x"): 2, (): -1}
    got = quick_jit(partials(f, *terms))({"x": 2.0, "y": 3.0, "nu": 0.0})
    assert got == (54, 36, 36, 100, 3 * 12 - 54)


def test_deeper_coordinates_are_named_by_their_paths():
    Point = collections.namedtuple("Point", "t space")

    def f(z):
        return z.t[0] * z.space["r"][1, 0] ** 2 + 5 * z.space[7]

    point = Point(np.float32([3]), collections.OrderedDict({"r": np.eye(2, dtype="f"), 7: 1.0}))
    r = "space", "r", -1, 0
    terms = ("t", r, r), (("space", 7),), (0, 0, 0, 2, 0, 0)
    assert quick_jit(partials(f, *terms))(point) == (2, 5, 6)
    assert partials(lambda z: z["x"] ** 2, (2,))({"x": 1.0}) == (2,)


def test_many_variables_in_several_leaves():
    x = [np.full(1500, 0.5, "f"), np.full((20, 25), 2, "f")]
    got = jax.jit(laplacian(lambda x: jnp.sum(x[0] ** 3) + jnp.sum(x[1] ** 2)))(x)
    assert got == 1500 * 3 + 500 * 2


def test_polynomials_at_zero_and_empty_points():
    assert [float(y) for y in derivatives(lambda x: x**2 + x**3.0, 3)(0.0)] == [0, 0, 2, 6]
    assert laplacian(jnp.sum)(jnp.ones(0)) == 0
    assert partials(jnp.sum, {}, {(1,): 0})(jnp.ones(1)) == (0, 0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(dtype):
    got = biharmonic(lambda x: jnp.tanh(x.sum()))(jnp.full(2, 0.25, dtype))
    assert got.dtype == dtype
    assert float(got) == pytest.approx(4 * float(mpmath.diff(mpmath.tanh, 0.5, 4)), rel=0.03)


def test_the_operators_compose_with_each_other_and_with_derivatives(x64):
    def results(laplacian, biharmonic):
        return (
            biharmonic(net)(POINT, WEIGHTS),
            jax.hessian(laplacian(net), 1)(POINT, WEIGHTS),
            jax.jacfwd(laplacian(jax.grad(net)))(POINT, WEIGHTS),
            jax.vmap(laplacian(net), (None, 0))(POINT, np.stack([WEIGHTS, -2 * WEIGHTS])),
        )

    expected = quick_jit(
        lambda: results(trace_of_hessian, lambda f: trace_of_hessian(trace_of_hessian(f)))
    )()
    assert_trees_close(quick_jit(lambda: results(laplacian, biharmonic))(), expected)
    assert_trees_close(quick_jit(laplacian(laplacian(net)))(POINT, WEIGHTS), expected[0])


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_points_give_the_same_training_step(mode, size):
    points = np.random.default_rng(2).normal(size=(8, size)).astype("f")
    w = np.resize(WEIGHTS, (size, 3)).astype("f")

    def losses(operator):
        return lambda points, w: jax.vmap(operator(net), (0, None))(points, w) ** 2

    def step(losses):
        return quick_jit(jax.value_and_grad(lambda w, points: losses(points, w).sum()))

    expected = step(losses(trace_of_hessian))(w, points)
    axis = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh, split = jax.make_mesh((4,), ("i",), (axis,)), PartitionSpec("i")
    ours = losses(laplacian)
    if mode == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split)
    with jax.set_mesh(mesh):
        got = step(ours)(w, jax.device_put(points, NamedSharding(mesh, split)))
    assert_trees_close(got, expected, 1e-5)


def test_operators_of_rows_and_solvers_over_explicitly_sharded_points():
    def f(x):
        matrix = jnp.outer(x, x**2) + 3 * jnp.eye(3)
        rows = jaxops.layer_norm(x, 3)[0] + jaxops.softmax(x)[1] + jaxops.norm(x)
        lengths = jnp.stack([jaxops.norm(x), jax.lax.stop_gradient(x[0])])
        return rows + jnp.linalg.slogdet(matrix)[1] + jnp.sum(lengths**2)

    points = np.random.default_rng(2).uniform(size=(4, 3)).astype("f")
    expected = quick_jit(jax.vmap(trace_of_hessian(f)))(points)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        got = quick_jit(jax.vmap(laplacian(f)))(jax.device_put(points, PartitionSpec("d")))
        assert jax.typeof(got).sharding.spec == PartitionSpec("d")
    assert_trees_close(got, expected, 1e-5)


def test_ambient_settings_change_no_result():
    x, w = POINT.astype("f"), WEIGHTS.astype("f")
    step = jax.value_and_grad(biharmonic(net), 1)
    expected = jax.jit(step)(x, w)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_trees_close(jax.jit(step)(x, w), expected, 1e-6)
    with jaxops.no_grad():
        assert_trees_close(jax.jit(step)(x, w), expected, 1e-6)


def assert_trains_as_with_hessians(apply, params):
    points = np.random.default_rng(3).normal(size=(3, 2))

    def step(operator):
        def loss(params):
            return jnp.mean(jax.vmap(operator(functools.partial(apply, params)))(points) ** 2)

        return quick_jit(jax.value_and_grad(loss))(params)

    assert_trees_close(step(laplacian), step(trace_of_hessian))


@pytest.mark.quick
@pytest.mark.slow
def test_an_equinox_model(x64):
    model = eqx.nn.Sequential(
        [eqx.nn.MLP(2, 4, 5, 2, jax.nn.gelu, jnp.tanh, key=jax.random.key(0)), eqx.nn.LayerNorm(4)]
    )
    params, static = eqx.partition(model, eqx.is_array)
    assert_trains_as_with_hessians(lambda params, x: eqx.combine(params, static)(x), params)
    assert_trees_close(laplacian(model)(POINT), trace_of_hessian(model)(POINT))


@pytest.mark.quick
def test_a_flax_model(x64):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = functools.partial(nn.Dense, param_dtype=float)
            x = nn.LayerNorm(param_dtype=float)(jnp.tanh(dense(4)(x)))
            return dense(2)(nn.gelu(dense(4)(x)) + x)

    assert_trains_as_with_hessians(Net().apply, Net().init(jax.random.key(0), POINT))


@pytest.mark.quick
def test_a_flax_nnx_model(x64):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    dense = functools.partial(nnx.Linear, rngs=nnx.Rngs(0), param_dtype=float)
    model = nnx.Sequential(dense(2, 4), jnp.tanh, dense(4, 1))
    graph, params = nnx.split(model)
    assert_trains_as_with_hessians(lambda params, x: nnx.merge(graph, params)(x), params)
    assert_trees_close(laplacian(model)(POINT), trace_of_hessian(model)(POINT))


X = np.ones(2, "f")
Z = {"x": 1.0, "t": X}


def zero(x):
    return 0.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: laplacian(X), "laplacian: f must be callable"),
        (lambda: laplacian(jnp.sum, [0]), r"laplacian: argnum must be an integer .* got \[0\]"),
        (lambda: laplacian(jnp.sum, (0, -1))(X), r"laplacian: argnum is \(0, -1\), .* once"),
        (lambda: laplacian(jnp.sum, has_aux=True)(X), "laplacian: with has_aux, f must return a"),
        (lambda: laplacian(jnp.sin)(np.ones(64)), "laplacian: .* batch of 64 .* jax.vmap"),
        (lambda: biharmonic(lambda x: x @ X)(np.ones((999, 2))), "biharmonic: .* batch_ndim=1"),
        (lambda: laplacian(jnp.sum, 1)(X), "laplacian: argnum is 1, but the call has 1 positional"),
        (lambda: laplacian(jnp.sum)(np.arange(2)), "laplacian: x must be real .* dtype int32"),
        (lambda: biharmonic(jnp.sum)("x"), "biharmonic: x must be an array .* 'x'"),
        (lambda: biharmonic(jnp.argmax)(X), "biharmonic: f must return floating .* int32"),
        (lambda: biharmonic(jnp.sum)(np.ones((512, 2))), "biharmonic: .* 1,024 elements of x"),
        (lambda: partials(jnp.sum), "partials: give at least one multi-index"),
        (lambda: partials(jnp.sum, 2, 0), "partials: a term must be a multi-index .* got 2"),
        (lambda: partials(jnp.sum, (1, -1)), r"partials: a multi-index .* got \(1, -1\)"),
        (lambda: partials(jnp.sum, (0.5, 1)), r"partials: a multi-index .* got \(0.5, 1\)"),
        (lambda: partials(jnp.sum, (40, 0)), r"partials: a multi-index must be from 0 to 32"),
        (lambda: partials(jnp.sum, (1, 0, 0))(X), r"partials: .* \(1, 0, 0\) .* which has 2"),
        (lambda: partials(jnp.sum, {(1, 0): np.nan}), r"partials: the coefficient of \(1, 0\)"),
        (lambda: partials(zero, (1, 0, 0))(Z), r"partials: .* ambiguous.* by name.* 'x'"),
        (lambda: partials(zero, {(1, 0, 0): 2})([Z]), r"partials: .* ambiguous.* \(0, 'x'\)"),
        (lambda: partials(zero, {"x": 2}), r"partials: a term .* \('x', 'x'\).* got 'x'"),
        (lambda: partials(zero, ("x", 2)), r"partials: a term by name must repeat .* \('x', 2\)"),
        (lambda: partials(zero, ("y",))(Z), r"partials: x has no variable 'y'; it has .* 'x'"),
        (lambda: partials(zero, ("x",))(X), "partials: x has no variable 'x'"),
        (lambda: partials(zero, ("t",))(Z), r"partials: 't' must name one element.* \('t', 0\)"),
        (lambda: partials(zero, [("t", 2)])(Z), r"partials: x has no variable \('t', 2\)"),
        (lambda: derivatives(jnp.flip, 1)(X), "derivatives: f must be elementwise, .* other"),
        (lambda: derivatives(jnp.sin, -1), "derivatives: order .* got -1"),
        (lambda: derivatives(jnp.sum, 1)(X), r"derivatives: f must be elementwise, .* shape \(\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call()
