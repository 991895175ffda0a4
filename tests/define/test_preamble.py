"""The samplers' lowering for GPUs, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.define._preamble import with_one_preamble


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalars_of_every_type_keep_their_bits(dtype):
    def formula(key, scale, x):
        word, count = jax.random.key_data(key)[1], scale.astype(np.int32)
        return [jnp.where(scale < 0, x * -scale, 0) + count, x.astype(np.uint32) ^ word, scale * 0]

    with jax.enable_x64(dtype == np.float64):
        scale, x = np.array([-np.pi], dtype), np.array([1, 2, 4, 8, 16], dtype)
        packed = jax.jit(lambda *operands: with_one_preamble(formula, *operands))
        scaled, words, zero = jax.device_get(packed(jax.random.key(2**31 - 1), scale, x))
        assert "optimization_barrier" in str(packed.trace(jax.random.key(0), scale, x).jaxpr)
    np.testing.assert_array_equal(scaled, x * dtype(np.pi) - 3)
    np.testing.assert_array_equal(words, x.astype(np.uint32) ^ (2**31 - 1))
    assert zero.dtype == dtype and zero == 0 and np.signbit(zero)
