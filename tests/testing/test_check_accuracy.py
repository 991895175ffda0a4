import math
import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxops
from jaxops.testing import check_accuracy
from jaxops.testing._exact import exact_derivatives

EPS = float(np.finfo(np.float32).eps)


def softmax(x):
    weights = [mpmath.exp(v) for v in x]
    return [w / sum(weights) for w in weights]


def test_stock_tanh_fails_on_the_default_points_where_jaxops_passes():
    assert check_accuracy(jaxops.tanh, mpmath.tanh).shape == (5, 96)
    message = r"tanh is inaccurate at order 1: at -?\d+\.\d+, got .* error of .* bound is 64 \("
    with pytest.raises(AssertionError, match=message):
        check_accuracy(jnp.tanh, mpmath.tanh)


@pytest.mark.parametrize("mode", ["reverse", "forward", "taylor"])
def test_errors_are_in_the_manuals_units(mode):
    # At 2, x³ and its derivatives are 8, 12, 12, 6, and so the scales are 32, 36, 24, 6.
    errors = check_accuracy(
        lambda x: x * x * x * (1 + 2.0**-10), lambda x: x**3, 2.0, order=3, bound=1e4, mode=mode
    )
    np.testing.assert_allclose(errors[:, 0] * EPS * 2**10, [8 / 32, 12 / 36, 12 / 24, 1], 1e-2)


def test_the_unit_sums_over_all_operands_and_integers_are_constants():
    # x·y² at (3, 2): each term of the value's scale is 12 or 24, and each slope is a third of its.
    errors = check_accuracy(
        lambda x, n, y: x * y * y * (1 + n * 2.0**-10),
        lambda x, n, y: x * y**2 * n,
        [3.0, 3.0],
        1,
        [2.0],
        order=1,
        bound=math.inf,
    )
    np.testing.assert_allclose(errors * EPS * 2**10, [[1 / 4] * 2, [1 / 3] * 2])


@pytest.mark.parametrize(
    ("reference", "x", "expected"),
    [
        (mpmath.tanh, 350.0, lambda n, x: -2 * (-2) ** n * mpmath.exp(-2 * x)),
        (lambda x: 1e300 + mpmath.exp(x), -700.0, lambda n, x: mpmath.exp(x)),
        (lambda x: (mpmath.exp(x) - 1) / x, 1e-300, lambda n, x: 1 / mpmath.mpf(n + 1)),
        (lambda x: x**9 + mpmath.exp(x / 1e60) - x**9, 1e60, lambda n, x: mpmath.e / x**n),
        (mpmath.log, 1e-50, lambda n, x: -math.factorial(n - 1) / (-x) ** n),
        (
            mpmath.sin,
            1e300,
            lambda n, x: (mpmath.cos(x), -mpmath.sin(x))[1 - n % 2] * (1, -1)[n > 2],
        ),
    ],
    ids=["saturated", "offset", "cancelling", "large terms", "near a pole", "oscillating"],
)
def test_true_derivatives_are_right_in_the_far_tails(reference, x, expected):
    derivatives = exact_derivatives(reference, [np.float64(x)], 4).derivatives[:, 0, 0]
    for n in range(1, 5):
        assert abs(derivatives[n] / expected(n, mpmath.mpf(x)) - 1) < 1e-15


def test_derivatives_that_are_exactly_zero_are_no_finding():
    errors = check_accuracy(
        lambda x: x**3 * (x - 1) ** 7, lambda x: x**3 * (x - 1) ** 7, [0.0, 1.0]
    )
    assert errors.max() < 1e-3


def test_a_nan_fails_but_underflow_and_overflow_do_not():
    def exp(x):
        return jnp.where(x == 1, jnp.nan, jnp.exp(x))

    errors = check_accuracy(exp, mpmath.exp, [-200.0, 200.0, 1.0], order=0, bound=math.inf)
    assert errors.tolist() == [[0, 0, math.inf]]


