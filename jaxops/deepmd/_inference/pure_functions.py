"""The energy and the forces as pure functions, for the user's own transformations.

Nothing can grow under the user's `jit`, so they are sized on an example, and give NaN past that.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.graph import Batch, NeighborList, as_batch, empty_list, update
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.plan import Capacity, Plan, Use, plan, round_up
from jaxops.deepmd._engine.predict import predict
from jaxops.deepmd._engine.survey import Survey, survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate_frames, table_excess
from jaxops.deepmd._models.model import Architecture, Model, Operands
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._runtime.settings import own_settings

# A crystal that melts, or a liquid that is compressed, gains about this share of neighbours.
_HEADROOM = 1.15


class ForceState(NamedTuple):
    """What the step of `DeepPot.force_function` carries. Only `ok` is for its caller to read."""

    ok: jax.Array
    neighbors: NeighborList
    coord: Any  # These two are of the last step, or of the first that failed.
    cell: Any
    needed: Any  # What it was sized for: neighbours by type, in all, and in the skin,
    is_direct: Any  # and whether no table would do.


Results = tuple[jax.Array, jax.Array, jax.Array]
EnergyFunction = Callable[[Params, ArrayLike, ArrayLike | None], jax.Array]
ForceFunction = Callable[[ForceState, ArrayLike, ArrayLike | None], tuple[Results, ForceState]]


def energy_function(evaluator: Evaluator, example: Frames) -> EnergyFunction:
    model, a = evaluator.model, evaluator.model.architecture
    found = survey(example, a.rcut, a.ntypes)
    a.warn_if_truncated(found.neighbors, stacklevel=3)
    # An overflow has been announced only if the example has one. Then twice its density may come.
    overflows = a.descriptor.needed_sel(found.neighbors) != a.descriptor.sel
    neighbors = max(sum(a.descriptor.sel), 2 * found.neighbors.total * overflows)
    sizes = _plan(a, example, found, "energy", neighbors, may_overflow=overflows)
    as_traced = _batch_maker(model, example, "energy")
    statistics, bias = model.compact_statistics(), float(model.bias[example.atype].sum())
    unbiased = evaluator.programs.jit(_energy, "plan", outermost=False)

    @own_settings()
    def energy(params: Params, coords: ArrayLike, cell: ArrayLike | None = None) -> jax.Array:
        """The energy in eV of `coords` (N, 3) in `cell` (3, 3), or None for open boundaries."""
        return unbiased(Operands(params, statistics), as_traced(coords, cell), plan=sizes) + bias

    return energy


def force_function(
    evaluator: Evaluator, example: Frames, skin: float, state: ForceState | None
) -> tuple[ForceFunction, ForceState]:
    model, a, dtype = evaluator.model, evaluator.model.architecture, jnp.result_type(float)
    _require_x64(a, "force")
    frames, needed, is_direct = [example], np.zeros(a.ntypes + 2, np.int32), False
    if state is not None:  # There may be a batch of them.
        if not isinstance(state, ForceState) or state.coord.shape[-2] != example.natoms:
            raise InputError(f"state must be for the same {example.natoms} atoms")
        needed = np.reshape(state.needed, (-1, len(needed)))[0]
        is_direct = bool(np.any(state.is_direct))
        failed, source = ~np.asarray(state.ok), "the step at which state failed"
        for coord, cell in zip(*(np.float64(x)[failed, None] for x in state[2:4]), strict=True):
            box = None if example.box is None else cell
            frames.append(replace(example, coord=coord, box=box, source=source))
    for frame in frames:
        evaluate_frames([evaluator], frame)  # This refines the table, and names any fault.
        found, wide = (survey(frame, a.rcut + more, a.ntypes) for more in (0, skin))
        counts = [*found.neighbors.by_type, found.neighbors.total, wide.neighbors.total]
        needed, is_direct = np.maximum(needed, counts), is_direct or evaluator.was_direct
    neighbors = round_up(max(16, _HEADROOM * needed[-2]), steps=8)
    listed = 32 * math.ceil(max(neighbors, _HEADROOM * needed[-1]) / 32)
    overflows = a.descriptor.needed_sel(NeighborCounts.of(needed[:-1])) != a.descriptor.sel
    sizes = _plan(a, example, found, "forces", neighbors, listed=listed, may_overflow=overflows)
    table = None if is_direct else evaluator.table
    params = model.params if sizes.fixed_types else a.fitting.stacked(model.params, np)
    operands = jax.device_put(Operands(params, model.compact_statistics(), table))
    as_traced, bias = _batch_maker(model, example, "force"), model.bias[example.atype].sum()
    advance = evaluator.programs.jit(_forces, "plan", outermost=False)

    @own_settings()
    def step(
        state: ForceState, coords: ArrayLike, cell: ArrayLike | None = None
    ) -> tuple[Results, ForceState]:
        """Energy (), force (N, 3) and virial (3, 3) of `coords` in `cell`, and the next state."""
        batch = as_traced(coords, cell)
        wide = batch._replace(coord=batch.coord.astype(dtype), box=batch.box.astype(dtype))
        (energy, force, virial), state = advance(operands, wide, state, skin, plan=sizes)
        results = energy + float(bias), force, virial
        return jax.tree.map(lambda x: x.astype(batch.coord.dtype), results), state

    batch = _as_batch(model, example)
    first = np.True_, empty_list(sizes, batch), batch.coord, batch.box[0], needed, is_direct
    return step, jax.device_put(jax.tree.map(np.asarray, ForceState._make(first)))


def _plan(
    a: Architecture, example: Frames, found: Survey, use: Use, neighbors: int, **room: Any
) -> Plan:
    if example.box is None:
        neighbors = max(1, min(neighbors, found.atoms - 1))
    capacity = Capacity(found.atoms, 1, neighbors, most_types=found.most_types, **room)
    return plan(a, capacity, use, compositions=[(found.atoms, found.max_type_counts)])


def _require_x64(a: Architecture, kind: str) -> None:
    if a.dtype == "float64" and jnp.result_type(float) != np.float64:
        raise InputError(
            f"the {kind} function of a float64 model needs JAX's 64-bit mode: call "
            "jax.config.update('jax_enable_x64', True), or use `with jax.enable_x64(True):` "
            "around the outermost jit or grad"
        )


def _as_batch(model: Model, example: Frames) -> Batch:
    return as_batch([example], example.natoms, 1, atom_parameters(model, example))


def _batch_maker(model: Model, example: Frames, kind: str) -> Callable[[Any, Any], Batch]:
    a, batch = model.architecture, _as_batch(model, example)

    def with_rows(name: str, value: ArrayLike, rows: int) -> jax.Array:
        array = jnp.asarray(value)
        if array.shape not in [(rows, 3), (3 * rows,)]:
            raise InputError(
                f"{name} has shape {array.shape}; it must be ({rows}, 3) or ({3 * rows},). "
                "For several frames use jax.vmap"
            )
        return array.reshape(rows, 3)

    def as_traced(coords: ArrayLike, cell: ArrayLike | None) -> Batch:
        _require_x64(a, kind)
        if (cell is None) != (example.box is None):
            made_for = "open boundaries" if example.box is None else "a periodic cell"
            raise InputError(f"cell: this {kind} function was made for {made_for}")
        coord = with_rows("coords", coords, example.natoms)
        coord = coord.astype(jnp.promote_types(coord.dtype, a.dtype))
        box = with_rows("cell", np.zeros(9) if cell is None else cell, 3).astype(coord.dtype)
        return batch._replace(coord=coord, box=box[None])

    return as_traced


def _energy(a: Architecture, model: Operands, batch: Batch, *, plan: Plan) -> jax.Array:
    params = jax.tree.map(lambda x: x.astype(a.dtype), model.params)
    model = model._replace(params=params if plan.fixed_types else a.fitting.stacked(params, jnp))
    result = predict(a, model, update(plan, batch, a.rcut), plan, "energy")
    energy = result.atom_energy.sum()
    is_sound = result.report.is_sound(plan) & jnp.isfinite(energy)
    poison = jnp.where(is_sound, 0.0, np.nan).astype(energy.dtype)
    # The sine carries a NaN into the derivatives of every order, for every atom and the cell.
    return energy * (1 + poison) + poison * jnp.sin(batch.coord.sum() + batch.box.sum())


def _forces(
    a: Architecture, model: Operands, batch: Batch, state: ForceState, skin: Any, *, plan: Plan
) -> tuple[Results, ForceState]:
    graph = update(plan, batch, a.rcut, skin=skin, kept=state.neighbors)
    result = predict(a, model, graph, plan, "virial")
    energy, report = result.atom_energy.sum(), result.report
    ok = state.ok & report.is_sound(plan) & (table_excess(report.table_error, plan.atoms, jnp) <= 1)
    ok &= jnp.isfinite(energy) & jnp.isfinite(result.force).all()
    poison = jnp.where(ok, 1, np.nan)  # As a factor, it reaches the derivatives too.
    results = poison * energy, poison * result.force, poison * result.virial[0]
    coord = jnp.where(state.ok, batch.coord, state.coord)
    cell = jnp.where(state.ok, batch.box[0], state.cell)
    return results, state._replace(ok=ok, neighbors=graph.neighbors, coord=coord, cell=cell)
