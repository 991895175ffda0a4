"""``jaxops-dp test``: a model's errors on labelled data, in deepmd-kit's figures."""

import contextlib
from argparse import Namespace
from collections import defaultdict

import numpy as np

from jaxops.deepmd._cli.comparison import QUANTITIES, Pairs, compare
from jaxops.deepmd._cli.details import Details
from jaxops.deepmd._cli.messages import log, show_results
from jaxops.deepmd._config import LabelKeys, data_values
from jaxops.deepmd._data import LABELS, Frames, System, find_systems, system_groups
from jaxops.deepmd._data.frames import ALL_LABELS
from jaxops.deepmd._data.stored_arrays import reading
from jaxops.deepmd._data.system import warn_about_unsupported_files
from jaxops.deepmd._engine.parameters import check_parameters
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.deep_pot import DeepPot
from jaxops.deepmd._models.fitting import parameter_names
from jaxops.deepmd._parsing.values import Expected

_REPORTED = {**QUANTITIES, "fw": QUANTITIES["f"]._replace(title="Force weighted {}")}


class Errors:
    """Running sums for each quantity, so that data of any size streams through."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def add(self, frames: Frames, pairs: Pairs) -> None:
        for name, (label, predicted) in pairs.items():
            if label is not None:
                error = np.abs(predicted - label)
                self._sums[name] += error.size, error.sum(), np.square(error).sum()
                if name == "f" and frames.atom_pref is not None and frames.atom_pref.any():
                    weights = frames.atom_pref[frames.atype >= 0]
                    self._sums["fw"] += [(weights @ error**power).sum() for power in range(3)]

    def lines(self) -> list[str]:
        lines = []
        for name, quantity in _REPORTED.items():
            if name in self._sums:
                count, absolute, square = self._sums[name]
                for kind, value in (("MAE", absolute / count), ("RMSE", np.sqrt(square / count))):
                    lines.append(f"{quantity.title.format(kind):<19}: {value:e} {quantity.unit}")
        return lines


def run(options: Namespace) -> int:
    if not options.detail_file:
        _test(options, None)
        return 0
    with contextlib.closing(Details(options.detail_file)) as details:
        _test(options, details)
    return 0


def system_locations(options: Namespace) -> list[str]:
    """Those of ``-s``, or the lines of the file of ``-f``."""
    if options.system:
        return list(options.system)
    with reading(str(options.datafile), "a list of systems in UTF-8 text"):
        lines = options.datafile.read_text(encoding="utf-8-sig").splitlines()
    entries = [line.strip().strip("\"'\x1a") for line in lines]
    locations = [entry for entry in entries if entry and not entry.startswith("#")]
    if not locations:
        raise InputError(f"{options.datafile}: it lists no system; give one path on each line")
    return locations


def label_keys(assignments: list[str]) -> LabelKeys:
    section = defaultdict(list)
    for label, _, key in (assignment.partition("=") for assignment in assignments):
        section[label].append(key)
    try:
        return data_values.label_keys(section)
    except Expected:
        raise InputError(
            f"--label-keys is {' '.join(assignments)}, but each entry must be LABEL=KEY, where "
            f"LABEL is one of {', '.join(data_values.KEYED_LABELS)}"
        ) from None


def _test(options: Namespace, details: Details | None) -> None:
    parity = None
    if options.plot:
        from jaxops.deepmd._cli.parity import ParityPlot  # matplotlib is slow to import.

        parity = ParityPlot(options.plot)
    potential = DeepPot(options.model, exact=options.exact)
    fitting = potential._model.architecture.fitting
    systems = find_systems(
        system_locations(options),
        potential.get_type_map(),
        labels={*ALL_LABELS, *parameter_names(fitting)},
        label_keys=label_keys(options.label_keys),
    )
    warn_about_unsupported_files(systems)
    _check_labels(systems, options)
    check_parameters(fitting, systems)
    # deepmd-kit's generator, so that a seed picks the same frames.
    random = np.random.RandomState(None if options.rand_seed is None else options.rand_seed % 2**32)
    limit, pooled = options.numb_test or None, Errors()
    groups = system_groups(systems)
    for system in groups:
        errors, count = Errors(), 0
        chunks = (
            system.shuffled_chunks(random, limit) if options.shuffle_test else system.chunks(limit)
        )
        for frames in chunks:
            pairs = compare(potential, frames)
            count += len(frames)
            errors.add(frames, pairs)
            pooled.add(frames, pairs)
            if details:
                details.add(system, pairs)
            if parity:
                parity.add(pairs)
        _print_block(errors, f"testing system : {system.name}", f"number of test data : {count}")
    _print_block(pooled, "weighted average of errors", f"number of systems : {len(groups)}")
    if details:
        details.save()
    if parity:
        parity.save()


def _check_labels(systems: list[System], options: Namespace) -> None:
    for frame_set in (frame_set for system in systems for frame_set in system.sets):
        if options.atomic and "atom_energy" not in frame_set.labels:
            raise InputError(f"-a compares atomic energies, but {frame_set.name} has no atom_ener")
    unlabelled = [system for system in systems if system.labels.isdisjoint(LABELS)]
    if len(unlabelled) == len(systems) and not options.detail_file:
        raise InputError(
            f"{systems[0].name} has no labels to compare with; -d PREFIX writes the predictions"
        )
    for system in unlabelled:
        log.warning("%s has no labels to compare with", system.name)


def _print_block(errors: Errors, *headings: str) -> None:
    show_results(*(f"# {heading}" for heading in headings), *errors.lines(), "")
