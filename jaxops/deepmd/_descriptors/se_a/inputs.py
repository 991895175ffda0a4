"""``model.descriptor`` in an input, for se_a."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._descriptors.se_a.descriptor import SeA
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model.net_keys import MAX_LAYERS, NET_KEYS, width
from jaxops.deepmd._model.network import hidden_layers
from jaxops.deepmd._model.pairs import NeighborCounts, auto_sel
from jaxops.deepmd._model.protocols import Descriptor, Tree
from jaxops.deepmd._parsing import values
from jaxops.deepmd._parsing.checking import Keys
from jaxops.deepmd._parsing.values import boolean, integer, list_of

KEYS = Keys(
    "model.descriptor",
    {
        "sel": values.sel,
        "rcut": values.cutoff,
        "rcut_smth": values.not_negative,
        "neuron": list_of(width, 1, MAX_LAYERS),
        "axis_neuron": width,
        **NET_KEYS,
        "type_one_side": boolean,
        "trainable": boolean,
        "exclude_types": list_of(list_of(integer(0), 2, 2)),
        "set_davg_zero": boolean,
    },
    aliases={"n_axis_neuron": "axis_neuron"},
    unsupported={"env_protection": 0},
)


@dataclass(frozen=True)
class SeAInput:
    sel: tuple[int, ...] | None = None  # None stands for "auto".
    sel_ratio: float = 1.1
    rcut: float = 6.0
    rcut_smth: float = 0.5
    neuron: tuple[int, ...] = (10, 20, 40)
    axis_neuron: int = 4
    activation_function: str = "tanh"
    resnet_dt: bool = False
    type_one_side: bool = False
    precision: str = "float64"  # Or "float32".
    trainable: bool = True
    seed: int | None = None
    exclude_types: tuple[tuple[int, int], ...] = ()
    set_davg_zero: bool = False

    @property
    def ntypes(self) -> int | None:
        return None if self.sel is None else len(self.sel)

    def check(self, type_map: Sequence[str] | None, ntypes: int) -> None:
        if self.sel is not None and not 0 < sum(self.sel) <= MAX_NEIGHBORS:
            raise InputError(
                f"model.descriptor.sel is {list(self.sel)}; "
                f"its sum must be from 1 to {MAX_NEIGHBORS}"
            )
        if self.sel is not None and len(self.sel) != ntypes:
            raise InputError(
                f"model.descriptor.sel is {list(self.sel)}, but it needs one entry for each of the "
                f"{ntypes} types {list(type_map or ())}"
            )
        for pair in self.exclude_types:
            if max(pair) >= ntypes:
                raise InputError(
                    f"model.descriptor.exclude_types holds {list(pair)}, "
                    f"but the types are numbered from 0 to {ntypes - 1}"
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
        trainable = [self.trainable] * len(self.neuron)
        return SeA(
            self.sel or (1,) * ntypes,  # The weights can be counted before sel is known.
            self.rcut,
            self.rcut_smth,
            hidden_layers((1, *self.neuron), self.activation_function, self.resnet_dt, trainable),
            self.axis_neuron,
            self.type_one_side,
            self.exclude_types,
            self.set_davg_zero,
        )

    def as_json(self) -> Tree:
        section = asdict(self)
        ratio = section.pop("sel_ratio")
        return {
            "type": "se_e2_a",
            **section,
            "sel": self.sel or f"auto:{ratio}",
            "env_protection": 0.0,
        }


def read(entries: dict[str, Any], version: int) -> SeAInput:
    if version == 1 and "sel" not in entries:
        raise InputError("the required key model.descriptor.sel is missing")
    if isinstance(entries.get("sel"), float):
        entries["sel_ratio"] = entries.pop("sel")
    descriptor = SeAInput(**entries)
    if descriptor.rcut_smth > descriptor.rcut:
        raise InputError(
            f"model.descriptor.rcut_smth is {descriptor.rcut_smth}, "
            f"but it cannot exceed rcut, which is {descriptor.rcut}"
        )
    if descriptor.axis_neuron > descriptor.neuron[-1]:
        raise InputError(
            f"model.descriptor.axis_neuron is {descriptor.axis_neuron}, "
            f"but it cannot exceed the last width in neuron, which is {descriptor.neuron[-1]}"
        )
    return descriptor
