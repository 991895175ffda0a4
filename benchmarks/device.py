"""Check and time jaxops on JAX's default device, and write the results as Markdown."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import jax
from absl import app, flags, logging

from benchmarks import timing
from benchmarks.catalog import CASES

OUTPUT = flags.DEFINE_string("output", "build/device.md", "Where the tables go.")
SIZE = flags.DEFINE_integer("power", 20, "The operands' size, as a power of two.")

_ACTIVATIONS, _SAMPLERS = "tests/primitives/activations", "tests/primitives/samplers"
CHECKS = {
    "Accuracy, against mpmath and NumPy": [
        "tests/primitives/test_tanh.py",
        f"{_ACTIVATIONS}/test_accuracy.py::test_orders_0_to_4_are_within_64_eps",
        "tests/primitives/test_mod.py::test_floats_are_bit_equal_to_numpy",
        "tests/primitives/test_mod.py::test_integers_equal_numpy",
    ],
    "Random streams": [
        *(
            f"{_SAMPLERS}/test_{name}.py::test_the_stream_is_pinned"
            for name in ("gaussian", "uniform", "bernoulli")
        ),
        f"{_SAMPLERS}/test_dropout.py::test_the_stream_is_pinned_and_the_mask_varies_along_axis",
        f"{_SAMPLERS}/test_truncated_gaussian.py::test_the_stream_is_pinned_to_exact_quantiles",
        f"{_SAMPLERS}/test_truncated_gaussian.py::test_every_route_gives_the_same_bits",
    ],
    "Transformations": ["tests/device/check_transformations.py"],
    "DeePMD training": ["tests/device/check_training.py"],
}


def run_checks():
    """Print a row for each group of tests, and return whether all passed."""
    # Several processes share the device, so none may take most of its memory at the start.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
        options += [f"--junitxml={report}", "-o", "junit_family=legacy", "-o", "addopts="]
        tests = [test for group in CHECKS.values() for test in group]
        command = [sys.executable, "-m", "pytest", "--import-mode=importlib", *options, *tests]
        status = subprocess.run(command, env=environment, stdout=sys.stderr).returncode
        results = list(ElementTree.parse(report).iter("testcase"))
    timing.print_header("check", "passed", "failed")
    for name, group in CHECKS.items():
        files = {test.partition("::")[0] for test in group}
        outcomes = [{part.tag for part in case} for case in results if case.get("file") in files]
        failed = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
        timing.print_row(name, sum(not tags for tags in outcomes), failed)
    return status == 0


def time_operators():
    timing.print_header("operator", "value", "× stock JAX", "gradient", "× stock JAX")
    for case in CASES:
        operands, cells = jax.device_put(case.operands(2**SIZE.value)), []
        for order in case.orders[:2]:
            functions = {"jaxops": case.ours, "stock": case.stock}
            calls = {
                name: timing.blocking(jax.jit(case.derivative(function, order)), *operands)
                for name, function in functions.items()
                if function
            }
            seconds = timing.seconds_per_call(calls, rounds=5)
            cells += [timing.duration(seconds["jaxops"]), timing.ratio(seconds, "stock")]
        timing.print_row(case.name, *cells, *["–"] * (4 - len(cells)))


def main(_):
    timing.keep_freed_memory()
    text, output = io.StringIO(), Path(OUTPUT.value)
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.redirect_stdout(text):
            passed = run_checks()
            device = f"{jax.default_backend()} ({jax.devices()[0].device_kind})"
            print(f"\nOn {device}; {timing.describe_machine(jax)}; 2^{SIZE.value} float32\n")
            time_operators()
    finally:  # What a failing operator leaves is still worth having, as a device may be brief.
        output.write_text(text.getvalue(), encoding="utf-8")
        print(f"{text.getvalue()}\nWritten to {output}")
    return int(not passed)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
