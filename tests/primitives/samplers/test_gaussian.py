import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special, stats

from jaxops import gaussian_random, truncated_gaussian_random
from jaxops.primitives.samplers.gaussian import _standard
from tests.primitives.samplers.random_reference import uniforms

KEY = jax.random.key(7)
SAMPLERS = [gaussian_random, truncated_gaussian_random]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_stream_is_pinned(dtype):
    with mpmath.workdps(40):
        expected = [float(mpmath.sqrt(2) * mpmath.erfinv(2 * u - 1)) for u in uniforms(KEY, 60)]
    with jax.enable_x64(dtype == np.float64):
        got = gaussian_random(KEY, (3, 4, 5))
    assert got.dtype == dtype
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(got.ravel(), expected, rtol=8 * eps, atol=eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_magnitude_of_the_bits_gives_the_right_quantile(dtype):
    counts = np.array([1] + [3 * 2**k + 1 for k in range(1, 61)] + [2**62 - 1], np.uint64)
    words = (counts >> 31).astype(np.uint32), (counts << 1).astype(np.uint32)
    with jax.enable_x64(dtype == np.float64):
        got = jax.jit(lambda words: _standard(words, dtype))(words)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(got, special.ndtri(counts / 2.0**63), rtol=8 * eps, atol=eps)


def test_distribution_and_independence():
    draws = np.asarray(gaussian_random(KEY, (2**18,), 1.5, 3.0), float)
    assert stats.kstest(draws, stats.norm(1.5, 3).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 4 / 2**9


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_has_real_tails(dtype):
    draws = gaussian_random(KEY, (2**18,), dtype=dtype)
    assert draws.dtype == dtype
    beyond = np.sum(np.abs(np.asarray(draws, float)) > 3.5)
    assert stats.binomtest(int(beyond), 2**18, 2 * stats.norm.sf(3.5)).pvalue > 1e-3


def test_complex_splits_the_variance():
    draws = np.asarray(gaussian_random(KEY, (2**16,), 1.0, 2.0, np.complex64))
    assert stats.kstest(draws.real, stats.norm(1, 2**0.5).cdf).pvalue > 1e-3
    assert stats.kstest(draws.imag, stats.norm(0, 2**0.5).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(draws.real, draws.imag)[0, 1]) < 4 / 2**8


def test_zero_std_gives_the_mean_to_the_last_bit(x64):
    assert (gaussian_random(KEY, (3, 4, 5), 0.1, 0.0) == 0.1).all()


def test_pathwise_gradients_of_array_parameters():
    standard = np.asarray(gaussian_random(KEY, (4, 3)))
    total = jax.jit(jax.grad(lambda m, s: gaussian_random(KEY, (4, 3), m, s).sum(), (0, 1)))
    by_mean, by_std = total(jnp.zeros((4, 1)), jnp.array([0.0, 1.0, 2.0]))
    np.testing.assert_array_equal(by_mean, np.full((4, 1), 3))
    np.testing.assert_allclose(by_std, standard.sum(0), rtol=1e-5)


@pytest.mark.parametrize("parameters", [(0.0, 1.0), (0.3, 1.0), (0.0, 0.7), (0.3, 0.7)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_constant_parameters_give_the_eager_bits(sampler, parameters):
    jitted = jax.jit(lambda key: sampler(key, (1001,), *parameters))
    np.testing.assert_array_equal(jitted(KEY), sampler(KEY, (1001,), *parameters))


def test_one_key_per_shard():
    keys = jax.random.split(KEY, 2)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    sharded = jax.shard_map(
        lambda key: gaussian_random(key[0], (3,))[None],
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P("x"),
    )
    np.testing.assert_array_equal(sharded(keys), [gaussian_random(key, (3,)) for key in keys])


@pytest.mark.parametrize("sampler", SAMPLERS)
class TestArguments:
    def test_forms_of_shape_and_key(self, sampler):
        expected = sampler(KEY, (4, 3))
        forms = [[4, 3], np.array([4, 3]), jnp.array([4, 3]), [4, jnp.array(3)], (np.int8(4), 3)]
        for shape in forms:
            np.testing.assert_array_equal(sampler(KEY, shape), expected)
        np.testing.assert_array_equal(sampler(jax.random.PRNGKey(7), (4, 3)), expected)
        assert sampler(KEY, (0, 3)).shape == (0, 3)
        assert sampler(KEY, []) == expected[0, 0]

    @pytest.mark.parametrize(
        ("arguments", "error", "message"),
        [
            ({"shape": (-2, -3)}, ValueError, r"shape must not be negative, got \(-2, -3\)"),
            ({"shape": 3}, TypeError, "shape must be a sequence"),
            ({"shape": None}, TypeError, "shape must be a sequence"),
            ({"shape": (2.0,)}, TypeError, "shape must hold integers"),
            ({"shape": (True,)}, TypeError, "shape must hold integers"),
            ({"shape": np.ones((2, 2), int)}, TypeError, "shape must be a sequence"),
            ({"key": 0}, TypeError, "key must be one key"),
            ({"key": np.zeros(3)}, TypeError, "key must be one key"),
            ({"key": jax.random.split(KEY)}, TypeError, "key must be one key"),
            ({"std": -1}, ValueError, "std must .* got std=-1"),
            ({"std": -(10**400)}, ValueError, "std holds an integer of 1329 bits"),
            ({"std": 1e39}, ValueError, r"std must fit float32, got std=1e\+39"),
            ({"mean": np.array([1e39])}, ValueError, "mean must fit float32"),
            ({"mean": jnp.float32}, TypeError, "mean must .* if that is the dtype, pass it by key"),
            ({"std": np.array([1, np.nan, 1])}, ValueError, r"std must .*nan at index \(1,\)"),
            ({"mean": np.nan}, ValueError, "mean must .* got mean=nan"),
            ({"mean": "0"}, TypeError, "mean must be an array or a number"),
            ({"mean": 1j}, TypeError, "mean must be real"),
            ({"mean": np.zeros(2)}, ValueError, r"mean must broadcast to shape \(3,\)"),
            ({"dtype": np.int32}, TypeError, "dtype must be floating"),
            ({"dtype": "wide"}, TypeError, "dtype must be floating"),
        ],
    )
    def test_refusals(self, sampler, arguments, error, message):
        with pytest.raises(error, match=f"^{sampler.__name__}: {message}"):
            sampler(**{"key": KEY, "shape": (3,), **arguments})

    @pytest.mark.parametrize("shape_of", [lambda n: [2, n], lambda n: n[None]])
    def test_traced_shape(self, sampler, shape_of):
        with pytest.raises(TypeError, match="shape must be concrete"):
            jax.jit(lambda n: sampler(KEY, shape_of(n)))(3)

    def test_invalid_traced_parameters_give_nan(self, sampler):
        mean, std = np.float32([[0, 0, 0, np.nan], [1, -1, np.nan, 1]])
        draws = jax.jit(lambda mean, std: sampler(KEY, (4,), mean, std))(mean, std)
        assert np.isnan(draws).tolist() == [False, True, True, True]

    def test_dtype_follows_the_parameters(self, sampler, x64):
        assert jax.eval_shape(lambda: sampler(KEY, (2,), np.float16(0))).dtype == np.float16
        assert jax.eval_shape(lambda: sampler(KEY, (2,), 0, 1)).dtype == np.float64
