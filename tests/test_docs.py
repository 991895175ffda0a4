"""The Python blocks of each page run as they stand, in order."""

import re

import jax
import pytest

from jaxops.deepmd._model_files.containers import write_model
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_model

PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.S | re.M))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if any("model.dp" in block for block in PAGES[page]):
        write_model(random_model(sel=(8, 8), type_map=("O", "H")), tmp_path / "model.dp")
    namespace, x64 = {"__name__": "example"}, jax.enable_x64.value
    try:
        for number, block in enumerate(PAGES[page], start=1):
            exec(compile(block, f"{page}, block {number}", "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", x64)
