"""Each check rejects an operator with the fault that it looks for."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.scipy import stats

from jaxops import LoDTensor, define
from jaxops.testing import check_op
from jaxops.testing._checks import CHECKS
from tests.testing.faulty import aligned, jvp_with, product, uniform

pytestmark = pytest.mark.quick


def multiply(x, y):
    return x * y


def fresh_type(p, x, y):
    return ShapedArray(x.shape, x.dtype)


def doubled_transpose(p, ct, x, y):
    return (2 * ct * y, None) if ad.is_undefined_primal(x) else (None, x * ct)


def jvp_that_assumes_arrays(p, primals, tangents):
    return p.bind(*primals), tangents[0] * primals[1] + primals[0] * tangents[1]


def on_host(p, x, y):
    return jax.pure_callback(np.multiply, jax.ShapeDtypeStruct(x.shape, x.dtype), x, y)


def jvp_with_a_loop(p, dx, x, y):
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * y), (0, dx))[1]


def wrong_when_symbolic(p, x, y):
    return aligned(p, x, y) * (2 if jax.export.is_symbolic_dim(x.size) else 1)


def narrow_tangent(p, primals, tangents):
    return p.bind(*primals), (tangents[0] * primals[1]).astype("float16")


def first_axis(p, axis, operands, dims):
    return p.bind(*operands), dims[0]


def unaligned(p, x, y):
    return p.bind(x, y)


LEAKED = []
WRONG_JVP = {"jvp": jvp_with(lambda p, dx, x, y: dx * x)}
FROZEN_JVP = {"jvp": jvp_with(lambda p, dx, x, y: dx * lax.stop_gradient(y))}

# The check, the rules to replace, and what the message must say.
ELEMENTWISE = [
    ("values", {"formula": lambda p, x, y: x * y * 1.0001}, "jit: got"),
    ("values", {"impl": lambda p, x, y: np.multiply(np.asarray(x), np.asarray(y))}, "ndarray"),
    ("values", {"formula": lambda p, x, y: (x * y).astype("float16")}, "jit: raised"),
    ("values", {"wrapper": lambda p, x, y: (aligned(p, x, y),)}, "structure"),
    ("scalars", {"abstract_eval": fresh_type}, "strong type"),
    ("dtypes", {"wrapper": lambda p, x, y: aligned(p, x, y).astype("float32")}, "float16: got"),
    ("dtypes", {"formula": lambda p, x, y: (x * y).astype("f").astype(x.dtype)}, "float64: got"),
    ("shapes", {"wrapper": lambda p, x, y: aligned(p, *jnp.atleast_1d(x, y))}, "0-d"),
    ("shapes", {"wrapper": lambda p, x, y: aligned(p, x, y) + 0 * x.max()}, "zero-size"),
    ("broadcasting", {"wrapper": unaligned}, "shapes (3, 1) and (4,)"),
    ("vmap", {"batch": None}, "Batching rule"),
    ("vmap", {"batch": first_axis, "wrapper": unaligned}, "mixed in_axes"),
    ("jvp", WRONG_JVP, "jvp: got"),
    ("grad", {"transpose": None}, "Transpose rule"),
    ("grad", FROZEN_JVP, "order 2: got"),
    ("jacobians", FROZEN_JVP, "hessian: got"),
    ("transpose", {"transpose": doubled_transpose}, "linear_transpose once and twice: got"),
    ("zeros", {"jvp": jvp_that_assumes_arrays}, "one operand at a time: raised"),
    ("checkpoint", WRONG_JVP, "grad of checkpoint: got"),
    ("custom_vjp", {"transpose": doubled_transpose}, "inside both rules: got"),
    ("jet", {"jet": None}, "KeyError"),
    ("control_flow", {"jvp": jvp_with(jvp_with_a_loop)}, "grad of scan: raised"),
    ("symbolic_shapes", {"formula": lambda p, x, y: x * y * np.ones(x.shape)}, "export: raised"),
    ("symbolic_shapes", {"wrapper": wrong_when_symbolic}, "calling the export: got"),
    ("serialization", {"transpose": None}, "a round trip: raised"),
    ("platforms", {"platform": "cpu"}, "not found for platform"),
    ("platforms", {"formula": on_host}, "lowering for CUDA and TPU"),
    ("auto_sharding", {"formula": lambda p, x, y: x * y + 0 * x.sum()}, "all-reduce"),
    ("explicit_sharding", {"abstract_eval": fresh_type}, "sharded as (None, None)"),
    ("shard_map", {"abstract_eval": fresh_type}, "vary over []"),
    ("disable_jit", {"impl": lambda p, x, y: jax.jit(p.bind)(x, y)}, "RecursionError"),
    ("disable_jit", {"impl": lambda p, x, y: (x * y).astype(x.dtype)}, "weak_type [False]"),
    ("debug_nans", {"impl": lambda p, x, y: jnp.fmax(x * y, jnp.sqrt(-x * x))}, "FloatingPoint"),
    ("strict_promotion", {"wrapper": lambda p, x, y: aligned(p, x * (x == x), y)}, "Promotion"),
    ("checking_leaks", {"wrapper": lambda p, x, y: LEAKED.append(x * y) or x * y}, "Leaked"),
    ("enable_checks", {"jvp": narrow_tangent}, "tracing and lowering"),
]


def fails(check, finding, name="[^ ]+"):
    pattern = f"^{name} fails the check '{check}': .*{re.escape(finding)}"
    return pytest.raises(AssertionError, match=pattern)


@pytest.mark.parametrize(("check", "faults", "finding"), ELEMENTWISE)
def test_elementwise(check, faults, finding):
    with fails(check, finding, name="product"):
        check_op(product(**faults), multiply, only=[check], order=2)


def test_a_fault_at_the_fourth_derivative_alone_is_found():
    def derivative(x, *, order):
        return jnp.exp(x) * (1.01 if order == 4 else 1)

    almost = define.smooth("almost", jnp.exp, derivative=derivative)
    check_op(almost, jnp.exp, only=["grad"], order=3)
    with fails("grad", "order 4: got"):
        check_op(almost, jnp.exp, only=["grad"])


def test_a_derivative_that_is_wrong_for_complex_input_alone_is_found():
    square = define.elementwise("square", lambda x: x * x, jvp=lambda dx, x: dx * 2 * x.real)
    with fails("dtypes", "complex64: got"):
        check_op(square, jnp.square, dtypes=["float32", "complex64"], only=["dtypes"])


def test_the_derivative_of_a_complex_result_is_compared():
    def conjugated(x):
        return lax.complex(x, lax.stop_gradient(2 * x) - x)

    with fails("grad", "vjp: got"):
        check_op(conjugated, lambda x: lax.complex(x, x), only=["grad"], order=1)


def test_nan_matches_nothing_but_nan():
    with fails("values", "got nan"):
        check_op(jnp.sqrt, lambda x: jnp.sqrt(jnp.abs(x)), only=["values"])


def test_a_false_claim_of_linearity_is_found():
    with fails("transpose", "linear_transpose in operand 0"):
        check_op(jnp.sin, jnp.sin, linear=[0], only=["transpose"])


def sums(x):
    """A loop over concrete offsets."""
    return jnp.stack([x.data[a:b].sum() for a, b in itertools.pairwise(x.lod[0])])


def segment_sums(x, side="right"):
    ids = jnp.searchsorted(x.lod[0], jnp.arange(5), side=side, method="compare_all") - 1
    return jax.ops.segment_sum(x.data, ids, 3)


STRUCTURED = [
    ("values", lambda x: segment_sums(x, side="left"), "an eager call: got"),
    ("values", sums, "eval_shape: raised"),
    ("grad", lambda x: lax.stop_gradient(segment_sums(x)), "vjp: got"),
]


@pytest.mark.parametrize(("check", "op", "finding"), STRUCTURED)
def test_structured(check, op, finding):
    example = LoDTensor(np.arange(1.0, 6.0), [[0, 2, 2, 5]])
    with fails(check, finding):
        check_op(op, sums, example, kind="structured", only=[check], order=1)


def test_a_wrong_integer_among_several_results_is_found():
    with fails("values", "got 0, expected 1 at index [] of result 1"):
        check_op(
            lambda x: (x.max(), x.argmin()),
            lambda x: (x.max(), x.argmax()),
            np.array([1.0, 3.0]),
            kind="structured",
            only=["values"],
        )


def differs_when_traced(key, shape, mean, dtype):
    draws = uniform(key, shape, mean, dtype)
    traced = isinstance(key, jax.core.Tracer)
    return lax.nextafter(lax.stop_gradient(draws), np.float32(9)) if traced else draws


def ignores_the_key(key, shape, mean, dtype):
    return uniform(jax.random.key(0), shape, mean, dtype)


def typed_keys_only(key, shape, mean, dtype):
    return uniform(key.reshape(()), shape, mean, dtype)


def draws_twice(key, shape, mean, dtype):
    return uniform(key, shape, mean, dtype) + 0 * uniform(key, shape, mean, dtype)


def hides_reuse(key, shape, mean, dtype):
    return uniform(jax.random.clone(key), shape, mean, dtype)


def too_wide(key, shape, mean, dtype):
    return 1.1 * uniform(key, shape, 0, dtype) + mean


def ignores_dtype(key, shape, mean, dtype):
    return uniform(key, shape, mean)


def never_0d(key, shape, mean, dtype):
    return uniform(key, shape or (1,), mean, dtype)


def detached(key, shape, mean, dtype):
    return uniform(key, shape, lax.stop_gradient(mean), dtype)


def from_rbg(key, shape, mean, dtype):
    """Under vmap this generator uses the first key for the whole batch."""
    data = jnp.tile(jax.random.key_data(key), 2)
    return uniform(jax.random.wrap_key_data(data, impl="rbg"), shape, mean, dtype)


def needs_sizes(key, shape, mean, dtype):
    return uniform(key, tuple(map(int, shape)), mean, dtype)


def couples_elements(key, shape, mean, dtype):
    draws = uniform(key, shape, mean, dtype)
    return draws + 0 * draws.sum()


def ignores_out_sharding(key, shape, mean, dtype, out_sharding=None):
    return uniform(key, shape, mean, dtype)


RANDOM = [
    ("values", differs_when_traced, "jit: got"),
    ("keys", ignores_the_key, "got the same draws"),
    ("keys", typed_keys_only, "a legacy key"),
    ("key_reuse", draws_twice, "one draw: raised KeyReuseError"),
    ("key_reuse", hides_reuse, "raised no KeyReuseError"),
    ("distribution", too_wide, "lies below"),
    ("dtypes", ignores_dtype, "float16: got float32"),
    ("shapes", never_0d, "got float32[1]"),
    ("grad", detached, "the tangent is 0"),
    ("vmap", from_rbg, "mixed in_axes: got"),
    ("symbolic_shapes", needs_sizes, "export: raised"),
    ("auto_sharding", couples_elements, "collective"),
    ("explicit_sharding", ignores_out_sharding, "out_sharding: got a result sharded as"),
]


@pytest.mark.parametrize(("check", "op", "finding"), RANDOM)
def test_random(check, op, finding):
    with fails(check, finding, name=op.__name__):
        check_op(op, stats.uniform.cdf, 0.5, kind="random", only=[check])


def test_a_discrete_distribution_is_told_from_one_close_to_it():
    def coin(key, p):
        return jax.random.bernoulli(key, p).astype(p.dtype)

    def cdf(x, p):
        return (1 - p) * (x >= 0) + p * (x >= 1)

    check_op(coin, cdf, 0.3, kind="random", only=["distribution"])
    with fails("distribution", "lies below"):
        check_op(coin, lambda x, p: cdf(x, p + 0.02), 0.3, kind="random", only=["distribution"])


def test_every_check_is_shown_to_fail():
    shown = {CHECKS["elementwise"][check] for check, *_ in ELEMENTWISE}
    shown |= {CHECKS["random"][check] for check, *_ in RANDOM}
    assert shown == {check for checks in CHECKS.values() for check in checks.values()}


@pytest.mark.parametrize("rule", [lambda dx, x: 2 * x, lambda x, dx: 2 * x * x * dx])
def test_a_rule_that_forgets_or_misplaces_its_tangent_is_told_so(rule):
    with fails("jvp", "linear in its first argument, the tangent"):
        check_op(define.elementwise("square", jnp.square, jvp=rule), jnp.square)


def test_a_declared_transpose_is_tried_even_if_no_derivative_uses_it():
    def running_sum(transpose):
        return define.structured(
            "running_sum",
            lambda x: jnp.cumsum(x),
            infer=lambda x: x,
            jvp=lambda dx, result, x: jnp.cumsum(dx),
            transpose=transpose,
        )

    arguments = jnp.cumsum, np.array([1.0, 4.0, 9.0])
    check_op(running_sum(lambda ct, x: lax.cumsum(ct, reverse=True)), *arguments, only="transpose")
    with fails("transpose", "the transpose rule for operand 0: got"):
        check_op(running_sum(lambda ct, x: ct), *arguments, only="transpose")
