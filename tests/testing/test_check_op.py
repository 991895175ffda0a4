"""How `check_op` is called, and what it says when it cannot check."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing import check_op
from jaxops.testing._checks import CHECKS
from tests.testing.faulty import product, uniform

pytestmark = pytest.mark.quick

SHARDING = ["auto_sharding", "explicit_sharding", "shard_map"]


def all_but(*checks):
    return [check for check in CHECKS["elementwise"] if check not in checks]


def test_the_primitive_without_faults_passes_with_x64_on_and_no_setting_changes(x64):
    before = dict(jax.config.values)
    with jaxops.no_grad():
        check_op(product(), jnp.multiply, order=2, dtypes=["float64", "float16"])
        assert not jaxops.is_grad_enabled()
    assert jax.config.values == before


def test_a_failure_changes_no_setting_and_keeps_the_operators_error_as_its_cause():
    def narrow(x):
        if x.dtype == np.float64:
            raise LookupError("no kernel")
        return x

    before = dict(jax.config.values)
    with pytest.raises(AssertionError, match="float64: raised LookupError: no kernel") as caught:
        check_op(narrow, lambda x: x, dtypes=["float64"], only="dtypes")
    assert isinstance(caught.value.__cause__, LookupError)
    assert jax.config.values == before


def test_the_simplest_failing_check_is_the_one_reported():
    faulty = product(formula=lambda p, x, y: x + y, platform="cpu")
    with pytest.raises(AssertionError, match=r"^mine fails the check 'values'"):
        check_op(faulty, jnp.multiply, only=["platforms", "values"], name="mine")


def test_a_skipped_check_does_not_run():
    check_op(product(jet=None), jnp.multiply, only=["jet", "values"], skip=["jet"])


def test_the_tolerance_is_in_epsilons_and_every_example_counts():
    def off_at_the_end(x):
        return x * jnp.where(x == 5, 1 + 100 * 2.0**-23, 1)

    check = functools.partial(check_op, off_at_the_end, lambda x: x, [1, 2, 3, 4, 5], only="values")
    check(tolerance=100)
    with pytest.raises(AssertionError, match=r"expected 5.0 at index \[4\]"):
        check()


def test_integer_and_complex_operators_need_no_float_dtype():
    check_op(jnp.bitwise_and, jnp.bitwise_and, dtypes=["int32", "uint8"], only=["dtypes", "grad"])
    check_op(jnp.exp, jnp.exp, dtypes=["complex64"], only=["grad", "jacobians", "jet"], order=2)


def test_one_device_is_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    message = "sin was not checked for auto_sharding, explicit_sharding, shard_map, as it needs sev"
    with pytest.warns(UserWarning, match=message):
        check_op(jnp.sin, jnp.sin, skip=all_but(*SHARDING))
    with pytest.raises(RuntimeError, match="JAX_NUM_CPU_DEVICES"):
        check_op(jnp.sin, jnp.sin, only=["shard_map"])


def test_two_devices_are_enough(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:2])
    check_op(jnp.multiply, jnp.multiply, only=SHARDING)


def test_missing_flatbuffers_is_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    with pytest.warns(UserWarning, match="serialization, as it needs flatbuffers"):
        check_op(jnp.sin, jnp.sin, skip=all_but("serialization"))


def test_the_docstring_lists_the_checks_of_each_kind():
    listed = {kind: set() for kind in CHECKS}
    for kinds, names in re.findall(r"- ([\w ]+): (``[^.]+)\.", check_op.__doc__):
        for kind in CHECKS:
            if kinds == "Every kind" or kind in kinds.lower():
                listed[kind] |= set(re.findall(r"``(\w+)``", names))
    assert listed == {kind: set(checks) for kind, checks in CHECKS.items()}


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, jnp.sin), {}, TypeError, "op must be callable, got 3"),
        ((jnp.sin, None), {}, TypeError, "reference must be callable, got None"),
        ((jnp.sin, jnp.sin), {"kind": "dense"}, ValueError, "kind must be one of .* 'dense'"),
        ((jnp.sin, jnp.sin), {"only": ["vjp"]}, ValueError, "only names 'vjp', but .* jvp, grad"),
        ((jnp.sin, jnp.sin), {"skip": ["keys"]}, ValueError, "skip names 'keys'"),
        ((jnp.sin, jnp.sin), {"only": []}, ValueError, "no check to run"),
        ((jnp.sin, jnp.sin), {"order": 0}, ValueError, "order must be .* got 0"),
        ((jnp.sin, jnp.sin), {"tolerance": np.nan}, ValueError, "tolerance must be .* got nan"),
        ((jnp.sin, jnp.sin), {"dtypes": "float32"}, TypeError, "dtypes must be a list"),
        ((jnp.sin, jnp.sin), {"linear": [1]}, ValueError, r"linear must .* got \[1\]"),
        ((jnp.sin, jnp.sin), {"kind": "structured"}, TypeError, "needs an example"),
        ((jnp.sin, lambda *xs: xs), {}, TypeError, "pass an example of each operand"),
        ((jnp.sin, jnp.sin, []), {}, ValueError, "must not be empty"),
        ((jnp.sin, jnp.sin, "1.5"), {}, TypeError, "must hold numbers, got '1.5'"),
        ((jnp.add, jnp.add, [1, 2], [1, 2, 3]), {}, ValueError, "examples must broadcast"),
        ((jnp.sin, np.sin), {}, ValueError, "the reference for sin fails .* TracerArrayConv"),
        ((jnp.cumsum, jnp.cumsum, np.arange(3)), {"kind": "structured"}, ValueError, "no floats"),
        ((jnp.log, jnp.log, -1.0), {"order": 1}, ValueError, "gives no number"),
        ((uniform, None, [1, 2]), {"kind": "random"}, ValueError, "examples must be numbers"),
        ((uniform, None, 1), {"kind": "random", "only": "distribution"}, ValueError, "a reference"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, error, message):
    with pytest.raises(error, match=f"check_op: .*{message}"):
        check_op(*arguments, **options)


def test_a_lod_tensor_as_an_example_means_a_structured_operator():
    x = jaxops.LoDTensor([1.0, 4.0, 9.0], [[0, 3]])
    check_op(jaxops.sequence_reverse, lambda x: x.with_data(x.data[::-1]), x, only=["values"])


def test_an_operand_with_a_default_gets_examples_too():
    def scaled(x, y=2.0):
        return x * y

    wrong = jaxops.define.elementwise(
        "wrong", scaled, jvp=(lambda dx, x, y: dx * y, lambda dy, x, y: dy * 5)
    )
    with pytest.raises(AssertionError, match="wrong fails the check 'grad'"):
        check_op(wrong, scaled, only=["grad"], order=1)
