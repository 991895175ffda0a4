import asyncio
import functools

import numpy as np
import pytest

from tests.checkout import ROOT
from tests.paddle.differences import DIFFERENCES, ERROR, FATAL, markdown_tables

GUIDE = ROOT / "docs" / "porting.md"
DTYPES = {"f32": np.float32, "f64": np.float64, "i32": np.int32, "c128": np.complex128}
EXAMPLES = [
    pytest.param(entry, f, id=f"{entry.example} {f or ''}".strip())
    for entry in DIFFERENCES
    for f in entry.each_f or [None]
]


class Names(dict):
    """What an example may use: a few helpers, and the library's operators."""

    def __init__(self, library, f):
        async def async_is_grad_enabled():
            return library.is_grad_enabled()

        self.library = library
        self.update({k: functools.partial(library.tensor, dtype=v) for k, v in DTYPES.items()})
        self.update(np=np, inf=np.inf, nan=np.nan, asyncio=asyncio, abs=abs)
        self.update(async_is_grad_enabled=async_is_grad_enabled, f=f and getattr(library, f))
        self["ones"] = lambda *shape: library.tensor(np.ones(shape))

    def __missing__(self, name):
        return getattr(self.library, name)


def outcome(library, example, f):
    """The result to four digits. A misspelt example raises instead of counting as an error."""
    try:
        result = eval(example, Names(library, f))
    except (AttributeError, NameError, SyntaxError):
        raise
    except library.errors:
        return ERROR
    values = library.numpy(result).reshape(-1).tolist()
    return ", ".join(str(x) if isinstance(x, bool) else f"{x:.4g}" for x in values)


@pytest.mark.parametrize(("entry", "f"), [e for e in EXAMPLES if e.values[0].paddle != FATAL])
def test_what_paddle_gives(theirs, entry, f):
    assert outcome(theirs, entry.example, f) == entry.paddle


@pytest.mark.usefixtures("paddle")
@pytest.mark.parametrize(("entry", "f"), EXAMPLES)
def test_what_jaxops_gives(ours, entry, f):
    assert outcome(ours, entry.example, f) == entry.jaxops != entry.paddle


@pytest.mark.parametrize(
    "table", markdown_tables(), ids=["results", "accepted", "refused", "orders"]
)
def test_the_guide_shows_the_table(table):
    blocks = [block.strip() for block in GUIDE.read_text(encoding="utf-8").split("\n\n")]
    assert table in blocks, "paste in the output of python -m tests.paddle.differences"