def test_a_function_of_a_vector_is_measured_along_each_element():
    def ours(x):
        return jaxops.sequence_softmax(jaxops.LoDTensor(x, [[0, 3]]))

    points = [[0.5, -1.0, 2.0], [0.0, 20.0, -3.0]]
    assert check_accuracy(ours, softmax, points, order=2).shape == (3, 2)
    message = r"order 1: at \[0.0, 20.0, -3.0\], along operand 0\[1\], in element 1 of the result"
    with pytest.raises(AssertionError, match=message):
        check_accuracy(jax.nn.softmax, softmax, points, order=2)


def test_a_loss_takes_integer_labels():
    with pytest.raises(AssertionError, match=r"loss .* order 0: at \(\[12.0, 0.0\], 0\), got"):
        check_accuracy(
            lambda x, label: jax.nn.logsumexp(x) - x[label],
            lambda x, label: -mpmath.log(softmax(x)[label]),
            [[12.0, 0.0]],
            [1, 0],
            order=0,
            name="loss",
        )


def test_the_callers_settings_neither_matter_nor_change():
    with jaxops.no_grad(), mpmath.workprec(10):
        assert check_accuracy(jaxops.tanh, mpmath.tanh, 0.1, dtype="float64", order=1).max() < 4
        assert (mpmath.mp.prec, jax.enable_x64.value) == (10, False)


def test_a_result_in_another_dtype_fails():
    with pytest.raises(AssertionError, match="gives float32 for operands of float64"):
        check_accuracy(lambda x: x.astype("float32"), lambda x: x, 1.0, dtype="float64")


def test_on_a_kink_the_reference_chooses_the_side():
    check_accuracy(jaxops.relu, lambda x: x if float(x) > 0 else 0, 0.0, order=1)
    with pytest.raises(AssertionError, match=r"order 1: at 0.0, got 0.0, expected 1.0"):
        check_accuracy(jaxops.relu, lambda x: x if float(x) >= 0 else 0, 0.0, order=1)


@pytest.mark.parametrize(
    ("reference", "x", "message"),
    [
        (abs, 0.0, "at 0.0, the reference for sin is not smooth"),
        (lambda x: x if x > 1 else 0, 1.0, "is not smooth"),
        (lambda x: mpmath.sin(x) + max(x - 1, 0) ** 2, 1.0, "is not smooth"),
        (mpmath.log, -1.0, r"at -1.0, the reference for sin gives \(.*j\)"),
        (lambda x: 1 / x, 0.0, "raises ZeroDivisionError"),
        (lambda x: [x, x], 1.0, "gives 2 numbers, but the operator 1"),
        (math.sin, 1.0, "gives a float, which has too few digits"),
        (lambda x: None, 1.0, "must hold numbers, got None"),
    ],
)
def test_a_faulty_reference_is_no_finding_about_the_operator(reference, x, message):
    with pytest.raises(ValueError, match=message):
        check_accuracy(jnp.sin, reference, x, order=2)


@pytest.mark.parametrize(
    ("points", "options", "error", "message"),
    [
        ([[]], {}, ValueError, "not empty"),
        ([[1.0, 2.0], [1.0, 2.0, 3.0]], {}, ValueError, r"got shapes \[\(2,\), \(3,\)\]"),
        ([[1, 2]], {}, ValueError, "got 0; write 1.0"),
        ([np.ones((1, 65))], {}, ValueError, "1 to 64 floating elements, got 65"),
        ([1e50], {}, ValueError, r"points\[0\] .* float32 holds, all finite, got 1e\+50"),
        ([[[1.0], [1.0, 2.0]]], {}, ValueError, r"points\[0\] must be an array"),
        ([1j], {}, TypeError, "float32 holds, got 1j"),
        ([], {"dtype": "int32"}, TypeError, "dtype must be floating or complex, got 'int32'"),
        ([], {"order": -1}, ValueError, "order must be an integer from 0, got -1"),
        ([], {"bound": math.nan}, ValueError, "bound must be a number from 0, got nan"),
        ([], {"mode": "jet"}, ValueError, "mode must be one of .*, got 'jet'"),
    ],
)
def test_bad_arguments(points, options, error, message):
    with pytest.raises(error, match=f"check_accuracy: .*{message}"):
        check_accuracy(jnp.sin, mpmath.sin, *points, **options)


def test_without_mpmath_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpmath", None)
    with pytest.raises(ImportError, match="pip install mpmath"):
        check_accuracy(jnp.sin, abs)
