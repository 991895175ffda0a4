import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, sequence_pool
from tests.primitives.sequence import loops

pytestmark = pytest.mark.quick

OFFSETS = loops.offsets_of([2, 0, 3])


@pytest.mark.parametrize(
    ("pool_type", "expected"),
    [
        ("sum", [3, 9, 12]),
        ("AVERAGE", [1.5, 9, 4]),
        ("Sqrt", [3 / 2**0.5, 9, 12 / 3**0.5]),
        ("max", [2, 9, 5]),
        ("first", [1, 9, 3]),
        ("last", [2, 9, 5]),
    ],
)
def test_paddles_example(pool_type, expected):
    pooled = sequence_pool(loops.column(), pool_type, pad_value=9)
    np.testing.assert_allclose(pooled, np.array(expected)[:, None], rtol=2e-7)


def test_values_and_gradients_with_traced_offsets_and_spare_rows():
    offsets = loops.offsets_of([0, 7, 1, 0, 4])
    x = np.random.default_rng(0).normal(size=(14, 2)).astype(np.float32)
    x[12:] = np.nan  # Rows of no sequence must reach nothing.

    def results(pool, x):
        pooled, pull = jax.vjp(lambda x: jnp.stack([pool(x, t) for t in loops.POOL_TYPES]), x)
        return pooled, pull(jnp.cos(pooled))[0]

    def pooled(o):
        return lambda x, t: sequence_pool(LoDTensor(x, [o], spare_rows=True), t, 2.0)

    got = jax.jit(lambda x, o: results(pooled(o), x))(x, offsets)
    expected = jax.jit(lambda x: results(lambda x, t: loops.pool(x, offsets, t, 2.0), x))(x)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_each_call_drops_one_level():
    x = LoDTensor(loops.column().data, [[0, 2], [0, 2, 3], [0, 2, 2, 5]])
    once = sequence_pool(x, "sum")
    assert [level.tolist() for level in once.lod] == [[0, 2], [0, 2, 3]]
    assert sequence_pool(sequence_pool(once, "max"), "last").tolist() == [[12.0]]


def test_max_gives_its_gradient_to_the_first_maximum_or_nan():
    def pooled(x):
        return sequence_pool(LoDTensor(x, [OFFSETS]), "max")

    x = np.array([[-np.inf, 1], [-np.inf, np.nan], [2, np.nan], [5, 9], [5, np.nan]], np.float32)
    np.testing.assert_array_equal(pooled(x), [[-np.inf, np.nan], [0, 0], [5, np.nan]])
    gradient = jax.jit(jax.grad(lambda x: pooled(x).sum()))(x)
    assert gradient.T.tolist() == [[1, 0, 0, 1, 0], [0, 1, 1, 0, 0]]
    with pytest.raises(TypeError, match=r"sequence_pool.*not linear"):
        jax.linear_transpose(pooled, x)(np.ones((3, 2), np.float32))


def test_a_traced_row_of_padding_has_a_gradient():
    x = LoDTensor.from_lengths(np.ones((1, 2)), [[0, 1, 0]])
    gradient = jax.grad(lambda pad: sequence_pool(x, "sum", pad).sum())(np.zeros(2, np.float32))
    assert gradient.tolist() == [2, 2]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_neither_stalls_nor_overflows(dtype):
    x = LoDTensor(np.full(70_001, 3, dtype), [[0, 70_001]])
    average = sequence_pool(x, "average")
    assert (average.dtype, average.tolist()) == (dtype, [3])


@pytest.mark.parametrize(
    ("data", "pool_type", "expected"),
    [
        (np.int8([100, 100]), "sum", np.int32(200)),
        (np.int32([2**24 + 1, 0]), "max", np.int32(2**24 + 1)),
        (np.int32([1, 2]), "average", np.float32(1.5)),
        (np.array([True, True]), "sum", np.int32(2)),
        (np.array([False, True]), "max", np.True_),
        (np.complex64([1j, 2]), "average", np.complex64(1 + 0.5j)),
    ],
)
def test_other_dtypes(data, pool_type, expected):
    pooled = sequence_pool(LoDTensor(data, [[0, 2]]), pool_type)
    np.testing.assert_array_equal(pooled, expected[None], strict=True)


def test_no_rows_at_all():
    def pooled(x):
        tensor = LoDTensor(x, [[0, 0, 0]])
        return jnp.stack([sequence_pool(tensor, t, 7) for t in loops.POOL_TYPES])

    value, gradient = jax.jit(jax.value_and_grad(lambda x: pooled(x).sum()))(np.zeros((0, 3)))
    assert (value, gradient.shape) == (6 * 2 * 3 * 7, (0, 3))
