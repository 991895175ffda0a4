"""The slots of davg and dstd (T, K, 4), by the types of the centre and the neighbour."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxops.deepmd._models.protocols import Statistics

if TYPE_CHECKING:
    from jaxops.deepmd._descriptors.se_a.descriptor import SeA


def excluded_slots(descriptor: "SeA") -> np.ndarray:
    """Which slots (T, K) of each centre type belong to an excluded pair."""
    return np.repeat(descriptor.excluded, descriptor.sel, axis=1)


def without_excluded_slots(descriptor: "SeA", statistics: Statistics) -> Statistics:
    """Zero davg for excluded pairs, whose empty slots otherwise count as any empty slot does."""
    excluded = excluded_slots(descriptor)[..., None]
    return statistics | {"davg": np.where(excluded, 0.0, statistics["davg"])}


def extended(
    descriptor: "SeA", earlier_sel: Sequence[int], statistics: Statistics
) -> tuple[Statistics, bool]:
    """With each type's last slot repeated, and whether the added slots hold zeros when empty."""
    place = np.concatenate([np.arange(slots) for slots in descriptor.sel])
    slots, end = (np.repeat(x, descriptor.sel) for x in (earlier_sel, np.cumsum(earlier_sel)))
    source = np.maximum(end - slots + np.minimum(place, slots - 1), 0)
    longer = {name: statistics[name][:, source] for name in ("davg", "dstd")}
    return statistics | longer, not longer["davg"][:, place >= slots].any()


def by_pair_of_types(descriptor: "SeA", statistics: Statistics) -> Statistics:
    """As (4, centre type, neighbour type, place). A last axis along which nothing varies is cut."""
    sel = np.array(descriptor.sel)[:, None]
    first = np.array([0, *itertools.accumulate(descriptor.sel)])[:-1, None]
    slot = np.clip(first + np.minimum(np.arange(sel.max()), sel - 1), 0, sel.sum() - 1)
    both = np.stack([np.moveaxis(statistics[name][:, slot], -1, 0) for name in ("davg", "dstd")])
    for cut in (both[..., :1], both[..., :1, :1]):
        if (both == cut).all():
            both = cut
    return {"davg": both[0], "inverse_dstd": 1 / both[1]}
