"""Formulas that differ between platforms."""

import reprlib
from collections.abc import Mapping

from jaxops.define._primitive import Function
from jaxops.define._signature import Signature

Formulas = Function | Mapping[str, Function]
# What `by_platform` returns, and an operator is made from.
ByPlatform = dict[str, Function]

GPUS = ("gpu", "cuda", "rocm")
# From general to specific, so that a later formula overrides an earlier one.
_PLATFORMS = ("default", "cpu", *GPUS, "tpu")


def by_platform(
    name: str, role: str, formulas: Formulas, cpu_formula: Function | None = None
) -> ByPlatform:
    """The formula of each platform that has one, checked to take what the default takes."""
    given = dict(formulas) if isinstance(formulas, Mapping) else {"default": formulas}
    if "default" not in given or not given.keys() <= {*_PLATFORMS}:
        raise ValueError(
            f"{name}: {role} must have the key 'default', and may have any of {_PLATFORMS[1:]}, "
            f"got the keys {reprlib.repr(list(given))}"
        )
    signature = Signature(name, role, given["default"])
    for platform in given.keys() - {"default"}:
        signature.check(f"{role}[{platform!r}]", given[platform])
    if cpu_formula is not None:
        if "cpu" in given:
            raise TypeError(f"{name}: give {role}['cpu'] or cpu_formula, not both")
        signature.check("cpu_formula", cpu_formula)
        given["cpu"] = cpu_formula
    return {platform: given[platform] for platform in _PLATFORMS if platform in given}
