"""The smooth activations against mpmath, and at the ends of the number line."""

import math

import jax
import numpy as np
import pytest

from jaxops import elu, sigmoid, softplus
from tests.calculus import nested_grad
from tests.primitives.activations.cases import (
    SMOOTH_DEFAULTS,
    SMOOTH_SCALED,
    check_against_definition,
    orders,
)

INF, NAN = math.inf, math.nan
DTYPES = [np.float32, np.float64]


def x_at_decay(name, params, y):
    """The |x| at which the function's tail is about exp(-y)."""
    if name == "gelu" and params:
        root = np.cbrt(y / 0.07135)
        return root - 7.45 / root
    if name == "gelu":
        return np.sqrt(2 * y)
    rates = {
        "softplus": params.get("beta", 1),
        "celu": 1 / params.get("alpha", 1),
        "stanh": 2 * params.get("scale_a", 0.67),
        "tanhshrink": 2,
    }
    return y / abs(rates.get(name, 1))


def sample(name, params, dtype):
    """The bulk, both ends of the dtype, and the stretches where intermediates are subnormal."""
    tiny, largest = float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)
    rng = np.random.default_rng(0)
    sizes = np.concatenate([
        rng.uniform(0, 3, 14),
        rng.uniform(3, 25, 6),
        np.geomspace(1e-9, 0.1, 4),
        tiny * np.array([1, 1.3, 2.1, 4.2, 8.5, 30]),
        np.geomspace(tiny * 1e6, largest / 2, 6),
        np.array([1.5, 2]) ** (1 / 5) / tiny ** (1 / 5),  # Where only 4! keeps softsign's normal.
        x_at_decay(name, params, -math.log(tiny) + np.array([-1, -0.1, 0.3, 1, 2, 4, 8, 14, 22])),
    ])  # fmt: skip
    return np.concatenate([sizes, -sizes, [0]]).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "params"), SMOOTH_DEFAULTS + SMOOTH_SCALED)
def test_orders_0_to_4_are_within_64_eps(name, params, dtype, x64):
    check_against_definition(name, params, sample(name, params, dtype), order=4, bound=64)


# The value and the slope at -inf, then at inf.
LIMITS = {
    "sigmoid": [(0, 0), (1, 0)],
    "log_sigmoid": [(-INF, 1), (0, 0)],
    "softplus": [(0, 0), (INF, 1)],
    "silu": [(0, 0), (INF, 1)],
    "gelu": [(0, 0), (INF, 1)],
    "mish": [(0, 0), (INF, 1)],
    "elu": [(-1, 0), (INF, 1)],
    "selu": [(-1.7580993408473766, 0), (INF, 1.0507009873554805)],
    "softsign": [(-1, 0), (1, 0)],
    "tanhshrink": [(-INF, 1), (INF, 1)],
    "stanh": [(-1.7159, 0), (1.7159, 0)],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "params"), SMOOTH_DEFAULTS)
def test_limits_at_infinity_and_nan(name, params, dtype, x64):
    points = np.array([-INF, INF, NAN], dtype)
    expected = [*([*limit, 0, 0, 0] for limit in LIMITS[name]), [NAN] * 5]
    computed = orders(name, points, 4, **params).T
    np.testing.assert_allclose(computed, expected, rtol=np.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(("name", "params"), SMOOTH_DEFAULTS)
def test_taylor_mode_reaches_order_7(name, params, x64):
    points = np.array([-30.0, -7.3, -1.1, -0.2, 1e-5, 0.6, 2.9, 15.0])
    check_against_definition(name, params, points, order=7, bound=64, mode="taylor")


@pytest.mark.parametrize(
    ("function", "order", "x", "expected"),
    [
        (lambda x: softplus(x, threshold=100), 2, 40.0, 4.248354255291589e-18),
        (elu, 1, -40.0, 4.248354255291589e-18),
        (sigmoid, 5, 0.5, 0.13562017319143043),
    ],
    ids=["one minus a sigmoid", "output plus one", "a chain of rules that ends"],
)
def test_hard_cases(function, order, x, expected, x64):
    assert float(jax.jit(nested_grad(function, order))(x)) == pytest.approx(
        expected, rel=2e-15, abs=0
    )


def test_softplus_is_exactly_linear_only_past_its_threshold(x64):
    points = np.array([1.5, np.nextafter(1.5, 2)])
    at, past = orders("softplus", points, 2, beta=2.0, threshold=3.0).T
    gate = 1 / (1 + math.exp(-3))
    np.testing.assert_allclose(at, [math.log1p(math.exp(3)) / 2, gate, 2 * gate * (1 - gate)])
    assert past.tolist() == [points[1], 1, 0]
