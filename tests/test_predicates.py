import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, is_floating_point, is_initialized


def test_values_without_data_are_not_initialized():
    deleted, donated = jnp.ones(3), jnp.ones(3)
    tensor = LoDTensor(deleted, [[0, 3]])
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    for x in (None, jax.ShapeDtypeStruct((2,), np.float32), deleted, donated, tensor):
        assert is_initialized(x) is False


def test_arrays_are_initialized():
    answers = [is_initialized(x) for x in (jnp.ones(0), np.ones(2), LoDTensor([1], [[0, 1]]))]
    jax.eval_shape(lambda x: answers.append(is_initialized(x)), 1.0)
    assert all(answer is True for answer in answers)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ((np.float16, jnp.bfloat16, np.float32, np.float64, jnp.float8_e4m3fn), True),
        ((bool, np.int32, np.uint8, np.complex64), False),
    ],
)
def test_is_floating_point(dtypes, expected):
    for dtype in dtypes:
        array = np.zeros(1, dtype)
        for x in (array, jnp.asarray(array), LoDTensor(array, [[0, 1]])):
            assert is_floating_point(x) is expected


def test_python_numbers_are_judged_as_they_are_when_traced():
    assert [is_floating_point(x) for x in (1.0, 1, True, 1j)] == [True, False, False, False]


@pytest.mark.parametrize(("predicate", "x"), [(is_floating_point, None), (is_initialized, "x")])
def test_other_things_are_refused(predicate, x):
    with pytest.raises(TypeError, match=f"^{predicate.__name__}: x must be an array.* {x!r}"):
        predicate(x)
