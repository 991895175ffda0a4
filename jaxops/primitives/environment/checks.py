"""Refusing bad arguments to the environment operators: shapes always, values when concrete."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.checks import BadGeometry, check_coordinates, checked_lattice
from jaxops._neighbors.lattice import max_wraps
from jaxops._neighbors.search import MAX_NEIGHBORS
from jaxops._static import concrete, static_number

_MAX_INDEX = 2**31 - 1


def array(
    op: str, name: str, value: Any, axes: str, sizes: dict[str, Any], *, integer: bool = False
) -> None:
    """Check a dtype, and a shape such as "F N 3". Letters not yet in ``sizes`` are added to it."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{op}: {name} must be a JAX or NumPy array, got {type(value).__name__}")
    kinds = (jnp.integer,) if integer else (jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in kinds):
        wanted = "integers" if integer else "real numbers"
        raise TypeError(f"{op}: {name} must hold {wanted}, got dtype {value.dtype}")

    labels = axes.split()
    known = {label: sizes[label] for label in labels if label in sizes}
    if value.ndim == len(labels) and all(
        size == (int(label) if label.isdigit() else sizes.setdefault(label, size))
        for label, size in zip(labels, value.shape, strict=True)
    ):
        return
    given = ", ".join(f"{label}={size}" for label, size in known.items())
    raise ValueError(
        f"{op}: {name} must have shape ({', '.join(labels)}){given and f' with {given}'}, "
        f"got {value.shape}"
    )


def cutoffs(op: str, rcut: Any, rcut_smth: Any) -> tuple[float, float]:
    """The two cutoffs as Python floats."""
    outer, inner = static_number(op, "rcut", rcut), static_number(op, "rcut_smth", rcut_smth)
    if outer <= 0:
        raise ValueError(f"{op}: rcut must be positive, got {outer}")
    if not 0 <= inner <= outer:
        raise ValueError(f"{op}: rcut_smth must be between 0 and rcut={outer}, got {inner}")
    return outer, inner


def selection(op: str, sel: Any) -> tuple[int, ...]:
    """``sel`` as a tuple of Python integers."""
    try:
        sizes = tuple(map(operator.index, sel))
    except TypeError:
        raise TypeError(
            f"{op}: sel must be a sequence of static integers, one for each type, got {sel!r}"
        ) from None
    if not 0 < sum(sizes) <= MAX_NEIGHBORS or min(sizes) < 0:
        raise ValueError(
            f"{op}: sel must have no negative entry and a sum from 1 to {MAX_NEIGHBORS}, "
            f"got {sizes}"
        )
    return sizes


def indexable(op: str, natoms: Any, sel: tuple[int, ...]) -> None:
    """Refuse a frame whose slots or candidates cannot be numbered in 32 bits."""
    most = _MAX_INDEX // max(sum(sel), 32 * len(sel))
    if isinstance(natoms, int) and natoms > most:
        raise ValueError(f"{op}: with sel={sel} a frame may have {most} atoms, got {natoms}")


def entries(
    op: str, name: str, value: Any, is_bad: Callable[[np.ndarray], np.ndarray], rule: str
) -> None:
    """Name the first entry of a concrete array that breaks a rule."""
    values = concrete(value)
    if values is not None and (bad := is_bad(values)).any():
        place = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(f"{op}: {name} must be {rule}, but {name}{list(place)} is {values[place]}")


def index_range(op: str, name: str, value: Any, count: Any) -> None:
    """Check concrete indices into ``count`` things, where -1 stands for none."""
    if isinstance(count, int):
        entries(op, name, value, lambda x: (x < -1) | (x >= count), f"from -1 to {count - 1}")


def geometry(op: str, coord: Any, atype: Any, box: Any, rcut: float, dtype: Any) -> None:
    """Check what is concrete of the boxes and coordinates, as they will be in ``dtype``."""
    positions, types, boxes = concrete(coord), concrete(atype), concrete(box)
    # With traced types any atom may be virtual, and its coordinates ignored.
    real = None if positions is None or types is None else types >= 0
    argument = "coord"
    try:
        with np.errstate(all="ignore"):
            if positions is not None and real is not None:
                check_coordinates(positions.astype(dtype), real)
            if boxes is None:
                return
            argument = "box"
            inverse = checked_lattice(boxes.astype(dtype), rcut).inverse
    except BadGeometry as fault:
        raise ValueError(f"{op}: in {argument}, frame {fault.frame}{fault}") from None
    if positions is not None and real is not None:
        cells = np.abs(np.where(real[..., None], positions, 0).astype(np.float64) @ inverse)
        for frame, atom, axis in np.argwhere(cells > max_wraps(dtype))[:1]:
            raise ValueError(
                f"{op}: coord[{frame}, {atom}] is {cells[frame, atom, axis]:.3g} cells from the "
                f"origin; the limit in {np.dtype(dtype)} is {max_wraps(dtype):.3g}"
            )
