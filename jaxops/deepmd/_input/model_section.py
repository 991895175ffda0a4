"""The ``model`` section of an input, and the architecture that it describes."""

import json
from dataclasses import dataclass, replace
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.network import count_weights
from jaxops.deepmd._model.pairs import NeighborCounts
from jaxops.deepmd._model.protocols import Descriptor, DescriptorInput, FittingInput

MAX_WEIGHTS = 10**9


@dataclass(frozen=True)
class ModelInput:
    """The data supplies a missing ``type_map`` and an automatic ``sel``."""

    descriptor: DescriptorInput
    fitting: FittingInput
    type_map: tuple[str, ...] | None = None
    data_stat_nbatch: int = 10
    data_stat_protect: float = 0.01

    def __post_init__(self) -> None:
        if (ntypes := self.ntypes) is None:
            return
        self.descriptor.check(self.type_map, ntypes)
        self.fitting.check(self.type_map, ntypes)
        if (weights := self.count_weights(ntypes)) > MAX_WEIGHTS:
            raise InputError(
                f"the neuron lists in model give {weights:,} weights for {ntypes} types, "
                f"but the limit is {MAX_WEIGHTS:,}"
            )

    @property
    def ntypes(self) -> int | None:
        """The number of types, or None if only the data can tell."""
        return len(self.type_map) if self.type_map else self.descriptor.ntypes

    @property
    def precision(self) -> str:
        """The one dtype that the whole model computes in: the wider of the two parts'."""
        return max(self.descriptor.precision, self.fitting.precision)

    def count_weights(self, ntypes: int) -> int:
        descriptor = self.descriptor.build(ntypes)
        fitting = self.fitting.build(ntypes, descriptor.width)
        embedding = descriptor.embedding_count * count_weights(descriptor.layers)
        return embedding + ntypes * count_weights(fitting.layers)

    def completed(
        self, type_map: tuple[str, ...], sel_source: NeighborCounts | Descriptor
    ) -> "ModelInput":
        """This section with a type map, and with ``sel`` from the data or an existing model."""
        return replace(self, type_map=type_map, descriptor=self.descriptor.with_sel(sel_source))

    def architecture(self) -> Architecture:
        """That of a completed section."""
        assert self.type_map is not None and self.ntypes is not None
        descriptor = self.descriptor.build(self.ntypes)
        fitting = self.fitting.build(self.ntypes, descriptor.width)
        return Architecture(self.type_map, descriptor, fitting, self.precision)

    def as_json(self) -> dict[str, Any]:
        """The section as deepmd-kit reads it, for a model file's ``model_def_script``."""
        section = {
            **({"type_map": self.type_map} if self.type_map else {}),
            "type": "standard",
            "descriptor": self.descriptor.as_json(),
            "fitting_net": self.fitting.as_json(),
            "data_stat_nbatch": self.data_stat_nbatch,
            "data_stat_protect": self.data_stat_protect,
        }
        return json.loads(json.dumps(section))  # Tuples become lists.
