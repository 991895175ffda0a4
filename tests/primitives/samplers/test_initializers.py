import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from scipy import stats

from jaxops import GaussianInitializer, TruncatedGaussianInitializer

KEY = jax.random.key(0)
SHAPE = (64, 64)
GAUSSIAN = GaussianInitializer(1.0, 3.0), stats.norm(1, 3)
# The default bounds are ±2 whatever the mean and std, as in Paddle.
TRUNCATED = TruncatedGaussianInitializer(1.0, 3.0), stats.truncnorm(-1, 1 / 3, 1, 3)
both = pytest.mark.parametrize(("init", "law"), [GAUSSIAN, TRUNCATED], ids=["whole", "truncated"])


def assert_drawn_from(weights, law):
    assert weights.shape == SHAPE
    assert stats.kstest(np.ravel(weights), law.cdf).pvalue > 1e-3


def installed(name):
    """These libraries may be installed and yet lag behind the newest JAX."""
    return pytest.importorskip(name, exc_type=ImportError)


@pytest.mark.parametrize(
    ("init", "law"),
    [
        (GaussianInitializer(), stats.norm()),
        (TruncatedGaussianInitializer(), stats.truncnorm(-2, 2)),
        (TruncatedGaussianInitializer(std=0.5, a=0.0, b=1.0), stats.truncnorm(0, 2, 0, 0.5)),
    ],
)
def test_defaults_and_bounds_are_paddles(init, law):
    assert_drawn_from(init(KEY, SHAPE), law)


@both
def test_dtypes_are_those_of_jaxs_initializers(init, law):
    for x64 in (False, True):
        for dtype in [(), (jnp.bfloat16,), (float,)]:
            with jax.enable_x64(x64):
                ours, theirs = (
                    jax.eval_shape(lambda f=f, dtype=dtype: f(KEY, SHAPE, *dtype))
                    for f in (init, jax.nn.initializers.normal())
                )
            assert ours == theirs


@both
def test_out_sharding_places_the_same_weights(init, law):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        weights = init(KEY, SHAPE, jnp.float32, out_sharding=PartitionSpec("x", None))
    assert weights.addressable_shards[0].data.shape == (16, 64)
    np.testing.assert_array_equal(weights, init(KEY, SHAPE))


def test_a_parameter_may_be_traced():
    weights = jax.jit(lambda fan_in: GaussianInitializer(std=fan_in**-0.5)(KEY, SHAPE))(64)
    assert_drawn_from(weights, stats.norm(0, 1 / 8))


@both
def test_equal_initializers_are_one_static_value(init, law):
    assert len({init, pickle.loads(pickle.dumps(init)), type(init)()}) == 2


def test_bad_input_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match=r"a must not exceed b, got a=3.0, b=2.0"):
        TruncatedGaussianInitializer(a=3.0)(KEY, SHAPE)
    monkeypatch.delitem(sys.modules, "haiku", raising=False)
    with pytest.raises(TypeError, match=r"^GaussianInitializer: key must be .* got \(64, 64\)"):
        GaussianInitializer()(SHAPE, jnp.float32)


@both
def test_flax_linen(init, law):
    layer, x = installed("flax.linen").Dense(64, kernel_init=init, bias_init=init), jnp.ones(64)
    variables = jax.jit(layer.init)(KEY, x)
    assert_drawn_from(variables["params"]["kernel"], law)
    assert jnp.isfinite(layer.apply(variables, x)).all()


@both
def test_flax_nnx(init, law):
    nnx = installed("flax.nnx")
    layer = nnx.Linear(64, 64, kernel_init=init, rngs=nnx.Rngs(0))
    assert_drawn_from(layer.kernel[...], law)
    assert jnp.isfinite(nnx.jit(lambda layer: layer(jnp.ones(64)))(layer)).all()


@both
def test_haiku(init, law):
    hk = installed("haiku")
    net = hk.transform(lambda x: hk.nets.MLP([64, 64], w_init=init)(x))
    first, second = (layer["w"] for layer in net.init(KEY, jnp.ones(64, jnp.float16)).values())
    assert first.dtype == jnp.float16
    assert_drawn_from(first, law)
    assert (first != second).mean() > 0.9
