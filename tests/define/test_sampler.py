"""Operators declared with `define.sampler`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops import define
from jaxops.testing import check_op
from tests.define.operators import exponential

KEY = jax.random.key(7)


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)


def test_a_sampler_with_a_second_output():
    checks = ["values", "distribution", "grad", "key_reuse", "shard_map", "platforms"]
    check_op(exponential, lambda x, scale: -np.expm1(-x / scale), 1.5, only=checks)


def test_the_bits_are_threefry_of_the_stream_and_the_row_major_index():
    def formula(bits, *, dtype):
        return (bits()[0] >> 8) + 1j * (bits(3)[1] >> 8)

    words = define.sampler("words", formula, jvp=None, allow_complex=True)
    draws = np.asarray(words(KEY, (2, 3), dtype=np.complex64)).ravel()
    key, index = np.asarray(jax.random.key_data(KEY)), np.arange(6, dtype=np.uint32)
    for part, stream, word in [(draws.real, 0, 0), (draws.imag, 3, 1)]:
        expected = threefry2x32_p.bind(*np.broadcast_arrays(*key, np.uint32(stream << 24), index))
        np.testing.assert_array_equal(part, np.asarray(expected[word]) >> 8)


@pytest.mark.parametrize("shape", [[2, 3], np.array([2, 3]), [2, jnp.array(3)], range(2, 4)])
def test_the_forms_of_a_shape(shape):
    assert jax.eval_shape(lambda: exponential(KEY, shape, 1.0)).shape == (2, 3)


def test_the_operands_decide_the_dtype_unless_it_is_given():
    def dtype(scale, **options):
        return jax.eval_shape(lambda: exponential(KEY, (), scale, **options)).dtype

    assert [dtype(2), dtype(np.int8(2)), dtype(np.float16(2))] == ["float32", "float32", "float16"]
    assert dtype(np.float16(2), dtype=jnp.bfloat16) == jnp.bfloat16
    for wide in ("float64", np.float64, np.dtype("float64")):
        with pytest.warns(UserWarning, match="exponential: dtype float64 needs jax_enable_x64"):
            assert dtype(2, dtype=wide) == np.float32


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((KEY,), {"scale": 1.0}, TypeError, "shape must be a sequence .* got None"),
        ((KEY, (2,)), {}, TypeError, "the operand scale is missing"),
        ((0, (2,), 1.0), {}, TypeError, "key must be one key .* got 0"),
        ((np.zeros(2), (2,), 1.0), {}, TypeError, "key must be one key .* float32"),
        ((np.zeros((3, 2), np.uint32), (2,), 1.0), {}, TypeError, "key must .* jax.vmap"),
        ((KEY, 2, 1.0), {}, TypeError, "shape must be a sequence .* got 2"),
        ((KEY, (2.0,), 1.0), {}, TypeError, "shape must hold integers"),
        ((KEY, KEY, 1.0), {}, TypeError, "shape must hold integers"),
        ((KEY, [KEY], 1.0), {}, TypeError, "shape must hold integers"),
        ((KEY, (2**30, 2**30), 1.0), {}, ValueError, r"shape must have at most 2\*\*56 elements"),
        ((KEY, (-1,), 1.0), {}, ValueError, "shape must not be negative"),
        ((KEY, (2,), np.ones(3)), {}, ValueError, r"scale must broadcast to shape \(2,\)"),
        ((KEY, (2,), 1j), {}, TypeError, "scale must be real"),
        ((KEY, (2,), 10**400), {}, ValueError, "scale holds an integer of 1329 bits"),
        ((KEY, (2,), 1.0), {"dtype": "int32"}, TypeError, "dtype must be floating, got 'int32'"),
        ((KEY, (2,), 1.0), {"dtype": "complex64"}, TypeError, "dtype must be floating"),
        ((KEY, (2,), 1.0), {"out_sharding": "x"}, TypeError, "out_sharding must be a Partition"),
        ((KEY, (2,), 1.0), {"out_sharding": P("x")}, ValueError, "out_sharding needs a mesh"),
    ],
)
def test_bad_argument(arguments, options, error, message):
    with pytest.raises(error, match=f"^exponential: {message}"):
        exponential(*arguments, **options)


def test_a_traced_shape_is_refused():
    with pytest.raises(TypeError, match=r"^exponential: shape must be concrete"):
        jax.jit(lambda n: exponential(KEY, (n,), 1.0))(2)


def test_out_sharding_wins_over_that_of_an_operand(mesh):
    with jax.set_mesh(mesh):
        scale = jax.device_put(np.ones((4, 6), np.float32), P("x", "y"))
        draws = exponential(KEY, (4, 6), scale, out_sharding=P("y"))
        with pytest.raises(ValueError, match="out_sharding has more axes than shape"):
            exponential(KEY, (4,), 1.0, out_sharding=P("x", "y"))
    assert draws.sharding.spec == P("y", None)
    np.testing.assert_array_equal(draws, exponential(KEY, (4, 6), 1.0))


def test_a_named_sharding_needs_no_current_mesh(mesh):
    draws = exponential(KEY, (4, 6), 1.0, out_sharding=NamedSharding(mesh, P("x")))
    assert draws.sharding.spec == P("x", None)
    np.testing.assert_array_equal(draws, exponential(KEY, (4, 6), 1.0))
