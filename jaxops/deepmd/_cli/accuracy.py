"""``jaxops-dp test``: a model's errors on labelled data, in deepmd-kit's figures and files."""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.deepmd._cli import log, show_results
from jaxops.deepmd._cli.commands import open_systems
from jaxops.deepmd._data.frames import ALL_LABELS, LABELS, Frames, System, system_groups
from jaxops.deepmd._data.system import warn_about_unsupported_files
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._runtime.outputs import check_writable

_TENSOR = [a + b for a in "xyz" for b in "xyz"]
# By the suffix of its detail file: a quantity's title around MAE or RMSE, its unit and its columns.
_QUANTITIES = {
    "e": ("Energy {}", "eV", ["e"]),
    "e_peratom": ("Energy {}/Natoms", "eV", ["e"]),
    "f": ("Force  {}", "eV/Å", ["fx", "fy", "fz"]),
    "v": ("Virial {}", "eV", [f"v{ab}" for ab in _TENSOR]),
    "v_peratom": ("Virial {}/Natoms", "eV", [f"v{ab}" for ab in _TENSOR]),
    "s": ("Stress {}", "eV/Å³", [f"s{ab}" for ab in _TENSOR]),
    "ae": ("Atomic ener {}", "eV", ["ae"]),
    "fw": ("Force weighted {}", "eV/Å", []),
}

# For some of those quantities, the labels (None if missing) and the predictions, of equal shape.
Tables = dict[str, tuple[np.ndarray | None, np.ndarray]]


def run(options: Namespace) -> None:
    parity = None
    if options.plot:
        from jaxops.deepmd._cli.plots import ParityPlot  # matplotlib is slow to import.

        parity = ParityPlot(options.plot)
    prefix, shuffled = options.detail_file, options.shuffle_test
    with _drafts(prefix) if prefix else contextlib.nullcontext() as drafts:
        potential = DeepPot(options.model, exact=options.exact)
        systems = open_systems(options, potential._model.architecture, ALL_LABELS)
        warn_about_unsupported_files(systems)
        _check_labels(systems, options)
        check_parameters(potential._model.architecture.fitting, systems)
        # deepmd-kit's generator, so that a seed picks the same frames.
        random = np.random.RandomState(options.rand_seed and options.rand_seed % 2**32)
        limit, pooled, groups = options.numb_test or None, Errors(), system_groups(systems)
        for system in groups:
            errors, count, headed = Errors(), 0, set[str]()
            chunks = system.shuffled_chunks(random, limit) if shuffled else system.chunks(limit)
            for frames in chunks:
                tables = _compare(potential, frames)
                count += len(frames)
                errors.add(frames, tables)
                pooled.add(frames, tables)
                if drafts:
                    _add_details(drafts, system.name, tables, headed)
                if parity:
                    parity.add(tables)
            errors.show(f"testing system : {system.name}", f"number of test data : {count}")
        pooled.show("weighted average of errors", f"number of systems : {len(groups)}")
    if parity:
        parity.save()


def _check_labels(systems: list[System], options: Namespace) -> None:
    for frame_set in (frame_set for system in systems for frame_set in system.sets):
        if options.atomic and "atom_energy" not in frame_set.labels:
            raise InputError(f"-a compares atomic energies, but {frame_set.name} has no atom_ener")
    unlabelled = [system for system in systems if system.labels.isdisjoint(LABELS)]
    if len(unlabelled) == len(systems) and not options.detail_file:
        remedy = "-d PREFIX writes the predictions"
        raise InputError(f"{systems[0].name} has no labels to compare with; {remedy}")
    for system in unlabelled:
        log.warning("%s has no labels to compare with", system.name)


def _compare(potential: DeepPot, frames: Frames) -> Tables:
    """Evaluate the frames. Padding atoms have no rows, and do not count as atoms."""
    results = potential._eval_frames(frames, frames.atom_energy is not None)
    energy, force, virial = results[:3]
    real = frames.atype >= 0
    atoms = real.sum(axis=1, keepdims=True)

    def per_frame(label: np.ndarray | None, predicted: np.ndarray, divisor: Any = 1) -> tuple:
        label = None if label is None else label.reshape(predicted.shape) / divisor
        return label, predicted / divisor

    tables = {
        "e": per_frame(frames.energy, energy),
        "e_peratom": per_frame(frames.energy, energy, atoms),
        "f": (None if frames.force is None else frames.force[real], force[real]),
        "v": per_frame(frames.virial, virial),
        "v_peratom": per_frame(frames.virial, virial, atoms),
    }
    if frames.box is not None and (frames.volume is None or frames.volume.all()):
        volume = np.abs(np.linalg.det(frames.box)) if frames.volume is None else frames.volume
        tables["s"] = per_frame(frames.virial, virial, -volume[:, None])
    if frames.atom_energy is not None:
        tables["ae"] = (frames.atom_energy[real][:, None], results[3][real])
    return tables


class Errors:
    """Running sums for each quantity, so that data of any size streams through."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def add(self, frames: Frames, tables: Tables) -> None:
        for name, (label, predicted) in tables.items():
            if label is not None:
                error = np.abs(predicted - label)
                self._sums[name] += error.size, error.sum(), np.square(error).sum()
                if name == "f" and frames.atom_pref is not None and frames.atom_pref.any():
                    weights = frames.atom_pref[frames.atype >= 0]
                    self._sums["fw"] += [(weights @ error**power).sum() for power in range(3)]

    def show(self, *headings: str) -> None:
        lines = [f"# {heading}" for heading in headings]
        for name, (title, unit, _) in _QUANTITIES.items():
            if name in self._sums:
                count, absolute, square = self._sums[name]
                for kind, value in (("MAE", absolute / count), ("RMSE", np.sqrt(square / count))):
                    lines.append(f"{title.format(kind):<19}: {value:e} {unit}")
        show_results(*lines, "")


@contextlib.contextmanager
def _drafts(prefix: str) -> Iterator[Path]:
    """The prefix of ``-d`` in a hidden folder, whose files replace earlier ones on success only."""
    if prefix.endswith("/"):
        raise InputError(f"-d is {prefix!r}, but it must end in a file prefix, as {prefix}test")
    check_writable(first := Path(f"{prefix}.e.out"))
    with tempfile.TemporaryDirectory(".partial", ".", first.parent) as folder:
        yield Path(folder, first.name.removesuffix("e.out"))
        for draft in Path(folder).iterdir():
            shutil.move(draft, first.with_name(draft.name).resolve())


def _add_details(prefix: Path, system: str, tables: Tables, headed: set[str]) -> None:
    """Append a row for each frame or atom. `headed` has the files that name this system already."""
    for name, (label, predicted) in tables.items():
        columns = [f"{side}_{x}" for side in ("data", "pred") for x in _QUANTITIES[name][2]]
        heading = "" if name in headed else " ".join(f"{system}: {' '.join(columns)}".splitlines())
        rows = np.hstack([np.full_like(predicted, np.nan) if label is None else label, predicted])
        path = Path(f"{prefix}{name}.out")
        try:
            with path.open("a", encoding="utf-8", errors="replace") as file:
                np.savetxt(file, rows, header=heading)
        except OSError as error:
            fault = f"cannot write {path.name}: {error.strerror}"
            raise InputError(f"{fault}. Earlier files of -d are unchanged.") from error
        headed.add(name)
