import pytest

from tests.checkout import ROOT
from tests.notebooks import WITH_LAMMPS, assert_runs_and_plots

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted({*ROOT.glob("notebooks/*.ipynb")} - {WITH_LAMMPS})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    assert_runs_and_plots(path, tmp_path, monkeypatch)
