"""The sizes and settings of an se_a model."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxops.deepmd._model.network import Layer, allows_shortcut


@dataclass(frozen=True)
class Architecture:
    """Everything about a model that is static under `jit`."""

    type_map: tuple[str, ...]
    sel: tuple[int, ...]
    rcut: float
    rcut_smth: float
    embedding: tuple[Layer, ...]
    axis_neuron: int
    fitting: tuple[Layer, ...]
    type_one_side: bool = False
    exclude_types: tuple[tuple[int, int], ...] = ()
    # A type with an entry other than None has its net's output for an isolated atom removed.
    atom_ener: tuple[float | None, ...] = ()
    set_davg_zero: bool = False
    dtype: str = "float64"

    @property
    def ntypes(self) -> int:
        return len(self.sel)

    @property
    def can_use_float64(self) -> bool:
        """Whether work beside the nets may be in float64, which TPUs lack."""
        return self.dtype == "float64" or jax.default_backend() != "tpu"

    @property
    def slots(self) -> tuple[slice, ...]:
        """The neighbour slots that each type owns."""
        edges = [0, *itertools.accumulate(self.sel)]
        return tuple(itertools.starmap(slice, itertools.pairwise(edges)))

    @property
    def embedding_count(self) -> int:
        return self.ntypes if self.type_one_side else self.ntypes**2

    def embedding_index(self, centre: int, neighbor: int) -> int:
        """Which embedding net serves a pair of types."""
        return neighbor if self.type_one_side else centre + self.ntypes * neighbor

    def excludes(self, centre: int, neighbor: int) -> bool:
        return (centre, neighbor) in self.exclude_types or (neighbor, centre) in self.exclude_types

    @property
    def excluded_slots(self) -> np.ndarray:
        """Which slots (T, K) of each centre type belong to an excluded pair."""
        types = range(self.ntypes)
        return np.repeat([[self.excludes(i, j) for j in types] for i in types], self.sel, axis=1)

    @property
    def pinned_types(self) -> tuple[int, ...]:
        return tuple(filter(self.is_pinned, range(self.ntypes)))

    def is_pinned(self, centre: int) -> bool:
        """Whether `atom_ener` fixes the energy of this type."""
        return centre < len(self.atom_ener) and self.atom_ener[centre] is not None

    def warn_if_truncated(self, most_neighbors: Sequence[int], stacklevel: int = 1) -> None:
        """Announce that `sel` drops some of so many neighbours of each type."""
        needed = list(map(max, self.sel, most_neighbors))
        if needed != list(self.sel):
            types = f" for the types {', '.join(self.type_map)}" if self.type_map else ""
            warnings.warn(
                f"sel = {list(self.sel)} is too small for these atoms, which need sel = {needed}"
                f"{types}. Only the nearest neighbours are kept, so the energy is not smooth. "
                "A model's sel is fixed when its training starts.",
                stacklevel=stacklevel + 1,
            )


def embedding_layers(
    neuron: Sequence[int], activation: str = "tanh", resnet_dt: bool = False, trainable: bool = True
) -> tuple[Layer, ...]:
    """The layers of an embedding net, from the keys of the input's `descriptor`."""
    layers = []
    for n_in, n_out in itertools.pairwise([1, *neuron]):
        shortcut = allows_shortcut(n_in, n_out)
        layers.append(Layer(n_in, n_out, activation, shortcut, shortcut and resnet_dt, trainable))
    return tuple(layers)


def fitting_layers(
    n_in: int,
    neuron: Sequence[int],
    activation: str = "tanh",
    resnet_dt: bool = True,
    trainable: bool | Sequence[bool] = True,
) -> tuple[Layer, ...]:
    """The layers of a fitting net on `n_in` = neuron[-1] * axis_neuron descriptor values.

    Shortcuts follow the rule of .dp files. A list `trainable` includes the output layer.
    """
    widths = [n_in, *neuron]
    flags = [trainable] * len(widths) if isinstance(trainable, bool) else list(trainable)
    layers = []
    for (before, after), flag in zip(itertools.pairwise(widths), flags[:-1], strict=True):
        shortcut = allows_shortcut(before, after)
        layers.append(Layer(before, after, activation, shortcut, shortcut and resnet_dt, flag))
    return (*layers, Layer(widths[-1], 1, "none", trainable=flags[-1]))
