"""A whole model: its architecture, weights and statistics."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxops.deepmd._models.architecture import Architecture
from jaxops.deepmd._models.protocols import Params, Statistics
from jaxops.deepmd._models.short_range import compact_table


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a file holds it, in NumPy arrays."""

    architecture: Architecture
    params: Params
    statistics: Statistics
    model_def_script: dict[str, Any] = field(default_factory=dict)
    min_nbor_dist: float | None = None

    @property
    def bias(self) -> np.ndarray:
        """The energy (T,) that is added for an atom of each type, always in float64."""
        bias = np.array(self.statistics["bias"], np.float64)
        bias[list(self.architecture.atom_exclude_types)] = 0
        return bias

    @property
    def overflow_cause(self) -> str:
        """Why a result may not be finite, for an error's message."""
        cause = f"the energy or a force overflows {self.architecture.dtype}"
        if self.architecture.short_range and (start := self.statistics["pair_table"][0, 0]):
            return (
                f"a pair is closer than {start:g} Å, where the short-range table starts, or {cause}"
            )
        return cause

    def compact_statistics(self) -> Statistics:
        """The statistics as compiled code takes them."""
        compact = self.architecture.descriptor.compact(self.statistics)
        if self.architecture.short_range:
            compact |= compact_table(self.statistics)
        return as_dtype(compact, self.architecture.dtype)


def new_params(architecture: Architecture, descriptor_seed: int, fitting_seed: int) -> Params:
    """Untrained weights, which depend on the seeds alone."""
    a = architecture
    # So that both precisions start from the same weights.
    with jax.enable_x64(a.can_use_float64):
        params = a.descriptor.new_weights(descriptor_seed) | a.fitting.new_weights(fitting_seed)
    return as_dtype(params, a.dtype)


def as_dtype(arrays: Any, dtype: str) -> Any:
    return jax.tree.map(lambda array: np.asarray(array, dtype), arrays)
