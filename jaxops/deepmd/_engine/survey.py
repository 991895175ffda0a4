"""A pass over frames that names their faults, and finds the sizes that a program must allow for.

Its search knows no model, cutoff or composition, so one compilation serves nearly all data.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxops._device import platform
from jaxops._neighbors.checks import BadGeometry, check_coordinates, checked_lattice
from jaxops._neighbors.lattice import images_per_axis
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._data import Frames, System
from jaxops.deepmd._engine import plan as planning
from jaxops.deepmd._engine.graph import COINCIDENT, MAX_LENGTH, Graph, as_batch, pairs_of
from jaxops.deepmd._engine.plan import LEAST_ATOMS, Capacity, Plan
from jaxops.deepmd._engine.programs import search_program
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs

Tag = TypeVar("Tag")

ATOMS_PER_FRAME = 8  # A program has a cell for each so many atoms of its capacity.
# Water has 90 neighbours within 6 Å, and this many within 36 Å.
_IMPLAUSIBLE_NEIGHBORS = 20_000
_MOST_IMPLAUSIBLE_PAIRS = 1e9


class Survey(NamedTuple):
    """Extremes over some frames. ``a | b`` covers the frames of both."""

    neighbors: NeighborCounts
    max_type_counts: tuple[int, ...]  # Atoms of each type in one frame.
    min_distance: float  # Infinite if no pair is within the cutoff.
    atoms: int  # In one frame, as are the next two.
    most_types: int
    images: int  # Of an atom that can be within the cutoff of another.

    def __or__(self, other: "Survey") -> "Survey":
        counts = tuple(map(max, self.max_type_counts, other.max_type_counts))
        closest = min(self.min_distance, other.min_distance)
        return Survey(self[0] | other[0], counts, closest, *map(max, self[3:], other[3:]))


class Searched(NamedTuple):
    """A batch of sound frames with its graph, which stays on the device."""

    plan: Plan
    graph: Graph
    cutoff: float
    atype: np.ndarray  # These two are of the frames' atoms, without the batch's padding.
    frame: np.ndarray
    surveys: list[Survey]  # One for each frame.

    def per_atom(self, program: Callable[..., jax.Array], *operands: Any) -> np.ndarray:
        """Run a jitted function that passes its last argument and the plan to `over_pairs`."""
        with jax.enable_x64(platform() != "tpu"):
            values = program(*operands, (self.graph, self.cutoff), plan=self.plan)
        return np.asarray(values)[: len(self.atype)]


def over_pairs(function: Callable, plan: Plan, source: Any, dtype: Any = float) -> jax.Array:
    """For each atom, the values (B, 1, ...) that `function` gives its `Pairs`."""

    def on_chunk(chunk: jax.Array) -> jax.Array:
        return function(pairs_of(plan, source[0], chunk, source[1], dtype)[0])

    values = jax.lax.map(on_chunk, np.arange(plan.chunks, dtype=np.int32))
    return values.reshape(-1, *values.shape[3:])


def search(
    tagged: Iterable[tuple[Tag, Frames]], cutoff: float, ntypes: int
) -> Iterator[tuple[list[Tag], Searched]]:
    """Frames packed into full batches, and each one's tag. Bad geometry is an `InputError`."""
    slots = 0
    for batch in _packed(tagged):
        found = _searched([part for _, part in batch], cutoff, ntypes, slots)
        slots = found.plan.slots
        yield [tag for tag, part in batch for _ in range(len(part))], found


def survey(frames: Frames, cutoff: float, ntypes: int) -> Survey:
    batches = search([(None, frames)], cutoff, ntypes)
    return combined(each for _, found in batches for each in found.surveys)


def check_frames(frames: Frames, cutoff: float) -> None:
    """Refuse the faults that show without a search."""
    batch = as_batch([frames], frames.atype.size, len(frames))
    _check([frames], batch.box, batch.periodic, (frames.atype >= 0).sum(axis=1), cutoff)


