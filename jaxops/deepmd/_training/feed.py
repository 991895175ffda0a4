"""The batches of a run, as frame numbers into data on the devices, for many steps at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._device import accelerator_memory, platform
from jaxops._neighbors.lattice import reduce_boxes_on_host
from jaxops.deepmd._config import TERMS, TrainingInput
from jaxops.deepmd._data import BatchStream, Frames, TrainingData
from jaxops.deepmd._engine.graph import pad
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.plan import Capacity, Plan, plan, round_up
from jaxops.deepmd._engine.survey import Survey, combined
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import count_weights
from jaxops.deepmd._training import schedule
from jaxops.deepmd._training.step import Steps, Store

MAX_SHAPES = 8  # Each adds to the compilation.
# Data stays on the devices if it takes at most an eighth of their memory, or this much of a CPU's.
RESIDENT_BYTES = 2**28
_BYTES_PER_ATOM = 80
# A page has so many steps, or fewer if its frames come with it and would have more atoms.
_PAGE_STEPS, _PAGE_ATOMS = 256, 2**17


class Page(NamedTuple):
    """Consecutive batches. A block of steps lies within one page."""

    batches: list[np.ndarray]  # Their frames, as the stream numbers them.
    terms: np.ndarray  # (steps, terms), how many squared errors a batch has of each.
    atoms: int  # In all of them.
    steps: Steps
    store: Store | None  # None for the feed's own.


class _Demand(NamedTuple):
    """The largest batch of one kind."""

    frames: int
    atoms: int
    survey: Survey


class _Source:
    """A stream whose batches are of a few kinds: by system, or if they are mixed by their size."""

    def __init__(self, stream: BatchStream, surveys: Sequence[Survey], most_atoms: float) -> None:
        self.stream, self.demands = stream, dict[int, _Demand]()
        self.ends = np.cumsum([system.nframes for system in stream.systems])
        if stream.draws_per_batch > 1:
            every = combined(surveys)
            frames = int(max(1, min(stream.draws_per_batch, most_atoms / every.atoms)))
            sizes = range(frames * min(each.atoms for each in surveys), frames * every.atoms + 1)
            ladder = sorted({round_up(size, steps=8) for size in sizes})
            self.demands = {atoms: _Demand(frames, atoms, every) for atoms in ladder}
            return
        for index in np.flatnonzero(stream.probabilities).tolist():
            stored = max(int(frame_set.copies.sum()) for frame_set in stream.systems[index].sets)
            survey = surveys[index]
            frames = int(max(1, min(stream.batch_sizes[index], stored, most_atoms / survey.atoms)))
            self.demands[index] = _Demand(frames, frames * survey.atoms, survey)

    def kinds(self, batches: Sequence[np.ndarray], atoms: np.ndarray) -> list[int]:
        """Keys of `demands`, for batches with so many atoms."""
        if self.stream.draws_per_batch == 1:
            return np.searchsorted(self.ends, [batch[0] for batch in batches], "right").tolist()
        ladder = np.array([*self.demands])
        return ladder[np.searchsorted(ladder, atoms)].tolist()


class Feed:
    """The batches as functions of the step, so that a restart meets the same ones.

    A thread makes the next page while the devices compute.
    """

    def __init__(
        self,
        config: TrainingInput,
        data: TrainingData,
        surveys: tuple[Sequence[Survey], Sequence[Survey]],
        model: Model,
        devices: int,
    ) -> None:
        self._config, self._model = config, model
        self._sources = [_Source(data.training, surveys[0], math.inf)]
        most_atoms = max(demand.atoms for demand in self._sources[0].demands.values())
        if data.validation:  # It goes in pieces no larger than a training batch, to save memory.
            self._sources.append(_Source(data.validation, surveys[1], most_atoms))
        demands = {demand for source in self._sources for demand in source.demands.values()}
        classes = _classes(demands, model.architecture)
        self.plans = [_covering(x, model.architecture, devices, len(classes)) for x in classes]
        self._plan_of = {demand: index for index, own in enumerate(classes) for demand in own}
        self._frames, self._atoms = np.max([(x.frames, x.atoms) for x in self.plans], axis=0)

        systems = [system for source in self._sources for system in source.stream.systems]
        size = _BYTES_PER_ATOM * sum(system.nframes * system.natoms for system in systems)
        self.store, self.page_steps = None, _PAGE_STEPS
        if size <= (accelerator_memory() or 8 * RESIDENT_BYTES) // 8:
            self.store = self._stored(part for system in systems for part in system.chunks())
        else:
            self.page_steps = int(np.clip(_PAGE_ATOMS // self._atoms, 1, _PAGE_STEPS))
        self._reader = ThreadPoolExecutor(1, "jaxops-reader")
        self._ahead: dict[int, Future[Page]] = {}

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def training(self, step: int) -> tuple[Page, int]:
        """The page of this step, and the step's place in it."""
        first = step - step % self.page_steps
        last = min(first + self.page_steps, self._config.training.numb_steps)
        self._ahead = {
            start: self._ahead.get(start) or self._reader.submit(self._training_page, start)
            for start in range(first, last + 1, self.page_steps)
        }
        return self._ahead[first].result(), step - first

    def validation(self, position: int) -> Iterator[Page]:
        """One validation batch, in pieces."""
        source = self._sources[1]
        [batch] = source.stream.draw(position, 1)
        size = source.demands[source.kinds([batch], np.zeros(1))[0]].frames
        pieces = [batch[start : start + size] for start in range(0, len(batch), size)]
        for start in range(0, len(pieces), self.page_steps):
            own = pieces[start : start + self.page_steps]
            yield self._reader.submit(self._page, source, own, np.zeros(len(own))).result()

    def where(self, batch: np.ndarray) -> str:
        """Name the first frame of a training batch."""
        return self._reader.submit(self._sources[0].stream.where, batch[0]).result()

    def _training_page(self, first: int) -> Page:
        source, total = self._sources[0], self._config.training.numb_steps
        steps = range(first, min(first + self.page_steps, total + 1))
        rates = [schedule.learning_rate(self._config.learning_rate, total, x) for x in steps]
        return self._page(source, source.stream.draw(first, len(steps)), np.array(rates))

    def _page(self, source: _Source, batches: list[np.ndarray], rates: np.ndarray) -> Page:
        lengths, store = np.array([len(batch) for batch in batches]), self.store
        # The rows of a store count from 1.
        if store is None:
            sizes = self.page_steps * self._atoms, self.page_steps * self._frames
            store = self._stored(map(source.stream.read, batches), *sizes)
            numbers = np.arange(lengths.sum()) + 1
        else:
            earlier = 0 if source is self._sources[0] else self._sources[0].ends[-1]
            numbers = np.concatenate(batches) + earlier + 1
        rows = np.zeros((len(batches), self._frames), np.int32)
        rows[np.arange(self._frames) < lengths[:, None]] = numbers
        atoms = store.by_frame["size"][rows]
        each = np.stack(np.broadcast_arrays(1, 3 * atoms, 9, atoms, 3 * atoms), axis=-1)
        terms = (each * (store.by_frame["weight"][rows] > 0)).sum(axis=1)
        plans = [self._plan_of[source.demands[x]] for x in source.kinds(batches, atoms.sum(axis=1))]
        weights = schedule.prefactors(self._config, rates[:, None]) / np.maximum(terms, 1)
        with np.errstate(over="ignore"):  # That ends as a loss which is not finite.
            scalars = [x.astype(self._model.architecture.dtype) for x in (rates, weights)]
        steps = Steps(*(pad(x, self.page_steps) for x in (np.int32(plans), rows, *scalars)))
        return Page(batches, terms, atoms.sum(), steps, None if store is self.store else store)

    def _stored(self, parts: Iterable[Frames], atoms: int = 0, frames: int = 0) -> Store:
        """With room for at least so many atoms and frames."""
        store = jax.tree.map(lambda *x: np.concatenate(x), *map(self._rows, parts))
        sizes, box, periodic = (store.by_frame[name] for name in ("size", "box", "periodic"))
        store.by_frame["start"] = 1 + np.cumsum(sizes, dtype=np.int32) - sizes
        box[periodic] = reduce_boxes_on_host(box[periodic], self._model.architecture.rcut).basis

        def padded(rows: int, array: np.ndarray) -> np.ndarray:
            ends = [(1, max(0, rows - len(array)))] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array, ends)

        by_atom = jax.tree.map(functools.partial(padded, atoms), store.by_atom)
        by_atom["atype"][0] = -1
        return Store(by_atom, jax.tree.map(functools.partial(padded, frames), store.by_frame))

    def _rows(self, frames: Frames) -> Store:
        model, loss, count, real = self._model, self._config.loss, len(frames), frames.atype >= 0
        # Subtracted in float64, because float32 could not hold an energy to a meV beside its bias.
        bias = np.where(real, model.bias[frames.atype], 0)
        offsets: dict[str, Any] = {"energy": bias.sum(axis=1), "atom_energy": bias}
        shapes = {"energy": (count,), "force": frames.coord.shape, "virial": (count, 3, 3)}
        labels, is_known = {}, {}
        for name in sorted(loss.labels):
            given = getattr(frames, name)
            values = np.full(shapes.get(name, real.shape), np.nan) if given is None else given
            is_known[name] = ~np.isnan(values.reshape(count, -1)[:, 0])
            values = np.where(np.isnan(values), name == "atom_pref", values - offsets.get(name, 0))
            with np.errstate(over="ignore"):
                labels[name] = values.astype(model.architecture.dtype)
        # A frame's three weights are for the terms of energy, force and virial.
        weight = np.ones((count, 3)) if frames.weight is None else frames.weight
        weight = weight[:, [0, 1, 2, 0, 1]].astype(model.architecture.dtype)
        for column, term in enumerate(TERMS):
            is_used = term in loss.terms
            weight[:, column] *= is_used and np.all([is_known[x] for x in loss.needs(term)], 0)
        parameters = atom_parameters(model, frames)
        by_frame: dict[str, Any] = {x: labels.pop(x) for x in ("energy", "virial") if x in labels}
        by_frame |= {
            "size": real.sum(axis=1, dtype=np.int32),
            "box": np.zeros((count, 3, 3)) if frames.box is None else frames.box,
            "periodic": np.full(count, frames.box is not None),
            "weight": weight,
        }
        by_atom = labels | {"coord": frames.coord, "atype": frames.atype}
        if parameters is not None:
            by_atom["parameters"] = parameters.reshape(*real.shape, -1)
        return Store({name: values[real] for name, values in by_atom.items()}, by_frame)


