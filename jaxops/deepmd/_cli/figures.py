"""Saving figures, without a display."""

import io
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime.outputs import check_writable, write_atomically


def check_figure_path(path: Path) -> None:
    """Refuse a name that cannot be written, before any work is spent on the figure."""
    formats = sorted(set(FigureCanvasBase.get_supported_filetypes()) - {"pgf"})  # That needs TeX.
    if _format(path) not in formats:
        raise InputError(f"cannot draw {path}: its extension must be one of {', '.join(formats)}")
    check_writable(path)


def save_figure(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=_format(path), dpi=150)
    write_atomically(path, image.getvalue())


def _format(path: Path) -> str:
    return path.suffix[1:].lower()
