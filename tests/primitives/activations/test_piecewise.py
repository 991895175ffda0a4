"""The piecewise activations, and the side that every activation takes at a kink."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks import references
from tests.primitives.activations.cases import case, check_against_definition, orders

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *map(case, references.PIECEWISE),
        case("leaky_relu", negative_slope=-2.0),
        case("hardsigmoid", slope=-0.25, offset=0.75),
        case("hardtanh", min=-3.0, max=INF),
        case("softshrink", threshold=3.0),
        case("hardshrink", threshold=3.0),
        case("thresholded_relu", threshold=-3.0, value=7.0),
    ],
)
def test_orders_0_to_3_on_and_beside_every_kink(name, params):
    kinks = np.array([-3, -1, -0.5, 0, 0.5, 1, 3, 6])
    points = np.float32([*kinks, *(kinks - 0.01), *(kinks + 0.01), -3e38, 1e-30, 3e38])
    check_against_definition(name, params, points, order=3, bound=4)


@pytest.mark.parametrize(
    ("name", "params", "slopes"),
    [
        ("relu", {}, {0: 0}),
        ("relu6", {}, {0: 0, 6: 0}),
        ("leaky_relu", {}, {0: 1}),
        ("hardswish", {}, {-3: 0, 3: 1}),
        ("hardsigmoid", {}, {-3: 0, 3: 0}),
        ("hardtanh", {}, {-1: 0, 1: 0}),
        ("softshrink", {}, {-0.5: 0, 0.5: 0}),
        ("hardshrink", {}, {-0.5: 1, 0.5: 1}),
        ("thresholded_relu", {}, {1: 0}),
        ("elu", {"alpha": 0.25}, {0: 0.25}),
        ("celu", {"alpha": 0.3}, {0: 1}),
        ("selu", {"scale": 1.5, "alpha": 2.0}, {0: 3}),
        ("softsign", {}, {0: 1}),
    ],
)
def test_slopes_at_kinks_are_paddles(name, params, slopes):
    assert orders(name, np.float32([*slopes]), 1, **params)[1].tolist() == [*slopes.values()]


@pytest.mark.parametrize(
    ("name", "params", "limits"),
    [
        ("relu", {}, [0, INF]),
        ("relu6", {}, [0, 6]),
        ("leaky_relu", {}, [-INF, INF]),
        ("leaky_relu", {"negative_slope": 0}, [0, INF]),
        ("leaky_relu", {"negative_slope": 1e-40}, [-INF, INF]),
        ("hardswish", {}, [0, INF]),
        ("hardsigmoid", {"slope": 0}, [0.5, 0.5]),
        ("hardsigmoid", {"slope": -1e-40}, [1, 0]),
        ("stanh", {"scale_a": 1e-40, "scale_b": 2}, [-2, 2]),
        ("hardsigmoid", {}, [0, 1]),
        ("hardtanh", {}, [-1, 1]),
        ("softshrink", {}, [-INF, INF]),
        ("hardshrink", {}, [-INF, INF]),
        ("thresholded_relu", {}, [0, INF]),
        ("celu", {"alpha": 2}, [-2, INF]),
        ("celu", {"alpha": -2}, [-INF, INF]),
    ],
)
def test_limits_at_infinity_and_nan(name, params, limits):
    result = getattr(jaxops, name)(np.float32([-INF, INF, NAN]), **params)
    np.testing.assert_array_equal(result, [*limits, NAN])


def test_a_flat_piece_stops_an_infinite_gradient():
    assert jax.jit(jax.grad(lambda x: jnp.sqrt(jaxops.relu(x))))(-1.0) == 0


@pytest.mark.parametrize(
    ("name", "params"), [("stanh", {"scale_a": 0}), ("hardsigmoid", {"slope": 0, "offset": 0})]
)
def test_a_zero_factor_gives_a_constant(name, params):
    assert orders(name, np.float32([-INF, 1, INF]), 2, **params).tolist() == [[0, 0, 0]] * 3


def test_value_and_slope_pick_the_same_piece_in_half_precision():
    just_above = jnp.bfloat16(0.1)  # 0.10009765625
    function = jax.value_and_grad(lambda x: jaxops.thresholded_relu(x, threshold=0.1))
    assert jax.jit(function)(just_above) == (just_above, 1)
