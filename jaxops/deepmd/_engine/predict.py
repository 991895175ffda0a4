"""Energies, forces and virials from the gradient in the pairs, for training and inference alike."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._device import cpu_barrier
from jaxops.deepmd._engine.chunks import fold_chunks
from jaxops.deepmd._engine.pair_sources import PairSource, Rows
from jaxops.deepmd._engine.tiles import Tiles, Tiling
from jaxops.deepmd._models.model import (
    Architecture,
    Operands,
    energies_and_gradient,
    isolated_outputs,
    listed_pairs,
    pair_term_gradient,
)
from jaxops.deepmd._models.pairs import Pairs
from jaxops.deepmd._table.tabulated import TableError


class Prediction(NamedTuple):
    """Results for each atom, zero for padding, in the dtype of the pairs' vectors.

    The energies leave out `Model.bias`, beside which float32 would lose them.
    """

    atom_energy: Any  # (N,)
    force: Any  # (N, 3)
    virial: Any  # (N, 3, 3)
    pair_gradient: Any  # (chunks, C, K, 3), the energy's derivative in each pair's vector
    neighbor_counts: Any  # (T + 1,), for `NeighborCounts.of`
    table_error: TableError

    def __or__(self, other: "Prediction") -> "Prediction":
        """On the host, the results for the chunks of both."""
        sums = jax.tree.map(np.add, self[:4], other[:4])
        counts = np.maximum(self.neighbor_counts, other.neighbor_counts)
        return Prediction._make([*sums, counts, self.table_error.joined(other.table_error, np)])


def predict(
    architecture: Architecture,
    model: Operands,
    tiles: Tiles,
    source: PairSource,
    span: tuple[Any, Any] | None = None,
    *,
    tiling: Tiling,
    natoms: int,
    results: Literal["forces", "atom_virial", "pair_gradient"] = "forces",
) -> Prediction:
    """Evaluate the atoms in `tiles`. `architecture` and the keywords are static.

    With "forces" a pair's virial goes to its centre, which is cheap and gives the right total, and
    with "atom_virial" to the neighbour, as in deepmd-kit. "pair_gradient" replaces both results.
    Unless a `span` gives the first chunk and the end, the results are differentiable in `model`.
    """
    isolated = isolated_outputs(architecture, model)
    example, _ = jax.eval_shape(lambda: source.rows(0, tiles.centres[0].ravel()))
    dtype = example.xyz.dtype

    def add_chunk(chunk: Any, sums: Prediction) -> Prediction:
        centres = tiles.centres[chunk]
        rows, needed = source.rows(chunk, centres.ravel())
        pairs, real = as_pairs(architecture, rows, tiles, tiling, chunk), centres >= 0
        counts = jnp.append(pairs.count_by_type(architecture.ntypes).max(axis=(0, 1)), needed)
        pairs = listed_pairs(architecture, pairs)
        energies, gradient, error = energies_and_gradient(
            architecture, model, pairs, isolated, real
        )
        sums = sums._replace(
            atom_energy=add_to_atoms(sums.atom_energy, centres, energies),
            neighbor_counts=jnp.maximum(sums.neighbor_counts, counts),
            table_error=sums.table_error.joined(error),
        )
        gradient = cpu_barrier(gradient).reshape(rows.xyz.shape)
        slope = jnp.moveaxis(gradient, 0, -1)
        if results == "pair_gradient":
            return sums._replace(
                pair_gradient=sums.pair_gradient.at[chunk].set(slope.astype(dtype))
            )
        # The gradient is zero in empty slots, so it does not matter where those are added.
        centres, xyz = centres.ravel(), pairs.xyz.reshape(gradient.shape)
        force = add_to_atoms(sums.force, centres, gradient.sum(axis=-1).T)
        force = add_to_atoms(force, rows.neighbor, -slope)
        if results == "forces":
            virial = _add_virial(sums.virial, centres, gradient, xyz)
        elif architecture.short_range and not architecture.descriptor.mixes_types:
            # deepmd-kit has such a model in TensorFlow alone, where both atoms share a pair term.
            half = pair_term_gradient(architecture, model, pairs).reshape(xyz.shape) / 2
            virial = _add_virial(sums.virial, centres, half, xyz)
            virial = _add_virial(virial, rows.neighbor, gradient - half, xyz)
        else:
            virial = _add_virial(sums.virial, rows.neighbor, gradient, xyz)
        return sums._replace(force=force, virial=virial)

    shapes: list[Any] = [(natoms,), (natoms, 3), (natoms, 3, 3), None]
    if results == "pair_gradient":
        shapes[1:] = None, None, (tiling.chunks, *example.neighbor.shape, 3)
    zeros = (shape and jnp.zeros(shape, dtype) for shape in shapes)
    counts = jnp.zeros(architecture.ntypes + 1, np.int32)
    start = Prediction._make([*zeros, counts, TableError.none(architecture.dtype)])
    if span is None:
        return fold_chunks(add_chunk, start, tiling.chunks)
    return jax.lax.fori_loop(*span, add_chunk, start)


def _add_virial(
    sums: jax.Array, owners: jax.Array, gradient: jax.Array, xyz: jax.Array
) -> jax.Array:
    """Give each pair's virial to its owner. There is one for each row, or for each slot."""
    products = [gradient * along for along in jnp.unstack(xyz)]
    if owners.ndim == 1:
        products = [product.sum(axis=-1) for product in products]
    return add_to_atoms(sums, owners, -jnp.moveaxis(jnp.stack(products, -1), 0, -2))


def as_pairs(
    architecture: Architecture, rows: Rows, tiles: Tiles, tiling: Tiling, chunk: Any
) -> Pairs:
    """A chunk's rows as a model takes them."""
    shape, fixed = (tiling.tiles, tiling.size, -1), tiling.fixed_types
    return Pairs(
        rows.xyz.astype(architecture.dtype).reshape(3, *shape),
        rows.neighbor_type.reshape(shape),
        tiles.types[chunk] if fixed is None else np.array(fixed, np.int32),
        None if tiles.parameters is None else tiles.parameters[chunk],
        tiling.most_types,
    )


def add_to_atoms(sums: jax.Array, atoms: jax.Array, values: jax.Array) -> jax.Array:
    """Add `values` to `sums[atoms]`. Those for the atom -1 go to atom 0, and must be zero."""
    return sums.at[jnp.maximum(atoms, 0)].add(values.astype(sums.dtype), mode="promise_in_bounds")
