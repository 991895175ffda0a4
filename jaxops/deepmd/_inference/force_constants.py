"""The energy's second and third derivatives in the atoms' positions.

They are a sum over centre atoms, each of which involves only its neighbours. Centres that a
symmetry of the crystal maps onto each other share one calculation. A centre's energy is taken
as F(A), where A is a sum over its pairs. A pair moves with one atom, so A has no mixed derivatives.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import spglib
from scipy.spatial import KDTree
from tqdm import tqdm

from jaxops._differential.third_order import expand, expand_nested
from jaxops._neighbors.checks import checked_lattice
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.graph import COINCIDENT, pad
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.survey import check_frames, survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import model as models
from jaxops.deepmd._models.model import Architecture, Model, Operands
from jaxops.deepmd._models.pairs import NeighborCounts, Pairs

MAX_BYTES = 2**33
_SAME_PLACE = 1e-10  # In Å. Atoms that are further from an image break that symmetry.
_VALUES_AT_ONCE = 2**22  # Of a descriptor's, over the directions that go through it together.
_TRIPLES_AT_ONCE = 2**19  # Of atoms, in rows of the third order that share the work of the second.
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Centre(NamedTuple):
    """One atom's K pairs, with the M other atoms that they lead to."""

    xyz: Any  # (3, K)
    types: Any  # (K,)
    kind: Any  # (1,)
    parameters: Any
    owners: Any  # (M, K), 1 where a pair moves with an atom. One with the centre's image has none.


