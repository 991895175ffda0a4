import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxops import truncated_gaussian_random
from tests.primitives.samplers.random_reference import truncated_quantile, uniforms

KEY = jax.random.key(11)
INF = np.inf
# mean, std, a, b
CASES = [
    (0, 1, -2, 2),
    (1, 3, -2, 2),
    (0, 1, 0, INF),
    (0, 1, -INF, INF),
    (0, 0.001, -2, 2),
    (0, 1e6, -2, 2),
    (0, 1, -1e-7, 3e-7),
    (0, 1, 0.01, 3),
    (0, 1, 1, 1.01),
    (0, 1, 5, 6),
    (0, 1, -6, -5),
    (0, 1, 30, INF),
    (2, 0.5, -INF, -40),
    (-1000, 1, 0, 1e-4),
    (-1e6, 1, 0, INF),
]


@jax.jit
def few(*parameters):
    return truncated_gaussian_random(KEY, (6,), *parameters)


@jax.jit
def many(*parameters):
    return truncated_gaussian_random(KEY, (100_000,), *parameters)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_stream_is_pinned_to_exact_quantiles(case, dtype):
    case = np.array(case, dtype)
    with mpmath.workdps(60):
        expected = [float(truncated_quantile(u, *case.tolist())) for u in uniforms(KEY, 6)]
    with jax.enable_x64(dtype == np.float64):
        got = few(*case)
    eps = float(np.finfo(dtype).eps)
    np.testing.assert_allclose(got, expected, rtol=8 * eps, atol=8 * eps * np.ptp(expected))


def log_tail_cdf(x, a, b):
    """The CDF on [a, b] with a ≥ 0, through log tails."""
    log_tail = stats.norm.logsf
    return np.expm1(log_tail(x) - log_tail(a)) / np.expm1(log_tail(b) - log_tail(a))


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (np.float32, 0, 2),
        (np.float32, 5, 6),
        (np.float32, 10, 11),
        (np.float32, 30, INF),
        (np.float32, 1, 1.001),
        (np.float32, 0, 1e-20),
        (np.float64, 1000, INF),
        (np.float64, 1e5, 1e5 + 2e-5),
        (np.float64, 3, 3 + 1e-9),
    ],
)
def test_kolmogorov_smirnov(dtype, a, b):
    a, b = np.array([a, b], dtype).tolist()
    cdf = stats.uniform(a, b - a).cdf if b < 1e-9 else lambda x: log_tail_cdf(x, a, b)
    with jax.enable_x64(dtype == np.float64):
        upper, lower = (np.asarray(many(*dtype([0, 1, *ab])), float) for ab in ((a, b), (-b, -a)))
    for draws in (upper, -lower):
        assert a <= draws.min() <= draws.max() <= b
        assert stats.kstest(draws, cdf).pvalue > 1e-3


def test_default_bounds_and_bfloat16_tails():
    draws = truncated_gaussian_random(KEY, (100_000,))
    assert stats.kstest(draws, stats.truncnorm(-2, 2).cdf).pvalue > 1e-3
    halves = truncated_gaussian_random(KEY, (100_000,), a=-9, b=9, dtype=jnp.bfloat16)
    assert halves.min() < -3.5
    assert halves.max() > 3.5


def test_a_distant_bound_does_not_attract_the_draws():
    draws = np.asarray(many(*np.float32([0, 1, 5.5, 1e6])), float)
    assert draws.mean() == pytest.approx(5.67141, abs=4 * 0.16692 / 100_000**0.5)
    assert draws.std() == pytest.approx(0.16692, rel=0.02)


