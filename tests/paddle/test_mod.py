import numpy as np
import pytest

from tests.paddle.agreement import assert_same, assert_same_gradients
from tests.paddle.differences import ORDER_OF


def operands(x_shape, y_shape, dtype=np.float64):
    """Both signs, and divisors clear of 0 and -1, which integers do not survive in Paddle."""
    rng = np.random.default_rng(0)
    y = rng.uniform(2, 9, y_shape) * rng.choice([-1, 1], y_shape)
    return np.asarray(rng.uniform(-1000, 1000, x_shape), dtype), np.asarray(y, dtype)


def call(name, *arrays, **options):
    return lambda library: getattr(library, name)(*map(library.tensor, arrays), **options)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("name", ["mod", "remainder", "floor_mod", "floor_divide"])
def test_values_are_equal(ours, theirs, name, dtype):
    assert_same(ours, theirs, call(name, *operands((50, 1), (20,), dtype)))


@pytest.mark.parametrize("name", ["mod", "floor_divide"])
def test_special_floats(ours, theirs, name):
    values = np.float32([0, 1, -1, 0.1, np.pi, -1e-20, 1e9, np.inf, -np.inf, np.nan])
    assert_same(ours, theirs, call(name, values[:, None], values))


def test_zero_size_and_mixed_floats(ours, theirs):
    assert_same(ours, theirs, call("mod", *operands((0, 2), (1, 2))))
    assert_same(ours, theirs, call("mod", np.float32([7.3]), np.float64([2.1])))


@pytest.mark.parametrize("name", ["mod", "elementwise_mod", "floor_divide"])
def test_every_order(ours, theirs, name):
    def f(library, x, y):
        return getattr(library, name)(x, y)

    x, y = operands((3, 1), (4,))
    assert_same_gradients(ours, theirs, f, [x / 50, y], ORDER_OF[name])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        *[((2, 3, 4, 5), y_shape, 1) for y_shape in [(3, 4), (3, 1), (3, 4, 1)]],
        *[((2, 3, 4, 5), *y) for y in [((2,), 0), ((), 2), ((4, 5), 2), ((4, 5), -1)]],
        ((3, 4), (2, 3, 4, 5), 1),
        ((2, 1, 4), (3,), 1),
        ((2, 3), (2, 3), 1),
    ],
)
def test_the_legacy_axis_rule(ours, theirs, x_shape, y_shape, axis):
    assert_same(ours, theirs, call("elementwise_mod", *operands(x_shape, y_shape), axis=axis))


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [((2, 3, 4, 5), (3, 4), -1), ((2, 3, 4, 5), (4,), -2), ((2, 3), (3,), 2), ((2, 3), (3, 1), 1)],
)
def test_both_refuse_a_misplaced_axis(ours, theirs, x_shape, y_shape, axis):
    for library in (ours, theirs):
        with pytest.raises(ValueError, match=r"(?i)axis|broadcast"):
            call("elementwise_mod", *operands(x_shape, y_shape), axis=axis)(library)
