"""Programs written against a release must keep working, so its names and signatures are pinned."""

import importlib
import inspect
import pickle
import subprocess
import sys
from argparse import SUPPRESS

import jax
import numpy as np

import jaxops
from jaxops.deepmd._cli.arguments import make_parser
from tests.checkout import ROOT

MODULES = ["jaxops", "jaxops.define", "jaxops.testing", "jaxops.deepmd", "jaxops.deepmd.calculator"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}" if callable(value) else name
        return
    yield f"class {name}"
    for member, item in (inspect.get_annotations(value) | dict(vars(value))).items():
        if member == "__init__" and not inspect.isabstract(value):
            yield from describe(f"{name}.{member}", item)
        elif (
            member in vars(value) and not member.startswith("_") and hasattr(value.__base__, member)
        ):
            yield f"{name}.{member}"  # Its signature is the base class's to change.
        elif not member.startswith("_"):
            item = getattr(item, "__func__", item) if member in vars(value) else None
            yield from describe(f"{name}.{member}", item)


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe("jaxops.__version__", jaxops.__version__)
    yield from options("jaxops-dp", make_parser())


def options(command, parser):
    for action in parser._actions:
        for name, subcommand in (action.choices or {}).items():
            yield from options(f"{command} {name}", subcommand)
        default = f" = {action.default}" if action.default not in (None, False, SUPPRESS) else ""
        for name in action.option_strings or [action.metavar]:
            yield f"{command} {name}{default}"


def extends(line, earlier):
    """Whether a signature is an earlier one with optional arguments added at its end."""
    added = line.removeprefix(f"{earlier[:-1]}, ")
    return added != line and all(x == "*" or "=" in x for x in added.split(", "))


def test_names_and_signatures_are_those_promised():
    """Add new lines to the file freely. Changing or removing one breaks users' programs."""
    present, promised = set(public_api()), (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert not present - {*promised}
    assert not [x for x in {*promised} - present if not any(extends(new, x) for new in present)]


def test_only_optional_arguments_extend_a_signature():
    assert extends("f(x, *, y=1)", "f(x)")
    assert not extends("f(x, y)", "f(x)")
    assert not extends("f(y=1, x=2)", "f(x=2)")


def test_pickles_name_no_private_module():
    """So that they still load once those have moved."""
    for module in map(importlib.import_module, MODULES):
        for value in filter(callable, map(vars(module).get, module.__all__)):
            home, _ = pickle.dumps(value, protocol=0).decode().split("\n", 1)
            assert home == f"c{module.__name__}"


def test_an_exported_function_runs_without_jaxops(tmp_path):
    function = jax.jit(jax.grad(lambda x: jaxops.tanh(jaxops.mod(x, 16.0))))
    (tmp_path / "exported").write_bytes(jax.export.export(function)(np.float32(0)).serialize())
    code = """
import math, pathlib, sys, jax, numpy
sys.modules["jaxops"] = None  # Makes importing it fail.
function = jax.export.deserialize(bytearray(pathlib.Path("exported").read_bytes()))
assert math.isclose(function.call(numpy.float32(26)), math.cosh(10) ** -2, rel_tol=1e-6)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
