import os
import re
import subprocess
import sys

import pytest

from tests.checkout import ROOT

pytestmark = pytest.mark.slow


def force_matching(*arguments):
    command = [sys.executable, ROOT / "examples/force_matching.py", "--steps=1000", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


def errors(done):
    assert done.returncode == 0, done.stderr
    return map(float, re.search(r"held-out .* ([\d.]+) eV.* ([\d.]+)\)", done.stdout).groups())


def test_force_matching_learns_generated_forces():
    error, error_of_zero = errors(force_matching())
    assert error < 0.15 * error_of_zero


def test_force_matching_learns_real_water(shared):
    error, error_of_zero = errors(force_matching("--data", shared / "deepmd/water/data_0"))
    assert error < 0.30
    assert error_of_zero == pytest.approx(0.83, abs=0.03)


def test_force_matching_names_a_missing_file(tmp_path):
    done = force_matching("--data", tmp_path)
    assert done.returncode == 1
    assert "type.raw" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"type.raw": "0 -1"}, "type.raw must hold a whole number from 0 per atom, got '-1'"),
        ({"type.raw": "0.000e+00\r\n1.0\r\n", "nopbc": ""}, "must be periodic"),
    ],
)
def test_force_matching_refuses_what_it_would_misread(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert message in force_matching("--data", tmp_path).stderr
