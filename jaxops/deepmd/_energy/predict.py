"""Energies, forces and virials of a padded batch, for training and inference alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors.bits import take
from jaxops._neighbors.lattice import dot
from jaxops._neighbors.plan import Plan
from jaxops._neighbors.planned import Neighbors, Prepared, find_neighbors, prepare
from jaxops.deepmd._data.geometry import COINCIDENT
from jaxops.deepmd._energy.layout import Layout
from jaxops.deepmd._energy.table import Table
from jaxops.deepmd._energy.table_embedding import TableError, embed_by_table, table_error
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.direct_embedding import embed_directly
from jaxops.deepmd._model.fitting import fit, isolated_outputs
from jaxops.deepmd._model.model import Params, Statistics
from jaxops.primitives.environment.matrix import environment_columns


class Diagnostics(NamedTuple):
    """The neighbour search's report on each frame; the fields are those of `Neighbors`."""

    counts: jax.Array  # (F, T)
    valid: jax.Array  # (F,)
    complete: jax.Array  # (F,)
    needed: jax.Array  # (F, 2 + T)


class Prediction(NamedTuple):
    """Results in the order and dtype of the coordinates, zero for padding atoms.

    The energies leave out `Statistics.bias`, beside which float32 would lose them. A frame that
    is not both valid and complete has finite but meaningless results.
    """

    energy: jax.Array  # (F,)
    atom_energy: jax.Array  # (F, N)
    force: jax.Array  # (F, N, 3)
    virial: jax.Array  # (F, 3, 3)
    atom_virial: jax.Array | None  # (F, N, 3, 3)
    diagnostics: Diagnostics
    table_error: TableError | None


class _Sums(NamedTuple):
    """What the chunks add up, with a row for each atom of the batch."""

    energy: jax.Array
    force: jax.Array
    virial: jax.Array


def predict(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    coord: jax.Array,
    atype: jax.Array,
    box: jax.Array | None,
    layout: Layout,
    table: Table | None,
    *,
    plan: Plan,
    atom_virial: bool = False,
) -> Prediction:
    """Evaluate `coord` (F, N, 3), `atype` (F, N) and `box` (F, 3, 3) or None.

    With a `table`, it stands in for the embedding nets. `architecture` and the keywords are static.
    The result is differentiable in `params` and `table`, but not in `coord` or `box`. The search
    runs in the dtype of `coord`, and the rest in the model's.
    """
    frames, natoms = atype.shape
    search = _searcher(plan, coord, atype, box)

    def add_chunk(sums: _Sums, blocks: Layout) -> tuple[_Sums, Any]:
        centres = jnp.concatenate(blocks)
        found = search(centres)
        rij, filled = found.rij.astype(architecture.dtype), found.index >= 0
        # The slope is zero in empty slots, so it does not matter where those are added.
        energies, slope, error = _energies_and_slopes(
            architecture, params, statistics, table, rij, filled, blocks
        )
        if atom_virial:  # A pair's virial goes wholly to the neighbour.
            virial = _add(sums.virial, found.index, -slope[..., :, None] * rij[..., None, :])
        else:
            pairs = jnp.einsum("ika,ikb->iab", slope, rij, precision="highest")
            virial = _add(sums.virial, centres, -pairs)
        force = _add(_add(sums.force, centres, slope.sum(axis=1)), found.index, -slope)
        report = Diagnostics(found.counts, found.valid, found.complete, found.needed)
        return _Sums(_add(sums.energy, centres, energies), force, virial), (report, error)

    sums = _Sums(*(jnp.zeros((frames * natoms, *s), coord.dtype) for s in [(), (3,), (3, 3)]))
    if len(layout[0]) == 1:
        sums, (report, error) = add_chunk(sums, tuple(block[0] for block in layout))
    else:
        sums, (reports, errors) = lax.scan(add_chunk, sums, tuple(layout))
        counts, valid, complete, needed = reports
        error = jax.tree.map(jnp.max, errors)
        report = Diagnostics(counts.max(0), valid.all(0), complete.all(0), needed.max(0))
    energy, force, virial = (x.reshape(frames, natoms, *x.shape[1:]) for x in sums)
    return Prediction(
        energy.sum(axis=1),
        energy,
        force,
        virial.sum(axis=1),
        virial if atom_virial else None,
        report,
        error,
    )


def atom_energies(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    rij: jax.Array,
    filled: jax.Array,
    blocks: Sequence[jax.Array],
) -> jax.Array:
    """The energies (C,), without the bias, of one chunk of a layout, by the direct nets.

    `blocks` holds the chunk's atoms of each type. `rij` (C, K, 3) and `filled` (C, K) have a row
    for each of them, type after type.
    """
    kinds = _kinds(blocks)
    descrpt = _normalised(architecture, statistics, jnp.unstack(rij, axis=-1), filled, kinds)
    contracted = embed_directly(architecture, params["embedding"], descrpt, kinds)
    return _fitted_energies(architecture, params, statistics, contracted, blocks)


