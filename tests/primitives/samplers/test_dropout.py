import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import LoDTensor, dropout, no_grad
from tests.primitives.samplers.stream import words

KEY = jax.random.key(0)
X = np.arange(1, 49, dtype=np.float32).reshape(4, 2, 6)


def kept(shape, p):
    high, low = words(KEY, np.prod(shape, dtype=int)) >> 8
    return (((high << 24) + low) / 2**48 >= p).reshape(shape)


@pytest.mark.parametrize(
    ("axis", "mask_shape"), [(None, X.shape), (-1, (1, 1, 6)), ([2, 0], (4, 1, 6))]
)
def test_the_stream_is_pinned_and_the_mask_varies_along_axis(axis, mask_shape):
    np.testing.assert_array_equal(dropout(KEY, X, 0.75, axis), 4 * X * kept(mask_shape, 0.75))


def test_the_other_modes():
    masked = dropout(KEY, X, 0.25, mode="downscale_in_infer")
    np.testing.assert_array_equal(masked, X * kept(X.shape, 0.25))
    np.testing.assert_array_equal(dropout(None, X, 0.25, training=False), X)
    scaled = dropout(None, X[0, 0], 0.25, training=False, mode="downscale_in_infer")
    np.testing.assert_array_equal(scaled, 0.75 * X[0, 0])


def test_dropped_values_are_zero_whatever_they_were():
    x = np.resize(np.float32([np.inf, np.nan]), X.shape)
    np.testing.assert_array_equal(dropout(KEY, x), np.where(kept(X.shape, 0.5), x, 0))
    np.testing.assert_array_equal(dropout(KEY, x, 0.0), x)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: dropout(KEY, x, 1.0).sum()))(x)
    assert (value, np.abs(gradient).max()) == (0, 0)


def test_half_precision_is_scaled_in_float32_and_the_lod_is_kept():
    y = dropout(KEY, LoDTensor(X.astype(jnp.bfloat16), [[0, 1, 4]]), 0.1)
    expected = (X / 0.9 * kept(X.shape, 0.1)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(y.data, expected, strict=True)
    assert y.lod[0].tolist() == [0, 1, 4]


@pytest.mark.parametrize("training", [True, False])
def test_the_grad_mode_is_followed(training):
    def frozen(x):
        with no_grad():
            return dropout(KEY, x, 0.0, training=training)

    assert jax.grad(frozen)(1.0) == 0


def test_a_shared_mask_under_explicit_sharding():
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        y = dropout(KEY, jax.device_put(X, P("x", None, "y")), axis=0)
        assert jax.typeof(y).sharding.spec == P("x", None, "y")
    np.testing.assert_array_equal(y, 2 * X * kept((4, 1, 1), 0.5))


@pytest.mark.parametrize("training", [True, False])
def test_an_invalid_traced_probability_gives_nan(training):
    traced = jax.vmap(lambda p: dropout(KEY, X, p, training=training))
    assert np.isnan(traced(np.float32([-0.1, 1.5, np.nan]))).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"p": 1.5}, ValueError, "p must be from 0 to 1, got p=1.5"),
        ({"p": np.ones(2)}, ValueError, "p must be one number"),
        ({"axis": 3}, ValueError, "axis must be within the 3 axes of x, got 3"),
        ({"axis": 0.5}, TypeError, "axis must be static integers"),
        ({"mode": "up"}, ValueError, "mode must be one of"),
        ({"training": "no"}, TypeError, "training must be a bool"),
        ({"key": None}, TypeError, "key must be"),
        ({"key": X}, TypeError, "key must be"),
        ({"x": [1.0]}, TypeError, "x must be an array"),
        ({"x": 1j}, TypeError, "x must be real"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=f"^dropout: {message}"):
        dropout(**{"key": KEY, "x": X, **changes})
