"""The normalisations and losses against mpmath, in the tails and in long rows."""

import math
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import binary_cross_entropy_with_logits as binary_cross_entropy
from jaxops import cross_entropy, layer_norm, log_softmax, logaddexp, logsumexp, norm, softmax
from jaxops.testing import check_accuracy
from jaxops.testing._probe import quick_jit
from tests.calculus import nested_grad
from tests.compiling import gpu_jit, quick_compilation
from tests.primitives.rowwise import definitions

INF = math.inf
on_both = pytest.mark.parametrize("jit", [jax.jit, gpu_jit], ids=["own", "gpu"])

# The largest probability rounds to 1 from a gap of 17 in float32, and of 37 in float64.
LOGITS = [
    [0.3, -1.2, 0.8], [0, 0, 0], [1000.5, 999, 1001], [3, 0, 0], [16.5, 0, -1], [0, -17.5, -19],
    [-1, 36.5, 0], [0, -70, -71], [0.5, -0.5, -70], [-2000, 0, 1],
]  # fmt: skip
VECTORS = [
    [0.3, -1.2, 0.8], [1e-20, -3e-20, 4e-20], [1000, 1000.0625, 1000.25], [3e30, 4e30, -1e30],
    [5, 0.4, -0.7], [0.4, -1e3, 1.1], [0.4, -0.7, 1e7], [1e-8, 1, 0.6],
]  # fmt: skip
BESIDE_TINY = [[0.3, -1.2, 0.8], [1, -1, 1], [1e-4, 1, 0.6], [0.6, -1e-8, 1], [0.4, -1e3, 1.1]]
PAIRS = [[1e-6, 0], [0, -0.7], [20, 0], [-70, 0.5], [1000, 1001]]
SIZES = np.array([1e-9, 0.01, 0.7, 1.5, 20, 80, 700])
SIGNED = np.r_[SIZES, -SIZES]


def exact(definition):
    return partial(definition, lib=definitions.EXACT)


def hard_loss(x, label):
    return -definitions.log_softmax(x, definitions.EXACT)[label]


def with_pos_weight(x, label, pos_weight):
    return binary_cross_entropy(x, label, pos_weight=pos_weight)


CASES = {
    "softmax": (softmax, exact(definitions.softmax), LOGITS),
    "log_softmax": (log_softmax, exact(definitions.log_softmax), LOGITS),
    "logsumexp": (logsumexp, exact(definitions.logsumexp), LOGITS),
    "cross_entropy": (cross_entropy, hard_loss, LOGITS * 2, np.repeat([0, 2], len(LOGITS))),
    "logaddexp": (logaddexp, exact(definitions.logaddexp), [*SIGNED, 3e3], [*0 * SIGNED, 2999]),
    "binary_cross_entropy": (
        with_pos_weight,
        exact(definitions.binary_cross_entropy),
        np.tile(SIGNED, 3),
        np.repeat([0, 0.5, 1], len(SIGNED)),
        np.repeat([1, 1, 1e-3], len(SIGNED)),
    ),
    "layer_norm": (partial(layer_norm, normalized_shape=3), definitions.layer_norm, VECTORS),
    # The fourth derivative at the second vector overflows float32.
    "norm": (norm, definitions.norm, [VECTORS[0], *VECTORS[2:]]),
}
ELEMENTWISE = "logaddexp", "binary_cross_entropy"
VARIANTS = {
    "two classes": (log_softmax, exact(definitions.log_softmax), PAIRS),
    "two features": (partial(layer_norm, normalized_shape=2), definitions.layer_norm, PAIRS),
    "p = 1.5": (partial(norm, p=1.5), partial(definitions.norm, p=1.5), VECTORS[2:]),
    "p = -2": (partial(norm, p=-2), partial(definitions.norm, p=-2), BESIDE_TINY),
    "p = -0.5": (partial(norm, p=-0.5), partial(definitions.norm, p=-0.5), BESIDE_TINY),
    "soft labels": (
        lambda x: cross_entropy(x, np.float32([1, 2**-40, 0]), soft_label=True),
        lambda x: exact(definitions.soft_cross_entropy)(x, np.array([1, 2**-40, 0])),
        LOGITS,
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "mode"),
    [
        *((name, "float32", "reverse") for name in CASES | VARIANTS),
        *((name, "float64", "forward") for name in CASES),
    ],
)
def test_orders_0_to_4_are_within_64_units(name, dtype, mode):
    op, reference, *points = (CASES | VARIANTS)[name]
    with quick_compilation():
        check_accuracy(op, reference, *points, dtype=dtype, mode=mode, name=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "mode", "order"),
    [
        *((name, "float32", "reverse", 4) for name in CASES if name not in ELEMENTWISE),
        # The rules are the same everywhere, and two orders reach every formula.
        *((name, "float32", "reverse", 2) for name in VARIANTS),
        *((name, "float64", "forward", 2) for name in CASES if name not in ELEMENTWISE),
    ],
)
def test_the_formulas_for_a_gpu_are_within_64_units(name, dtype, mode, order, monkeypatch):
    lowering_for_gpu = types.SimpleNamespace(**vars(jax) | {"jit": gpu_jit})
    monkeypatch.setattr("jaxops.testing._check_accuracy.jax", lowering_for_gpu)
    op, reference, *points = (CASES | VARIANTS)[name]
    check_accuracy(op, reference, *points, dtype=dtype, mode=mode, order=order, name=name)


