"""The endless sequences of batches that training consumes, and the input's rules for them."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxops.deepmd._config import BatchRule, DataInput, TrainingInput
from jaxops.deepmd._data.frames import Frames, Shuffle, System, merged, system_groups
from jaxops.deepmd._data.stored_arrays import some
from jaxops.deepmd._data.system import find_systems, warn_about_unsupported_files
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.fitting import parameter_names

# Systems are drawn in blocks with a seed each. The order of batches depends on these numbers.
_DRAWS_PER_BLOCK = 4096
_DRAWING, _SHUFFLING = range(2)


class BatchStream:
    """Draws a system, then that system's next frames. A "mixed:n" batch is n such draws.

    The sequence is a function of the seed alone, so the step is all that a checkpoint needs.
    """

    def __init__(self, systems: Sequence[System], options: DataInput, seed: int) -> None:
        self.systems = systems = _kept_systems(systems, options)
        self.batch_sizes, self.draws_per_batch = _batch_sizes(systems, options)
        sized = list(zip(systems, self.batch_sizes, strict=True))
        self._set_starts = [_set_starts(system, size) for system, size in sized]
        # As in deepmd-kit, copies weigh a frame within its system, and not the system itself.
        counts = (sum(max(1, own.nframes // size) for own in s.sets) for s, size in sized)
        self.batch_counts = np.array(list(counts))
        self.probabilities = _probabilities(systems, self.batch_counts, options)
        self._sets = [own for system in systems for own in system.sets]
        # The number of each set's first frame, and the place of each system's first set among them.
        self._first_frames = _starts(own.nframes for own in self._sets)
        self._first_sets = _starts(len(system.sets) for system in systems)
        self._seed, self._block = seed, functools.lru_cache(1)(self._draw_block)
        self._shuffles: dict[int, tuple[tuple[int, int], Shuffle]] = {}  # Each system's latest.
        # A number of draws, and how many of them went to each system.
        self._counted, self._taken = 0, np.zeros(len(systems), np.int64)

    def draw(self, first: int, count: int) -> list[np.ndarray]:
        """The frame numbers of ``count`` batches, from the position ``first`` on. None is read.

        The numbers count through `systems`, in the order of their `System.chunks`.
        """
        size, drawn = self.draws_per_batch, []
        start, stop = first * size, (first + count) * size
        for systems in self._systems_drawn(*sorted((self._counted, start))):
            change = np.bincount(systems, minlength=len(self._taken))
            self._taken += change if start > self._counted else -change
        self._counted = stop
        for system in (x for systems in self._systems_drawn(start, stop) for x in systems.tolist()):
            drawn.append(self._choose(system, int(self._taken[system])))
            self._taken[system] += 1
        return drawn if size == 1 else list(np.array(drawn, np.int64).reshape(count, size))

    def read(self, numbers: np.ndarray) -> Frames:
        """The frames of one batch that `draw` gave."""
        is_mixed = self.draws_per_batch > 1
        return merged(list(map(self._read, numbers[:, None]))) if is_mixed else self._read(numbers)

    def where(self, number: int) -> str:
        """Name a frame as the user would look for it."""
        return self._read(np.array([number])).where(0)

    def sample(self, system_index: int, nbatch: int) -> Iterator[Frames]:
        """A system's first ``nbatch`` batches, for statistics. Repeats in a row are one object."""
        drawn = (self._choose(system_index, n) for n in range(nbatch * self.draws_per_batch))
        for numbers, repeats in itertools.groupby(drawn, np.ndarray.tolist):
            yield from [self._read(np.array(numbers))] * len(list(repeats))

    def _read(self, numbers: np.ndarray) -> Frames:
        place = bisect.bisect_right(self._first_frames, numbers[0]) - 1
        return self._sets[place].read(numbers - self._first_frames[place])

    def _draw_block(self, block: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, _DRAWING, block])
        return random.choice(len(self.systems), _DRAWS_PER_BLOCK, p=self.probabilities)

    def _systems_drawn(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The system of each of these draws, a block at a time."""
        for first in range(start - start % _DRAWS_PER_BLOCK, stop, _DRAWS_PER_BLOCK):
            yield self._block(first // _DRAWS_PER_BLOCK)[max(0, start - first) : stop - first]

    def _choose(self, system: int, count: int) -> np.ndarray:
        """The frame numbers of the batch that a system yields after ``count`` others."""
        starts, size = self._set_starts[system], self.batch_sizes[system]
        epoch, count = divmod(count, starts[-1])
        set_index = bisect.bisect_right(starts, count) - 1
        place, first = self._first_sets[system] + set_index, (count - starts[set_index]) * size
        own, offset, visit = self._sets[place], self._first_frames[place], (epoch, set_index)
        if own.nframes == 1:  # Seeding a shuffle would cost more than all the rest.
            return np.full(min(size, own.copies[0] - first), offset)
        if system not in self._shuffles or self._shuffles[system][0] != visit:
            random = np.random.default_rng([self._seed, _SHUFFLING, system, *visit])
            self._shuffles[system] = visit, Shuffle(own.copies, random)
        return offset + self._shuffles[system][1].take(first, size)


def _set_starts(system: System, batch_size: int) -> list[int]:
    """How many batches precede each set in a walk through the system, and then their total."""
    totals = [int(frame_set.copies.sum()) for frame_set in system.sets]
    if not any(totals):
        raise InputError(f"{system.name} has no frame to draw: numb_copy is 0 for every one")
    return _starts(max(1, total // batch_size) if total else 0 for total in totals)


def _starts(lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def _kept_systems(systems: Sequence[System], options: DataInput) -> list[System]:
    """The systems that a "filter:n" batch size leaves."""
    rule, least = options.batch_size, min(system.natoms for system in systems)
    most = rule.size if isinstance(rule, BatchRule) and rule.kind == "filter" else np.inf
    if least > most:
        fault = f"drops every system; the smallest has {least} atoms"
        raise InputError(f'batch_size is "filter:{most}", which {fault}')
    return [system for system in systems if system.natoms <= most]


def _batch_sizes(systems: Sequence[System], options: DataInput) -> tuple[tuple[int, ...], int]:
    """The frames that one draw takes from each system, and the draws in a batch."""
    rule = options.batch_size
    if isinstance(rule, int):
        return (rule,) * len(systems), 1
    if not isinstance(rule, BatchRule):
        return tuple(rule[group] for group in _group_of(systems, "batch_size", rule)), 1
    if rule.kind == "mixed":
        return (1,) * len(systems), rule.size
    if rule.kind == "auto":
        return tuple(-(-rule.size // system.natoms) for system in systems), 1
    return tuple(max(1, rule.size // system.natoms) for system in systems), 1


def _group_of(systems: Sequence[System], key: str, entries: Sequence[float] | None) -> np.ndarray:
    """Each system's place in an input's lists, in which a file is one entry however it splits."""
    groups = system_groups(systems)
    if entries is not None and len(entries) != len(groups):
        found = f"the {len(groups)} systems found ({some([group.name for group in groups], 5)})"
        raise InputError(f"{key} has {len(entries)} entries, but it needs one for each of {found}")
    return np.repeat(np.arange(len(groups)), [len(g.sets) if g.file else 1 for g in groups])


def _probabilities(systems: Sequence[System], counts: np.ndarray, options: DataInput) -> np.ndarray:
    """The chance of drawing each system, given the ``counts`` of their batches."""
    group_of = _group_of(systems, "sys_probs", options.sys_probs)
    sizes = np.bincount(group_of, counts)
    if options.sys_probs is not None:
        given = np.array(options.sys_probs)
        shares, total = np.where(given < 0, sizes, 0), given[given > 0].sum()
        if total > 1 + 1e-5 or (total < 1 - 1e-5 and not shares.any()):
            rule = "it must add up to 1, or to less if negative entries share the rest"
            raise InputError(f"sys_probs adds up to {total:g}, but {rule}")
        weights = np.maximum(given, 0) + max(0, 1 - total) * shares / max(1, shares.sum())
    elif isinstance(options.auto_prob, str):
        weights = np.ones(len(sizes)) if options.auto_prob == "prob_uniform" else sizes
    else:
        weights = np.zeros(len(sizes))
        for block in options.auto_prob:
            if not len(share := sizes[block.start : block.stop]):
                found = f"the systems found are numbered from 0 to {len(sizes) - 1}"
                raise InputError(f"auto_prob has the range {block.start}:{block.stop}, but {found}")
            weights[block.start : block.stop] = block.weight * (share / share.sum())
    return (weights / weights.sum())[group_of] * (counts / sizes[group_of])


@dataclass(frozen=True)
class TrainingData:
    """The data of one training run."""

    type_map: tuple[str, ...]
    training: BatchStream
    validation: BatchStream | None


def load_data(config: TrainingInput, type_map: Sequence[str] | None = None) -> TrainingData:
    """Find the systems of an input and check their shapes.

    ``type_map`` replaces the input's, for a run that starts from a model. Values are checked as
    frames are read, so survey the systems before training.
    """
    seed, held_out = config.training.seed or 0, []
    systems = _find(config, config.training_data, type_map or config.model.type_map)
    sections = ("training.training_data", "training.validation_data")
    if config.version == 1:
        sections = ("training", "training.numb_test, the batch size of the test")
        systems = _kept_systems(systems, config.training_data)
        held_out = [replace(system, sets=system.sets[-1:]) for system in systems]
        systems = [replace(system, sets=system.sets[:-1] or system.sets) for system in systems]
    elif config.validation_data:
        held_out = _find(config, config.validation_data, systems[0].type_map)
    warn_about_unsupported_files([*systems, *held_out])
    training = _stream(systems, config.training_data, seed, sections[0])
    drawn = itertools.compress(training.systems, training.probabilities)
    sets = [frame_set for system in drawn for frame_set in system.sets]
    needs = [config.loss.needs(term) for term in config.loss.terms]
    if not any(labels <= frame_set.labels for labels in needs for frame_set in sets):
        wanted = " or ".join(" with ".join(sorted(labels)) for labels in needs)
        fault = f"no training set has them (the first is {sets[0].name})"
        raise InputError(f"the loss needs {wanted} labels, but {fault}")
    data = config.validation_data
    validation = _stream(held_out, data, seed + 2**32, sections[1]) if data else None
    return TrainingData(systems[0].type_map, training, validation)


def _find(config: TrainingInput, data: DataInput, type_map: Sequence[str] | None) -> list[System]:
    return find_systems(
        data.systems,
        type_map,
        ntypes=config.model.ntypes,
        set_prefix=data.set_prefix,
        label_keys=data.label_keys or config.training_data.label_keys,
        # The energy bias needs energies, loss or not.
        labels=config.loss.labels | {"energy"} | parameter_names(config.model.fitting),
        numbered=not isinstance(data.auto_prob, str),
    )


def _stream(systems: list[System], data: DataInput, seed: int, section: str) -> BatchStream:
    try:
        return BatchStream(systems, data, seed)
    except InputError as error:
        raise InputError(f"{section}: {error}") from None
