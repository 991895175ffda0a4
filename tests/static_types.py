"""What a type checker makes of the operators. `make lint` checks this file, and nothing runs it.

A line that ignores an error must have that error.
"""

# mypy: warn-unused-ignores

from typing import Any, assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import LoDTensor, define

Array = jax.Array


class Box:
    def __jax_array__(self) -> Array:
        return jnp.ones(3)


def the_first_operand_decides(x: Array, rows: LoDTensor, either: Array | LoDTensor) -> None:
    assert_type(jaxops.tanh(x), Array)
    assert_type(jaxops.tanh(np.ones(3)), Array)
    assert_type(jaxops.tanh(np.float32(1)), Array)
    assert_type(jaxops.tanh(1), Array)
    assert_type(jaxops.tanh(0.5), Array)
    assert_type(jaxops.tanh(1j), Array)
    assert_type(jaxops.tanh(Box()), Array)
    assert_type(jaxops.tanh(rows), LoDTensor)
    assert_type(jaxops.tanh(either), Array | LoDTensor)
    assert_type(jaxops.softplus(x=rows, beta=2.0), LoDTensor)
    assert_type(jaxops.remainder(rows, x), LoDTensor)
    assert_type(jaxops.mod(7.0, rows), Array)
    assert_type(jaxops.tanh_double_grad(rows, x, 1.0), tuple[LoDTensor, LoDTensor])
    assert_type(jaxops.tanh_double_grad(0.5, x, rows), tuple[Array, Array])
    assert_type(jaxops.sequence_expand(np.ones(3), rows), Array)
    assert_type(jaxops.sequence_expand(rows, rows), LoDTensor)
    assert_type(jaxops.sequence_mask([2, 0, 1]), Array)
    assert_type(jaxops.lod_reset(x, [0, 1, 3]), LoDTensor)
    assert_type(jaxops.sequence_conv(rows, Box(), np.ones(3)), LoDTensor)
    assert_type(jaxops.is_empty(rows), Array)


def samplers(key: Array, rows: LoDTensor) -> None:
    assert_type(jaxops.dropout(key, rows, 0.1), LoDTensor)
    assert_type(jaxops.bernoulli(key, 0.5), Array)
    assert_type(jaxops.gaussian_random(key, (3,), mean=Box()), Array)
    init: jax.nn.initializers.Initializer = jaxops.GaussianInitializer(std=0.02)
    assert_type(init(key, (3,)), Array)


def results_serve_as_arguments(x: Array, rows: LoDTensor, unknown: Any) -> None:
    assert_type(jaxops.relu(jaxops.tanh(0.5)), Array)
    assert_type(jaxops.relu(jaxops.tanh(rows)), LoDTensor)
    assert_type(jaxops.mod(x, jaxops.tanh(np.ones(3))), Array)
    assert_type(jaxops.sequence_reverse(jaxops.tanh(rows)), LoDTensor)
    assert_type(jnp.sum(jaxops.tanh(np.ones(3))) + jaxops.tanh(0.5), Array)
    assert_type(float(jaxops.tanh(0.5)), float)
    assert_type(jaxops.tanh(unknown), Any)
    jax.vmap(jaxops.tanh)(x).sum()
    jax.jit(jax.grad(jaxops.tanh))(0.5)


def mistakes(x: Array, rows: LoDTensor) -> None:
    jaxops.tanh("one")  # type: ignore[arg-type]
    jaxops.tanh([1.0])  # type: ignore[arg-type]
    jaxops.tanh(x).with_data(x)  # type: ignore[attr-defined]
    jnp.sum(jaxops.tanh(rows))  # type: ignore[arg-type]
    jaxops.sequence_reverse(jaxops.tanh(x))  # type: ignore[arg-type]


def declared_operators(x: Array, rows: LoDTensor) -> None:
    exp = define.smooth("exp", jnp.exp, derivative=lambda x, *, order: jnp.exp(x))
    assert_type(exp(0.5), Array)
    assert_type(exp(rows), LoDTensor)
    assert_type(exp(x=rows), Any)

    sinh: define.Operator = define.elementwise("sinh", jnp.sinh, jvp=lambda dx, x: dx * sinh(x))
    assert_type(sinh(np.ones(3)), Array)
    assert_type(sinh(rows), LoDTensor)
    assert_type(define.elementwise("sign", jnp.sign, jvp=None, outputs=1)(Box()), Array)

    both = define.elementwise("both", lambda x: (x, x), jvp=None, outputs=2)
    assert_type(both(0.5), tuple[Array, ...])
    assert_type(both(rows), tuple[LoDTensor, ...])

    assert_type(define.structured("flip", jnp.flip, infer=lambda x: x, jvp=None)(x), Array)
    draw = define.sampler("draw", lambda bits, *, dtype: bits()[0], jvp=None, outputs=2)
    assert_type(draw(jax.random.key(0), (3,)), Array)
