import inspect

import numpy as np
import pytest

from tests.paddle.agreement import assert_same, assert_same_gradients
from tests.paddle.differences import DIFFERENCES, ORDER_OF
from tests.primitives.activations.cases import ACTIVATIONS

NAMES = ["tanh", *ACTIVATIONS]
# Quarters reach every kink below, and 20 is softplus's threshold.
POINTS = np.concatenate([np.arange(-7, 7.1, 0.25), np.linspace(-4.9, 5.3, 23), [19.5, 20, 20.5]])
# These have defaults or constants that Paddle rounds to float32.
ROUNDED = {"selu", "stanh", "hardsigmoid"}
OTHER_PARAMETERS = [
    ("softplus", {"beta": 2.5, "threshold": 5.0}),
    ("gelu", {"approximate": True}),
    ("gelu", {"approximate": "tanh"}),
    ("elu", {"alpha": 0.75}),
    ("celu", {"alpha": 1.5}),
    ("selu", {"scale": 1.25, "alpha": 2.0}),
    ("stanh", {"scale_a": 0.5, "scale_b": 3.0}),
    ("leaky_relu", {"negative_slope": 0.25}),
    ("hardsigmoid", {"slope": 0.25, "offset": 0.75}),
    ("hardtanh", {"min": -2.0, "max": 0.5}),
    ("softshrink", {"threshold": 1.25}),
    ("hardshrink", {"threshold": 1.25}),
    ("thresholded_relu", {"threshold": 0.5, "value": -2.0}),
]


@pytest.mark.parametrize(
    ("name", "parameters"), [(name, {}) for name in NAMES] + OTHER_PARAMETERS, ids=str
)
def test_values_and_every_order(ours, theirs, name, parameters):
    def f(library, x):
        return getattr(library, name)(x, **parameters)

    tolerance = 2e-7 if name in ROUNDED and not parameters else 1e-12
    # Paddle's second order at this kink is in the table of differences.
    points = POINTS[POINTS != 0] if name == "leaky_relu" else POINTS
    assert_same_gradients(ours, theirs, f, [points], ORDER_OF[name], tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_float32_values(ours, theirs, name):
    assert_same(ours, theirs, lambda x: getattr(x, name)(x.tensor(POINTS, np.float32)), 2e-6)


@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "softplus", "elu", "celu", "silu", "leaky_relu"]
)
def test_plain_nesting(ours, theirs, name):
    # The next order of these two is in the table of differences.
    order = {"silu": 2, "leaky_relu": 1}.get(name, ORDER_OF[name])

    def derivative(library):
        return library.D(getattr(library, name), order)(library.tensor(POINTS))

    assert_same(ours, theirs, derivative, 1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_nan_and_infinities_differ_only_as_listed(ours, theirs, name):
    points = np.resize([np.nan, -np.inf, np.inf], POINTS.shape).astype(np.float32)
    our, their = (x.numpy(getattr(x, name)(x.tensor(points)))[:3] for x in (ours, theirs))
    differing = points[:3][~np.isclose(our, their, equal_nan=True)]
    listed = {d.example for d in DIFFERENCES if name in d.each_f}
    assert [x for x in map(str, points[:3]) if f"f(f64({x}))" in listed] == [*map(str, differing)]


@pytest.mark.parametrize("name", NAMES)
def test_parameters_have_paddles_names_order_and_defaults(ours, theirs, name):
    def parameters(library):
        found = list(inspect.signature(getattr(library, name)).parameters.values())[1:]
        return [(p.name, p.default) for p in found if p.name not in ("name", "out", "inplace")]

    assert parameters(ours) == parameters(theirs)


@pytest.mark.parametrize(("name", "value"), [("celu", 0.0), ("softshrink", -1.0)])
def test_both_refuse_a_meaningless_parameter(ours, theirs, name, value):
    for library in (ours, theirs):
        with pytest.raises((ValueError, ZeroDivisionError)):
            getattr(library, name)(library.tensor(POINTS), value)
