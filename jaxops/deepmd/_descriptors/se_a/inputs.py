"""``model.descriptor`` in an input, for se_a."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxops.deepmd._descriptors.environment_inputs import (
    ALIASES,
    ENVIRONMENT_KEYS,
    EnvironmentInput,
    checked,
)
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.network import Tree
from jaxops.deepmd._models.pairs import NeighborCounts, auto_sel
from jaxops.deepmd._models.protocols import Descriptor
from jaxops.deepmd._models.se_a import SeA
from jaxops.deepmd._parsing.checking import Keys

KEYS = Keys("model.descriptor", ENVIRONMENT_KEYS, ALIASES)


@dataclass(frozen=True)
class SeAInput(EnvironmentInput):
    @property
    def ntypes(self) -> int | None:
        return None if self.sel is None else len(self.sel)

    def check(self, type_map: Sequence[str] | None, ntypes: int) -> None:
        super().check(type_map, ntypes)
        if self.sel is not None and len(self.sel) != ntypes:
            raise InputError(
                f"model.descriptor.sel is {list(self.sel)}, but it needs one entry for each of the "
                f"{ntypes} types {list(type_map or ())}"
            )

    def with_sel(self, source: NeighborCounts | Descriptor) -> "SeAInput":
        if isinstance(source, NeighborCounts):
            return replace(self, sel=self.sel or auto_sel(source.by_type, self.sel_ratio))
        return replace(self, sel=self.sel or source.sel)

    def with_sel_from(self, earlier: Descriptor, counts: NeighborCounts) -> "SeAInput":
        choices = zip(
            earlier.sel, counts.by_type, auto_sel(counts.by_type, self.sel_ratio), strict=True
        )
        grown = tuple(own if count <= own else max(own, auto) for own, count, auto in choices)
        return replace(self, sel=self.sel or grown)

    def build(self, ntypes: int) -> SeA:
        sel = self.sel or (1,) * ntypes  # The weights can be counted before sel is known.
        return SeA(sel=sel, layers=self.embedding_layers(1), **self.shared_fields())

    def as_json(self) -> Tree:
        return {"type": "se_e2_a", **super().as_json()}


def read(entries: dict[str, Any], version: int) -> SeAInput:
    return SeAInput(**checked(entries, version))
