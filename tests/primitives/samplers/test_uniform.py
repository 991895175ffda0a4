import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxops import uniform_random
from tests.primitives.samplers.stream import words

KEY = jax.random.key(0)
SIZE = 2**16


def test_the_stream_is_pinned(x64):
    high, low = words(KEY, 6).reshape(2, 2, 3)
    single, double = (uniform_random(KEY, (2, 3), dtype=d) for d in (np.float32, np.float64))
    np.testing.assert_array_equal(single, (high >> 8) / 2**24)
    np.testing.assert_array_equal(double, ((high >> 8 << 29) + (low >> 3)) / 2**53)
    # Threefry-2x32's published answer for a zero key and counter starts with this word.
    assert single[0, 0] == 0x6B2001 / 2**24


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_bounds(x64, dtype):
    def draws(low, high):
        return np.asarray(uniform_random(KEY, (SIZE,), low, high, dtype)).astype(float)

    eps, largest = float(jnp.finfo(dtype).eps), float(jnp.finfo(dtype).max)
    for low, high in [(0.0, 1.0), (-1.0, 0.0), (0.7, 0.9), (-0.3, -0.1), (-largest, largest)]:
        x = draws(low, high)
        assert low <= x.min() <= x.max() < min(high, float(dtype(high)))
        quartiles = np.quantile(x / 2, [0.25, 0.75]) - low / 2
        np.testing.assert_allclose(quartiles / (high / 2 - low / 2), [0.25, 0.75], atol=0.03)
    values, counts = np.unique(draws(1.0, 1 + 4 * eps), return_counts=True)
    assert values.tolist() == [1 + k * eps for k in range(4)]
    assert stats.chisquare(counts).pvalue > 1e-4
    assert set(draws(0.1, 0.1)) == {float(dtype(0.1))}


def test_complex_parts_are_independent_and_both_follow_the_bounds():
    z, slope = jax.jvp(lambda b: uniform_random(KEY, (SIZE,), 2, b, np.complex64), (5.0,), (1.0,))
    for part in (z.real, z.imag):
        assert stats.kstest(part, stats.uniform(2, 3).cdf).pvalue > 1e-4
    assert abs(np.corrcoef(z.real, z.imag)[0, 1]) < 0.02
    np.testing.assert_allclose(slope, (np.asarray(z) - (2 + 2j)) / 3, atol=1e-6)


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        (2.0, 1.0, "finite, with min <= max, got min=2.0, max=1.0"),
        (0.0, np.inf, "finite, with min <= max"),
        (np.nan, 1.0, "finite, with min <= max"),
        (-1e6, 1.0, "stay finite and apart in float16"),
        (1.0, 1.0001, "stay finite and apart in float16"),
    ],
)
def test_invalid_bounds_raise_or_give_nan_when_traced(low, high, message):
    with pytest.raises(ValueError, match=f"^uniform_random: min and max must.* {message}"):
        _half_draws(low, high)
    assert np.isnan(jax.jit(_half_draws)(low, high)).all()


def _half_draws(low, high):
    return uniform_random(KEY, (3,), low, high, np.float16)
