"""The whole loop, at its small size: as a script, and as the notebook that shows it."""

import os
import re
import subprocess
import sys

import ase.io
import numpy as np
import pytest

from tests.checkout import ROOT
from tests.lammps.jobs import ENVIRONMENT, needs_lammps
from tests.notebooks import WITH_LAMMPS, assert_runs_and_plots

pytestmark = needs_lammps


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", f"{os.environ['JAXOPS_CACHE_DIR']}/compiled")


def test_the_error_on_hot_frames_falls(tmp_path):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    output = run(ROOT / "examples/active_learning.py", "--small", "--workdir", ".")
    cold, tuned = map(float, re.findall(r"frames: ([\d.]+) eV", output))
    assert tuned < 0.6 * cold
    assert len(ase.io.read(tmp_path / "round-1/labelled.xyz", ":")) == 20

    # The command finds in LAMMPS's dump, which is rounded, the deviations that the run wrote.
    models = "-m", "round-0/0.dp", "round-0/1.dp"
    run("-m", "jaxops.deepmd", "model-devi", *models, "-s", "round-0/explored.dump")
    during, after = (np.loadtxt(tmp_path / x / "model_devi.out") for x in ("round-0", "."))
    np.testing.assert_allclose(after[:, [0, 4, 6]], during[:, [0, 4, 6]], 2e-3)


def test_the_notebook_runs_and_plots(tmp_path, monkeypatch):
    assert_runs_and_plots(WITH_LAMMPS, tmp_path, monkeypatch)
