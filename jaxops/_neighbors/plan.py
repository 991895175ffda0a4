"""The static sizes of a neighbour search, chosen and grown on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from jaxops._neighbors import lattice
from jaxops._neighbors.bits import WORD

_GROWTH = 1.25

# Binning has a cost of its own, about that of testing this many more atoms against each centre.
_BINNING_OVERHEAD = 400


@dataclass(frozen=True)
class Plan:
    """What a compiled search has room for. It is hashable, to be a static argument.

    Attributes:
        images: Periodic images (all pairs) or bins (cell lists) visited around each centre.
        bin_capacity: Atoms read from each bin; 0 selects all pairs.
        room: Neighbours of each type that are collected. Where that exceeds ``sel``, they are
            sorted and the nearest kept.
        ordered: Whether slots are always sorted, nearest first.
    """

    rcut: float
    sel: tuple[int, ...]
    images: int
    bin_capacity: int
    room: tuple[int, ...]
    ordered: bool = False

    def grown(self, needed: ArrayLike) -> "Plan":
        """A plan with room for ``Neighbors.needed``; an equal one if this has room already.

        ``needed`` may have leading axes, for frames and chunks. What was too small grows by a
        factor, so that recompilations are few.
        """
        table = np.asarray(needed).reshape(-1, 2 + len(self.sel))
        images, fullest, *counts = table.max(axis=0, initial=0).tolist()
        if images > self.images:
            images = max(images, math.ceil(self.images * _GROWTH))
        return replace(
            self,
            images=max(images, self.images),
            bin_capacity=_enlarged(self.bin_capacity, fullest),
            room=tuple(map(_enlarged, self.room, counts)),
        )


def plan_search(
    natoms: int,
    box: ArrayLike | None,
    *,
    rcut: float,
    sel: Sequence[int],
    ordered: bool = False,
    counts: Sequence[int] | None = None,
) -> Plan:
    """Choose the cheaper search for frames of ``natoms`` atoms, padding included.

    Args:
        box: One or more typical boxes (..., 3, 3), or None for open boundaries. Unusable ones are
            passed over; the search reports them.
        ordered: Sort each type's slots, nearest first, even where all neighbours fit.
        counts: The most neighbours of each type, if known. It saves a recompilation where
            ``sel`` is too small.
    """
    sel = tuple(int(size) for size in sel)
    room = sel if counts is None else tuple(map(_enlarged, sel, map(int, counts)))
    # A cube one cutoff wide holds a quarter of what the sphere holds; leave some to spare.
    images, stencil, occupancy = 1, 27, 0.28 * sum(room)
    spacing = _usable_spacings(box, rcut)
    if len(spacing):
        images = int(lattice.images_per_axis(np, spacing, rcut).prod(axis=1).max())
        stencil = int(lattice.stencil_per_axis(np, spacing, rcut).prod(axis=1).max())
        fewest_bins = np.maximum(spacing // rcut, 1).prod(axis=1).min()
        occupancy = max(occupancy, 1.5 * natoms / fewest_bins)
    capacity = _whole_vectors(max(occupancy, 1))
    if -(-natoms // WORD) * WORD * images <= stencil * capacity + _BINNING_OVERHEAD:
        return Plan(float(rcut), sel, images, 0, room, ordered)
    return Plan(float(rcut), sel, stencil, capacity, room, ordered)


def _usable_spacings(box: ArrayLike | None, rcut: float) -> np.ndarray:
    boxes = np.asarray([] if box is None else box, np.float64).reshape(-1, 3, 3)
    with np.errstate(all="ignore"):
        _, spacing = lattice.reduce_boxes_on_host(boxes[lattice.is_regular(np, boxes)])
        images = lattice.images_per_axis(np, spacing, rcut).prod(axis=1)
    return spacing[images <= lattice.MAX_IMAGES]


def _enlarged(capacity: int, needed: int) -> int:
    return capacity if needed <= capacity else _whole_vectors(needed * _GROWTH)


def _whole_vectors(size: float) -> int:
    return 8 * math.ceil(size / 8)
