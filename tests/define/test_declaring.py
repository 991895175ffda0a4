"""A mistake in a declaration is reported under the operator's name."""

import copy
import functools
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

from jaxops import define
from tests.calculus import derivatives
from tests.define.operators import hypot

pytestmark = pytest.mark.quick

KEY, X = jax.random.key(0), np.ones(3, np.float32)


def same(x):
    return x


def elementwise(formula=same, **options):
    return define.elementwise("mine", formula, **{"jvp": None, **options})


def structured(formula=same, **options):
    return define.structured("mine", formula, **{"infer": same, "jvp": None, **options})


def sampler(formula):
    return define.sampler("mine", formula, jvp=None)


def smooth(formula, derivative):
    return define.smooth("mine", formula, derivative=derivative)


def tangent(op):
    return jax.eval_shape(lambda x: jax.jvp(op, (x,), (x,)), X)


def transposed(rule):
    return jax.linear_transpose(structured(transpose=rule), X)(X)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: elementwise(3), TypeError, "formula must be callable, got 3"),
        (lambda: elementwise(lambda *xs: xs), TypeError, "formula must name each operand"),
        (lambda: elementwise(jvp=(same, same)), TypeError, r"jvp must hold .*\('x',\)"),
        (lambda: elementwise(transpose="self"), TypeError, "transpose must hold .* 'self'"),
        (lambda: elementwise(dtypes="int"), ValueError, "dtypes must be one of .* 'int'"),
        (lambda: elementwise(outputs=0), ValueError, "outputs must be .* got 0"),
        (lambda: elementwise(cpu_formula=1), TypeError, "cpu_formula must be callable"),
        (lambda: smooth(same, same), TypeError, r"derivative must take \(x, \*, order\),"),
        (lambda: smooth(lambda x, *, a: x, lambda x, *, order: x), TypeError, "der.*order, a"),
        (lambda: smooth(same, lambda x, order: x), TypeError, r"derivative must take \(x, \*, o"),
        (
            lambda: smooth(lambda x, a=1: x, same),
            TypeError,
            r"formula must take one operand, .* \*",
        ),
        (lambda: structured(infer=None), TypeError, "infer must be callable"),
        (lambda: structured(lambda x, *, mapped: x), TypeError, "formula must not have .* mapped"),
        (lambda: sampler(lambda bits: bits), TypeError, r"formula must take \(bits"),
        (lambda: sampler(lambda bits, *, dtype, shape: 0), TypeError, "formula .* no key, sh"),
        (lambda: elementwise(jvp=same), TypeError, r"the jvp rule for x must take \(tangent, x\),"),
        (lambda: structured(jvp=lambda d, x: d), TypeError, r"the jvp .*\(tangent, result, x\)"),
        (lambda: structured(transpose=same), TypeError, r"the transpose .*\(cotangent, x\)"),
        (lambda: structured(lambda x, *, n: x), TypeError, r"infer must take \(x, \*, n\)"),
        (lambda: elementwise(cpu_formula=lambda: 0), TypeError, r"cpu_formula must take \(x\)"),
        (lambda: elementwise(jvp="linear"), TypeError, "jvp says 'linear' for x, .* transpose"),
        (lambda: elementwise(jvp="liner"), TypeError, "jvp must hold .* 'liner'"),
        # These show at the first call.
        (lambda: elementwise(lambda x: x[:1])(X), TypeError, r"formula must return float32\[3\]"),
        (lambda: elementwise(outputs=2)(X), TypeError, "formula must return"),
        (lambda: structured(lambda x: x > 0)(X), TypeError, "formula must .* infer .*bool"),
        (lambda: structured(infer=lambda x: x.shape)(X), TypeError, "infer must return 1"),
        (lambda: sampler(lambda bits, *, dtype: bits())(KEY, [2]), TypeError, "formula must ret"),
        (lambda: sampler(lambda bits, *, dtype: bits(256))(KEY, [2]), ValueError, "bits .* 256"),
        (lambda: tangent(elementwise(jvp=lambda d, x: (d, d))), TypeError, "a jvp .* 1 tangents"),
        (lambda: tangent(elementwise(jvp=lambda d, x: d[:2])), TypeError, r"a jvp .* \(2,\)"),
        (lambda: jax.linear_transpose(elementwise(), X)(X), TypeError, "cannot .* linear in x"),
        (lambda: transposed(lambda ct, x: ct[1:]), TypeError, r"the transpose .* \(3,\), got \(2,"),
        (lambda: transposed(lambda ct, x: (ct,)), TypeError, "the transpose .* one array .*tuple"),
    ],
)
def test_mistake(mistake, error, message):
    with pytest.raises(error, match=f"^mine: {message}"):
        mistake()


def test_the_name_must_be_an_identifier():
    with pytest.raises(ValueError, match="name must be an identifier, got 'a b'"):
        define.elementwise("a b", same, jvp=None)


def test_a_call_is_one_equation_named_after_the_operator():
    (equation,) = jax.make_jaxpr(op := elementwise())(X).eqns
    assert equation.primitive is op.primitive
    assert (op.primitive.name, op.name, op.kind) == ("mine", "mine", "elementwise")


