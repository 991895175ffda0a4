"""What the application asks of a descriptor and of a fitting.

Each kind is one folder, with a frozen dataclass for its mathematics, another for its section of an
input, and a module for its part of a .dp file. The dataclasses hold numbers, tuples and `Layer`s.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import jax
import numpy as np

from jaxops.deepmd._models.embedding import Table, TableError
from jaxops.deepmd._models.network import Layer, Params, Statistics, Tree
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs
from jaxops.deepmd._parsing.checking import Keys

if TYPE_CHECKING:
    from jaxops.deepmd._models.model import Model


class Part(Protocol):
    """What descriptors and fittings have in common."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those of one net. A descriptor's is in ``params["embedding"]``."""

    def count_weights(self) -> int: ...

    def new_weights(self, seed: int) -> Params: ...

    def trainable(self) -> Params:
        """A tree like its weights that says whether each array is trained."""

    def by_input_key(self) -> dict[str, Any]:
        """Its settings, in a form in which equal parts are equal."""


class Descriptor(Part, Protocol):
    """From the pairs around an atom to features that rotating or reordering them leaves alone."""

    @property
    def rcut(self) -> float: ...
    @property
    def sel(self) -> tuple[int, ...]: ...
    @property
    def ntypes(self) -> int: ...
    @property
    def width(self) -> int:
        """The number of features."""

    @property
    def embedding_count(self) -> int:
        """The nets of one scalar in ``params["embedding"]`` that a table can replace, if any."""

    @property
    def mixes_types(self) -> bool:
        """Whether all types share its nets, and so one fitting net too."""

    def values_per_atom(self, neighbors: int) -> int:
        """About how many numbers a call without a table computes for one centre."""

    def select(self, pairs: Pairs) -> Pairs:
        """The pairs that ``sel`` keeps, which are those that its other methods take."""

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        """The features (B, Z, width), and the arrays that `table_error` needs."""

    def table_error(self, table: Table, kept: Any, sensitivity: jax.Array) -> TableError:
        """The table's effect on the results, given the energy's gradient in the features."""

    def input_range(self, statistics: Statistics, nearest: float) -> tuple[float, float]:
        """The inputs of the embedding nets, if no pair is closer than `nearest`."""

    def needed_sel(self, counts: NeighborCounts) -> tuple[int, ...]:
        """The least ``sel``, no smaller than its own, that drops none of so many neighbours."""

    def overflows(self, pairs: Pairs) -> jax.Array:
        """Whether ``sel`` drops any of these pairs."""

    def measure(self, pairs: Pairs) -> jax.Array:
        """Each centre's terms (B, Z, 2, 3) of the sums that `statistics` takes."""

    def statistics(self, sums: np.ndarray) -> Statistics:
        """From those terms, added up by the centre's type."""

    def sample_key(self) -> dict[str, Any]:
        """The settings that those sums depend on, as deepmd-kit's ``stat_file`` hashes them."""

    def compact(self, statistics: Statistics) -> Statistics:
        """Its statistics in the form that a call takes."""

    def grown_from(
        self, smaller: "Descriptor", statistics: Statistics
    ) -> tuple[Statistics, np.ndarray, bool]:
        """Those of a descriptor that differs only in a smaller ``sel``, extended to its own.

        Also the factor by which that changes each feature, and whether nothing else does.
        """


class MixingDescriptor(Descriptor, Protocol):
    """One that `mixes_types`."""

    def with_types(
        self, earlier: np.ndarray, params: Params, statistics: Statistics, seed: int
    ) -> tuple[Descriptor, Params, Statistics]:
        """All three for other types, given each one's `earlier` number, or -1 for a new one.

        A new type's statistics are NaN, until they are measured.
        """


class Fitting(Part, Protocol):
    """From an atom's features to its energy. Its statistic "bias" (T,) is added on the host."""

    @property
    def atom_ener(self) -> tuple[float | None, ...]:
        """The energy that an isolated atom of each type is to have, if any."""

    @property
    def numb_fparam(self) -> int:
        """How many frame parameters follow the descriptor's features."""

    @property
    def numb_aparam(self) -> int:
        """How many atomic parameters follow those."""

    @property
    def default_fparam(self) -> tuple[float, ...] | None: ...

    def __call__(self, params: Params, features: jax.Array, centre_type: Any) -> jax.Array:
        """The energies (B, Z) of tiles of atoms, each of one type."""

    def stacked(self, params: Params, xp: Any) -> Params:
        """All the `params`, with its own in the form that a call with traced types takes."""

    def unstacked(self, params: Params) -> Params:
        """The inverse, for `params` in either form."""

    def steepness(self, params: Params) -> jax.Array:
        """About how much its gradient moves with the features."""

    def with_mapped_features(
        self, params: Params, maps: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Params:
        """All the `params`, such that each net acts on ``features @ matrix + offset``."""

    def with_types(self, earlier: np.ndarray) -> "Fitting":
        """One that all types share, for other types. `earlier` is as for a `MixingDescriptor`."""


class PartInput(Protocol):
    """A descriptor's or a fitting's section of an input."""

    @property
    def neuron(self) -> tuple[int, ...]: ...
    @property
    def precision(self) -> str: ...
    @property
    def seed(self) -> int | None: ...

    def check(self, type_map: Sequence[str] | None, ntypes: int) -> None:
        """Refuse what does not fit this number of types."""

    def as_json(self) -> Tree: ...


class DescriptorInput(PartInput, Protocol):
    @property
    def rcut(self) -> float: ...
    @property
    def ntypes(self) -> int | None:
        """The number of types, if the section tells it."""

    def with_sel(self, source: NeighborCounts | Descriptor) -> "DescriptorInput":
        """An automatic ``sel`` filled in, for the data's neighbours or from an existing model."""

    def with_sel_from(self, earlier: Descriptor, counts: NeighborCounts) -> "DescriptorInput":
        """An automatic ``sel`` from an existing model, grown where the data has outgrown it."""

    def build(self, ntypes: int) -> Descriptor: ...


class FittingInput(PartInput, Protocol):
    @property
    def rcond(self) -> float | None: ...

    @property
    def numb_fparam(self) -> int: ...
    @property
    def numb_aparam(self) -> int: ...

    def build(self, ntypes: int, features: int, mixed_types: bool) -> Fitting: ...


class StoredPart(Protocol):
    """The module that reads and writes a part's branch of a .dp file."""

    def from_tree(self, tree: Tree) -> tuple[Any, Params, Statistics]:
        """The part, checked, with its weights and statistics."""

    def to_tree(self, model: "Model") -> Tree: ...

    def settings(self, model: "Model") -> Tree:
        """Its section of the file's ``model_def_script``."""


class StoredDescriptor(StoredPart, Protocol):
    def from_backend(self, model: "Model", backend: str | None) -> Statistics:
        """The statistics that give the energies which the stored ones give in `backend`."""

    def to_backend(self, model: "Model") -> tuple[Statistics, str, str | None]:
        """The inverse: what to store, under which back end's name, and a warning if one is due."""


class StoredFitting(StoredPart, Protocol):
    def conversion_fault(self, model: "Model") -> str | None:
        """Why deepmd-kit's TensorFlow back end would compute another function, if it would."""


Stored = TypeVar("Stored", bound=StoredPart)


@dataclass(frozen=True)
class Kind(Generic[Stored]):
    """What a descriptor's or a fitting's folder exports."""

    names: tuple[str, ...]  # Its "type" in inputs and model files, the main one first.
    part: type
    keys: Keys
    read_input: Callable[
        [dict[str, Any], int], Any
    ]  # From checked entries and the input's version.
    stored: Stored
