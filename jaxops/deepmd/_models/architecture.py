"""Everything about a model that is static under `jit`."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np

from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._models.protocols import Descriptor, Fitting, Params
from jaxops.deepmd._models.short_range import ShortRange


@dataclass(frozen=True)
class Architecture:
    type_map: tuple[str, ...]  # Empty if the model does not name its types.
    descriptor: Descriptor
    fitting: Fitting
    dtype: str = "float64"
    short_range: ShortRange | None = None
    pair_exclude_types: tuple[tuple[int, int], ...] = ()  # Their slots count as empty.
    atom_exclude_types: tuple[int, ...] = ()  # These atoms have no energy, but are neighbours.

    @property
    def ntypes(self) -> int:
        return self.descriptor.ntypes

    @property
    def rcut(self) -> float:
        return self.descriptor.rcut

    @property
    def can_use_float64(self) -> bool:
        """Whether work beside the nets may be in float64, which TPUs lack."""
        return self.dtype == "float64" or jax.default_backend() != "tpu"

    @property
    def pinned_types(self) -> tuple[int, ...]:
        """Those for which ``atom_ener`` fixes the energy of an isolated atom."""
        return tuple(t for t, energy in enumerate(self.fitting.atom_ener) if energy is not None)

    @property
    def has_free_bias(self) -> np.ndarray:
        """For each type, whether its energy bias is fitted to the data."""
        return ~np.isin(np.arange(self.ntypes), self.pinned_types + self.atom_exclude_types)

    def trainable(self, stacked: bool = False) -> Params:
        """A tree like `params` that says whether each array is trained."""
        flags = self.descriptor.trainable() | self.fitting.trainable()
        return jax.tree.map(np.all, self.fitting.stacked(flags, np)) if stacked else flags

    def warn_if_truncated(self, counts: NeighborCounts, stacklevel: int = 1) -> None:
        """Announce that `sel` drops some of so many neighbours."""
        sel, needed = list(self.descriptor.sel), list(self.descriptor.needed_sel(counts))
        if needed != sel:
            names = ", ".join(self.type_map)
            types = f" for the types {names}" if names and not self.descriptor.mixes_types else ""
            warnings.warn(
                f"sel = {sel} is too small for these atoms, which need sel = {needed}"
                f"{types}. Only the nearest neighbours are kept, so the energy is not smooth. "
                "A model's sel is fixed when its training starts.",
                stacklevel=stacklevel + 1,
            )
