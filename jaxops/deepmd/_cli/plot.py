"""``jaxops-dp plot``: draw a learning curve."""

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure

from jaxops.deepmd._cli.figures import check_figure_path, save_figure
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._training.curve_reader import read_curve

_PANELS = {
    "rmse": "√loss",
    "rmse_e": "energy RMSE (eV/atom)",
    "rmse_f": "force RMSE (eV/Å)",
    "rmse_v": "virial RMSE (eV/atom)",
    "rmse_ae": "atomic energy RMSE (eV)",
    "rmse_pf": "weighted force RMSE (eV/Å)",
    "lr": "learning rate",
}
_LINES = {"_trn": "training", "_val": "validation", "_tst": "test", "": None}


def run(options: Namespace) -> int:
    check_figure_path(options.output)
    columns = read_curve(options.curve)
    figure = draw_curve(columns)
    if not figure.axes:
        raise InputError(f"{options.curve}: no column of {', '.join(columns)} can be drawn")
    save_figure(figure, options.output)
    return 0


def draw_curve(columns: dict[str, np.ndarray]) -> Figure:
    """One logarithmic panel for each quantity that has something to show."""
    steps = next(iter(columns.values()))
    drawable = {name for name, values in columns.items() if (values > 0).any()}
    panels = [name for name in _PANELS if drawable & {name + suffix for suffix in _LINES}]
    figure = Figure(figsize=(4 * max(len(panels), 1), 3.4), layout="constrained")
    for position, name in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), position, xlabel="step", ylabel=_PANELS[name])
        for suffix, label in _LINES.items():
            if name + suffix in drawable:
                axes.semilogy(steps, columns[name + suffix], ".-", markersize=3, label=label)
        if name not in drawable:
            axes.legend()
    return figure
