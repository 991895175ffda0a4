"""The figures of ``jaxops-dp``: learning curves, and predictions against labels."""

import io
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import check_writable, write_atomically
from jaxops.deepmd._training.curve import read_curve

_CURVE_PANELS = {
    "rmse": "√loss",
    "rmse_e": "energy RMSE (eV/atom)",
    "rmse_f": "force RMSE (eV/Å)",
    "rmse_v": "virial RMSE (eV/atom)",
    "rmse_ae": "atomic energy RMSE (eV)",
    "rmse_pf": "weighted force RMSE (eV/Å)",
    "lr": "learning rate",
}
_CURVE_LINES = {"_trn": "training", "_val": "validation", "_tst": "test", "": None}
_PARITY_PANELS = {
    "e_peratom": "energy (eV/atom)",
    "f": "force (eV/Å)",
    "v_peratom": "virial (eV/atom)",
    "ae": "atomic energy (eV)",
}
_MAX_POINTS = 100_000  # More would only overlap in a panel of 600 by 600 pixels.


def learning_curve(options: Namespace) -> None:
    """One logarithmic panel for each quantity that has something to show."""
    check_path(options.output)
    columns = read_curve(options.curve)
    drawable = {name for name, values in columns.items() if (values > 0).any()}
    panels = [name for name in _CURVE_PANELS if drawable & {name + end for end in _CURVE_LINES}]
    if not panels:
        raise InputError(f"{options.curve}: no column of {', '.join(columns)} can be drawn")
    figure = Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
    for position, name in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), position)
        axes.set(xlabel="step", ylabel=_CURVE_PANELS[name])
        for end, label in _CURVE_LINES.items():
            if name + end in drawable:
                axes.semilogy(columns["step"], columns[name + end], ".-", markersize=3, label=label)
        if name not in drawable:
            axes.legend()
    save(figure, options.output)


class ParityPlot:
    """Keeps a uniform random sample of the points, so that its memory is bounded."""

    def __init__(self, path: Path) -> None:
        check_path(path)
        self._path, self._random = path, np.random.default_rng(0)
        self._points: dict[str, np.ndarray] = {}  # Rows of label, prediction and a random rank.

    def add(self, tables: Mapping[str, tuple[np.ndarray | None, np.ndarray]]) -> None:
        for name, (label, predicted) in tables.items():
            if name in _PARITY_PANELS and label is not None:
                ranks = self._random.random(label.size)
                points = np.column_stack([label.ravel(), predicted.ravel(), ranks])
                points = np.concatenate([self._points.get(name, points[:0]), points])
                if len(points) > _MAX_POINTS:
                    points = points[np.argpartition(points[:, 2], _MAX_POINTS)[:_MAX_POINTS]]
                self._points[name] = points

    def save(self) -> None:
        names = [name for name in _PARITY_PANELS if name in self._points]
        if not names:
            raise InputError(f"{self._path} is not drawn, because the data has no labels")
        figure = Figure(figsize=(4.2 * len(names), 4), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            label, predicted, _ = self._points[name].T
            axes.plot(label, predicted, ".", markersize=3, alpha=0.6, rasterized=True)
            axes.axline((label[0], label[0]), slope=1, color="black", linewidth=0.6)
            axes.set(title=_PARITY_PANELS[name], xlabel="data", ylabel="model")
            ends = (*axes.get_xlim(), *axes.get_ylim())
            axes.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
            axes.ticklabel_format(useOffset=False)
            axes.locator_params(nbins=5)
        save(figure, self._path)


def check_path(path: Path) -> None:
    """Refuse a name that cannot be written, before any work is spent on the figure."""
    formats = sorted(set(FigureCanvasBase.get_supported_filetypes()) - {"pgf"})  # That needs TeX.
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"cannot draw {path}: its extension must be one of {', '.join(formats)}")
    check_writable(path)


def save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, image.getvalue())
