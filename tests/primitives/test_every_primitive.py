"""Every operator in the library has a record, and every record passes `check_op`."""

import collections
import functools
import importlib
import inspect
import pkgutil
import types
from unittest import mock

import jax
import pytest
from jax.extend.core import jaxprs_in_params

import jaxops.primitives
from jaxops.define import Operator
from jaxops.testing import _check_op
from tests.checkout import ROOT
from tests.compiling import quick_compilation
from tests.primitives.record import Record

pytestmark = pytest.mark.quick

RECORDS = [
    record
    for path in sorted(ROOT.glob("tests/primitives/**/records*.py"))
    for record in importlib.import_module(
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
    ).RECORDS
]


def library_operators():
    """Those in any module's namespace, even inside a container, a partial or a closure."""
    modules = pkgutil.walk_packages(jaxops.primitives.__path__, "jaxops.primitives.")
    pending = [vars(importlib.import_module(module.name)) for module in modules]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict):
            pending += [item for key, item in value.items() if key != "__builtins__"]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType) and value.__module__.startswith("jaxops."):
            pending += inspect.getclosurevars(value).nonlocals.values()
    return [value for value in seen.values() if isinstance(value, Operator)]


def primitives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive
        for inner in jaxprs_in_params(equation.params):
            yield from primitives_in(inner)


def reached_by(record):
    """The primitives in the value and the first two derivatives, found by tracing alone."""
    reached = set()

    def trace(name, subject, selected):
        def function(*leaves):
            if not subject.differentiable:
                return subject.call(*leaves)
            xs = [leaves[i] for i in subject.moving]
            return jax.jvp(jax.value_and_grad(subject.loss(leaves)), (xs,), (xs,))

        reached.update(primitives_in(jax.make_jaxpr(function)(*subject.leaves).jaxpr))
        return {}

    with mock.patch.multiple(_check_op, run_checks=trace, _try_reference=mock.DEFAULT):
        record.check()
    return reached


def without_record(records):
    reached = set().union(*map(reached_by, records))
    return sorted(op.name for op in library_operators() if op.primitive not in reached)


def test_every_operator_is_reached_by_a_record():
    assert without_record(RECORDS) == []


def test_an_operator_without_a_record_is_noticed():
    assert "tanh" in without_record([Record("sin", jax.numpy.sin, jax.numpy.sin)])
    assert "tanh" not in without_record([Record("tanh", jaxops.tanh, jax.numpy.tanh)])


def test_names_are_unique():
    for items in (RECORDS, library_operators()):
        counts = collections.Counter(item.name for item in items)
        assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.filterwarnings("error:check_op")
@pytest.mark.slow
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_operator_survives_every_check(record):
    # Draws are compared bit for bit, which is promised of the code that users' programs compile to.
    with quick_compilation(record.options.get("kind") != "random"):
        record.check()
