"""The few static shapes into which all batches are padded, so that compilations are bounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxops.deepmd._engine.chunks import atoms_in_memory, atoms_on_cpu
from jaxops.deepmd._engine.survey import Survey
from jaxops.deepmd._engine.tiles import Tiling, cheapest_tiling
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.network import count_weights

MAX_SHAPES = 8
# A batch shares the shape of one up to so many times as large. Padding costs more with large
# fitting nets, and a compilation does not.
_LEAST_RATIO, _LEAST_RATIO_OF_LARGE_NETS = 2.0, 1.3
_LARGE_NET = 200_000
# A gradient computes each of several chunks twice, so a usual batch should be a single one.
_PAIRS_ON_CPU, _VALUES_ON_CPU = 2**16, 2**23
_VALUES_IN_ONE_CHUNK = 2**24
_MEMORY_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Demand:
    """The largest batch that one system yields."""

    frames: int
    natoms: int
    survey: Survey
    real_atoms: float = math.inf  # A limit for a batch of frames of different sizes.

    @property
    def atoms(self) -> int:
        return int(min(self.frames * self.natoms, self.real_atoms))


@dataclass(frozen=True)
class Shape:
    """A padded batch. Its atoms are numbered through all frames, and the devices divide them."""

    frames: int
    atoms: int
    neighbors: int
    tiling: Tiling  # Of one device.


def choose_shapes(
    demands: Sequence[Demand], architecture: Architecture, devices: int
) -> list[Shape]:
    """A shape for each demand, of at most `MAX_SHAPES`. Only a single one can have fixed types."""
    shape_of: dict[Demand, Shape] = {}
    is_large = count_weights(architecture.fitting.layers) > _LARGE_NET
    classes = _classes(demands, _LEAST_RATIO_OF_LARGE_NETS if is_large else _LEAST_RATIO)
    for similar in classes:
        shape = _covering_shape(similar, architecture, devices, may_fix_types=len(classes) == 1)
        shape_of.update(dict.fromkeys(similar, shape))
    return [shape_of[demand] for demand in demands]


def _classes(demands: Sequence[Demand], ratio: float) -> list[list[Demand]]:
    """Demands of similar size, in the finest classes of which there are few enough."""
    while True:
        classes: list[list[Demand]] = []
        for demand in sorted(demands, key=lambda demand: -demand.atoms):
            if not classes or demand.atoms * ratio < classes[-1][0].atoms:
                classes.append([])
            classes[-1].append(demand)
        if len(classes) <= MAX_SHAPES:
            return classes
        ratio *= 1.1


def _covering_shape(
    demands: Sequence[Demand], architecture: Architecture, devices: int, may_fix_types: bool
) -> Shape:
    neighbors = 4 * math.ceil(max(1, *(demand.survey.neighbors.total for demand in demands)) / 4)
    in_memory = atoms_in_memory(architecture, neighbors, _MEMORY_SHARE)
    chunk = in_memory or atoms_on_cpu(architecture, neighbors, _PAIRS_ON_CPU, _VALUES_IN_ONE_CHUNK)
    if not in_memory and max(demand.atoms for demand in demands) > devices * chunk:
        chunk = atoms_on_cpu(architecture, neighbors, _PAIRS_ON_CPU, _VALUES_ON_CPU)
    batches = [(d.atoms, tuple(d.frames * n for n in d.survey.max_type_counts)) for d in demands]
    most_types = max(demand.survey.most_types for demand in demands)
    return Shape(
        frames=max(demand.frames for demand in demands),
        atoms=max(demand.frames * demand.natoms for demand in demands),
        neighbors=neighbors,
        tiling=cheapest_tiling(
            architecture, batches, neighbors, chunk, devices, may_fix_types, most_types
        ),
    )