def test_wide_bounds_give_no_outliers():
    for key in jax.random.split(KEY, 8):
        assert np.abs(truncated_gaussian_random(key, (2**22,), std=0.001)).max() < 0.007


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ((0.5, 0, -2, 2), 0.5),
        ((3, 0, -2, 2), 2),
        ((-3, 0, -2, INF), -2),
        ((2, 0, -2, 2), 2),
        ((0, 1, 7, 7), 7),
        ((0, 1, 0, 0), 0),
        ((0, 0, -1, -1), -1),
        ((0, 1, INF, INF), INF),
        ((0, 1, 2, 1), np.nan),
        ((0, 1, np.nan, 1), np.nan),
        ((0, 1, 0, np.nan), np.nan),
    ],
)
def test_degenerate_and_invalid_traced_parameters(case, expected):
    np.testing.assert_array_equal(few(*np.float32(case)), np.full(6, expected))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"a": 3}, "a must not exceed b, got a=3.0, b=2.0"),
        ({"b": np.array([2, -5])}, r"a must not exceed b, got a=-2.0, b=-5.0 at index \(1,\)"),
        ({"b": np.nan}, "b must not be NaN"),
    ],
)
def test_invalid_concrete_bounds(bounds, message):
    with pytest.raises(ValueError, match=f"^truncated_gaussian_random: {message}"):
        truncated_gaussian_random(KEY, (2,), **bounds)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_bound_past_float32_is_refused_only_if_the_draws_would_be_there_too():
    for name, a, b in [("a", 1e39, np.inf), ("b", -np.inf, -1e39)]:
        with pytest.raises(ValueError, match=f"{name} must fit float32"):
            truncated_gaussian_random(KEY, (2,), a=a, b=b)
    assert np.isfinite(truncated_gaussian_random(KEY, (2,), a=-1e39, b=1e39)).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_route_gives_the_same_bits(dtype):
    """Concrete, traced scalar, array and mapped parameters each lower differently."""
    rng = np.random.default_rng(0)
    bounds = np.sort(rng.normal(0, 3, (2, 40)), axis=0)
    cases = np.array([rng.normal(size=40), rng.uniform(0.1, 3, 40), *bounds], dtype).T

    def draw(*parameters):
        return truncated_gaussian_random(KEY, (1001,), *parameters)

    with jax.enable_x64(dtype == np.float64):
        mapped, jitted = np.asarray(jax.jit(jax.vmap(draw))(*cases.T)), jax.jit(draw)
        for case, expected in zip(cases, mapped, strict=True):
            np.testing.assert_array_equal(draw(*case), expected)
            np.testing.assert_array_equal(jitted(*case), expected)
            np.testing.assert_array_equal(draw(*np.repeat(case[:, None], 1001, axis=1)), expected)
        np.testing.assert_array_equal(jax.jit(lambda: draw(*cases[0].tolist()))(), mapped[0])


def exact_partials(case, orders):
    """Central differences of the exact quantile, in the finite parameters."""
    finite = np.isfinite(case)
    with mpmath.workdps(60):
        (u,) = uniforms(KEY, 1)
        return [
            float(mpmath.diff(lambda *p: truncated_quantile(u, *p), case.tolist(), order.tolist()))
            if finite[order > 0].all()
            else 0
            for order in orders
        ]


def one_draw(parameters):
    return truncated_gaussian_random(KEY, (), *parameters)


gradient, hessian = jax.jit(jax.grad(one_draw)), jax.jit(jax.hessian(one_draw))
UNIT = np.eye(4, dtype=int)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("case", [*CASES[:5], *CASES[7:13], CASES[-1]], ids=str)
def test_pathwise_gradients(case, dtype, tolerance):
    case = np.array(case, dtype)
    with jax.enable_x64(dtype == np.float64):
        got = gradient(case)
    # Only the bounds' own terms may cancel; far in a tail, the small ones must keep their digits.
    slack = tolerance if abs(case[0]) < 10 else 0
    np.testing.assert_allclose(got, exact_partials(case, UNIT), rtol=tolerance, atol=slack / 10)


@pytest.mark.parametrize("case", [(1, 3, -2, 2), (0.5, 2, 7, INF), (0, 1, -6, -5)], ids=str)
@pytest.mark.slow
def test_second_derivatives(case, x64):
    case, (rows, columns) = np.array(case, float), np.triu_indices(4)
    expected = exact_partials(case, UNIT[rows] + UNIT[columns])
    np.testing.assert_allclose(np.asarray(hessian(case))[rows, columns], expected, atol=1e-11)


def test_gradient_at_zero_std_follows_the_clipped_mean():
    np.testing.assert_allclose(gradient(np.float32([3, 0, -2, 2])), [0, 0, 0, 1], atol=1e-12)
    assert gradient(np.float32([1, 0, -2, 2]))[0] == 1


finite = st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False)


@given(finite, finite.map(abs), finite, finite)
def test_draws_stay_within_the_bounds(mean, std, a, b):
    a, b = sorted((a, b))
    draws = few(*np.float32([mean, std, a, b]))
    assert a <= draws.min() <= draws.max() <= b
