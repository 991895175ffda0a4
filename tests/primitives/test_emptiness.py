import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, has_data, is_empty


@pytest.mark.parametrize(
    ("x", "empty"),
    [
        (np.ones((2, 3)), False),
        (np.ones((2, 0)), True),
        (np.array([2**40]), False),
        (0.0, False),
        (LoDTensor(np.ones((3, 2)), [[0, 0, 3]]), False),
        (LoDTensor(np.ones((0, 2)), [[0, 0]]), True),
    ],
)
def test_values_and_shapes(x, empty):
    np.testing.assert_array_equal(has_data(x), np.array([not empty]), strict=True)
    np.testing.assert_array_equal(is_empty(x), np.array(empty), strict=True)


def test_each_example_of_an_empty_batch_is_judged_alone():
    assert jax.vmap(has_data)(jnp.ones((2, 0))).tolist() == [[False], [False]]
    assert jax.vmap(is_empty)(jnp.ones((0, 2))).shape == (0,)


@pytest.mark.parametrize("op", [has_data, is_empty])
def test_they_are_primitives_that_refuse_other_things(op):
    assert [e.primitive.name for e in jax.make_jaxpr(op)(jnp.ones(2)).eqns] == [op.__name__]
    with pytest.raises(TypeError, match=f"^{op.__name__}: x must be an array .* None"):
        op(None)
