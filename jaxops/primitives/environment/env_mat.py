"""The normalised environment matrix of every atom, with its neighbour list."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jaxops import define
from jaxops._neighbors.atoms import box_shift, separation, wrap
from jaxops._neighbors.search import coincident, nearest_by_type
from jaxops._operands import ArrayOperand, as_int32, unboxed
from jaxops._static import concrete
from jaxops._sums import broadcast_like
from jaxops.primitives.environment import checks, pairs
from jaxops.primitives.environment.lookup import look_up
from jaxops.primitives.environment.matrix import environment_gradient, environment_matrix
from jaxops.primitives.environment.over_frames import float_dtypes, over_frames
from jaxops.primitives.environment.short_axes import matvec, scale_rows, vecmat

_NAME = "prod_env_mat_a"


def prod_env_mat_a(
    coord: ArrayOperand,
    atype: ArrayOperand,
    box: ArrayOperand | None,
    davg: ArrayOperand,
    dstd: ArrayOperand,
    *,
    rcut: float,
    rcut_smth: float,
    sel: Sequence[int],
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Each atom's neighbours and its se_a environment matrix, as deepmd-kit's ``prod_env_mat_a``.

        R = w(r)·(1/r, x/r², y/r², z/r²),  descrpt = (R - davg) / dstd

    Here (x, y, z) leads from an atom to a neighbour: any other atom or periodic image nearer than
    ``rcut``. w is 1 up to ``rcut_smth``, then 1 - 10u³ + 15u⁴ - 6u⁵ as u goes from 0 there to 1 at
    ``rcut``. Type t has ``sel[t]`` of the K = sum(sel) slots, nearest first; further neighbours are
    dropped, and ties come in a fixed order. R is zero in an empty slot. The results are
    differentiable to any order in ``coord``, ``box``, ``davg`` and ``dstd``.

    Args:
        coord: (F, N, 3) for F frames of N atoms, which may lie outside the cell.
        atype: (F, N), types from 0 to T - 1 in any order. An atom of type -1 is nobody's neighbour
            and its rows are zero.
        box: (F, 3, 3) with the lattice vectors as rows, of any shape, size or handedness; or None
            for open boundaries.
        davg: (T, K, 4), by the type of the centre atom.
        dstd: (T, K, 4), likewise.

    Returns:
        ``descrpt`` (F, N, K, 4); ``descrpt_deriv`` (F, N, K, 4, 3), its derivative in the centre
        atom's position; ``rij`` (F, N, K, 3), zero in empty slots; and ``nlist`` (F, N, K), the
        atom in each slot or -1.

    Raises:
        ValueError: For a non-finite value, an unknown type, a zero in ``dstd``, a singular box,
            atoms that coincide (within 1e-6, or rounding), or input past a limit. Where that input
            is traced, its frame gets NaN and an ``nlist`` of -1 instead. The limits are 32,768
            periodic images (a cube of side ``rcut`` / 16; shear costs none), 100,000 slots, and
            atoms 524,288 cells from the origin in float32 or 2.8e14 in float64.

    >>> coord, atype = jnp.array([[[0.0, 0, 0], [8, 0, 0]]]), jnp.zeros((1, 2), int)
    >>> davg, dstd = jnp.zeros((1, 2, 4)), jnp.ones((1, 2, 4))
    >>> descrpt, _, rij, nlist = prod_env_mat_a(
    ...     coord, atype, 10 * jnp.eye(3)[None], davg, dstd, rcut=4.0, rcut_smth=3.0, sel=[2]
    ... )
    >>> nlist.tolist(), rij[0, 0, 0].tolist(), descrpt[0, 0, 0].tolist()
    ([[[1, -1], [0, -1]]], [-2.0, 0.0, 0.0], [0.5, -0.5, 0.0, 0.0])
    """
    rcut, rcut_smth = checks.cutoffs(_NAME, rcut, rcut_smth)
    sel = checks.selection(_NAME, sel)
    coord, atype, box, davg, dstd = map(unboxed, (coord, atype, box, davg, dstd))
    _check_operands(coord, atype, box, davg, dstd, rcut, sel)
    descrpt, deriv, rij, nlist, twin = _env_mat_of_frames(
        coord, atype, box, davg, dstd, rcut=rcut, rcut_smth=rcut_smth, sel=sel
    )
    if (twins := concrete(twin)) is not None:
        for frame, atom in np.argwhere(twins >= 0)[:1]:
            raise ValueError(
                f"{_NAME}: in coord, atoms {atom} and {twins[frame, atom]} of frame {frame} "
                f"coincide{'' if box is None else ', or their periodic images do'}"
            )
    return descrpt, deriv, rij, nlist


