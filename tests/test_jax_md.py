"""The example under JAX-MD's integrators. `make test-jax-md` runs it on a JAX that JAX-MD takes."""

import os
import runpy

import numpy as np
import pytest

from tests.checkout import ROOT


@pytest.fixture
def dynamics(x64, shared, monkeypatch, capsys):
    if not os.environ.get("JAXOPS_REQUIRE_JAX_MD"):
        pytest.skip("needs JAX-MD; run `make test-jax-md`")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("jax.config.update", lambda *_: None)  # The fixture has 64-bit mode on.
    main = runpy.run_path(str(ROOT / "examples/jax_md_dynamics.py"))["main"]

    def run(*options):
        main([str(shared / "deepmd/models/water_full.dp"), "--per-side", "2", *map(str, options)])
        return np.loadtxt(capsys.readouterr().out.splitlines(), unpack=True)[1:]

    return run


def test_nve_drifts_as_the_square_of_the_time_step(dynamics):
    """That is Verlet's order, but only if the forces are the gradient across every new list."""
    drifts = []
    for timestep, steps in [(0.2, 10), (0.1, 20)]:
        potential, _, total = dynamics("--timestep", timestep, "--steps", steps, "--blocks", 10)
        assert np.ptp(total) < 0.01 * np.ptp(potential)
        drifts.append(np.ptp(total))
    assert drifts[0] / drifts[1] == pytest.approx(4, rel=0.05)


def test_nvt_holds_its_temperature_and_its_invariant(dynamics):
    potential, kelvin, total = dynamics("--ensemble", "nvt", "--timestep", 0.2, "--steps", 30)
    assert np.ptp(total) < 0.01 * np.ptp(potential)
    assert kelvin[10:].mean() == pytest.approx(300, rel=0.1)
