import pytest
from matplotlib.figure import Figure


@pytest.fixture
def drawn(monkeypatch):
    """The lines of the figures that a command saves, which are not rendered."""
    lines = []
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *_, **__: lines.extend(axes.lines for axes in self.axes)
    )
    return lines
