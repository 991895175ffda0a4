"""checkify reports what it would for JAX's own operators, and nothing on valid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import LoDTensor
from jaxops.testing._probe import quick_jit
from tests.primitives.environment import plain
from tests.primitives.test_every_primitive import RECORDS

pytestmark = pytest.mark.quick


def reporter(function, errors=checkify.all_checks):
    """Only the error is computed, and it gives its message or None."""
    checked = quick_jit(lambda *operands: checkify.checkify(function, errors)(*operands)[0])
    return lambda *operands: checked(*operands).get()


PAIRS = [
    (jaxops.mod, jnp.mod),
    (jaxops.elementwise_mod, jnp.mod),
    (jaxops.floor_divide, jnp.floor_divide),
]


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
@pytest.mark.parametrize("errors", ["div_checks", "nan_checks", "all_checks"])
def test_division_reports_what_jax_does(ours, stock, errors):
    got, expected = (reporter(f, getattr(checkify, errors)) for f in (ours, stock))
    floats = np.float32([[1, 0], [0, 0], [1, 2], [0, 1], [np.inf, 2], [-1, np.inf], [3e38, 1e-9]])
    for x, y in [*floats, *np.int32([[1, 0], [0, 1], [-(2**31), -1]])]:
        assert got(x, y) == expected(x, y), (x, y)


@pytest.mark.parametrize("op", [jaxops.mod, jaxops.floor_divide])
def test_a_zero_divisor_is_seen_through_transformations(op):
    def of_sequences(x, y):
        return op(LoDTensor(x[None], [[0, 1]]), y).data

    for function in (jax.grad(op), jax.value_and_grad(jax.jit(op), 1), of_sequences):
        report = reporter(function)
        assert report(1.0, 0.0) is not None and report(1.0, 2.0) is None
    assert checkify.checkify(op, checkify.all_checks)(1.0, 0.0)[0].get() is not None


@pytest.mark.parametrize("op", [jaxops.mod, jaxops.floor_divide])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_showing_a_division_adds_nothing_to_the_compiled_program(op, dtype):
    def operations(function):
        x = np.ones(64, dtype)
        text = jax.jit(function).lower(x, x).compile().as_text()
        return text.count(" divide("), text.count(" remainder("), text.count(" fusion(")

    (equation, *_) = jax.make_jaxpr(op)(*np.ones(2, dtype)).eqns
    assert operations(op) == operations(equation.primitive.bind)


# A check for NaN after each step of these operators' long rules takes too long to compile.
LONG_RULES = ("prod_env_mat_a", "truncated_gaussian_random")
INDEX_AND_DIV = checkify.index_checks | checkify.div_checks


@pytest.mark.slow
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_no_operator_raises_a_false_alarm(record):
    subject = record.subject()
    errors = INDEX_AND_DIV if record.name in LONG_RULES else checkify.all_checks
    assert reporter(subject.first_order(), errors)(*subject.leaves) is None


def with_gradient(function):
    def loss(x, *rest):
        results = jax.tree.leaves(function(x, *rest))
        return sum(jnp.sin(y).sum() for y in results if y.dtype == np.float32)

    return jax.value_and_grad(loss)


def every_sequence_operator(data, lengths):
    x = LoDTensor.from_lengths(data, [lengths], spare_rows=True)
    padded, _ = jaxops.sequence_pad(x, 0.0, 3)
    return [
        *(jaxops.sequence_pool(x, kind) for kind in ("average", "max", "first", "last")),
        jaxops.sequence_softmax(x),
        jaxops.sequence_reverse(x),
        jaxops.sequence_conv(x, data.reshape(-1, 1)),
        jaxops.sequence_unpad(padded, lengths, rows=6),
        jaxops.sequence_expand(x, x, rows=14),
        jaxops.sequence_expand(data[:3], x, rows=7),
    ]


def test_empty_sequences_and_spare_rows_raise_no_false_alarm():
    report = reporter(jax.vmap(with_gradient(every_sequence_operator)))
    lengths = np.int32([[2, 0, 1], [0, 0, 0], [0, 3, 2]])
    assert report(np.arange(15, dtype=np.float32).reshape(3, 5, 1), lengths) is None


def test_virtual_atoms_and_empty_slots_raise_no_false_alarm():
    coord, atype, *others = plain.environment_operands()
    atype = np.where(np.arange(atype.shape[1]) == 1, -1, atype)

    def products(floats):
        descrpt, deriv, rij, nlist = jaxops.prod_env_mat_a(
            floats[0], atype, *floats[1:], **plain.SETTINGS
        )
        force = jaxops.prod_force_se_a(descrpt, deriv, nlist)
        return force, jaxops.prod_virial_se_a(descrpt, deriv, rij, nlist)

    assert reporter(with_gradient(products), INDEX_AND_DIV)([coord, *others]) is None
