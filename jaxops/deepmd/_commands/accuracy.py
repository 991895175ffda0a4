"""``jaxops-dp test``: a model's errors on labelled data, in deepmd-kit's figures."""

import os
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np

from jaxops.deepmd._commands.comparison import QUANTITIES, Pairs, compare
from jaxops.deepmd._commands.messages import log
from jaxops.deepmd._data import System, find_systems
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._outputs import check_writable, write_text


class Errors:
    """Running sums for each quantity, so that data of any size streams through."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def add(self, pairs: Pairs) -> None:
        for name, (label, predicted) in pairs.items():
            if label is not None:
                error = np.abs(predicted - label)
                self._sums[name] += error.size, error.sum(), np.square(error).sum()

    def lines(self) -> list[str]:
        lines = []
        for name, quantity in QUANTITIES.items():
            if name in self._sums:
                count, absolute, square = self._sums[name]
                for kind, value in (("MAE", absolute / count), ("RMSE", np.sqrt(square / count))):
                    lines.append(f"{quantity.title.format(kind):<19}: {value:e} {quantity.unit}")
        return lines


class Details:
    """The files of ``-d``: a row of labels and predictions for each frame or atom."""

    def __init__(self, prefix: str) -> None:
        if prefix.endswith(("/", os.sep)):
            raise InputError(f"-d is {prefix!r}, but it must end in a file prefix, as {prefix}test")
        self._paths = {name: Path(f"{prefix}.{name}.out") for name in QUANTITIES}
        self._last_system: dict[str, System] = {}
        check_writable(self._paths["e"])

    def add(self, system: System, pairs: Pairs) -> None:
        for name, (label, predicted) in pairs.items():
            label = np.full_like(predicted, np.nan) if label is None else label
            lines = [" ".join(map("{:.18e}".format, row)) for row in np.hstack([label, predicted])]
            if self._last_system.get(name) is not system:
                columns = QUANTITIES[name].columns.split()
                names = [f"{side}_{column}" for side in ("data", "pred") for column in columns]
                lines.insert(0, f"# {' '.join(system.name.splitlines())}: {' '.join(names)}")
            write_text(self._paths[name], "\n".join(lines) + "\n", name in self._last_system)
            self._last_system[name] = system


def run(options: Namespace) -> int:
    parity = None
    if options.plot:
        from jaxops.deepmd._commands.parity import ParityPlot  # matplotlib is slow to import.

        parity = ParityPlot(options.plot)
    details = Details(options.detail_file) if options.detail_file else None
    potential = DeepPot(options.model, exact=options.exact)
    systems = find_systems(options.system, potential.get_type_map())
    if not details and not any(system.labels for system in systems):
        raise InputError(
            f"{systems[0].name} has no labels to compare with; -d PREFIX writes the predictions"
        )
    pooled = Errors()
    for system in systems:
        if not system.labels:
            log.warning("%s has no labels to compare with", system.name)
        errors, count = Errors(), 0
        for frames in system.chunks(limit=options.numb_test or None):
            pairs = compare(potential, frames)
            count += len(frames)
            errors.add(pairs)
            pooled.add(pairs)
            if details:
                details.add(system, pairs)
            if parity:
                parity.add(pairs)
        _print_block(errors, f"testing system : {system.name}", f"number of test data : {count}")
    _print_block(pooled, "weighted average of errors", f"number of systems : {len(systems)}")
    if parity:
        parity.save()
    return 0


def _print_block(errors: Errors, *headings: str) -> None:
    print(*(f"# {heading}" for heading in headings), *errors.lines(), "", sep="\n", flush=True)
