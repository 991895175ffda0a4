"""A model's weights and statistics, and how they are arranged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.network import Layer, Weights

# params["embedding"][layer][name] stacks all embedding nets on a leading axis, in the order of
# `Architecture.embedding_index`. params["fitting"][type][layer][name] keeps the fitting nets
# apart, because a slice of a large stacked matrix would be copied at every step.
Params = dict[str, Any]


class Statistics(NamedTuple):
    """What is measured on the data and not trained: davg, dstd (T, K, 4) and bias (T,)."""

    davg: Any
    dstd: Any
    bias: Any


@dataclass(frozen=True, eq=False)
class Model:
    """A whole model, as a file holds it."""

    architecture: Architecture
    params: Params
    statistics: Statistics
    model_def_script: dict[str, Any] = field(default_factory=dict)
    min_nbor_dist: float | None = None

    @property
    def needs_ordered_slots(self) -> bool:
        """Whether davg or dstd varies within a type's slots, so that their order matters."""
        tables = np.asarray(self.statistics.davg), np.asarray(self.statistics.dstd)
        blocks = [table[:, slots] for table in tables for slots in self.architecture.slots]
        return any((block != block[:, :1]).any() for block in blocks)


def without_excluded_slots(architecture: Architecture, statistics: Statistics) -> Statistics:
    """Zero davg for excluded pairs, whose empty slots otherwise count as any empty slot does."""
    excluded = architecture.excluded_slots[..., None]
    return statistics._replace(davg=np.where(excluded, 0.0, statistics.davg))


def trainable_mask(architecture: Architecture) -> Params:
    """A tree like `params` that says whether each array is trained."""

    def flags(layers: Iterable[Layer]) -> list[Weights]:
        return [dict.fromkeys(layer.shapes, layer.trainable) for layer in layers]

    return {
        "embedding": flags(architecture.embedding),
        "fitting": [flags(architecture.fitting) for _ in range(architecture.ntypes)],
    }


def stack_nets(nets: Sequence[Sequence[Weights]]) -> list[Weights]:
    """Put like nets on a leading axis, as `params["embedding"]` holds them."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *map(list, nets))


def unstack_net(stacked: Sequence[Weights], index: int) -> list[Weights]:
    """One net out of `params["embedding"]`."""
    return [{name: array[index] for name, array in layer.items()} for layer in stacked]
