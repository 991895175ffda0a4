import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import LoDTensor, mod, tanh, tanh_double_grad

pytestmark = pytest.mark.quick

ROWS = np.arange(5, dtype=np.float32)[:, None]


def offsets(x):
    return [level.tolist() for level in x.lod]


@given(st.lists(st.integers(0, 100), min_size=1, max_size=5))
def test_lengths_become_offsets(lengths):
    x = LoDTensor.from_lengths(np.ones(sum(lengths)), [[len(lengths)], np.int8(lengths)])
    assert offsets(x) == [[0, len(lengths)], [0, *itertools.accumulate(lengths)]]


@pytest.mark.parametrize(
    ("lod", "message"),
    [
        ([[0]], r"lod\[0\] needs at least two offsets"),
        ([[]], r"lod\[0\] needs at least two offsets"),
        ([[1, 5]], "start at 0, got 1"),
        ([[0, 3, 2, 5]], "never decrease, got 3 then 2"),
        ([np.uint8([0, 3, 2, 5])], "never decrease, got 3 then 2"),
        ([[0, 4]], "end at the 5 rows, got 4; .* spare_rows=True"),
        ([[0, 2**32 + 5]], "end at the 5 rows"),
        ([[0, 5], [0, 2, 5]], "end at the 2 sequences below it, got 5"),
        ([0, 2, 5], "list of levels"),
        ([[0.0, 5.0]], "integers"),
        (None, "list of levels"),
        ([[0, [2], 5]], "list of levels"),
    ],
)
def test_invalid_offsets_raise_even_under_jit(lod, message):
    for build in (LoDTensor, lambda data, lod: jax.jit(lambda x: LoDTensor(x, lod))(data)):
        with pytest.raises(ValueError, match=f"^LoDTensor: .*{message}"):
            build(ROWS, lod)


def test_other_invalid_arguments():
    with pytest.raises(ValueError, match=r"lengths\[0\] must not be negative, got -1"):
        LoDTensor.from_lengths(ROWS, [[6, -1]])
    with pytest.raises(ValueError, match="axis of rows"):
        LoDTensor(1.0, [[0, 1]])
    constant = jnp.array([[0, 4]])
    with pytest.raises(ValueError, match="end at the 5 rows, got 4"):
        jax.eval_shape(lambda x: LoDTensor(x, constant), ROWS)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (None, TypeError, "must be an array, got None"),
        (["a"], TypeError, r"must be an array of numbers, got \['a'\]"),
        ([[1, 2], [3]], ValueError, "must be an array of equal rows, .* np.concatenate"),
        (np.array([2**40]), ValueError, f"holds {2**40}"),
        ([np.array([2**40])], ValueError, f"holds {2**40}"),
        ([2**40], ValueError, f"holds {2**40}"),
        (np.int64(2**40), ValueError, f"holds {2**40}"),
    ],
)
def test_invalid_data(data, error, message):
    with pytest.raises(error, match=f"^LoDTensor: data {message}"):
        LoDTensor(data, [])


def test_numpy_gets_the_rows_only_when_asked():
    x = LoDTensor(ROWS, [[0, 2, 5]])
    for rows in (np.array(x), np.asarray(x)):
        np.testing.assert_array_equal(rows, ROWS, strict=True)
    with pytest.raises(TypeError, match="LoDTensor"):
        ROWS + x
    with pytest.raises(TypeError, match=r"LoDTensor: .* give \.data"):
        jax.jit(jnp.asarray)(x)


def test_spare_rows_are_allowed_on_request_and_missing_ones_never():
    x = LoDTensor.from_lengths(ROWS, [[2], [1, 3]], spare_rows=True)
    assert offsets(x) == [[0, 2], [0, 1, 4]]
    with pytest.raises(ValueError, match=r"end at the 5 rows, got 6$"):
        LoDTensor(ROWS, [[0, 6]], spare_rows=True)
    with pytest.raises(ValueError, match="end at the 2 sequences below it, got 1"):
        LoDTensor(ROWS, [[0, 1], [0, 2, 5]], spare_rows=True)


def test_other_data_keeps_the_sequences():
    x = LoDTensor.from_lengths(ROWS, [[2], [1, 3]], spare_rows=True)
    other = x.with_data(np.ones((5, 2, 3), np.int8))
    assert (other.shape, other.ndim, other.size, other.dtype) == ((5, 2, 3), 3, 30, np.int8)
    assert [level.tolist() for level in other.lengths] == [[2], [1, 3]]
    with pytest.raises(ValueError, match=r"data must have the 5 rows .* got shape \(4, 1\)"):
        x.with_data(ROWS[:4])


def test_new_offsets_do_not_recompile():
    traces = []

    @jax.jit
    def function(x):
        traces.append(x)
        return tanh(x)

    for lod in ([[0, 2, 2, 5]], [[0, 1, 4, 5]]):
        result = function(LoDTensor(ROWS, lod))
        assert offsets(result) == lod
        np.testing.assert_allclose(result.data, np.tanh(ROWS), rtol=1e-6)
    assert len(traces) == 1


def test_traced_lengths_and_vmap():
    build = jax.vmap(lambda lengths: LoDTensor.from_lengths(ROWS, [lengths]))
    stacked = build(jnp.array([[2, 3], [5, 0]]))
    assert offsets(jax.vmap(tanh)(stacked)) == [[[0, 2, 5], [0, 5, 5]]]


def test_elementwise_operators_keep_every_level_on_every_result():
    lod = [[0, 2, 3], [0, 2, 2, 5]]
    x = LoDTensor(ROWS, lod)
    results = [mod(x, np.ones(3)), *tanh_double_grad(x, 1.0, x)]
    assert [offsets(result) for result in results] == [lod] * 3
    with pytest.raises(ValueError, match=r"^mod: broadcasting x .* rows"):
        mod(x, np.ones((2, 5, 1)))


def test_gradient_of_the_data():
    gradient = jax.grad(lambda x: tanh(x).data.sum(), allow_int=True)(LoDTensor(ROWS, [[0, 5]]))
    np.testing.assert_allclose(gradient.data, np.cosh(ROWS) ** -2, rtol=1e-6)


def test_it_is_immutable_and_survives_copies_and_export():
    x = LoDTensor(ROWS, [[0, 2, 5]])
    with pytest.raises(AttributeError):
        x.lod = ()
    exported = jax.export.deserialize(jax.export.export(jax.jit(tanh))(x).serialize())
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), exported.call(x)):
        assert offsets(other) == [[0, 2, 5]]
