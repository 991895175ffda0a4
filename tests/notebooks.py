"""Running a notebook at its small size."""

import nbclient
import nbformat

from tests.checkout import ROOT

WITH_LAMMPS = ROOT / "notebooks/active_learning.ipynb"


def assert_runs_and_plots(path, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAXOPS_NOTEBOOK_SIZE", "small")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