def _check_operands(
    coord: Any, atype: Any, box: Any, davg: Any, dstd: Any, rcut: float, sel: tuple[int, ...]
) -> None:
    sizes: dict[str, Any] = {"T": len(sel), "K": sum(sel)}
    checks.array(_NAME, "coord", coord, "F N 3", sizes)
    checks.array(_NAME, "atype", atype, "F N", sizes, integer=True)
    if box is not None:
        checks.array(_NAME, "box", box, "F 3 3", sizes)
    checks.array(_NAME, "davg", davg, "T K 4", sizes)
    checks.array(_NAME, "dstd", dstd, "T K 4", sizes)
    checks.indexable(_NAME, sizes["N"], sel)
    checks.index_range(_NAME, "atype", atype, len(sel))
    checks.entries(_NAME, "davg", davg, lambda x: ~np.isfinite(x), "finite")
    checks.entries(_NAME, "dstd", dstd, lambda x: ~np.isfinite(x) | (x == 0), "finite and not 0")
    checks.geometry(_NAME, coord, atype, box, rcut, float_dtypes(coord, box, davg, dstd)[1])


@define.composite
def _env_mat_of_frames(
    coord: Any,
    atype: Any,
    box: Any,
    davg: Any,
    dstd: Any,
    *,
    rcut: float,
    rcut_smth: float,
    sel: tuple[int, ...],
) -> tuple[jax.Array, ...]:
    result, working = float_dtypes(coord, box, davg, dstd)
    static = {"rcut": rcut, "rcut_smth": rcut_smth, "sel": sel, "periodic": box is not None}
    statistics = jnp.asarray(davg, working), jnp.asarray(dstd, working)
    if box is None:
        box = jnp.zeros((coord.shape[0], 3, 3), working)
    found = _Results(
        *over_frames(
            lambda *frame: _env_mat(*frame, *statistics, **static),
            [jnp.asarray(coord, working), as_int32(atype), jnp.asarray(box, working)],
        )
    )
    return *(x.astype(result) for x in found[:3]), found.nlist, found.twin


class _Results(NamedTuple):
    """What the primitive gives for one frame."""

    descrpt: Any
    deriv: Any
    rij: Any
    nlist: Any = None
    shift: Any = None  # Each slot's periodic image, for the derivative in the box.
    twin: Any = None  # For each atom, one that coincides with it or -1, for the error message.


def _infer(coord: Any, *_: Any, sel: tuple[int, ...], **static: Any) -> _Results:
    slots = (coord.shape[0], sum(sel))
    return _Results(
        descrpt=ShapeDtypeStruct((*slots, 4), coord.dtype),
        deriv=ShapeDtypeStruct((*slots, 4, 3), coord.dtype),
        rij=ShapeDtypeStruct((*slots, 3), coord.dtype),
        nlist=ShapeDtypeStruct(slots, np.int32),
        shift=ShapeDtypeStruct((*slots, 3), coord.dtype),
        twin=ShapeDtypeStruct(slots[:1], np.int32),
    )


