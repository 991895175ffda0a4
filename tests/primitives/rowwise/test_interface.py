"""Options, edge cases, errors and sharding. tests/paddle compares every option with Paddle."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxops
from jaxops import binary_cross_entropy_with_logits as binary_cross_entropy
from jaxops import cross_entropy, layer_norm, log_softmax, logaddexp, logsumexp, norm, softmax
from jaxops.testing._probe import quick_jit
from tests.compiling import gpu_jit
from tests.primitives.rowwise import definitions

pytestmark = pytest.mark.quick

INF, NAN = math.inf, math.nan
X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)
WEIGHT = np.float32([0.5, 2, 1.25])
LABEL = np.int32([[0, 2], [1, 1], [2, 0], [0, 1]])


def assert_all_close(pairs):
    """``pairs(x)`` lists results beside their expected values, and is compiled once."""
    for i, (got, expected) in enumerate(quick_jit(pairs)(X)):
        assert got.shape == np.shape(expected), i
        np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-7, err_msg=str(i))


def test_axes():
    standardized = definitions.layer_norm(X.reshape(4, 6), 0.5).reshape(X.shape)
    assert_all_close(
        lambda x: [
            (softmax(x, 0), special.softmax(X, 0)),
            (log_softmax(x, -2), special.log_softmax(X, 1)),
            (logsumexp(x), special.logsumexp(X)),
            (logsumexp(x, [2, 0], True), special.logsumexp(X, (0, 2), keepdims=True)),
            (layer_norm(x, [3, 2], x[0].ravel(), x[1], 0.5), standardized * X[0] + X[1]),
            (norm(x, "fro", (0, 2)), np.linalg.norm(X, "fro", (0, 2))),
            (norm(x[0] + 1j * x[1], 3), np.linalg.norm((X[0] + 1j * X[1]).ravel(), 3)),
            *((norm(x, p, 1), np.linalg.norm(X, p, 1)) for p in (0, 1, 0.5, -2, 40, INF, -INF)),
            *(
                (norm(x, p, (2, 0), True), np.linalg.norm(X, p, (2, 0), True))
                for p in ("nuc", 2, -2, 1, -INF)
            ),
        ]
    )


def test_options_of_the_losses():
    logs = special.log_softmax(X, 1)
    losses, kept = -np.take_along_axis(logs, LABEL[:, None], 1)[:, 0], LABEL != 1
    smoothed = 0.7 * losses - 0.3 * logs.mean(1)
    weights, chances = WEIGHT[LABEL], special.expit(X[::-1])
    binary = definitions.binary_cross_entropy(X, chances, WEIGHT[:2], np) * WEIGHT[:, None]

    def pairs(x):
        def loss(label=LABEL, **options):
            return cross_entropy(x, label, axis=1, **options)

        return [
            (loss(reduction="none"), losses),
            (loss(weight=WEIGHT, ignore_index=1), np.average(losses[kept], weights=weights[kept])),
            (loss(np.where(kept, LABEL, -100)), losses[kept].mean()),
            (loss(label_smoothing=0.3, ignore_index=1), smoothed[kept].mean()),
            (loss(0 * LABEL, ignore_index=0), 0.0),
            (loss(chances, soft_label=True, reduction="sum"), -(chances * logs).sum()),
            (cross_entropy(np.exp(logs), LABEL, axis=1, use_softmax=False), losses.mean()),
            (binary_cross_entropy(x, chances, WEIGHT[:, None], "mean", WEIGHT[:2]), binary.mean()),
        ]

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_all_close(pairs)


@pytest.mark.parametrize("ignored", [-100, -1, 7])
def test_a_mean_is_that_of_the_labels_that_count(ignored):
    x = np.float32([[1, 2, 0.5], [3, 0.4, 0], [0, 1, -1], [2, 2, 1]])
    label, rows = np.int32([ignored, 1, 2, ignored]), slice(1, 3)
    value, gradient = jax.value_and_grad(cross_entropy)(x, label, ignore_index=ignored)
    assert value == pytest.approx(2.56228, abs=1e-5)
    expected = np.pad(special.softmax(x[rows], 1) - np.eye(3)[1:], [(1, 1), (0, 0)]) / 2
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


def test_the_binary_mean_is_that_of_the_labels_that_count():
    x, label = np.float32([1, -2, 0.5, 3]), np.float32([-100, 1, 0, -100])
    expected = definitions.binary_cross_entropy(x[1:3], label[1:3], 1, np).mean()
    assert binary_cross_entropy(x, label) == pytest.approx(expected, rel=1e-6)
    assert binary_cross_entropy(x, 0 * x - 100) == 0


@pytest.mark.parametrize(("length", "jit"), [(3, quick_jit), (4200, quick_jit), (3, gpu_jit)])
def test_infinities_and_nan(length, jit):
    rows = np.full((4, length), -INF, np.float32)
    rows[:, 0], rows[:, 1] = [-INF, 2, 0, 0], [-INF, -INF, INF, NAN]

    def results(x):
        first = np.zeros(4, np.int32)
        return [
            softmax(x)[:, 0],
            log_softmax(x)[:, 0],
            logsumexp(x, 1),
            cross_entropy(x, first, reduction="none"),
        ]

    expected = [[0, 1, NAN, NAN], [-INF, 0, NAN, NAN], [-INF, 2, INF, NAN], [INF, 0, NAN, NAN]]
    np.testing.assert_array_equal(jit(results)(rows), expected)


def test_limits_and_empty_rows():
    ends, label = np.float32([-INF, -INF, INF, INF]), np.float32([0, 1, 0, 1])
    assert_all_close(
        lambda x: [
            (logaddexp(ends, np.float32([-INF, 1, 1, INF])), np.array([-INF, 1, INF, INF])),
            (binary_cross_entropy(ends, label, reduction="none"), np.array([0, INF, INF, 0])),
            (jax.grad(binary_cross_entropy)(ends, label), np.array([0, -0.25, 0.25, 0])),
            (cross_entropy(np.float32([0, 1, -INF]), 2, np.float32([1, 1, 0])), 0.0),
            (softmax(x[0, 0, 0]), 1.0),
            (softmax(x[:0], 0), X[:0]),
            (logsumexp(x[:0], 0), np.full((3, 2), -INF)),
            (norm(x[:0], -INF), 0.0),
            (norm(np.float32([0, 1]), -1), 0.0),
            (layer_norm(x[:, :0], (0, 2)), X[:, :0]),
            (jax.grad(lambda x: layer_norm(x, 1).sum())(x[0, :, :1]), np.zeros((3, 1))),
        ]
    )


def test_a_traced_label_out_of_range_gives_nan_in_the_loss_and_its_gradient():
    labels = np.int32([0, -1, 3, -100])
    losses, gradients = quick_jit(jax.vmap(jax.value_and_grad(cross_entropy)))(X[..., 0], labels)
    assert np.isnan(losses).tolist() == np.isnan(gradients).all(1).tolist() == [0, 1, 1, 0]
    assert losses[3] == 0 and not gradients[3].any()


def test_dtypes_and_lods():
    def dtypes(half, whole):
        return [
            softmax(whole),
            log_softmax(half, dtype="float32"),
            layer_norm(half, 3, WEIGHT),
            cross_entropy(half, whole[0]),
            binary_cross_entropy(half, whole > 0),
            norm(half, dtype=jnp.bfloat16),
        ]

    results = jax.eval_shape(dtypes, np.ones(3, np.float16), np.ones(3, np.int32))
    assert [y.dtype.name for y in results] == [*["float32"] * 3, *["float16"] * 2, "bfloat16"]

    x = jaxops.LoDTensor(X, [[0, 1, 4]])
    for function in (softmax, log_softmax, lambda x: layer_norm(x, 2), lambda x: logaddexp(x, 0)):
        assert jax.eval_shape(function, x).lod[0].shape == (3,)


def test_no_grad_stops_the_gradient_of_every_operand():
    def total(x, weight):
        losses = cross_entropy(x, 0, weight, reduction="sum") + binary_cross_entropy(x, x, weight)
        return losses + layer_norm(x, 3, weight, weight)[0] + norm(x, 1) + logsumexp(x)

    assert not np.any(quick_jit(jax.grad(jaxops.no_grad()(total), (0, 1)))(X[0, :, 0], WEIGHT))


def test_a_call_outside_a_pallas_kernel_does_not_stand_in_for_one_inside():
    def kernel(x, result):
        result[...] = binary_cross_entropy(x[...], x[...], reduction="none")

    x = np.ones(8, np.float32)
    binary_cross_entropy(x, x, reduction="none")
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    assert "custom_jvp_call" in str(jax.make_jaxpr(call)(x))


@pytest.mark.parametrize(("axis_type", "classes"), [(AxisType.Auto, 17), (AxisType.Explicit, 3)])
def test_batch_axes_are_not_gathered(axis_type, classes):
    def loss(x, label, weight):
        y = layer_norm(log_softmax(x, 1).swapaxes(1, 2), classes, weight, weight).swapaxes(1, 2)
        hard = cross_entropy(y, label, weight, ignore_index=1, axis=1)
        soft = cross_entropy(x, softmax(y, 1), soft_label=True, axis=1)
        rows = logsumexp(x, 1) * norm(x, axis=1)
        return hard + soft + binary_cross_entropy(rows, label > 0), rows

    x = np.random.default_rng(0).normal(size=(4, classes, 2)).astype(np.float32)
    operands = x, LABEL, np.linspace(1, 2, classes, dtype=np.float32)
    function = jax.value_and_grad(loss, has_aux=True)
    expected = quick_jit(function)(*operands)
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    specs = P("x", None, "y"), P("x"), P()
    with jax.set_mesh(mesh):
        operands = jax.device_put(operands, tuple(NamedSharding(mesh, spec) for spec in specs))
        compiled = quick_jit(function).lower(*operands).compile()
        got = compiled(*operands)
    text = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert not re.search(r"\[\d.* all-reduce\(", text), "only the loss's sums cross devices"
    assert got[0][1].sharding.spec == P("x", "y")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_rows_that_are_sharded_are_gathered():
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))):
        results = quick_jit(lambda x: [norm(x), logsumexp(x)])(
            jax.device_put(X, P(None, None, "x"))
        )
    np.testing.assert_allclose(results, [np.linalg.norm(X), special.logsumexp(X)], rtol=1e-6)


ROWS = X[..., 0]
ERRORS = [
    (lambda: softmax([1.0]), "softmax: x must be an array or a number, got list"),
    (lambda: softmax(1j), "softmax: x must be real, got dtype complex"),
    (lambda: softmax(X, 3), "softmax: axis must be from -3 to 2, got 3"),
    (lambda: softmax(X, (0, 1)), "softmax: axis must be a concrete integer, got (0, 1)"),
    (lambda: log_softmax(X, dtype="int32"), "log_softmax: dtype must be floating"),
    (lambda: logsumexp(X, [0, -3]), "logsumexp: axis must not name an axis twice, got [0, -3]"),
    (lambda: logsumexp(X, 0, X), "logsumexp: keepdim must be a bool"),
    (lambda: norm(X, "two"), "norm: p must be a number, 'fro' or 'nuc', got 'two'"),
    (lambda: norm(X, NAN), "norm: p must not be NaN"),
    (lambda: norm(X, "nuc"), "norm: p='nuc' needs two axes, got axis=None for x of shape"),
    (lambda: norm(X, 3, (0, 1)), "norm: over two axes, p must be one of"),
    (lambda: layer_norm(X, 3), "layer_norm: normalized_shape must be the last sizes of x's shape"),
    (lambda: layer_norm(X, 2.0), "layer_norm: normalized_shape must be a concrete integer"),
    (lambda: layer_norm(X, 2, bias=WEIGHT), "layer_norm: bias must have shape (2,), got (3,)"),
    (lambda: layer_norm(X, 2, epsilon=-1), "layer_norm: epsilon must not be negative, got -1"),
    (lambda: cross_entropy(1.0, 0), "cross_entropy: input must have an axis of classes"),
    (lambda: cross_entropy(np.ones(0), 0), "cross_entropy: input must have a class along axis 0"),
    (lambda: cross_entropy(WEIGHT, 3), "must be from 0 to 2, or the ignore_index -100, got 3"),
    (lambda: cross_entropy(ROWS, ROWS), "float32; for a distribution, pass soft_label=True"),
    (lambda: cross_entropy(ROWS, LABEL), "label must have shape (4,) or (4, 1) for input of shape"),
    (lambda: cross_entropy(ROWS, WEIGHT, soft_label=True), "a soft label must have the shape of"),
    (lambda: cross_entropy(X, X, ignore_index=0, soft_label=True), "ignore_index needs hard"),
    (lambda: cross_entropy(WEIGHT, 0, ROWS), "cross_entropy: weight must have shape (3,)"),
    (lambda: cross_entropy(WEIGHT, 0, ignore_index=None), "ignore_index must be a concrete"),
    (lambda: cross_entropy(WEIGHT, 0, label_smoothing=2), "label_smoothing must be from 0 to 1"),
    (lambda: cross_entropy(WEIGHT, 0, reduction=None), "reduction must be 'mean', 'sum' or 'none'"),
    (lambda: binary_cross_entropy(WEIGHT[:, None], WEIGHT), "label must have the shape of logit"),
    (lambda: binary_cross_entropy(X, X, pos_weight=WEIGHT), "pos_weight must broadcast to the"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
