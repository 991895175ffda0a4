"""Parity plots: predictions against labels."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxops.deepmd._cli.comparison import Pairs
from jaxops.deepmd._cli.figures import check_figure_path, save_figure
from jaxops.deepmd._errors import InputError

_PANELS = {
    "e_peratom": "energy (eV/atom)",
    "f": "force (eV/Å)",
    "v_peratom": "virial (eV/atom)",
    "ae": "atomic energy (eV)",
}
MAX_POINTS = 100_000


class ParityPlot:
    """Keeps a uniform random sample of the points, so that its memory is bounded."""

    def __init__(self, path: Path) -> None:
        check_figure_path(path)
        self._path = path
        self._random = np.random.default_rng(0)
        self._points: dict[str, np.ndarray] = {}  # Rows of label, prediction and lottery number.

    def add(self, pairs: Pairs) -> None:
        for name, (label, predicted) in pairs.items():
            if name in _PANELS and label is not None:
                lots = self._random.random(label.size)
                points = np.column_stack([label.ravel(), predicted.ravel(), lots])
                points = np.concatenate([self._points.get(name, points[:0]), points])
                if len(points) > MAX_POINTS:
                    points = points[np.argpartition(points[:, 2], MAX_POINTS)[:MAX_POINTS]]
                self._points[name] = points

    def draw(self) -> Figure:
        names = [name for name in _PANELS if name in self._points]
        if not names:
            raise InputError(f"{self._path} is not drawn, because the data has no labels")
        figure = Figure(figsize=(4.2 * len(names), 4), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            label, predicted, _ = self._points[name].T
            axes.plot(label, predicted, ".", markersize=3, alpha=0.6, rasterized=True)
            axes.axline((label[0], label[0]), slope=1, color="black", linewidth=0.6)
            axes.set(title=_PANELS[name], xlabel="data", ylabel="model")
            ends = (*axes.get_xlim(), *axes.get_ylim())
            axes.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
            axes.ticklabel_format(useOffset=False)
            axes.locator_params(nbins=5)
        return figure

    def save(self) -> None:
        save_figure(self.draw(), self._path)
