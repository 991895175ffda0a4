"""``model.fitting_net`` in an input, for the energy fitting."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.fitting import PARAMETER_KEYS, EnergyFitting
from jaxops.deepmd._models.net_keys import MAX_LAYERS, MAX_WIDTH, NET_KEYS, width
from jaxops.deepmd._models.network import Layer, Tree, hidden_layers
from jaxops.deepmd._parsing.checking import Keys
from jaxops.deepmd._parsing.values import (
    boolean,
    integer,
    list_of,
    not_negative,
    nullable,
    one_or_list,
    real,
)

KEYS = Keys(
    "model.fitting_net",
    {
        "neuron": list_of(width, 0, MAX_LAYERS),
        **NET_KEYS,
        "trainable": one_or_list(boolean),
        "rcond": nullable(not_negative),
        "atom_ener": list_of(nullable(real)),
        "numb_fparam": integer(0, MAX_WIDTH),
        "numb_aparam": integer(0, MAX_WIDTH),
        "default_fparam": nullable(list_of(real)),
    },
    aliases={"n_neuron": "neuron"},
    unsupported={
        "dim_case_embd": 0,
        "layer_name": None,
        "use_aparam_as_mask": False,
    },
)


@dataclass(frozen=True)
class EnergyFittingInput:
    neuron: tuple[int, ...] = (120, 120, 120)
    activation_function: str = "tanh"
    resnet_dt: bool = True
    precision: str = "float64"
    trainable: bool | tuple[bool, ...] = True  # A tuple includes the output layer.
    rcond: float | None = None
    seed: int | None = None
    atom_ener: tuple[float | None, ...] = ()  # May be shorter than the type map.
    numb_fparam: int = 0
    numb_aparam: int = 0
    default_fparam: tuple[float, ...] | None = None

    def check(self, type_map: Sequence[str] | None, ntypes: int) -> None:
        if len(self.atom_ener) > ntypes:
            raise InputError(
                f"model.fitting_net.atom_ener has {len(self.atom_ener)} entries, "
                f"but there are {ntypes} types"
            )

    def build(self, ntypes: int, features: int, mixed_types: bool = False) -> EnergyFitting:
        widths = features + self.numb_fparam + self.numb_aparam, *self.neuron
        flags = self.trainable
        *hidden, last = [flags] * len(widths) if isinstance(flags, bool) else flags
        layers = hidden_layers(widths, self.activation_function, self.resnet_dt, hidden)
        output = Layer(widths[-1], 1, "none", trainable=last)
        parameters = {name: getattr(self, name) for name in PARAMETER_KEYS}
        return EnergyFitting(ntypes, (*layers, output), self.atom_ener, mixed_types, **parameters)

    def as_json(self) -> Tree:
        return {"type": "ener", **asdict(self)}


def read(entries: dict[str, Any], version: int) -> EnergyFittingInput:
    defaults: dict[str, Any] = {"rcond": 1e-3} if version == 1 else {}
    fitting = EnergyFittingInput(**defaults | entries)
    if isinstance(fitting.trainable, tuple) and len(fitting.trainable) != len(fitting.neuron) + 1:
        raise InputError(
            f"model.fitting_net.trainable has {len(fitting.trainable)} entries, but it "
            f"needs {len(fitting.neuron) + 1}: one for each hidden layer and one for the output"
        )
    check_parameters(fitting, "model.fitting_net")
    return fitting


def check_parameters(fitting: EnergyFitting | EnergyFittingInput, where: str) -> None:
    if (default := fitting.default_fparam) is not None and len(default) != fitting.numb_fparam:
        raise InputError(
            f"{where}.default_fparam is {list(default)}, but numb_fparam is {fitting.numb_fparam}"
        )
    if fitting.numb_fparam + fitting.numb_aparam and {*fitting.atom_ener} - {None}:
        raise InputError(
            f"{where}.atom_ener is {list(fitting.atom_ener)}, which is not supported together with "
            "numb_fparam or numb_aparam"
        )
