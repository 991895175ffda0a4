"""``model.descriptor`` in an input, for se_atten and se_atten_v2."""

from dataclasses import dataclass, replace
from typing import Any

from jaxops.deepmd._descriptors.environment_inputs import (
    ALIASES,
    ENVIRONMENT_KEYS,
    EnvironmentInput,
    checked,
)
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.dpa1 import DPA1
from jaxops.deepmd._models.net_keys import MAX_LAYERS, width
from jaxops.deepmd._models.network import Tree
from jaxops.deepmd._models.pairs import NeighborCounts, auto_sel
from jaxops.deepmd._models.protocols import Descriptor
from jaxops.deepmd._parsing import values
from jaxops.deepmd._parsing.checking import Keys
from jaxops.deepmd._parsing.values import Expected, boolean, choice, integer, nullable, positive

ORDER_DEPENDENT = (
    "deepmd-kit then gives empty slots the type of a frame's first atom, so that the energy "
    "depends on the order of the atoms"
)
# Those that the descriptor takes as they are.
SETTINGS = {
    "tebd_dim": width,
    "use_tebd_bias": boolean,
    "concat_output_tebd": boolean,
    "attn_layer": integer(0, MAX_LAYERS),
    "attn": width,
    "attn_dotr": boolean,
    "scaling_factor": positive,
    "normalize": boolean,
    "temperature": nullable(values.real),
    "trainable_ln": boolean,
}
V2: Tree = {"tebd_input_mode": "strip", "smooth_type_embedding": True}
DEFAULT_LN_EPS = 1e-5


def _sel(value: Any) -> tuple[int, ...] | float:
    try:
        sel = values.sel(
            value if isinstance(value, list) or "auto" in str(value).lower() else [value]
        )
    except Expected:
        raise Expected('a number of neighbours, "auto", or "auto:ratio" as in auto:1.2') from None
    return sel if isinstance(sel, float) else (sum(sel),)


KEYS_V2 = Keys(
    "model.descriptor",
    {**ENVIRONMENT_KEYS, "sel": _sel, **SETTINGS, "ln_eps": nullable(values.not_negative)},
    ALIASES,
    unsupported={"attn_mask": False, "use_econf_tebd": False, "lmax": 1},
)
KEYS = replace(
    KEYS_V2,
    supported={
        **KEYS_V2.supported,
        "tebd_input_mode": choice("concat", "strip"),
        "stripped_type_embedding": nullable(boolean),
        "smooth_type_embedding": boolean,
    },
    aliases={**ALIASES, "smooth_type_embdding": "smooth_type_embedding"},
)


@dataclass(frozen=True, kw_only=True)
class DPA1Input(EnvironmentInput):
    set_davg_zero: bool = True
    tebd_input_mode: str = "concat"
    smooth_type_embedding: bool = False
    tebd_dim: int = 8
    use_tebd_bias: bool = False
    concat_output_tebd: bool = True
    attn_layer: int = 2
    attn: int = 128
    attn_dotr: bool = True
    scaling_factor: float = 1.0
    normalize: bool = True
    temperature: float | None = None
    ln_eps: float | None = None
    trainable_ln: bool = True

    @property
    def ntypes(self) -> None:
        return None

    @property
    def is_v2(self) -> bool:
        return self.tebd_input_mode == "strip" and self.smooth_type_embedding

    def with_sel(self, source: NeighborCounts | Descriptor) -> "DPA1Input":
        if isinstance(source, NeighborCounts):
            return replace(self, sel=self.sel or auto_sel([source.total], self.sel_ratio))
        return replace(self, sel=self.sel or (sum(source.sel),))

    def with_sel_from(self, earlier: Descriptor, counts: NeighborCounts) -> "DPA1Input":
        own, [auto] = sum(earlier.sel), auto_sel([counts.total], self.sel_ratio)
        return replace(self, sel=self.sel or (own if counts.total <= own else max(own, auto),))

    def build(self, ntypes: int) -> DPA1:
        pair_vector = self.tebd_dim * (1 if self.type_one_side else 2)
        is_stripped = self.tebd_input_mode == "strip"
        return DPA1(
            sel=self.sel or (1,),  # The weights can be counted before sel is known.
            ntypes=ntypes,
            layers=self.embedding_layers(1 if is_stripped else 1 + pair_vector),
            strip_layers=self.embedding_layers(pair_vector) if is_stripped else (),
            smooth_type_embedding=self.smooth_type_embedding,
            ln_eps=DEFAULT_LN_EPS if self.ln_eps is None else self.ln_eps,
            **{name: getattr(self, name) for name in SETTINGS},
            **self.shared_fields(),
        )

    def as_json(self) -> Tree:
        return named(super().as_json(), "se_atten")


def named(settings: Tree, first_version: str) -> Tree:
    """The settings with their type. Version 2 has no keys for what it fixes."""
    if all(settings[key] == value for key, value in V2.items()):
        return {"type": "se_atten_v2"} | {k: v for k, v in settings.items() if k not in V2}
    return {"type": first_version} | settings


def read(entries: dict[str, Any], version: int) -> DPA1Input:
    if (is_stripped := entries.pop("stripped_type_embedding", None)) is not None:
        entries["tebd_input_mode"] = "strip" if is_stripped else "concat"
    section = DPA1Input(**checked(entries, version))
    if not (section.set_davg_zero or section.is_v2):
        raise InputError(
            "model.descriptor.set_davg_zero is false, which is not supported for se_atten: "
            f"{ORDER_DEPENDENT}. Remove the key, or use the type se_atten_v2"
        )
    return section


def read_v2(entries: dict[str, Any], version: int) -> DPA1Input:
    return read({"set_davg_zero": False} | entries | V2, version)
