import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxops import LoDTensor, sequence_softmax
from tests.primitives.sequence import loops


def test_paddles_example_keeps_every_level():
    lod = [[0, 2, 3], [0, 2, 2, 5]]
    y = sequence_softmax(LoDTensor(loops.column().data, lod))
    np.testing.assert_allclose(y.data[:, 0], [0.2689, 0.7311, 0.0900, 0.2447, 0.6652], atol=5e-5)
    assert [level.tolist() for level in y.lod] == lod


def test_skewed_lengths_with_traced_offsets_and_spare_rows():
    offsets = loops.offsets_of([3, 0, 900, 1, 0, 17, 0])
    x = np.random.default_rng(0).normal(size=930).astype(np.float32)
    x[921:] = np.inf
    y = jax.jit(lambda x, o: sequence_softmax(LoDTensor(x, [o], spare_rows=True)).data)(x, offsets)
    np.testing.assert_allclose(y[:921], loops.softmax(x.astype(float), offsets), rtol=2e-6)
    np.testing.assert_array_equal(y[921:], 0)


def test_values_that_are_not_finite_stay_in_their_sequence():
    x = np.float32([np.nan, 1, -np.inf, 3e38, np.inf, 0, -np.inf, -3e38, -3e38])
    y = sequence_softmax(LoDTensor.from_lengths(x, [[2, 2, 2, 1, 2]]))
    np.testing.assert_array_equal(y.data, [np.nan, np.nan, 0, 1, np.nan, np.nan, np.nan, 0.5, 0.5])


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_derivatives_survive_where_a_probability_rounds_to_one(mode):
    def winner(t):
        return sequence_softmax(LoDTensor(jnp.stack([t, 0.0, 1.0]), [[0, 3]])).data[0]

    def exact(t):
        return 1 / (1 + (1 + mpmath.e) * mpmath.exp(-t))

    both = jax.jit(jax.vmap(lambda t: (mode(winner)(t), mode(mode(winner))(t))))
    points = [-30.0, 0.5, 2.5, 30.0]
    for order, got in enumerate(both(np.float32(points)), start=1):
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(exact, t, order)) for t in points]
        np.testing.assert_allclose(got, expected, rtol=2e-6)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.int32, np.float32), (jnp.bfloat16, jnp.bfloat16)]
)
def test_dtypes(dtype, expected):
    y = sequence_softmax(LoDTensor(np.ones(4, dtype), [[0, 4]]))
    assert (y.dtype, y.data.tolist()) == (expected, [0.25] * 4)


def test_no_rows_at_all():
    assert sequence_softmax(LoDTensor(np.zeros((0, 1)), [[0, 0]])).shape == (0, 1)
