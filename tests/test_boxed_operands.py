"""Operands with ``__jax_array__``, such as Flax's parameters, stand for their arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.primitives.test_every_primitive import RECORDS

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    """Unlike Flax's, it has no shape or dtype of its own."""

    array: object

    def __jax_array__(self):
        return self.array


@pytest.fixture(params=["Box", "nnx.Param"])
def box(request):
    if request.param == "Box":
        return Box
    # Flax may be installed and yet lag behind the newest JAX.
    return pytest.importorskip("flax.nnx", exc_type=ImportError).Param


PRIVATE = {"polynomial_moments", "batched_matmul"}
PUBLIC = [record for record in RECORDS if record.name not in PRIVATE]


@pytest.mark.parametrize("record", PUBLIC, ids=lambda record: record.name)
def test_every_operator_traces_as_it_does_on_arrays(record, box):
    subject = record.subject()
    keys = int(subject.kind == "random")

    def traced(wrap):
        def call(*leaves):
            operands = [
                wrap(x) if isinstance(x, jax.Array) and i >= keys else x
                for i, x in enumerate(subject.operands(leaves))
            ]
            return jax.tree.leaves(subject.op(*operands))

        return str(jax.make_jaxpr(call)(*subject.leaves))

    assert traced(box) == traced(lambda x: x)


X = LoDTensor.from_lengths(np.float32([[1], [2], [3]]), [[2, 0, 1]])
CALLS = {
    "tanh": (jaxops.tanh, [0.5]),
    "alpha": (lambda alpha: jaxops.elu(-1.0, alpha), 0.5),
    "axis": (lambda y: jaxops.elementwise_mod(np.full((2, 3), 7.0), y, axis=0), [4.0, 5.0]),
    "has_data": (jaxops.has_data, [1.0]),
    "is_initialized": (jaxops.is_initialized, [1.0]),
    "is_floating_point": (jaxops.is_floating_point, [1.0]),
    "data": (lambda data: LoDTensor(data, X.lod), [1.0, 2.0, 3.0]),
    "with_data": (X.with_data, [1.0, 2.0, 3.0]),
    "offsets": (lambda level: LoDTensor(X.data, [level]), [0, 1, 3]),
    "levels": (lambda levels: LoDTensor.from_lengths(X.data, levels), [[1, 2]]),
    "pad_value": (lambda pad: jaxops.sequence_pad(X, pad), 9.0),
    "lengths": (lambda lengths: jaxops.sequence_unpad(np.ones((2, 2)), lengths), [1, 2]),
    "mask": (jaxops.sequence_mask, [1, 2]),
    "expand": (lambda x: jaxops.sequence_expand(x, X), [1.0, 2.0, 3.0]),
    "gaussian": (lambda x: jaxops.gaussian_random(KEY, (1,), x, x), [0.5]),
    "truncated": (lambda x: jaxops.truncated_gaussian_random(KEY, (1,), x, x, x), [0.5]),
    "uniform": (lambda x: jaxops.uniform_random(KEY, (1,), x), [0.5]),
    "bernoulli": (lambda x: jaxops.bernoulli(KEY, x), [0.5]),
    "dropout": (lambda x: jaxops.dropout(KEY, x, x), [0.5]),
}


@pytest.mark.parametrize(("call", "values"), CALLS.values(), ids=CALLS)
def test_eager_calls(call, values, box):
    array = jnp.asarray(values)
    jax.tree.map(np.testing.assert_array_equal, call(box(array)), call(array))


def test_gradients_come_back_in_the_box(box):
    def loss(weight):
        return jaxops.sequence_pool(X.with_data(weight), "sum").sum() + jaxops.tanh(weight).sum()

    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        result = gradient(box(jnp.zeros(3)))
        assert type(result) is box and result.__jax_array__().tolist() == [2, 2, 2]


def test_what_is_inside_is_checked(box):
    with pytest.raises(ValueError, match=r"^gaussian_random: std must .* got std=-1"):
        jaxops.gaussian_random(KEY, (), std=box(jnp.float32(-1)))
    with pytest.raises(ValueError, match=r"^prod_force_se_a: nlist must be from -1 to 0"):
        floats = jnp.ones((1, 1, 1, 4)), jnp.ones((1, 1, 1, 4, 3))
        jaxops.prod_force_se_a(*map(box, (*floats, jnp.array([[[5]]]))))
    assert not jaxops.is_initialized(box(jax.ShapeDtypeStruct((2,), np.float32)))
