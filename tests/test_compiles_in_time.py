"""Everything compiles and runs in good time, which has differed from one JAX release to the next.

`make test-jax-releases` runs this file on each release.
"""

import faulthandler
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxops
from benchmarks.catalog import CASES
from jaxops.deepmd import DeepPot
from tests.deepmd import training_runs
from tests.deepmd.data_files import write_npy
from tests.primitives.samplers.random_reference import truncated_quantile, uniforms

pytestmark = pytest.mark.slow

# Each test takes a few seconds. Only a compiler that will never finish comes near this.
SECONDS = 300
NOT_OPERATORS = {
    *("LoDTensor", "define", "testing", "is_floating_point", "is_initialized"),
    *("no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled"),
    *("differential", "ntk", "laplacian", "biharmonic", "partials", "derivatives"),
    *("GaussianInitializer", "TruncatedGaussianInitializer"),
    *("remainder", "floor_mod"),  # Other names of mod.
}


@pytest.fixture(autouse=True)
def _time_limit():
    """No exception can interrupt a compiler, so this ends the process, with a traceback."""
    faulthandler.dump_traceback_later(SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def test_the_catalog_has_every_operator():
    listed = {case.name.partition(",")[0] for case in CASES}
    assert set(jaxops.__all__) - NOT_OPERATORS - listed == set()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_operator_and_its_first_two_derivatives(case):
    def orders(x, *rest):
        # LLVM has choked on long loops that read their own index and end in a library call.
        x = x + 1e-6 * jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)
        return [jnp.tanh(1.0 * case.derivative(case.ours, n)(x, *rest)) for n in case.orders]

    for result in jax.jit(orders)(*case.operands(256)):
        assert np.isfinite(result).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constant_key", [False, True])
def test_truncated_draws_are_the_same_on_every_release(constant_key, dtype):
    key = jax.random.key(0)

    def draw(std):
        return jaxops.truncated_gaussian_random(key, (8, 4), std=std, dtype=dtype)

    with jax.enable_x64(dtype == np.float64):
        draws = (jax.jit(draw) if constant_key else draw)(0.1)
    expected = [float(truncated_quantile(u, 0, 0.1, -2, 2)) for u in uniforms(key, 32)]
    np.testing.assert_allclose(np.ravel(draws), expected, atol=8 * np.finfo(dtype).eps * 0.1)


def test_float64_gaussian_draws_can_feed_an_activation(x64):
    draws = jax.jit(lambda key: jnp.tanh(jaxops.gaussian_random(key, (4096,))))(jax.random.key(0))
    assert stats.kstest(np.arctanh(draws), "norm").pvalue > 1e-3


@pytest.mark.parametrize("held_out", ["held out", "other"], ids=["fixed types", "traced types"])
def test_deepmd_trains_and_predicts(tmp_path, held_out):
    """With a cutoff of its own, since the other tests compile that job without optimisation."""
    write_npy(tmp_path / "other", training_runs.labelled_arrays(2), types=(0, 0, 0, 0, 1))
    changes = {"model__descriptor__rcut": 3.25, "training__validation_data__systems": held_out}
    assert training_runs.train(training_runs.write_job(tmp_path, **changes)) == 0
    model = DeepPot(tmp_path / "model.dp")
    frame = training_runs.labelled_arrays(1)
    force = model.eval(frame["coord"], frame["box"], training_runs.TYPES)[1]
    assert np.abs(force.sum(axis=1)).max() < 1e-10 * np.abs(force).max()
