"""The keys of ``model.descriptor`` that every `EnvironmentDescriptor` has."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.net_keys import (
    MAX_LAYERS,
    NET_KEYS,
    check_type_numbers,
    type_pairs,
    width,
)
from jaxops.deepmd._models.network import Layer, Tree, hidden_layers
from jaxops.deepmd._parsing import values
from jaxops.deepmd._parsing.values import boolean, list_of

ENVIRONMENT_KEYS = {
    "sel": values.sel,
    "rcut": values.cutoff,
    "rcut_smth": values.not_negative,
    "neuron": list_of(width, 1, MAX_LAYERS),
    "axis_neuron": width,
    **NET_KEYS,
    "type_one_side": boolean,
    "trainable": boolean,
    "exclude_types": type_pairs,
    "set_davg_zero": boolean,
    "env_protection": values.not_negative,
}
ALIASES = {"n_axis_neuron": "axis_neuron"}


@dataclass(frozen=True)
class EnvironmentInput:
    sel: tuple[int, ...] | None = None  # None stands for "auto".
    _: KW_ONLY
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
    env_protection: float = 0.0

    def check(self, type_map: Sequence[str] | None, ntypes: int) -> None:
        if self.sel is not None and not 0 < sum(self.sel) <= MAX_NEIGHBORS:
            raise InputError(
                f"model.descriptor.sel is {list(self.sel)}; "
                f"its sum must be from 1 to {MAX_NEIGHBORS}"
            )
        check_type_numbers("model.descriptor.exclude_types", self.exclude_types, ntypes)

    def embedding_layers(self, inputs: int) -> tuple[Layer, ...]:
        widths, trainable = (inputs, *self.neuron), [self.trainable] * len(self.neuron)
        return hidden_layers(widths, self.activation_function, self.resnet_dt, trainable)

    def shared_fields(self) -> dict[str, Any]:
        """Those that the descriptor takes as they are."""
        names = "rcut", "rcut_smth", "axis_neuron", "type_one_side", "exclude_types"
        return {name: getattr(self, name) for name in (*names, "set_davg_zero", "env_protection")}

    def as_json(self) -> Tree:
        section = asdict(self)
        ratio = section.pop("sel_ratio")
        return section | {"sel": self.sel or f"auto:{ratio}"}


def checked(entries: dict[str, Any], version: int) -> dict[str, Any]:
    """The entries as the fields of an `EnvironmentInput`."""
    if version == 1 and "sel" not in entries:
        raise InputError("the required key model.descriptor.sel is missing")
    if isinstance(entries.get("sel"), float):
        entries["sel_ratio"] = entries.pop("sel")
    shared = EnvironmentInput(**{key: entries[key] for key in entries.keys() & ENVIRONMENT_KEYS})
    if shared.rcut_smth > shared.rcut:
        raise InputError(
            f"model.descriptor.rcut_smth is {shared.rcut_smth}, "
            f"but it cannot exceed rcut, which is {shared.rcut}"
        )
    if shared.axis_neuron > shared.neuron[-1]:
        raise InputError(
            f"model.descriptor.axis_neuron is {shared.axis_neuron}, "
            f"but it cannot exceed the last width in neuron, which is {shared.neuron[-1]}"
        )
    return entries
