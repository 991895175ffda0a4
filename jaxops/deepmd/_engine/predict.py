"""Energies, forces and virials of a graph, from the energy's gradient in its pairs."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import cpu_barrier, platform
from jaxops.deepmd._engine.graph import Graph, count_used, pairs_of
from jaxops.deepmd._engine.plan import Plan, loop_lengths
from jaxops.deepmd._models import model as models
from jaxops.deepmd._models.embedding import TableError
from jaxops.deepmd._models.model import Architecture, Operands
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.primitives.environment.lookup import sum_by_index

Wanted = Literal["energy", "force", "virial", "atom_virial"]  # Each includes the first ones.


class Report(NamedTuple):
    """What an evaluation needed. Its results count only if all of that was there."""

    by_type: Any  # (T,) the most neighbours of each type around one centre
    neighbors: Any  # The most of all types.
    listed: Any  # The longest row of the neighbour list.
    is_faulty: Any  # A coordinate or a cell is unusable, or two atoms coincide.
    overflows: Any  # An atom has more neighbours than ``sel``.
    table_error: TableError

    @classmethod
    def none(cls, ntypes: int, dtype: Any) -> "Report":
        zero, no = np.int32(0), np.False_
        return cls(np.zeros(ntypes, np.int32), zero, zero, no, no, TableError.none(dtype))

    def joined(self, other: "Report", xp: Any = jnp) -> "Report":
        error = self.table_error.joined(other.table_error, xp)
        return Report._make([*map(xp.maximum, self[:-1], other[:-1]), error])

    def is_sound(self, plan: Plan) -> Any:
        """Whether every pair was seen, and the model saw them as it should."""
        fits = (self.neighbors <= plan.neighbors) & (self.listed <= plan.slots)
        return fits & ~self.is_faulty & (~self.overflows | plan.may_overflow)

    @property
    def counts(self) -> NeighborCounts:
        return NeighborCounts(tuple(self.by_type.tolist()), int(self.neighbors))


class Prediction(NamedTuple):
    """Results in the dtype of the positions, zero for padding, and None unless wanted.

    The energies leave out `Model.bias`, beside which float32 would lose them.
    """

    atom_energy: Any  # (N,)
    force: Any  # (N, 3)
    virial: Any  # (F, 3, 3), or for "atom_virial" (N, 3, 3)
    report: Report


def predict(
    a: Architecture, model: Operands, graph: Graph, plan: Plan, wanted: Wanted
) -> Prediction:
    """One part's share of the results. They are differentiable, unless the plan skips padding."""
    isolated, found = models.isolated_outputs(a, model), graph.neighbors

    def add_chunk(chunk: Any, sums: Prediction) -> Prediction:
        centres = found.centres[chunk]
        pairs, needed, coincide = pairs_of(plan, graph, chunk, a.rcut, a.dtype)
        by_type = pairs.count_by_type(a.ntypes).max(axis=(0, 1))
        overflows, pairs = a.descriptor.overflows(pairs), models.listed_pairs(a, pairs)
        operands, error = (a, model, pairs, isolated), TableError.none(a.dtype)
        if wanted == "energy":
            energies = models.atom_energies(*operands)
        else:
            energies, gradient, error = models.energies_and_gradient(*operands, centres >= 0)
        report = sums.report.joined(Report(by_type, needed, 0, coincide, overflows, error))
        sums = sums._replace(atom_energy=_add(sums.atom_energy, centres, energies), report=report)
        if wanted == "energy":
            return sums
        gradient = cpu_barrier(gradient)
        force = _add(sums.force, centres, jnp.moveaxis(gradient.sum(axis=-1), 0, -1))
        force = _add(force, pairs.neighbor, -jnp.moveaxis(gradient, 0, -1))
        # A pair's virial goes to its centre, which is cheap, or as in deepmd-kit to its neighbour.
        owners = centres if wanted == "virial" else pairs.neighbor
        shares = [] if wanted == "force" else [(owners, gradient)]
        if wanted == "atom_virial" and a.short_range and not a.descriptor.mixes_types:
            # deepmd-kit has such a model in TensorFlow alone, where both atoms share a pair term.
            half = models.pair_term_gradient(a, model, pairs) / 2
            shares = [(centres, half), (pairs.neighbor, gradient - half)]
        virial = sums.virial
        for owners, share in shares:
            products = [share * along for along in jnp.unstack(pairs.xyz)]
            if owners is centres:
                products = [product.sum(axis=-1) for product in products]
            virial = _add(virial, owners, -jnp.moveaxis(jnp.stack(products, -1), 0, -2))
        return sums._replace(force=force, virial=virial)

    position = graph.atoms.position
    sums = Prediction(
        jnp.zeros(plan.atoms, position.dtype),
        None if wanted == "energy" else jnp.zeros_like(position),
        jnp.zeros((plan.atoms, 3, 3), position.dtype) if "virial" in wanted else None,
        Report.none(a.ntypes, a.dtype)._replace(listed=found.counts.max(), is_faulty=~graph.valid),
    )
    if plan.chunks == 1:
        sums = add_chunk(0, sums)
    elif plan.skips_padding:
        with jax.named_scope("chunks"):
            sums = lax.fori_loop(0, count_used(found.centres), add_chunk, sums)
    else:
        sums = _fold(add_chunk, sums, plan.chunks)
    if wanted == "virial":
        return sums._replace(virial=sum_by_frame(sums.virial, graph.atoms.frame, plan.frames))
    return sums


def sum_by_frame(values: jax.Array, frame: jax.Array, frames: int) -> jax.Array:
    """The sums over each frame's atoms. The values of padding must be zero."""
    if platform() == "cpu" or frames * len(frame) > 2**24:
        return sum_by_index(values, frame, rows=frames)
    # One kernel, where an accurate scatter takes a dozen.
    is_own = frame == np.arange(frames, dtype=np.int32)[:, None]
    return jnp.where(is_own.reshape(is_own.shape + (1,) * (values.ndim - 1)), values, 0).sum(axis=1)


def _add(sums: jax.Array, atoms: jax.Array, values: jax.Array) -> jax.Array:
    """Padding, the atom -1, is dropped: on a GPU, additions to one address wait for each other."""
    return sums.at[atoms].add(values.astype(sums.dtype), mode="drop", wrap_negative_indices=False)


def _fold(add: Callable[[Any, Prediction], Prediction], sums: Prediction, count: int) -> Prediction:
    """A loop over chunks whose gradient has bounded memory too, as it computes each again."""
    recomputed = jax.checkpoint(add, prevent_cse=False)

    def loop(sums: Prediction, chunks: Any) -> tuple[Prediction, None]:
        return lax.scan(loop, sums, chunks) if chunks.ndim else (recomputed(chunks, sums), None)

    return loop(sums, np.arange(count, dtype=np.int32).reshape(loop_lengths(count)))[0]