def _classes(demands: Iterable[_Demand], a: Architecture) -> list[list[_Demand]]:
    """Demands of similar size, in the finest classes of which there are few enough."""
    # A batch shares the plan of one up to so many times as large. Padding costs more with large
    # fitting nets, and a compilation does not.
    least = 1.3 if count_weights(a.fitting.layers) > 200_000 else 2.0
    ordered = sorted(demands, key=lambda demand: -demand.atoms)
    for ratio in (least * 1.1**power for power in itertools.count()):
        classes: list[list[_Demand]] = []
        for demand in ordered:
            if not classes or demand.atoms * ratio < classes[-1][0].atoms:
                classes.append([])
            classes[-1].append(demand)
        if len(classes) <= MAX_SHAPES:
            break
    return classes


def _covering(demands: Sequence[_Demand], a: Architecture, devices: int, classes: int) -> Plan:
    survey = combined(demand.survey for demand in demands)
    # A cell list tests 864 to 1728 atoms for each centre, and its loops make a GPU wait.
    is_small = survey.atoms * survey.images <= (2048 if platform() == "cpu" else 8192)
    capacity = Capacity(
        atoms=max(demand.atoms for demand in demands),
        frames=max(demand.frames for demand in demands),
        neighbors=4 * math.ceil(max(1, survey.neighbors.total) / 4),
        most_types=survey.most_types,
        may_overflow=a.descriptor.needed_sel(survey.neighbors) != a.descriptor.sel,
        all_pairs=(survey.atoms, survey.images) if is_small else None,
    )
    counts = {(x.atoms, tuple(x.frames * n for n in x.survey.max_type_counts)) for x in demands}
    options: dict[str, Any] = {"parts": devices, "may_fix_types": classes == 1}
    return plan(a, capacity, "training", compositions=counts, **options)
