"""Refusing, on the host, the coordinates and cells that the neighbour search cannot take."""

import numpy as np

from jaxops._neighbors import lattice


class BadGeometry(ValueError):
    """A fault in one frame. The message goes after the caller's name for that frame."""

    def __init__(self, frame: int | np.integer, fault: str) -> None:
        super().__init__(fault)
        self.frame = int(frame)


def check_coordinates(coord: np.ndarray, real: np.ndarray, limit: float = np.inf) -> None:
    """`coord` (F, N, 3) must be finite and within the limit, where `real` (F, N) holds."""
    wrong = real & ~(np.abs(coord) < limit).all(axis=-1)
    for frame, atom in np.argwhere(wrong)[:1]:
        raise BadGeometry(
            frame,
            f", {name_atoms(np.flatnonzero(wrong[frame]))}: the coordinates "
            f"{coord[frame, atom].tolist()} must be finite{_within(limit)}",
        )


def checked_lattice(box: np.ndarray, cutoff: float, limit: float = np.inf) -> lattice.Lattice:
    """The cells (F, 3, 3) in their most compact bases, in float64."""

    def require(fine: np.ndarray, fault: str) -> None:
        for frame in np.flatnonzero(~fine)[:1]:
            raise BadGeometry(frame, f": the cell {box[frame].tolist()} {fault}")

    require((np.abs(box) < limit).all(axis=(1, 2)), f"must be finite{_within(limit)}")
    with np.errstate(all="ignore"):
        require(
            lattice.is_regular(np, box),
            "is singular: it has no volume. For open boundaries give None for the cell, "
            "or in data an empty file named nopbc",
        )
        reduced = lattice.reduce_boxes_on_host(box.astype(np.float64), cutoff)
    require(
        reduced.valid,
        f"is too thin: the cutoff of {cutoff:g} would need more than the limit of "
        f"{lattice.MAX_IMAGES} periodic images",
    )
    return reduced


def name_atoms(atoms: np.ndarray) -> str:
    """Name the first few of these atoms.

    >>> name_atoms(np.array([4])), name_atoms(np.arange(8))
    ('atom 4', 'atoms 0, 1, 2, 3, 4 and 3 more')
    """
    more = f" and {len(atoms) - 5} more" if len(atoms) > 5 else ""
    return f"atom{'s' if len(atoms) > 1 else ''} {', '.join(map(str, atoms[:5]))}{more}"


def _within(limit: float) -> str:
    return f" and within {limit:g} Å" if np.isfinite(limit) else ""
