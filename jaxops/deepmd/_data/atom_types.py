"""A system's atom types, and their translation into the model's numbering."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxops.deepmd._config import MAX_TYPES
from jaxops.deepmd._data.folders import Folder, holds
from jaxops.deepmd._data.raw_text import numbers
from jaxops.deepmd._errors import InputError

PADDING = -1
_NOT_IN_MODEL = -2


@dataclass(frozen=True, eq=False)
class StoredTypes:
    """The contents of ``type.raw`` and ``type_map.raw``."""

    system: str
    indices: np.ndarray
    names: tuple[str, ...] | None

    @classmethod
    def read(cls, folder: Folder) -> "StoredTypes":
        """Read the two files of a system."""
        where = f"{folder.name}/type.raw"
        indices = np.array(numbers(folder.words("type.raw"), where))
        if not len(indices):
            raise InputError(f"{where}: the file is empty, but it needs the type of each atom")
        wrong = ~((indices >= 0) & (indices < 2**31) & (indices == np.round(indices)))
        if wrong.any():
            atom = wrong.argmax()
            raise InputError(
                f"{where}: atom {atom} has type {indices[atom]:g}, "
                "but a type is a whole number from 0"
            )
        names = folder.words("type_map.raw") if holds(folder, "type_map.raw") else None
        if names == []:
            raise InputError(f"{folder.name}/type_map.raw: the file is empty; fill it or remove it")
        if names and names[0] == "0" and not names[-1].isdecimal():
            raise InputError(
                f"{folder.name}/type_map.raw: it starts with 0, as pandas' header or index does, "
                "but it must hold only the names"
            )
        if names and names[0].startswith("{"):
            raise InputError(
                f"{folder.name}/type_map.raw: it starts with {{, as a Python dict or set does, "
                "but it must hold only the names, in the order of their indices"
            )
        if names and max(len(set(names)), len(set(indices))) < len(names) == len(indices):
            raise InputError(
                f"{folder.name}/type_map.raw: it has a name for each of the {len(names)} atoms, "
                "but it must name each index of type.raw, once"
            )
        return cls(folder.name, indices.astype(np.int32), None if names is None else tuple(names))


class TypeTranslation:
    """Renumbers a system's types: by name if it has names, and otherwise not at all."""

    def __init__(self, stored: StoredTypes, type_map: tuple[str, ...]) -> None:
        self._stored, self._type_map = stored, type_map
        own = type_map if stored.names is None else stored.names
        # The last entry is the one that an index of -1 picks.
        self._model_types = np.array(
            [*(type_by_name(name, own, type_map) for name in own), PADDING]
        )

    def __call__(self, indices: np.ndarray, where: str) -> np.ndarray:
        """The model's types for one frame's stored ones. ``where`` names them in an error."""
        known = (indices >= PADDING) & (indices < len(self._model_types) - 1)
        known &= indices == np.round(indices)
        if not known.all():
            atom = known.argmin()
            listing = (
                f"the model's types are {list(self._type_map)}"
                if self._stored.names is None
                else f"type_map.raw names {list(self._stored.names)}"
            )
            raise InputError(
                f"{where}: atom {atom} has type {indices[atom]:g}, but {listing}, numbered from 0"
            )
        types = self._model_types[indices.astype(int)].astype(np.int32)
        if self._stored.names and (types == _NOT_IN_MODEL).any():
            atom = types.argmin()
            raise InputError(
                f"{where}: atom {atom} is {self._stored.names[int(indices[atom])]} by "
                f"type_map.raw, which is not in the model's type_map {list(self._type_map)}"
            )
        return types


def common_type_map(systems: Sequence[StoredTypes], ntypes: int | None) -> tuple[str, ...]:
    """The type map of a model that gives none: the data's own, if its systems agree on one."""
    named = [system for system in systems if system.names]
    longest = max(named, key=lambda system: len(system.names or ()), default=None)
    if longest is None or longest.names is None:
        count = ntypes or 1 + max(int(system.indices.max()) for system in systems)
        return tuple(f"Type_{index}" for index in range(min(count, MAX_TYPES)))
    names = longest.names
    for system in named:
        if system.names and system.names != names[: len(system.names)]:
            raise InputError(
                f"{system.system} numbers its types {list(system.names)}, but {longest.system} "
                f"has {list(names)}; give a type_map to choose the order"
            )
    if len(names) > MAX_TYPES or len(set(names)) < len(names):
        raise InputError(
            f"{longest.system}/type_map.raw: without a type_map of the model, "
            f"it must hold at most {MAX_TYPES} names, all different"
        )
    return names


def type_by_name(name: str, own: tuple[str, ...], type_map: tuple[str, ...]) -> int:
    """The model's number for one of the data's ``own`` names. It is negative if there is none."""
    if name in type_map:
        return type_map.index(name)
    # FE is Fe, unless the data tells the two apart.
    alike = [other for other in type_map if other.lower() == name.lower()]
    return type_map.index(alike[0]) if len(alike) == 1 and alike[0] not in own else _NOT_IN_MODEL
