"""The energy's second and third derivatives in the atoms' positions.

They are a sum over centre atoms, each of which involves only its neighbours. Centres that a
translation of the crystal maps onto each other share one calculation. A centre's energy is taken
as F(A), where A is a sum over its pairs. A pair moves with one atom, so A has no mixed derivatives.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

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
_SAME_PLACE = 1e-10  # In Å. Atoms that are further from a translation's image break the symmetry.
_VALUES_AT_ONCE = 2**22  # Of a descriptor's, over the directions that go through it together.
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
    from ase.neighborlist import primitive_neighbor_list  # ASE is slow to import.

    a, count, atype = model.architecture, frame.natoms, np.array(frame.atype[0], np.int32)
    shape = (len(wanted), *[count] * (order - 1), *[3] * order)
    if (size := 8 * np.prod(shape, dtype=float)) > MAX_BYTES:
        fault = f"force constants of shape {shape} would take {size / 2**30:,.0f} GiB"
        raise InputError(f"{fault}, past the limit of 8; pass atoms=, such as a primitive cell's")
    check_frames(frame, a.rcut)
    pbc, box = ([False] * 3, np.eye(3)) if frame.box is None else ([True] * 3, frame.box[0])
    first, other, xyz = primitive_neighbor_list("ijD", pbc, box, frame.coord[0], a.rcut)
    if (np.linalg.norm(xyz, axis=1) < COINCIDENT).any():
        survey(frame, a.rcut, a.ntypes)  # It names them.
    np.add.at(by_type := np.zeros((count, a.ntypes), int), (first, atype[other]), 1)
    counts = NeighborCounts.of(np.append(by_type.max(axis=0), by_type.sum(axis=1).max()))
    a.warn_if_truncated(counts, stacklevel=3)

    parameters, row_of = atom_parameters(model, frame), np.full(count, -1)
    row_of[wanted] = range(len(wanted))
    images = _translations(frame, atype if parameters is None else np.c_[atype, parameters])
    starts = np.searchsorted(first, np.arange(count + 1))
    pairs = {i: slice(*starts[i : i + 2]) for i in np.unique(images.min(axis=0))}
    around = {i: np.append(i, np.setdiff1d(other[own], i)) for i, own in pairs.items()}
    needed = {i: np.flatnonzero((row_of[images[:, x]] >= 0).any(axis=0)) for i, x in around.items()}
    slots, width = max(1, counts.total), max(2, *map(len, around.values())) - 1
    static = {"order": order, "overflows": a.descriptor.needed_sel(counts) != a.descriptor.sel}
    expand, derive = (programs_for(a).jit(f, *static) for f in (_expansion, _rows))
    operands, result = jax.device_put(model.operands()), np.zeros(shape)
    style: Any = {"desc": "force constants", "delay": 2, "leave": False, "disable": None}
    with tqdm(total=sum(map(len, needed.values())), **style) as bar:
        for i, atoms in ((i, atoms) for i, atoms in around.items() if len(needed[i])):
            ends = pad(other[pairs[i]], slots, -1)
            owners = np.equal.outer(pad(atoms[1:], width, -2), ends).astype(a.dtype)
            own = pad(xyz[pairs[i]], slots).T.astype(a.dtype), np.where(ends < 0, -1, atype[ends])
            given = None if parameters is None else parameters[i][None, None]
            centre = _Centre(*own, atype[i : i + 1], given, owners)
            rows = functools.partial(derive, operands, centre, expand(operands, centre, **static))
            whole = np.asarray(rows(0, **static)) if order == 2 else None
            for local in needed[i]:
                block = np.asarray(rows(local, **static)) if whole is None else whole[local]
                block = block[(slice(len(atoms)),) * (order - 1)]
                for image in images[row_of[images[:, atoms[local]]] >= 0][:, atoms]:
                    result[row_of[image[local]]][np.ix_(*[image] * (order - 1))] += block
                bar.update()
    if not np.isfinite(result.sum()):
        raise InputError(model.overflow_cause)
    return result


def _translations(frame: Frames, labels: np.ndarray) -> np.ndarray:
    """For each translation that maps the crystal onto itself, the image of every atom."""
    from scipy.spatial import KDTree

    if frame.box is None:
        return np.arange(frame.natoms)[None]
    # The second remainder turns the 1 that rounding can give into 0.
    fraction = frame.coord[0] @ np.linalg.inv(frame.box[0]) % 1 % 1
    tree, reach = KDTree(fraction, boxsize=1), _SAME_PLACE / np.linalg.norm(frame.box[0], 2)

    def images(shift: np.ndarray, atoms: slice) -> np.ndarray | None:
        distance, found = tree.query(fraction[atoms] + shift)
        return found if distance.max() <= reach and (labels[found] == labels[atoms]).all() else None

    likely = (x for x in fraction - fraction[0] if images(x, np.s_[:8]) is not None)
    found = np.array([x for shift in likely if (x := images(shift, np.s_[:])) is not None])
    # Near the tolerance only some of a group's translations may pass, and then none is used.
    orbits = np.sort(found, axis=0)
    return found if (orbits == orbits[:, orbits[0]]).all() else found[:1]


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


def _expansion(
    a: Architecture, model: Operands, centre: _Centre, order: int, overflows: bool
) -> Any:
    """A, and its derivatives (M, ..., 3, 3) in the position of each atom."""
    total, terms, _ = _split(a, model, centre, overflows)

    def tower(shift: jax.Array, order: int) -> tuple[jax.Array, list[jax.Array]]:
        if not order:
            return terms(centre.xyz + shift[:, None]), []
        top, lower = jax.jacfwd(tower, has_aux=True)(shift, order - 1)
        return top, [*lower, _einsum("mk,k...->m...", centre.owners, top)]

    return [total, *tower(jnp.zeros(3, a.dtype), order)[1]]


def _rows(
    a: Architecture, model: Operands, centre: _Centre, terms: Any, local: Any, **static: Any
) -> jax.Array:
    """Order 2 for the centre and its atoms, (1 + M, 1 + M, 3, 3), or order 3 for one of those."""
    energy, count = _split(a, model, centre, static["overflows"])[2], len(centre.owners)
    is_plain, slots = terms[0].shape == centre.xyz.shape, len(centre.types)
    together = _VALUES_AT_ONCE // (a.descriptor.values_per_atom(slots) if is_plain else 1)

    def hessian(total: jax.Array, slopes: jax.Array, curvatures: jax.Array) -> jax.Array:
        gradient, along = jax.linearize(jax.grad(energy), total)
        directions = jnp.moveaxis(slopes, -1, 1).reshape(-1, *total.shape)
        changes = jax.lax.map(along, directions, batch_size=max(1, together))
        mixed = _einsum("icw,jcw->ij", changes, directions).reshape(count, 3, count, 3)
        own = _einsum("cw,mcwab->mab", gradient, curvatures)
        blocks = mixed.swapaxes(1, 2) + jnp.eye(count)[..., None, None] * own[:, None]
        # Moving the centre is moving all the others back.
        blocks = jnp.concatenate([-blocks.sum(axis=0, keepdims=True), blocks])
        return jnp.concatenate([-blocks.sum(axis=1, keepdims=True), blocks], axis=1)

    if static["order"] == 2:
        return hessian(*terms)
    speeds = jnp.where(local == 0, -1, jnp.arange(count) == local - 1).astype(a.dtype)
    first, *higher = (_einsum("m,m...a->am...", speeds, x) for x in terms[1:])
    change = jax.vmap(lambda *x: jax.jvp(hessian, tuple(terms[:3]), x)[1], out_axes=2)
    return change(first.sum(axis=1), *higher)