def _energies_and_slopes(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    table: Table | None,
    rij: jax.Array,
    filled: jax.Array,
    blocks: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array, TableError | None]:
    """The atoms' energies, their sum's derivative in `rij`, and the table's error if it is used."""

    a, kinds, xyz = architecture, _kinds(blocks), jnp.unstack(rij, axis=-1)

    def embed(xyz: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        descrpt = _normalised(a, statistics, xyz, filled, kinds)
        if table is None:
            return embed_directly(a, params["embedding"], descrpt, kinds), descrpt
        return embed_by_table(a, table, descrpt, kinds), descrpt

    def total(contracted: jax.Array) -> tuple[jax.Array, jax.Array]:
        energies = _fitted_energies(a, params, statistics, contracted, blocks)
        return energies.sum(), energies

    contracted, pull_back, descrpt = jax.vjp(embed, xyz, has_aux=True)
    sensitivity, energies = jax.grad(total, has_aux=True)(contracted)
    error = table and table_error(
        a, params, statistics, table, descrpt, kinds, xyz, filled, sensitivity
    )
    return energies, jnp.stack(pull_back(sensitivity)[0], axis=-1), error


def _kinds(blocks: Sequence[jax.Array]) -> np.ndarray:
    return np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])


def _normalised(
    architecture: Architecture,
    statistics: Statistics,
    xyz: Sequence[jax.Array],
    filled: jax.Array,
    kinds: np.ndarray,
) -> jax.Array:
    """The normalised environment matrices, as (4, C, K)."""
    a = architecture
    columns = environment_columns(xyz, filled, rcut=a.rcut, rcut_smth=a.rcut_smth)
    davg, scale = (
        jnp.moveaxis(jnp.asarray(x, a.dtype), -1, 0)[:, kinds]
        for x in (statistics.davg, 1 / statistics.dstd)
    )
    descrpt = (jnp.stack(columns) - davg) * scale
    if a.exclude_types:
        descrpt = jnp.where(filled & jnp.asarray(a.excluded_slots)[kinds], 0, descrpt)
    return descrpt


def _fitted_energies(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    contracted: jax.Array,
    blocks: Sequence[jax.Array],
) -> jax.Array:
    by_type = jnp.split(contracted, np.cumsum([len(block) for block in blocks])[:-1])
    isolated = isolated_outputs(architecture, params, statistics)
    energies = [
        fit(architecture, params, kind, rows) - isolated.get(kind, 0)
        for kind, rows in enumerate(by_type)
        if len(rows)
    ]
    return jnp.where(jnp.concatenate(blocks) >= 0, jnp.concatenate(energies), 0)


def checked_neighbors(plan: Plan, prepared: Prepared, centres: jax.Array) -> Neighbors:
    """`find_neighbors`, with atoms coinciding from the same distance as in the host's checks."""
    found = find_neighbors(plan, prepared, centres)
    too_close = (found.index >= 0) & (dot(found.rij, found.rij) < COINCIDENT**2)
    return found._replace(valid=found.valid & ~too_close.any())


def _searcher(
    plan: Plan, coord: jax.Array, atype: jax.Array, box: jax.Array | None
) -> Callable[[jax.Array], Neighbors]:
    """From atoms, numbered through the whole batch, to their neighbours, numbered likewise.

    The reports in the result have a leading axis for the frames.
    """
    frames, natoms = atype.shape
    if frames == 1:  # Only the chunk in hand is searched, so a frame may be of any size.
        prepared = prepare(plan, coord[0], atype[0], None if box is None else box[0])

        def search(centres: jax.Array) -> Neighbors:
            found = checked_neighbors(plan, prepared, centres)
            return found._replace(**{k: getattr(found, k)[None] for k in Diagnostics._fields})

        return search

    everyone = jnp.arange(natoms, dtype=np.int32)
    found = jax.vmap(lambda *frame: checked_neighbors(plan, prepare(plan, *frame), everyone))(
        coord, atype, box
    )
    first = natoms * np.arange(frames, dtype=np.int32)[:, None, None]
    index = jnp.where(found.index >= 0, found.index + first, -1)

    def select(centres: jax.Array) -> Neighbors:
        own_index, rij = (take(lax.collapse(x, 0, 2), centres) for x in (index, found.rij))
        return found._replace(index=jnp.where(centres[:, None] >= 0, own_index, -1), rij=rij)

    return select


def _add(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Add `values` to `table[rows]`; those for row -1 go to row 0, and must be zero."""
    return table.at[jnp.maximum(rows, 0)].add(values.astype(table.dtype), mode="promise_in_bounds")
