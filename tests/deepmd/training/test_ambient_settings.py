"""Training, called from a program that has changed the settings of JAX, NumPy or jaxops."""

import contextlib

import jax
import numpy as np
import pytest

import jaxops
from tests.deepmd.training_runs import assert_ends_as, train, write_job

SETTINGS = {
    "no_grad": jaxops.no_grad,
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "x64 on": lambda: jax.enable_x64(True),
    "x64 off": lambda: jax.enable_x64(False),
    "matmul precision": lambda: jax.default_matmul_precision("BF16_BF16_F32"),
    "no jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "no transfers": lambda: jax.transfer_guard("disallow"),
    "old threefry": lambda: jax.threefry_partitionable(False),
    "numpy raises": lambda: np.errstate(all="raise"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_changes_no_weight(uninterrupted, tmp_path, name):
    write_job(tmp_path)
    with SETTINGS[name]():
        assert train(tmp_path) == 0
    assert_ends_as(uninterrupted, tmp_path)


@pytest.mark.slow
def test_nor_do_all_together_with_those_that_make_jax_compile_again(uninterrupted, tmp_path):
    write_job(tmp_path)
    with contextlib.ExitStack() as settings:
        for setting in SETTINGS.values():
            settings.enter_context(setting())
        settings.enter_context(jax.default_prng_impl("rbg"))
        settings.enter_context(jax.enable_checks(True))
        settings.enter_context(jax.checking_leaks())
        settings.enter_context(jax.default_device(jax.devices()[-1]))
        assert train(tmp_path) == 0
    assert_ends_as(uninterrupted, tmp_path)
