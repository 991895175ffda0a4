"""The ``model`` section of an input, and the architecture that it describes."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import Architecture
from jaxops.deepmd._models.net_keys import check_type_numbers
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._models.protocols import Descriptor, DescriptorInput, Fitting, FittingInput
from jaxops.deepmd._models.short_range import DEFAULT_ALPHA, ShortRange

MAX_WEIGHTS = 10**9
_EXCLUSIONS = ("pair_exclude_types", "atom_exclude_types")


@dataclass(frozen=True)
class ModelInput:
    """The data supplies a missing ``type_map`` and an automatic ``sel``."""

    descriptor: DescriptorInput
    fitting: FittingInput
    type_map: tuple[str, ...] | None = None
    data_stat_nbatch: int = 10
    data_stat_protect: float = 0.01
    use_srtab: str | None = None
    sw_rmin: float | None = None
    sw_rmax: float | None = None
    smin_alpha: float = DEFAULT_ALPHA
    srtab_add_bias: bool = True
    pair_exclude_types: tuple[tuple[int, int], ...] = ()
    atom_exclude_types: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.short_range()
        if (ntypes := self.ntypes) is None:
            return
        self.descriptor.check(self.type_map, ntypes)
        self.fitting.check(self.type_map, ntypes)
        for key in _EXCLUSIONS:
            check_type_numbers(f"model.{key}", getattr(self, key), ntypes)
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
        return sum(part.count_weights() for part in self.parts(ntypes))

    def parts(self, ntypes: int) -> tuple[Descriptor, Fitting]:
        descriptor = self.descriptor.build(ntypes)
        return descriptor, self.fitting.build(ntypes, descriptor.width, descriptor.mixes_types)

    def short_range(self) -> ShortRange | None:
        if self.use_srtab is None:
            return None
        if self.sw_rmin is None or self.sw_rmax is None:
            raise InputError("model.use_srtab needs both model.sw_rmin and model.sw_rmax")
        return ShortRange(self.sw_rmin, self.sw_rmax, self.smin_alpha)

    def completed(
        self, type_map: tuple[str, ...], sel_source: NeighborCounts | Descriptor
    ) -> "ModelInput":
        """This section with a type map, and with ``sel`` from the data or an existing model."""
        return replace(self, type_map=type_map, descriptor=self.descriptor.with_sel(sel_source))

    def architecture(self) -> Architecture:
        """That of a completed section."""
        assert self.type_map is not None and self.ntypes is not None
        exclusions = {key: getattr(self, key) for key in _EXCLUSIONS}
        parts, short_range = self.parts(self.ntypes), self.short_range()
        return Architecture(self.type_map, *parts, self.precision, short_range, **exclusions)

    def as_json(self) -> dict[str, Any]:
        """The section as deepmd-kit reads it, for a model file's ``model_def_script``."""
        section: dict[str, Any] = {
            **({"type_map": self.type_map} if self.type_map else {}),
            "type": "standard",
            "descriptor": self.descriptor.as_json(),
            "fitting_net": self.fitting.as_json(),
            "data_stat_nbatch": self.data_stat_nbatch,
            "data_stat_protect": self.data_stat_protect,
            **{key: getattr(self, key) for key in _EXCLUSIONS if getattr(self, key)},
        }
        if short_range := self.short_range():
            section |= {"use_srtab": self.use_srtab, "srtab_add_bias": self.srtab_add_bias}
            section |= asdict(short_range)
        return json.loads(json.dumps(section))  # Tuples become lists.