def test_lowering_for_a_gpu_gives_its_own_formulas():
    def uses_exp(jit):
        return "stablehlo.exponential" in jax.jit(jit(softmax)).lower(np.ones(3)).as_text()

    assert uses_exp(partial(gpu_jit, jit=jax.jit))
    assert uses_exp(jax.jit) == (jax.default_backend() == "gpu")


def pair(x):
    return jnp.array([x, 0])


def masked_pair(x):
    """Two classes have a rule of their own, which a third one avoids."""
    return jnp.array([x, 0, -INF])


@on_both
@pytest.mark.parametrize("row", [pair, masked_pair])
def test_hard_cases_of_logits(row, jit):
    def results(x):
        return [
            cross_entropy(row(x - 8), 0),
            log_softmax(row(x))[0],
            jax.grad(lambda x: softmax(row(x))[0])(x),
            nested_grad(lambda x: logsumexp(row(x)), 2)(x),
            nested_grad(logaddexp, 2)(x, 0),
            nested_grad(binary_cross_entropy, 2)(x, 0),
        ]

    expected = [6.1441935e-6, -2.0611536e-9, *[2.0611536e-9] * 4]
    np.testing.assert_allclose(jit(results)(np.float32(20)), expected, rtol=3e-7)


def test_a_masked_class_with_a_soft_label_of_zero_adds_nothing():
    loss = partial(cross_entropy, label=np.float32([1, 0]), soft_label=True)
    value, gradient = quick_jit(jax.value_and_grad(loss))(np.float32([0, -INF]))
    assert (value, gradient.tolist()) == (0, [0, 0])


@on_both
@pytest.mark.parametrize("repeats", [1, 333])
def test_layer_norm_of_offset_constant_and_huge_rows(repeats, jit):
    rows = np.float32([[1000, 1000.0625, 1000.125], [1000.1] * 3, [1e25] * 3, [-3e38, 0, 3e38]])
    expected = [[-1.2224001, 0, 1.2224001], [0] * 3, [0] * 3, [-(1.5**0.5), 0, 1.5**0.5]]
    got = jit(partial(layer_norm, normalized_shape=3 * repeats))(np.tile(rows, repeats))
    np.testing.assert_allclose(got, np.tile(expected, repeats), rtol=3e-7, atol=1e-7)


@on_both
@pytest.mark.parametrize(("repeats", "epsilon"), [(1, 1e-5), (5, 1e-5), (5, 0)])
def test_layer_norm_at_the_largest_floats(repeats, epsilon, jit):
    row = np.tile(np.float32([-3e38, 3e38, 3e38, -3e38]), repeats)
    got = jit(partial(layer_norm, normalized_shape=row.size, epsilon=epsilon))(row)
    np.testing.assert_allclose(got, np.sign(row), rtol=3e-7)