def test_static_parameters_may_have_the_names_that_rules_use_inside():
    def formula(x, *, axis, dims, operands, tangent, cotangent, series):
        return x * (axis + dims + operands + tangent + cotangent + series)

    params = dict.fromkeys(["axis", "dims", "operands", "tangent", "cotangent", "series"], 1)
    ops = [
        elementwise(
            formula,
            jvp=lambda dx, x, **params: ops[0](dx, **params),
            transpose=lambda ct, x, **params: ops[0](ct, **params),
        ),
        structured(
            formula,
            infer=lambda x, **params: x,
            jvp="linear",
            transpose=lambda ct, x, **params: ops[1](ct, **params),
        ),
    ]

    def outcomes(op, x):
        gradient = jax.grad(lambda x: jax.vmap(lambda x: op(x, **params))(x).sum())(x)
        return gradient, jet.jet(lambda x: op(x, **params), (x,), ([x],))[1][0]

    for op in ops:
        np.testing.assert_array_equal(jax.jit(outcomes, static_argnums=0)(op, X), [6 * X] * 2)
        with jax.disable_jit():
            np.testing.assert_array_equal(op(X, **params), 6 * X)


def test_the_cpu_formula_serves_the_cpu_alone():
    op = elementwise(lambda x: jnp.sin(x), cpu_formula=lambda x: jnp.cos(x))
    for platform, wanted in [("cpu", "cosine"), ("cuda", "sine"), ("tpu", "sine")]:
        text = jax.export.export(jax.jit(op), platforms=[platform])(X).mlir_module()
        assert f"stablehlo.{wanted} " in text
    with jax.disable_jit():
        assert op(0.0) == 1


DECLARATIONS = {
    "elementwise": lambda each: elementwise(each(lambda f: lambda x: f(x))),
    "structured": lambda each: define.structured(
        "mine", each(lambda f: lambda x: f(x)), infer=same, jvp=None
    ),
    "derivative": lambda each: jax.jacfwd(
        define.smooth("mine", same, derivative=each(lambda f: lambda x, *, order: f(x)))
    ),
    "sampler": lambda each: functools.partial(
        sampler(each(lambda f: lambda bits, x, *, dtype: f(x + bits()[0]))), KEY, X.shape
    ),
}


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_each_platform_gets_its_most_specific_formula(kind):
    functions = {"rocm": jnp.log, "gpu": jnp.cos, "default": jnp.sin, "tpu": jnp.tan}
    op = DECLARATIONS[kind](lambda wrap: {key: wrap(f) for key, f in functions.items()})
    for platform, wanted in {"cpu": "sine", "cuda": "cosine", "rocm": "log", "tpu": "tan"}.items():
        text = jax.export.export(jax.jit(op), platforms=[platform])(X).mlir_module()
        assert re.findall(r"stablehlo\.(sine|cosine|log|tan) ", text) == [wanted]


@pytest.mark.parametrize(
    ("formulas", "options", "message"),
    [
        ({"cpu": same}, {}, r"must have the key 'default'.* got the keys \['cpu'\]"),
        ({"default": same, "nvidia": same}, {}, "got the keys .*'nvidia'"),
        ({"default": same, "gpu": lambda: 0}, {}, r"formula\['gpu'\] must take \(x\)"),
        ({"default": same, "cpu": same}, {"cpu_formula": same}, "not both"),
    ],
)
def test_faulty_platform_formulas_are_named(formulas, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^mine: .*{message}"):
        elementwise(formulas, **options)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_broadcast_half_precision_operand_sums_its_gradient_in_float32(mapped):
    add = elementwise(lambda x, y: x + y, jvp=(lambda d, x, y: d, lambda d, x, y: d))
    add = jax.vmap(add, (None, 0)) if mapped else add
    weights = jnp.full(100_000, 0.125, jnp.bfloat16)
    gradient = jax.vjp(lambda x: add(x, weights), jnp.bfloat16(1))[1](weights)[0]
    assert gradient == jnp.bfloat16(12_500)


def test_half_precision_is_computed_in_float32():
    op = elementwise(lambda x: x * x / 512)
    assert op(np.float16(512)) == 512  # The square alone overflows float16.


def test_infer_may_name_a_64_bit_dtype_while_x64_is_off():
    op = structured(lambda x: x.argmax(), infer=lambda x: jax.ShapeDtypeStruct((), np.int64))
    assert op(np.array([1.0, 3.0, 2.0])) == 1


@pytest.mark.parametrize("number", [float, np.float32, np.int64])
def test_a_constant_derivative_holds_for_every_element(number):
    def derivative(x, *, order):
        return 2 * x if order == 1 else number(2) if order == 2 else 0

    square = smooth(lambda x: x * x, derivative)
    np.testing.assert_array_equal(derivatives(square, 3 * X, [1, 2, 3]), [6 * X, 2 * X, 0 * X])


def test_an_operator_is_copied_and_pickled_by_reference():
    assert copy.deepcopy(hypot) is hypot
    assert pickle.loads(pickle.dumps(hypot)) is hypot
    with pytest.raises(pickle.PicklingError, match="mine"):
        pickle.dumps(elementwise())


def test_help_shows_the_formula():
    def formula(bits, low=0.0, *, dtype, steps=2):
        """Draws nothing."""

    op = sampler(formula)
    expected = "(key, shape, low=0.0, *, steps=2, dtype=None, out_sharding=None)"
    assert (str(inspect.signature(op)), op.__doc__) == (expected, "Draws nothing.")
    assert str(inspect.signature(hypot)) == "(x, y)"