def _formula(
    coord: jax.Array,
    atype: jax.Array,
    box: jax.Array,
    davg: jax.Array,
    dstd: jax.Array,
    *,
    rcut: float,
    rcut_smth: float,
    sel: tuple[int, ...],
    periodic: bool,
) -> _Results:
    if coord.shape[0] == 0:
        return _Results(*(jnp.zeros(x.shape, x.dtype) for x in _infer(coord, sel=sel)))
    frame = wrap(coord, atype, box if periodic else None, cutoff=rcut, ntypes=len(sel))
    slots = nearest_by_type(frame, atype, rcut, sel)
    centres = jnp.arange(coord.shape[0], dtype=np.int32)
    rij = jnp.stack(separation(frame.atoms, centres, slots), axis=-1)
    rij = jnp.where(slots.index[..., None] >= 0, rij, 0)
    twin = jnp.where(coincident(frame, centres, slots), slots.index, -1).max(axis=1)
    usable = jnp.isfinite(davg) & jnp.isfinite(dstd) & (dstd != 0)
    valid = frame.valid & (twin < 0).all() & usable.all()

    rij, nlist = jnp.where(valid, rij, np.nan), jnp.where(valid, slots.index, -1)
    scale = _scale(rij, atype, dstd)
    cutoffs = {"rcut": rcut, "rcut_smth": rcut_smth}
    descrpt = (environment_matrix(rij, nlist >= 0, **cutoffs) - look_up(davg, atype)) * scale
    deriv = scale_rows(environment_gradient(rij, nlist >= 0, **cutoffs), -scale)
    return _Results(descrpt, deriv, rij, nlist, box_shift(frame, centres, slots), twin)


def _scale(rij: jax.Array, atype: jax.Array, dstd: jax.Array) -> jax.Array:
    """1 / dstd for each slot, but 0 for a virtual atom and NaN in an invalid frame."""
    return _nan_if_invalid(rij, jnp.where(atype[:, None, None] >= 0, 1 / look_up(dstd, atype), 0))


def _nan_if_invalid(rij: jax.Array, factor: jax.Array) -> jax.Array:
    """Every tangent has such a factor, so that an invalid frame's gradient is NaN and not zero."""
    return jnp.where(jnp.isnan(rij[..., :1]), np.nan, factor)


def _by_rij(
    drij: jax.Array, found: _Results, atype: jax.Array, dstd: jax.Array, static: dict[str, Any]
) -> _Results:
    """The tangents that follow from one of the displacements."""
    filled = found.nlist >= 0
    drij *= _nan_if_invalid(found.rij, filled[..., None].astype(drij.dtype))
    gradient = functools.partial(
        environment_gradient, filled=filled, rcut=static["rcut"], rcut_smth=static["rcut_smth"]
    )
    _, dgradient = jax.jvp(gradient, (found.rij,), (drij,))
    scale = _scale(found.rij, atype, dstd)
    return _Results(matvec(-found.deriv, drij), scale_rows(dgradient, -scale), drij)


def _by_coord(dcoord: jax.Array, results: Any, *operands: jax.Array, **static: Any) -> _Results:
    found, (_, atype, _, _, dstd) = _Results(*results), operands
    atom, _ = pairs.partners(found.nlist, dcoord.dtype)
    drij = look_up(dcoord, atom) - broadcast_like(dcoord[:, None], found.rij)
    return _by_rij(drij, found, atype, dstd, static)


def _by_box(dbox: jax.Array, results: Any, *operands: jax.Array, **static: Any) -> _Results:
    found, (_, atype, _, _, dstd) = _Results(*results), operands
    drij = vecmat(found.shift, broadcast_like(dbox[None, None], found.deriv[:, :, 1:]))
    return _by_rij(drij, found, atype, dstd, static)


def _by_davg(ddavg: jax.Array, results: Any, *operands: jax.Array, **static: Any) -> _Results:
    found, (_, atype, _, _, dstd) = _Results(*results), operands
    return _Results(look_up(ddavg, atype) * -_scale(found.rij, atype, dstd), None, None)


def _by_dstd(ddstd: jax.Array, results: Any, *operands: jax.Array, **static: Any) -> _Results:
    found, (_, atype, _, _, dstd) = _Results(*results), operands
    relative = look_up(ddstd, atype) * -_scale(found.rij, atype, dstd)
    return _Results(found.descrpt * relative, scale_rows(found.deriv, relative), None)


_env_mat = define.structured(
    _NAME,
    _formula,
    infer=_infer,
    jvp=(_by_coord, None, _by_box, _by_davg, _by_dstd),
    outputs=len(_Results._fields),
)
