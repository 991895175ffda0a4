"""The Python blocks of each page run as they stand, in order, and print what the page quotes.

A quote follows "# →", up to any semicolon, or is an ``output`` block right after the code.
"""

import pickle
import re
from decimal import Decimal

import jax
import numpy as np
import pytest

from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_model, write_model

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.S | re.M)
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := BLOCK.findall(path.read_text("utf-8")))
}


def agrees(quote, line):
    """The same words, and numbers that round to the quoted ones."""
    quoted, printed = (NUMBER.split(text.strip()) for text in (quote, line))
    return quoted[::2] == printed[::2] and all(
        Decimal(got).quantize(Decimal(wanted)) == Decimal(wanted)
        for wanted, got in zip(quoted[1::2], printed[1::2], strict=True)
    )


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if any("model.dp" in code for code, _ in PAGES[page]):
        write_model(random_model(sel=(8, 8), type_map=("O", "H")), tmp_path / "model.dp")
    # As paddle.save writes a state. The Paddle tests run the same block on Paddle's own file.
    shapes = {"0.weight": (2, 16), "0.bias": 16, "2.weight": (16, 1), "2.bias": 1}
    state = {name: np.full(shape, 0.1, "f") for name, shape in shapes.items()}
    (tmp_path / "net.pdparams").write_bytes(pickle.dumps(state))
    namespace, x64 = {"__name__": "example"}, jax.enable_x64.value
    try:
        for number, (code, output) in enumerate(PAGES[page], start=1):
            exec(compile(code, f"{page}, block {number}", "exec"), namespace)
            printed = capsys.readouterr().out
            lines = iter(printed.splitlines())
            for quote in re.findall(r"# → ([^;\n]*)", code) + output.splitlines():
                assert any(agrees(quote, line) for line in lines), f"{quote!r} is not in {printed}"
    finally:
        jax.config.update("jax_enable_x64", x64)


def test_a_wrong_quote_is_noticed():
    assert agrees("0.0 8.2446e-09", "0.0 8.244615e-09")
    assert not agrees("0.0 8.2447e-09", "0.0 8.244615e-09")
    assert not agrees("(1, 9)", "(1, 3, 3)")
