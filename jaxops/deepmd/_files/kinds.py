"""Finding the folder of a descriptor or a fitting, from its name in a file or from the part."""

from collections.abc import Sequence

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.protocols import Kind, Part, Stored


def kind_named(kinds: Sequence[Kind[Stored]], name: str, where: str) -> Kind[Stored]:
    for kind in kinds:
        if name in kind.names:
            return kind
    known = " or ".join(repr(kind.names[0]) for kind in kinds)
    raise InputError(f"the {where} type {name!r} is not supported, only {known}")


def kind_of(kinds: Sequence[Kind[Stored]], part: Part) -> Kind[Stored]:
    return next(kind for kind in kinds if type(part) is kind.part)