def test_layer_norm_of_tiny_rows_without_epsilon():
    rows = np.tile(np.float32([[3e-38] * 3, [2e-38, 3e-38, 4e-38]]), 333)
    expected = np.tile([[0] * 3, [-(1.5**0.5), 0, 1.5**0.5]], 333)
    np.testing.assert_allclose(layer_norm(rows, 999, epsilon=0), expected, atol=1e-6)


@on_both
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e30), (np.float64, 1e300)])
def test_norm_neither_overflows_nor_underflows(dtype, far, jit, x64):
    scales = np.array([far, 1 / far, np.finfo(dtype).max / 6, np.finfo(dtype).tiny, 0, INF], dtype)
    rows = np.array([3, -4], dtype) * scales[:, None]
    values, gradients = jit(jax.vmap(jax.value_and_grad(norm)))(rows)
    tolerance = 2 * np.finfo(dtype).eps
    np.testing.assert_allclose(values, 5 * scales, rtol=tolerance)
    np.testing.assert_allclose(gradients[:5], [[0.6, -0.8]] * 4 + [[0, 0]], rtol=tolerance)


def up_to_order_4(function, x):
    """The derivatives of the gradient along one direction: forward mode over reverse."""
    direction = np.linspace(1, 2, x.shape[-1], dtype=np.float32)

    def tower(x, order):
        if order == 1:
            return jax.grad(function)(x), []
        last, top, lower = jax.jvp(partial(tower, order=order - 1), [x], [direction], has_aux=True)
        return top, [*lower, last]

    top, lower = quick_jit(jax.vmap(partial(tower, order=4)))(x)
    return np.array([*lower, top])


def test_every_derivative_of_a_norm_of_zero_is_zero():
    def norms(x):
        return norm(x) + norm(x, 3) + norm(x, -2) + norm(x, 1) + norm(x, INF)

    assert not up_to_order_4(norms, np.zeros((1, 3), np.float32)).any()


def test_masks_act_at_every_order_as_very_low_logits_do():
    def everything(x):
        losses = cross_entropy(x, 0) + cross_entropy(x, 2) + logaddexp(x[1], x[2])
        return losses + softmax(x)[0] + log_softmax(x)[2] + logsumexp(x)

    rows = np.float32([[0.5, -1, -INF], [0.5, -1, -300], [1, -INF, -INF], [-INF] * 3])
    orders = up_to_order_4(everything, rows)
    assert np.isfinite(orders).all() and orders[:, 0, :2].all()
    np.testing.assert_array_equal(orders[:, 0], orders[:, 1])
    assert not orders[1:, 2:].any()


@pytest.mark.parametrize(("axis", "jit"), [(0, jax.jit), (1, jax.jit), (1, gpu_jit)])
def test_a_million_float32_terms_sum_as_well_as_in_pairs(axis, jit):
    # Nearly equal terms make the errors of a running sum add up.
    rows = np.resize(np.float32([0.1, 0.13, 0.7]), (2, 10**6))
    weights = np.resize(np.float32([0.3, 0.9]), rows.shape)

    def results(x, weights):
        x, weights = jnp.moveaxis(x, 1, axis), jnp.moveaxis(weights, 1, axis)
        y, pull_back = jax.vjp(partial(log_softmax, axis=axis), x)
        along = [softmax(x, axis), y, *pull_back(weights)]
        return [*(jnp.moveaxis(y, axis, 1) for y in along), norm(x, axis=axis), norm(x, 3, axis)]

    wide = rows.astype(np.float64)
    chances = definitions.softmax(wide, np)
    gradient = weights - chances * weights.sum(1, np.float64, keepdims=True)
    expected = [chances, np.log(chances), gradient, *(definitions.norm(wide, p) for p in (2, 3))]
    got = jit(results)(rows, weights)
    if axis:
        got, expected = [*got, layer_norm(rows, 10**6)], [*expected, definitions.layer_norm(wide)]
    for have, want in zip(got, expected, strict=True):
        assert np.abs(have - want).max() < 1e-6 * np.abs(want).max()