def survey_each(systems: Sequence[System], rcut: float, quiet: bool = False) -> list[Survey]:
    """Check every frame, holding only a batch of them in memory."""
    # Systems that serve for both training and validation are read once.
    keys = [tuple(frame_set.name for frame_set in system.sets) for system in systems]
    distinct = dict(zip(keys, systems, strict=True))
    total = sum(system.nframes for system in distinct.values())
    _check_cutoff(systems, rcut)
    tagged = ((key, part) for key, system in distinct.items() for part in system.chunks())
    surveys: dict[tuple[str, ...], Survey] = {}
    style: Any = {"unit": "frame", "delay": 2, "leave": False, "disable": quiet or None}
    with tqdm(desc="checking data", total=total, **style) as bar:
        for tags, found in search(tagged, rcut, len(systems[0].type_map)):
            for key, own in zip(tags, found.surveys, strict=True):
                surveys[key] = surveys.get(key, own) | own
            bar.update(len(tags))
    return [surveys[key] for key in keys]


def combined(surveys: Iterable[Survey]) -> Survey:
    return functools.reduce(operator.or_, surveys)


def _packed(tagged: Iterable[tuple[Tag, Frames]]) -> Iterator[list[tuple[Tag, Frames]]]:
    batch: list[tuple[Tag, Frames]] = []
    free = LEAST_ATOMS
    for tag, frames in tagged:
        size, start = max(frames.natoms, ATOMS_PER_FRAME), 0
        while start < len(frames):
            if batch and free < size:
                yield batch
                batch, free = [], LEAST_ATOMS
            batch.append((tag, part := frames[start : start + max(1, free // size)]))
            start, free = start + len(part), free - size * len(part)
    if batch:
        yield batch


@functools.partial(jax.jit, static_argnames=("ntypes", "plan"))
def _count(ntypes: int, source: tuple[Graph, Any], plan: Plan) -> jax.Array:
    """For each atom: its neighbours of each type, the least distance, and the atom that has it."""

    def count(pairs: Pairs) -> jax.Array:
        square = jnp.where(pairs.neighbor >= 0, pairs.squared_distance(), np.inf)
        closest = square.min(axis=-1, keepdims=True)
        nearest = jnp.where(square == closest, pairs.neighbor, -1).max(axis=-1, keepdims=True)
        return jnp.concatenate([pairs.count_by_type(ntypes), jnp.sqrt(closest), nearest], axis=-1)

    return over_pairs(count, plan, source)


def _searched(parts: Sequence[Frames], cutoff: float, ntypes: int, slots: int) -> Searched:
    frames = [(part, row) for part in parts for row in range(len(part))]
    starts = np.cumsum([0, *(part.natoms for part, _ in frames)])
    size = planning.atom_capacity(int(starts[-1]))
    cells = 1 if size > LEAST_ATOMS else size // ATOMS_PER_FRAME
    batch = as_batch(parts, size, cells)
    atype = batch.atype[: starts[-1]]
    by_type = np.add.reduceat(atype[:, None] == np.arange(ntypes), starts[:-1], dtype=int)
    typical, images = _check(parts, batch.box, batch.periodic, by_type.sum(axis=1), cutoff)

    def name(atom: int) -> tuple[str, int]:
        part, row = frames[batch.frame[atom]]
        return part.where(row), atom - starts[batch.frame[atom]]

    def run() -> tuple[Searched, np.ndarray]:
        sizes = planning.plan(None, Capacity(size, cells, slots, may_overflow=True))
        with jax.enable_x64(platform() != "tpu"):
            graph = search_program()(sizes, batch, cutoff)
        found = Searched(sizes, graph, cutoff, atype, batch.frame[: len(atype)], [])
        return found, found.per_atom(_count, ntypes)

    def grow(result: tuple[Searched, np.ndarray]) -> bool:
        nonlocal slots
        counts, (closest, nearest) = np.asarray(result[0].graph.neighbors.counts), result[1].T[-2:]
        if closest[atom := int(closest.argmin())] < COINCIDENT:
            (where, one), (_, other) = name(atom), name(twin := int(nearest[atom]))
            is_far = atom == twin or math.dist(*batch.coord[[atom, twin]]) > 2 * COINCIDENT
            raise InputError(
                f"{where}: atoms {min(one, other)} and {max(one, other)} coincide"
                f"{' through the periodic boundary' * is_far} "
                f"(they are {closest[atom]:.1g} Å apart, and the limit is {COINCIDENT:g})"
            )
        if counts.max() > MAX_NEIGHBORS:
            _refuse_crowd("{}, atom {}".format(*name(int(counts.argmax()))), cutoff)
        if is_short := counts.max() > slots:
            slots = _slots_for(counts.max())
        return bool(is_short)

    slots = max(slots, _slots_for(typical))
    found, values = planning.until_sufficient(run, grow)
    counts = np.column_stack([values[:, :ntypes], values[:, :ntypes].sum(axis=1)]).astype(int)
    most = np.maximum.reduceat(counts, starts[:-1]).tolist()
    closest = np.minimum.reduceat(values[:, ntypes], starts[:-1]).tolist()
    for (*each, total), own, *rest in zip(most, by_type.tolist(), closest, images, strict=True):
        neighbors, types = NeighborCounts(tuple(each), total), ntypes - own.count(0)
        found.surveys.append(Survey(neighbors, tuple(own), rest[0], sum(own), types, rest[1]))
    return found


def _slots_for(neighbors: float) -> int:
    """Few sizes, with room to spare, because each is a compilation and costs little else."""
    return max(64, planning.round_up(1.25 * neighbors, steps=2))


def _check(
    parts: Sequence[Frames], box: np.ndarray, periodic: np.ndarray, atoms: np.ndarray, cutoff: float
) -> tuple[float, list[int]]:
    """Refuse what the search cannot take. Give the most neighbours by density, and the images."""
    for part in parts:
        try:
            check_coordinates(part.coord, part.atype >= 0, MAX_LENGTH)
        except BadGeometry as fault:
            raise InputError(f"{part.where(fault.frame)}{fault}") from None
    (cells,), images = np.nonzero(periodic), np.ones(len(atoms), int)
    if not len(cells):
        return 0.0, images.tolist()

    def where(cell: int) -> str:
        return [part.where(row) for part in parts for row in range(len(part))][cells[cell]]

    try:
        lattice = checked_lattice(box[cells], cutoff, MAX_LENGTH)
    except BadGeometry as fault:
        raise InputError(f"{where(fault.frame)}{fault}") from None
    typical = _neighbors_by_density(atoms[cells], box[cells], cutoff)
    if typical[worst := int(typical.argmax())] > MAX_NEIGHBORS:
        cell = box[cells[worst]].tolist()
        _refuse_crowd(f"{where(worst)}: the cell {cell} is too small for its atoms", cutoff)
    images[cells] = images_per_axis(np, lattice.spacing, cutoff).prod(axis=1)
    return typical[worst], images.tolist()


def _neighbors_by_density(atoms: Any, box: np.ndarray, cutoff: float) -> Any:
    with np.errstate(all="ignore"):
        return atoms * (4 / 3 * math.pi * cutoff**3) / np.abs(np.linalg.det(box))


def _refuse_crowd(where: str, cutoff: float) -> NoReturn:
    raise InputError(
        f"{where}: more than the limit of {MAX_NEIGHBORS} neighbours lie within {cutoff:g} Å. "
        "Is rcut as meant, and are the lengths in Å?"
    )


def _check_cutoff(systems: Sequence[System], rcut: float) -> None:
    """Notice a mistyped cutoff from the largest system's density, before counting takes hours."""
    system = max(systems, key=lambda own: own.nframes * own.natoms * own.periodic)
    first = next(system.chunks(1))
    atoms = (first.atype >= 0).sum()
    neighbors = 0 if first.box is None else _neighbors_by_density(atoms, first.box[0], rcut)
    if _IMPLAUSIBLE_NEIGHBORS < neighbors <= MAX_NEIGHBORS:  # The search refuses more.
        message = (
            f"rcut is {rcut:g} Å, which gives each atom of {system.name} about "
            f"{round(neighbors, -3):,.0f} neighbours, where a few hundred are usual. "
            "Is rcut as meant, and are the lengths in Å?"
        )
        if neighbors * sum(own.nframes * own.natoms for own in systems) > _MOST_IMPLAUSIBLE_PAIRS:
            raise InputError(message)
        warnings.warn(message, stacklevel=1)
