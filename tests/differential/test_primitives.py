"""Each kind of equation against nested reverse mode, in float64."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special

import jaxops
from jaxops import LoDTensor, define
from jaxops._differential import interpreter
from tests.compiling import quick_jit
from tests.define import operators
from tests.differential.nested import POINT, assert_agrees, assert_trees_close, nested
from tests.primitives.activations.cases import ACTIVATIONS

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.quick]

W = np.random.default_rng(0).normal(size=(2, 4))
# In so many dimensions the channels of a degree are stacked.
WIDE = np.linspace(-0.7, 0.9, 8)
WIDE_TERMS = [{tuple(2 * row): 1.0 + i for i, row in enumerate(np.eye(8, dtype=int))}]


def spread(x):
    """Four numbers between 0 and 1 that have every derivative."""
    return jnp.sin(x @ np.resize(W, (len(x), 4)) + x[0] * x[1]) * 0.4 + 0.5


@jax.custom_vjp
def cube(u):
    return lax.stop_gradient(u**3)  # Only the rule knows the derivative.


cube.defvjp(lambda u: (cube(u), u), lambda u, ct: (3 * u * u * ct,))


@jax.custom_jvp
def sine(u):
    return lax.stop_gradient(jnp.sin(u))


sine.defjvps(lambda du, y, u: du * sine(u + np.pi / 2))


def each(*functions):
    return lambda u: jnp.stack([function(u) for function in functions])


def scanned(u):
    def step(carry, row):
        a, b, count = carry
        return (jnp.tanh(b * row[0]), a + u[0] * row[1], count + 1), a * count

    (a, b, _), ys = lax.scan(step, (1.0, 2.0, 0), (u, jnp.arange(4.0)), reverse=True)
    return ys + a * b


def sequences(u):
    x = LoDTensor.from_lengths(u[:, None], [[1, 3]])
    return jaxops.sequence_pool(jaxops.sequence_softmax(x).with_data(x.data**2), "max").ravel()


FAST = {
    "exponentials": each(jnp.exp, jnp.expm1, jnp.exp2, jnp.log, jnp.log1p, jax.nn.sigmoid),
    "circular": each(jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan),
    "hyperbolic": each(jnp.tanh, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctanh),
    "powers": each(jnp.sqrt, lax.rsqrt, jnp.cbrt, jnp.square, lambda u: u**-2 + u**1.5 + u**0),
    "special": each(special.erf, special.erfc, special.erfinv, special.gammaln),
    "two operands": lambda u: jnp.arctan2(u, u[0]) + u ** u[1] + 2.0**u + u[2] / u + 3 / u,
    "kinks": lambda u: (
        jnp.abs(u - 0.5) * jnp.maximum(u, u[1] ** 2) + jnp.clip(u, 0.3, 0.6) * jnp.exp(u).max()
    ),
    "steps": lambda u: jnp.floor(5 * u) * u**2 + (5 * u).astype(int) * lax.stop_gradient(u) * u,
    "jax.nn": each(jax.nn.gelu, jax.nn.softplus, jax.nn.silu, jax.nn.relu, jax.nn.softmax),
    "moving": lambda u: jnp.pad(jnp.tile(u[::-1], 2).reshape(2, 4).T, 1, constant_values=2.0) ** 2,
    "joining": lambda u: (
        jnp.concatenate([*jnp.split(u, 2), jnp.ones(1), jnp.stack([u[0], 1.0])]) ** 2
    ),
    "indexing": lambda u: (
        u.at[np.array([0, 9, 2])].get(mode="fill", fill_value=3.0) * u[u.argmin()]
    ),
    "updating": lambda u: u.at[1].set(2.0).at[np.array([0, 0])].add(u[2:] ** 2),
    "sums": lambda u: jnp.cumsum(u) * u.mean() * jnp.sort(u) * jnp.cumprod(u) * u.prod(),
    "matrices": lambda u: jnp.outer(u, u) @ u + jnp.convolve(u, u[:2], "same"),
    "complex": lambda u: jnp.abs(jnp.fft.fft(jnp.exp(1j * u))) + jnp.tanh(u + 1j * u[0]).imag,
    "scan": scanned,
    "cond": lambda u: sum(lax.cond(u[0] > b, jnp.sin, jnp.ones_like, u) for b in (0, 1)),
    "platforms": lambda u: lax.platform_dependent(u, tpu=jnp.cos, default=jnp.sin),
    "remat": lambda u: jax.checkpoint(lambda v: jnp.tanh(v * u))(jax.jit(jnp.exp)(u)),
    "custom rules": each(cube, sine),
    "declared": each(operators.growth, lambda u: operators.hypot(u, u[0])),
    "sequences": sequences,
    "sequence_conv": lambda u: (
        jaxops.sequence_conv(LoDTensor.from_lengths(u[:, None], [[1, 3]]), u[:3, None], u[3:]).data
    ),
    "softmax": each(jaxops.softmax, jaxops.log_softmax, lambda u: u * jaxops.logsumexp(u)),
    "norms": each(lambda u: jaxops.layer_norm(u, 4, u), lambda u: u * jaxops.norm(u)),
    "other norms": lambda u: jaxops.norm(u, p=3) * jaxops.norm(u, p=1) * jaxops.norm(u, p=np.inf),
    "logaddexp": lambda u: jaxops.logaddexp(u, u[0] ** 2),
    "cross_entropy": lambda u: (
        jaxops.cross_entropy(u[None], np.array([2]))
        + jaxops.cross_entropy(u[None], u[None] ** 2, soft_label=True)
    ),
    "binary cross entropy": lambda u: jaxops.binary_cross_entropy_with_logits(u, u[::-1] ** 2),
    "mod": lambda u: jaxops.mod(7 * u, u[0]) ** 2,
    "samplers": lambda u: jaxops.truncated_gaussian_random(jax.random.key(0), (4,), std=u),
}
SLOW = {
    "scatter_mul": lambda u: u.at[3].mul(u[0]),
    "linear in one operand": lambda u: jaxops.tanh_grad(u[1], u),
    "determinant": lambda u: jnp.linalg.slogdet(u.reshape(2, 2) + np.eye(2))[1],
    "cholesky": lambda u: jnp.linalg.cholesky(jnp.outer(u[:2], u[:2]) + np.eye(2)),
}


@pytest.fixture
def no_fallback():
    with mock.patch.object(interpreter, "by_nested_jvp", side_effect=AssertionError("fell back")):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", FAST)
def test_fast_rules(name, no_fallback):
    terms = [(0, 1), (1, 1)] if name in ("samplers", "sums") else [(0, 0), (0, 1), (2, 1)]
    assert_agrees(lambda x: FAST[name](spread(x)), terms)


@pytest.mark.parametrize("name", ["two operands", "joining", "matrices", "scan", "cond"])
def test_fast_rules_on_stacked_channels(name, no_fallback):
    assert_agrees(lambda x: FAST[name](spread(x)), WIDE_TERMS, WIDE)


def test_every_activation(no_fallback):
    functions = each(*(getattr(jaxops, name) for name in ["tanh", *ACTIVATIONS]))
    assert_agrees(lambda x: functions(8 * spread(x) - 4), [(1, 0), (1, 1)])


def test_the_derivative_of_an_activation_inside_f(no_fallback):
    assert_agrees(lambda x: jax.vmap(jax.grad(jaxops.silu))(spread(x)))


@pytest.mark.parametrize("name", SLOW)
@pytest.mark.slow
def test_other_primitives_fall_back(name):
    assert_agrees(lambda x: SLOW[name](spread(x)))


def test_the_fallback_on_stacked_channels():
    unit = np.eye(8, dtype=int)
    terms = [*WIDE_TERMS, *(tuple(unit[i] + unit[i + 1]) for i in range(7))]
    assert_agrees(lambda x: SLOW["cholesky"](spread(x)), terms, WIDE)


def test_a_while_loop():
    def step(carry):
        return carry[0] + 1, carry[2] * carry[1], jnp.sin(carry[2])

    def looped(x):
        return lax.while_loop(lambda carry: carry[0] < 3, step, (0, jnp.ones(4), spread(x)))[1]

    assert_agrees(looped, reference=lambda x: step(step(step((0, jnp.ones(4), spread(x)))))[1])


def test_a_custom_rule_around_a_loop():
    """An iteration with an implicit derivative, as root finders have."""

    @jax.custom_jvp
    def root(u):
        return lax.while_loop(lambda y: (y * y - u).max() > 1e-15, lambda y: (y + u / y) / 2, 1 + u)

    root.defjvps(lambda du, y, u: lax.fori_loop(0, 2, lambda _, t: t / jnp.sqrt(2 * y), du))
    assert_agrees(lambda x: root(spread(x)), reference=lambda x: jnp.sqrt(spread(x)))


def test_a_custom_vjp_whose_rule_calls_one_on_the_cotangent():
    """Implicit layers and adjoint ODE solvers call themselves so."""

    @jax.custom_vjp
    def divide(a, b):
        return lax.stop_gradient(a / b)

    def backward(saved, ct):
        y, b = saved
        return divide(ct, b), -divide(ct * y, b)

    divide.defvjp(lambda a, b: (divide(a, b), (divide(a, b), b)), backward)
    assert_agrees(
        lambda x: divide(x[0] * x[1], 2 + x[0]), reference=lambda x: x.prod() / (2 + x[0])
    )


def test_an_adjoint_ode_solver():
    """y′ = -y² from y(0) = x gives x/(1 + xt), whose second derivative is -2t/(1 + xt)³."""
    times = np.array([0.0, 1.0, 2.0])

    def solution(x):
        return odeint(lambda y, t: -y * y, x, jnp.array(times))

    got = quick_jit(jaxops.laplacian(solution))(0.5)
    np.testing.assert_allclose(got, -2 * times / (1 + 0.5 * times) ** 3, rtol=1e-5)


def test_an_implicit_solver_with_complex_results():
    @jax.custom_vjp
    def divide(a, b):
        return lax.fori_loop(0, 2, lambda _, y: lax.stop_gradient(a / b), a)

    def backward(saved, ct):
        y, b = saved
        share = divide(ct, b)
        return share, -share * y

    divide.defvjp(lambda a, b: (y := divide(a, b), (y, b)), backward)

    def quotient(x, divide=divide):
        y = divide(x * x[::-1] + 1j * x, 2 + 1j * x)
        return (y * y).imag

    expected = jax.hessian(lambda x: quotient(x, jnp.divide))
    got, want = quick_jit(lambda x: (jaxops.laplacian(quotient)(x), expected(x)))(W[0, :2])
    np.testing.assert_allclose(got, np.trace(want, axis1=1, axis2=2), rtol=1e-12)


def test_numpy_points_that_a_jitted_loss_closes_over():
    def loss(scale):
        return jax.vmap(jaxops.laplacian(lambda x: scale * jnp.sin(x).sum()))(W).sum()

    np.testing.assert_allclose(quick_jit(jax.grad(loss))(2.0), -np.sin(W).sum(), rtol=1e-12)


def cubes_through(backward):
    identity = jax.custom_vjp(lambda u: u)
    identity.defvjp(lambda u: (u, None), lambda _, ct: (backward(ct),))
    return jaxops.laplacian(lambda x: jnp.sum(identity(x) ** 3))


@pytest.mark.parametrize(
    "clip",
    [
        lambda ct: ct * jnp.minimum(1, 0.5 / jnp.linalg.norm(ct)),
        lambda ct: jnp.clip(ct, -1, 1),
        lambda ct: jnp.clip(ct, -0.01, 0.01),
    ],
)
def test_a_backward_rule_that_clips_gives_the_true_derivative(clip):
    assert quick_jit(cubes_through(clip))(np.ones(2)) == 12


@pytest.mark.parametrize("rule", [jnp.sign, jnp.round, lambda ct: ct / jnp.linalg.norm(ct)])
def test_a_backward_rule_that_is_no_derivative_is_refused(rule):
    assert np.isnan(quick_jit(cubes_through(rule))(np.ones(2)))
    if rule is jnp.sign:
        with pytest.raises(ValueError, match="custom_vjp in it is not linear"):
            cubes_through(rule)(np.ones(2))


def test_an_opaque_linear_rule_that_cancels_on_constants_is_accepted():
    centred = jax.custom_vjp(lambda u: u - jnp.sum(u * 0.1) / 0.3)
    centred.defvjp(lambda u: (centred(u), None), lambda _, ct: (centred(ct),))
    got = quick_jit(jaxops.laplacian(lambda x: jnp.sum(centred(x) ** 2)))(np.arange(3.0))
    assert got == pytest.approx(4)


def test_mutable_arrays():
    def mutating(x):
        total = jax.new_ref(spread(x))
        total[0] += total[1] ** 2
        return total[...]

    assert_agrees(mutating, reference=lambda x: spread(x).at[0].add(spread(x)[1] ** 2))


def test_a_callback_runs_once_with_the_value():
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x)
        return jnp.sum(x**2)

    assert jaxops.laplacian(f)(POINT) == 4
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [POINT])


def test_a_declared_bilinear_operator_is_a_product(no_fallback):
    outer = define.structured(
        "outer",
        lambda a, b: jnp.outer(a, b),
        infer=lambda a, b: jax.ShapeDtypeStruct((a.size, b.size), a.dtype),
        jvp=("linear", "linear"),
        transpose=(lambda ct, a, b: ct @ b, lambda ct, a, b: a @ ct),
    )
    assert_agrees(lambda x: outer(spread(x), x), reference=lambda x: jnp.outer(spread(x), x))


UNARY = [jnp.tanh, jnp.sin, jaxops.softplus, jax.nn.gelu, jnp.arctan, jnp.square, jnp.flip, sine]
BINARY = [
    jnp.add,
    jnp.multiply,
    lambda u, v: u / (1 + v * v),
    lambda u, v: jnp.where(u > v, u, v[0]),
    lambda u, v: u * (v @ W.T @ W[:, ::-1]) / 4,
    lambda u, v: lax.cond(u[0] > 0, jnp.subtract, lambda u, v: jnp.cos(u), u, v),
    lambda u, v: lax.scan(lambda c, y: (jnp.sin(c + y), c), u[0], v)[1],
]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_programs_and_operators_with_their_weight_gradients(seed):
    random = np.random.default_rng(seed)
    steps = [
        (random.choice(UNARY), random.choice(BINARY), *random.integers(n + 2, size=2))
        for n in range(3)
    ]
    indices = [index for index in np.ndindex(4, 4) if sum(index) <= 3 - seed % 2]
    terms = [
        {indices[i]: random.normal() for i in random.choice(len(indices), 3)} for _ in range(2)
    ]

    def program(x, w):
        values = [x @ w, w[0]]
        for unary, binary, i, j in steps:
            values.append(binary(unary(values[i]), values[j]))
        return sum(values[2:]) * x[0]

    if seed % 2 == 0:
        assert_agrees(lambda x: program(x, W), terms)
        return

    def gradients(method):
        def loss(x, w):
            return sum(jnp.sum(y**2) for y in method(lambda x: program(x, w))(x))

        return quick_jit(jax.value_and_grad(loss, (0, 1)))(POINT, W)

    ours = gradients(lambda f: jaxops.partials(f, *terms))
    assert_trees_close(ours, gradients(lambda f: nested(f, terms)))
