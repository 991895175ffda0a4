"""The coordinates, cells and types that a user passes, as a batch of frames or as pairs."""

import math
from typing import Any

import numpy as np

from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.given_pairs import PairList
from jaxops.deepmd._models.model import Architecture


def as_frames(
    architecture: Architecture,
    coords: Any,
    cells: Any,
    atom_types: Any,
    mixed_type: bool = False,
    fparam: Any = None,
    aparam: Any = None,
) -> Frames:
    """Check the shapes and the types. The geometry is left to the neighbour search."""
    atype = _type_indices(architecture, atom_types, mixed_type)
    natoms = atype.shape[-1]
    coord = _per_frame("coords", coords, natoms, f" for the {natoms} atoms of atom_types")
    box = None if cells is None else _per_frame("cells", cells, 3, ", or None for no periodicity")
    for name, array in [("cells", box), ("atom_types", atype)]:
        if array is not None and len(array) not in (1, len(coord)):
            raise InputError(f"coords has {len(coord)} frames, but {name} has {len(array)}")
    atype = np.broadcast_to(atype, coord.shape[:2])
    box = None if box is None else np.broadcast_to(box, (len(coord), 3, 3))
    frame, atomic = as_parameters(architecture, fparam, aparam, *atype.shape)
    return Frames(coord, atype, box, fparam=frame, aparam=atomic)


def as_parameters(
    architecture: Architecture, fparam: Any, aparam: Any, frames: int, atoms: int
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """As (F, P) and (F, N, Q), from values for each frame and atom, or from one set for all."""
    fitting = architecture.fitting
    return (
        _parameter("fparam", fparam, (frames, fitting.numb_fparam), fitting.default_fparam is None),
        _parameter("aparam", aparam, (frames, atoms, fitting.numb_aparam), True),
    )


def _parameter(name: str, value: Any, shape: tuple[int, ...], is_needed: bool) -> np.ndarray | None:
    if value is None:
        if shape[-1] and is_needed:
            raise InputError(f"{name} is missing, but the model's numb_{name} is {shape[-1]}")
        return None
    if not shape[-1]:
        raise InputError(f"{name} was given, but this model takes none")
    array, layouts = _real_array(name, value), [shape[start:] for start in range(len(shape))]
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds {array[~np.isfinite(array)][0]}, which is not finite")
    for layout in layouts:
        # With more than one axis, the last must hold whole entries, or the array may be transposed.
        if array.size == math.prod(layout) and (array.ndim < 2 or not array.shape[-1] % shape[-1]):
            return np.broadcast_to(array.reshape(layout), shape)
    raise InputError(
        f"{name} has shape {array.shape}; it must be {' or '.join(map(str, layouts))}, or flat"
    )


def as_pair_list(
    architecture: Architecture,
    rij: Any,
    centre: Any,
    atom_types: Any,
    neighbor_types: Any,
    fparam: Any,
    aparam: Any,
) -> PairList:
    """Check the shapes, the centres and the types. The geometry is left to the evaluator."""
    rij, centre = _real_array("rij", rij), _as_array("centre", centre)
    atoms = _as_array("atom_types", atom_types)
    neighbors = _as_array("neighbor_types", neighbor_types)
    if rij.shape != (0,) and rij.shape[1:] != (3,):
        raise InputError(f"rij has shape {rij.shape}; it must be (pairs, 3)")
    if atoms.ndim != 1:
        raise InputError(f"atom_types has shape {atoms.shape}; it must be (atoms,)")
    for name, array in [("centre", centre), ("neighbor_types", neighbors)]:
        if array.shape != (len(rij),):
            raise InputError(
                f"{name} has shape {array.shape}; it must be ({len(rij)},), for the pairs of rij"
            )
    if centre.size and centre.dtype.kind not in "iu":
        raise InputError(f"centre must hold integers, but has dtype {centre.dtype}")
    if centre.size and (centre.min() < 0 or centre.max() >= len(atoms)):
        pair = ((centre < 0) | (centre >= len(atoms))).argmax()
        raise InputError(
            f"centre: pair {pair} has centre {centre[pair]}, but atom_types has {len(atoms)} atoms"
        )
    return PairList(
        rij.reshape(-1, 3),
        centre.astype(np.int32, copy=False),
        _known_types(architecture, atoms, "atom_types: atom"),
        _known_types(architecture, neighbors, "neighbor_types: pair"),
        *as_parameters(architecture, fparam, aparam, 1, len(atoms)),
    )


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error


def _real_array(name: str, value: Any) -> np.ndarray:
    array = _as_array(name, value)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold real numbers, but has dtype {array.dtype}")
    return array.astype(np.float64, copy=False)


def _per_frame(name: str, value: Any, rows: int, hint: str) -> np.ndarray:
    """An array (F, rows, 3), given flat or not and with or without the axis of frames."""
    array = _real_array(name, value)
    one_frame = [(rows, 3), (3 * rows,)]
    if array.shape not in one_frame and array.shape[1:] not in one_frame:
        raise InputError(
            f"{name} has shape {array.shape}; it must be (frames, {rows}, 3) or "
            f"(frames, {3 * rows}){hint}"
        )
    return array.reshape(-1, rows, 3)


def _type_indices(architecture: Architecture, atom_types: Any, mixed_type: bool) -> np.ndarray:
    """The model's index of each atom's type, (F, N) if `mixed_type` and (1, N) otherwise."""
    given = np.atleast_2d(_as_array("atom_types", atom_types))
    if given.ndim > 2 or given.shape[1] == 0 or (len(given) != 1 and not mixed_type):
        raise InputError(
            f"atom_types has shape {np.shape(atom_types)}; it must be (atoms,), or (frames, atoms) "
            "with mixed_type=True, for at least one atom"
        )
    rows = given if mixed_type else given[0]
    return _known_types(architecture, rows, "atom_types: atom", mixed_type).reshape(given.shape)


def _known_types(
    architecture: Architecture, given: np.ndarray, entry: str, may_pad: bool = False
) -> np.ndarray:
    """Indices or names, for one frame or for several, as indices. `entry` begins an error."""
    names, ntypes, least = architecture.type_map, architecture.ntypes, -int(may_pad)
    if given.dtype.kind in "iu":
        indices, known = given, (given >= least) & (given < ntypes)
    elif given.dtype.kind == "f":
        indices, known = given, np.isin(given, np.arange(least, ntypes))
    else:
        indices = np.full(given.shape, -1)
        for index, name in enumerate(names):
            indices[given.astype(str) == name] = index
        known = indices >= 0
    if not known.all():
        *frame, place = np.argwhere(~known)[0]
        raise InputError(
            f"{entry} {place}{f' of frame {frame[0]}' if frame else ''} has type "
            f"{given.item(*frame, place)!r}, but the model's types are 0 to {ntypes - 1}"
            + (f", named {list(names)}" if names else "")
        )
    return indices.astype(np.int32)
