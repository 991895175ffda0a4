"""Programs written against a release must keep working, so its names and signatures are pinned."""

import importlib
import inspect
import subprocess
import sys

import jax
import numpy as np

import jaxops
from jaxops.deepmd._commands.arguments import make_parser
from tests.checkout import ROOT

MODULES = ["jaxops", "jaxops.define", "jaxops.testing", "jaxops.deepmd", "jaxops.deepmd.calculator"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(name, value):
    if inspect.isclass(value):
        yield f"class {name}"
        for member, item in vars(value).items():
            if not member.startswith("_") or (
                member == "__init__" and not inspect.isabstract(value)
            ):
                yield from describe(f"{name}.{member}", getattr(item, "__func__", item))
    else:
        yield f"{name}{signature(value)}" if callable(value) else name


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    (commands,) = (action.choices for action in make_parser()._actions if action.choices)
    for command, parser in commands.items():
        for action in parser._actions:
            yield f"jaxops-dp {command} {' '.join(action.option_strings) or action.dest}"


def test_names_and_signatures_are_those_promised():
    """Add new lines to the file freely. Changing or removing one breaks users' programs."""
    assert sorted(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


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