def force_constants(model: Model, frame: Frames, order: int, wanted: np.ndarray) -> np.ndarray:
    """The rows of the `wanted` atoms, which are all different."""
    a, count, atype = model.architecture, frame.natoms, np.array(frame.atype[0], np.int32)
    shape = (len(wanted), *[count] * (order - 1), *[3] * order)
    if (size := 8 * np.prod(shape, dtype=float)) > MAX_BYTES:
        fault = f"force constants of shape {shape} would take {size / 2**30:,.0f} GiB"
        raise InputError(f"{fault}, past the limit of 8; pass atoms=, such as a primitive cell's")
    check_frames(frame, a.rcut)
    parameters, row_of = atom_parameters(model, frame), np.full(count, -1)
    row_of[wanted] = range(len(wanted))
    davg, dstd = (model.statistics[name][..., 1:] for name in ("davg", "dstd"))
    labels = atype if parameters is None else np.c_[atype, parameters]
    is_isotropic = not (davg.any() or np.diff(dstd).any())
    shifted, turned, rotations = _symmetries(frame, labels, may_rotate=is_isotropic)
    pairs = dict(_neighbors(frame, np.unique(shifted.min(axis=0)[turned].min(axis=0)), a))
    by_type = np.array([np.bincount(atype[x], minlength=a.ntypes) for x, _ in pairs.values()])
    counts = NeighborCounts.of(np.append(by_type.max(axis=0), by_type.sum(axis=1).max()))
    a.warn_if_truncated(counts, stacklevel=3)
    around = {i: np.append(i, np.setdiff1d(other, i)) for i, (other, _) in pairs.items()}
    images = {i: shifted[:, turned[:, x]].reshape(-1, len(x)) for i, x in around.items()}
    # A row is computed if it has a wanted image, and no earlier one around the same centre.
    is_first = {i: x[x[:, 0] == i].min(axis=0) == around[i] for i, x in images.items()}
    needed = {i: np.flatnonzero(is_first[i] & (row_of[x] >= 0).any(0)) for i, x in images.items()}
    slots, width = max(1, counts.total), max(2, *map(len, around.values())) - 1
    static = {"order": order, "overflows": a.descriptor.needed_sel(counts) != a.descriptor.sel}
    derive = functools.partial(programs_for(a).jit(_rows, *static), **static)
    together = min(max(map(len, needed.values())), 1 + _TRIPLES_AT_ONCE // width ** (order - 1))
    turns = [functools.reduce(np.kron, [rotation] * order) for rotation in rotations]
    operands, result = jax.device_put(model.operands()), np.zeros(shape)
    style: Any = {"desc": "force constants", "delay": 2, "leave": False, "disable": None}
    with tqdm(total=sum(map(len, needed.values())), **style) as bar:
        for i, atoms in ((i, atoms) for i, atoms in around.items() if len(needed[i])):
            ends = pad(pairs[i][0], slots, -1)
            owners = np.equal.outer(pad(atoms[1:], width, -2), ends).astype(a.dtype)
            own = pad(pairs[i][1], slots).T.astype(a.dtype), np.where(ends < 0, -1, atype[ends])
            given = None if parameters is None else parameters[i][None, None]
            centre = _Centre(*own, atype[i : i + 1], given, owners)
            parts = (needed[i][n : n + together] for n in range(0, len(needed[i]), together))
            blocks = (np.asarray(derive(operands, centre, pad(x, together))) for x in parts)
            for local, block in zip(needed[i], itertools.chain.from_iterable(blocks), strict=False):
                block = block[(slice(len(atoms)),) * (order - 1)]
                (useful,) = np.nonzero(row_of[images[i][:, local]] >= 0)
                for n in useful[np.unique(images[i][useful][:, [0, local]], True, axis=0)[1]]:
                    image, turn = images[i][n], turns[n % len(turns)]
                    share = (block.reshape(-1, len(turn)) @ turn.T).reshape(block.shape)
                    result[row_of[image[local]]][np.ix_(*[image] * (order - 1))] += share
                bar.update()
    if not np.isfinite(result.sum()):
        raise InputError(model.overflow_cause)
    return result


def _neighbors(frame: Frames, centres: np.ndarray, a: Architecture) -> Iterator[tuple[int, Any]]:
    """Each centre with its pairs' atoms and vectors. So few need no compiled search."""
    coord, shifts = frame.coord[0], np.zeros((1, 3))
    if frame.box is not None:
        [basis], _, [inverse], [spacing], _ = checked_lattice(frame.box, a.rcut)
        steps = (range(-n, n + 1) for n in np.ceil(a.rcut / spacing).astype(int))
        coord, shifts = coord @ inverse % 1 @ basis, [*itertools.product(*steps)] @ basis
    tree = KDTree((coord + shifts[:, None]).reshape(-1, 3))
    for i, near in zip(centres, tree.query_ball_point(coord[centres], a.rcut - 1e-12), strict=True):
        near = np.setdiff1d(near, len(shifts) // 2 * len(coord) + i)
        if (np.linalg.norm(xyz := tree.data[near] - coord[i], axis=1) < COINCIDENT).any():
            survey(frame, a.rcut, a.ntypes)  # It names them.
        yield i, (near % len(coord), xyz)


def _symmetries(frame: Frames, labels: np.ndarray, may_rotate: bool) -> tuple[np.ndarray, ...]:
    """Each atom's images under the translations and under one operation for each rotation."""
    box, found = np.eye(3) if frame.box is None else frame.box[0], None
    fraction = frame.coord[0] @ np.linalg.inv(box) % 1 % 1  # The first can round up to 1.
    crystal: Any = box, fraction, np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    with contextlib.suppress(spglib.SpglibError):  # Coincident atoms are named later.
        found = None if frame.box is None else spglib.get_symmetry(crystal, _SAME_PLACE)
    if not found:
        return np.arange(frame.natoms)[None], np.arange(frame.natoms)[None], np.eye(3)[None]
    turns, shifts, tree = found["rotations"], found["translations"], KDTree(fraction, boxsize=1)
    pure = np.flatnonzero((turns == np.eye(3)).all(axis=(1, 2)))
    distinct = np.unique(turns, axis=0, return_index=True)[1] if may_rotate else pure[:1]
    images = (tree.query(fraction @ turns[x].mT + shifts[x, None])[1] for x in (pure, distinct))
    return *images, box.T @ turns[distinct] @ np.linalg.inv(box.T)


def _split(a: Architecture, model: Operands, centre: _Centre, overflows: bool) -> tuple[Any, ...]:
    """A; each pair's term of it, up to a constant, as a function of the vectors; and F."""

    def pairs(xyz: jax.Array, shape: tuple[int, ...] = (1, 1, -1)) -> Pairs:
        own = xyz.reshape(3, *shape), centre.types.reshape(shape), centre.kind, centre.parameters
        return models.listed_pairs(a, Pairs(*own, may_overflow=overflows))

    def energy(total: jax.Array) -> jax.Array:
        if is_plain:
            return models.atom_energies(a, model, pairs(total), jnp.zeros(a.ntypes)).sum()
        features = a.descriptor.features(total[None, None])  # type: ignore[attr-defined]
        return models.from_features(a, model, whole, jnp.zeros(a.ntypes), features).sum()

    sums: Any = functools.partial(a.descriptor.pair_sums, model.params, model.statistics)
    total = sums(whole := pairs(centre.xyz))
    # Where the model has no such sum, A is simply all the vectors.
    if is_plain := overflows or a.short_range or total is None:
        return centre.xyz, lambda xyz: xyz * np.eye(xyz.shape[1])[:, None], energy
    return total[0, 0], lambda xyz: sums(pairs(xyz, (1, -1, 1)))[0], energy


def _rows(
    a: Architecture, model: Operands, centre: _Centre, rows: jax.Array, order: int, overflows: bool
) -> jax.Array:
    """Those of the constants among the centre, which is atom 0, and its M atoms."""
    (total, terms, energy), count = _split(a, model, centre, overflows), len(centre.owners)

    def tower(shift: jax.Array, order: int) -> tuple[jax.Array, list[jax.Array]]:
        """The terms' derivatives of one order, and A's (M, ..., 3, 3) of each up to that."""
        if not order:
            return terms(centre.xyz + shift[:, None]), []
        top, lower = jax.jacfwd(tower, has_aux=True)(shift, order - 1)
        return top, [*lower, _einsum("mk,k...->m...", centre.owners, top)]

    def completed(mixed: jax.Array, own: jax.Array) -> jax.Array:
        blocks = mixed.reshape(count, 3, count, 3).swapaxes(1, 2)
        blocks += jnp.eye(count)[..., None, None] * own[:, None]
        # Moving the centre is moving all the others back.
        blocks = jnp.concatenate([-blocks.sum(axis=0, keepdims=True), blocks])
        return jnp.concatenate([-blocks.sum(axis=1, keepdims=True), blocks], axis=1)

    slopes, *higher = tower(jnp.zeros(3, a.dtype), order)[1]
    directions = jnp.moveaxis(slopes, -1, 1).reshape(-1, *total.shape)
    together = max(1, _VALUES_AT_ONCE // a.descriptor.values_per_atom(len(centre.types)))
    way: Any = functools.partial(expand_nested, together=together)
    f = (way if total is centre.xyz else expand)(energy, total, directions)
    own = _einsum("cw,mcw...->m...", f.gradient, higher[-1])
    if order == 2:
        return completed(_einsum("icw,jcw->ij", f.changes, directions), own)[rows]
    bent = _einsum("icw,mcwab->imab", f.changes, higher[0])

    def along(speeds: jax.Array) -> jax.Array:
        half = (bent * speeds[:, None]).sum(axis=-1).reshape(3 * count, -1)
        alone = _einsum("i,imab->mab", speeds.ravel(), bent) + _einsum("mabc,mc->mab", own, speeds)
        return completed(f.third(speeds.ravel()) + half + half.T, alone)

    moved = jnp.where(rows[:, None] == 0, -1, jnp.arange(count) == rows[:, None] - 1)
    blocks = jax.lax.map(along, jnp.kron(moved, jnp.eye(3, dtype=a.dtype)).reshape(-1, count, 3))
    return jnp.moveaxis(blocks.reshape(len(rows), 3, *blocks.shape[1:]), 1, 3)
