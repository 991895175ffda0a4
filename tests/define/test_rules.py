"""The rules that a declaration registers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import define
from jaxops.testing import check_op
from tests.define.operators import growth, product_and_factor, running_sum, segment_sum

pytestmark = pytest.mark.quick

OFFSETS = np.int32([0, 2, 2, 5])


def test_several_elementwise_outputs():
    """The skipped checks cost time, and use no rule that the others do not."""
    check_op(
        product_and_factor,
        lambda x, y: (x * y, jnp.ones_like(x) * y),
        dtypes=["float32", "bfloat16", "int32"],
        linear=[1],
        order=2,
        skip=["control_flow", "custom_vjp", "checkpoint", "serialization", "auto_sharding"],
    )


def test_a_structured_operator_whose_transpose_indexes():
    def reference(x, offsets):
        return jnp.stack([x[a:b].sum(0) for a, b in itertools.pairwise(offsets)])

    rows = np.random.default_rng(0).normal(size=(5, 2))
    check_op(segment_sum, reference, rows, OFFSETS, linear=[0], dtypes=["float32"], order=1)


def test_a_structured_operator_with_a_loop_and_an_integer_result():
    check_op(
        running_sum,
        lambda x: (jnp.int32(x.size), jnp.cumsum(x)),
        np.array([3.0, 1.0, 2.0]),
        linear=[0],
        order=1,
        only=["values", "vmap", "transpose", "shard_map", "explicit_sharding"],
    )


def test_each_example_may_have_its_own_integers():
    offsets = np.int32([[[0, 1, 3], [0, 3, 3]], [[0, 0, 3], [0, 2, 3]]])
    x = np.float32([[1, 2, 4], [8, 16, 32]])
    over_both = jax.vmap(jax.vmap(segment_sum, (None, 0)))

    @jax.jit
    def outcomes(x):
        return over_both(x, offsets), jax.grad(lambda x: over_both(x, offsets)[..., 0].sum())(x)

    sums, gradient = outcomes(x)
    assert sums.tolist() == [[[1, 6], [7, 0]], [[0, 56], [24, 32]]]
    assert gradient.tolist() == [[2, 1, 1], [1, 1, 0]]


def test_a_structured_operand_sharded_along_its_rows_is_gathered():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(np.float32([1, 2, 4, 8]), P("x"))
        loss = jax.value_and_grad(lambda x: segment_sum(x, np.int32([0, 1, 4]))[1])
        value, gradient = jax.jit(loss)(x)
    assert (value, gradient.tolist(), gradient.sharding.spec) == (14, [0, 1, 1, 1], P("x"))


def test_taylor_mode_of_a_structured_operator():
    x = np.float32([1, 2, 4, 8, 16])
    taylor = jax.jit(lambda x: jet.jet(lambda x: segment_sum(x, OFFSETS), (x,), ([x, 2 * x],)))
    assert np.array(taylor(x)[1]).tolist() == [[3, 0, 28], [6, 0, 56]]


def test_each_derivative_of_a_smooth_operator_is_one_primitive():
    def third(x):
        return jax.grad(jax.grad(jax.grad(lambda x: growth(x, rate=2.0))))(x)

    orders = {e.params["order"] for e in jax.make_jaxpr(third)(0.0).eqns if "order" in e.params}
    assert orders == {1, 2, 3}
    assert jax.jit(third)(0.0) == 8


def test_rules_ignore_strict_promotion():
    op = define.elementwise("ramp", lambda x: jnp.maximum(x, 0), jvp=lambda dx, x: dx * (x > 0))
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.grad(op))(np.float32(2)) == 1


def test_a_composite_is_traced_once_and_leaves_no_equation():
    traces = []

    @define.composite
    def scaled_sine(x, *, scale):
        traces.append(scale)
        return scale * jnp.sin(x)

    assert [scaled_sine(0.0, scale=2) for _ in range(3)] == [0] * 3
    assert traces == [2]
    equations = jax.make_jaxpr(lambda x: scaled_sine(x, scale=2))(0.0).eqns
    assert [equation.primitive.name for equation in equations] == ["sin", "mul"]
    assert jax.grad(scaled_sine)(0.0, scale=2) == 2


# JAX does not document what the next tests rely on. If one fails, a new release has changed it.


def test_jet_rules_get_and_give_coefficients_divided_by_factorials():
    seen = []

    def rule(primals, series):
        seen.extend(map(float, series[0]))
        return primals[0], series[0]

    primitive = Primitive("identity")
    jet.jet_rules[primitive] = rule
    derivatives = jet.jet(primitive.bind, (0.0,), ([6.0, 6.0, 6.0],))[1]
    assert seen == pytest.approx([6, 3, 1])
    assert list(map(float, derivatives)) == pytest.approx([6, 6, 6])


def test_the_batching_axis_has_a_size_and_an_explicit_mesh_axis():
    seen = []

    def rule(axis, operands, dims):
        seen.append((axis.size, axis.explicit_mesh_axis))
        return operands[0], dims[0]

    primitive = Primitive("identity")
    batching.fancy_primitive_batchers[primitive] = rule
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))):
        jax.vmap(primitive.bind)(jax.device_put(np.zeros(8), P("x")))
    assert seen in ([(8, "x")], [(8, ("x",))])


def test_convert_element_type_can_give_a_weak_type():
    x = lax.convert_element_type_p.bind(
        np.int32(1), new_dtype=np.dtype("float32"), weak_type=True, sharding=None
    )
    assert (x.dtype, x.weak_type) == (np.float32, True)
