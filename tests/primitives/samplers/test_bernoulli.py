import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, bernoulli
from jaxops.primitives.samplers.bernoulli import happens
from tests.primitives.samplers.stream import words

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64])
def test_the_stream_is_pinned(x64, dtype):
    p = np.linspace(0, 1, 257)
    high, low = words(KEY, p.size) >> 8
    expected = ((high << 24) + low) / 2**48 < p
    draws = bernoulli(KEY, p.astype(dtype))
    np.testing.assert_array_equal(draws, expected.astype(dtype), strict=True)


def test_rare_and_certain_events_at_the_extreme_words():
    high = np.uint32([0, 0, 0, 2**32 - 1])
    low = np.uint32([0, 255 << 8, 256 << 8, 2**32 - 1])
    p = np.float32([0, 2.0**-40, 2.0**-40, 1])
    assert jax.jit(happens)((high, low), p).tolist() == [False, True, False, True]


def test_the_lod_is_kept_and_integers_become_floats():
    draws = bernoulli(KEY, LoDTensor([1, 0, 1], [[0, 1, 3]]))
    np.testing.assert_array_equal(draws.data, np.float32([1, 0, 1]), strict=True)
    assert draws.lod[0].tolist() == [0, 1, 3]


@pytest.mark.parametrize("bad", [-0.1, 1.5, np.nan])
def test_an_invalid_probability_raises_or_gives_nan_when_traced(bad):
    p = np.array([1, bad])
    with pytest.raises(ValueError, match=f"^bernoulli: x must be from 0 to 1, got x={bad} at"):
        bernoulli(KEY, p)
    np.testing.assert_array_equal(jax.jit(bernoulli)(KEY, p), [1, np.nan])
