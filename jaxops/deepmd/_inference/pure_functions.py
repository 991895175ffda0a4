"""The energy and the forces as pure functions, for the user's own transformations.

Nothing can grow under the user's `jit`, so they are sized on an example, and give NaN past that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.graph import Batch, NeighborList, as_batch, empty_list
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.plan import Capacity, Plan, Use, plan, round_up, until_sufficient
from jaxops.deepmd._engine.predict import Report
from jaxops.deepmd._engine.survey import Survey, survey
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._inference.evaluator import Evaluator, evaluate, table_excess
from jaxops.deepmd._models.embedding import Table
from jaxops.deepmd._models.model import Architecture, Model, Operands
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._runtime.settings import own_settings

# A crystal that melts, or a liquid that is compressed, gains about this share of neighbours.
_HEADROOM = 1.15


class ForceState(NamedTuple):
    """What the step of `DeepPot.force_function` carries. Only `ok` is for its caller to read."""

    ok: jax.Array
    neighbors: NeighborList
    needed: Report  # By the steps up to the first that failed.
    edges: jax.Array | None  # Of the table.


Results = tuple[jax.Array, jax.Array, jax.Array]
EnergyFunction = Callable[[Params, ArrayLike, ArrayLike | None], jax.Array]
ForceFunction = Callable[[ForceState, ArrayLike, ArrayLike | None], tuple[Results, ForceState]]


def energy_function(evaluator: Evaluator, example: Frames) -> EnergyFunction:
    model, a = evaluator.model, evaluator.model.architecture
    found = _surveyed(a, example, "energy_function")
    # An overflow has been announced only if the example has one. Then twice its density may come.
    overflows = a.descriptor.needed_sel(found.neighbors) != a.descriptor.sel
    neighbors = max(sum(a.descriptor.sel), 2 * found.neighbors.total * overflows)
    sizes = _plan(a, example, found, "energy", neighbors, may_overflow=overflows)
    as_traced = _batch_maker(model, example, sizes, "energy")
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
    a, cell = evaluator.model.architecture, None if example.box is None else example.box[0]
    _require_x64(a, "force")
    found = _surveyed(a, example, "force_function")
    listed = survey(example, a.rcut + skin, a.ntypes).neighbors.total
    counts = map(np.int32, (*found.neighbors, listed))
    needed = Report._make([*counts, *Report.none(a.ntypes, a.dtype)[3:]])

    def run() -> tuple[ForceFunction, ForceState]:
        nonlocal needed, state
        with jax.enable_x64(a.can_use_float64):
            earlier, table = (
                _outgrown(evaluator, state, found) if state else (needed, evaluator.table)
            )
        needed = needed.joined(earlier, np)._replace(table_error=needed.table_error)
        step, state = _step_for(evaluator, example, found, skin, needed, table)
        _, state = step(state, example.coord[0], cell)
        return step, state

    step, state = until_sufficient(run, lambda result: not result[1].ok)
    if needed.counts != found.neighbors:
        a.warn_if_truncated(needed.counts, stacklevel=3)
    return step, state


def _step_for(
    evaluator: Evaluator,
    example: Frames,
    found: Survey,
    skin: float,
    needed: Report,
    table: Table | None,
) -> tuple[ForceFunction, ForceState]:
    model, a, dtype = evaluator.model, evaluator.model.architecture, jnp.result_type(float)
    neighbors = round_up(max(16, _HEADROOM * needed.neighbors), steps=8)
    listed = 32 * math.ceil(max(neighbors, _HEADROOM * needed.listed) / 32)
    overflows = a.descriptor.needed_sel(needed.counts) != a.descriptor.sel
    room = {"skin": skin, "listed": listed, "may_overflow": overflows}
    sizes = _plan(a, example, found, "forces", neighbors, **room)
    params = model.params if sizes.fixed_types else a.fitting.stacked(model.params, np)
    operands = jax.device_put(Operands(params, model.compact_statistics(), table))
    as_traced, bias = _batch_maker(model, example, sizes, "force"), model.bias[example.atype].sum()
    advance = evaluator.programs.jit(_forces, "plan", outermost=False)

    @own_settings()
    def step(
        state: ForceState, coords: ArrayLike, cell: ArrayLike | None = None
    ) -> tuple[Results, ForceState]:
        """Energy (), force (N, 3) and virial (3, 3) of `coords` in `cell`, and the next state."""
        batch = as_traced(coords, cell)
        wide = batch._replace(coord=batch.coord.astype(dtype), box=batch.box.astype(dtype))
        (energy, force, virial), state = advance(operands, wide, state, plan=sizes)
        results = energy + float(bias), force, virial
        return jax.tree.map(lambda x: x.astype(batch.coord.dtype), results), state

    edges = None if table is None else table.edges
    return step, ForceState(jnp.array(True), empty_list(sizes, dtype), needed, edges)


def _outgrown(
    evaluator: Evaluator, state: ForceState, found: Survey
) -> tuple[Report, Table | None]:
    """What a state, or a batch of them, has needed, and a table that is good enough for it."""
    natoms = found.atoms
    if not isinstance(state, ForceState) or state.neighbors.atype.shape[-1] != natoms:
        raise InputError(f"state must come from a force function for the same {natoms} atoms")
    axes = tuple(range(state.ok.ndim))
    needed = jax.tree.map(lambda x: np.max(x, axis=axes), jax.device_get(state.needed))
    if needed.is_faulty:
        raise InputError(
            "state: no capacity fell short. A step met atoms that coincide, or a coordinate, cell "
            "or force that is not finite; is the time step too long?"
        )
    if state.edges is None:
        return needed, None
    edges = np.asarray(state.edges)[(0,) * len(axes)]
    if table_excess(needed.table_error, natoms, np) <= 1:
        return needed, evaluator.tabulated(edges)
    return needed, evaluator.refined(edges, needed.table_error, natoms)


def _surveyed(a: Architecture, example: Frames, caller: str) -> Survey:
    if len(example) != 1:
        raise InputError(f"{caller} takes one frame, but coords has {len(example)}")
    found = survey(example, a.rcut, a.ntypes)
    a.warn_if_truncated(found.neighbors, stacklevel=4)
    return found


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


def _batch_maker(
    model: Model, example: Frames, sizes: Plan, kind: str
) -> Callable[[ArrayLike, ArrayLike | None], Batch]:
    a, batch = model.architecture, as_batch([example], sizes, atom_parameters(model, example))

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
    result, _ = evaluate(a, model, batch, 0, None, plan=plan, wanted="energy")
    energy = result.atom_energy.sum()
    is_sound = result.report.is_sound(plan) & jnp.isfinite(energy)
    poison = jnp.where(is_sound, 0.0, np.nan).astype(energy.dtype)
    # The sine carries a NaN into the derivatives of every order, for every atom and the cell.
    return energy * (1 + poison) + poison * jnp.sin(batch.coord.sum() + batch.box.sum())


def _forces(
    a: Architecture, model: Operands, batch: Batch, state: ForceState, *, plan: Plan
) -> tuple[Results, ForceState]:
    result, neighbors = evaluate(a, model, batch, 0, state.neighbors, plan=plan, wanted="virial")
    assert neighbors is not None
    results, report = (result.atom_energy.sum(), result.force, result.virial[0]), result.report
    is_exact = report.is_sound(plan) & (table_excess(report.table_error, plan.atoms, jnp) <= 1)
    is_finite = jnp.isfinite(results[0]) & jnp.isfinite(result.force).all()
    report = report._replace(is_faulty=report.is_faulty | (is_exact & ~is_finite))
    ok = state.ok & is_exact & is_finite
    # After a failure the atoms are lost, and what they need says nothing.
    needed = jax.tree.map(
        lambda old, new: jnp.where(state.ok, jnp.maximum(old, new), old), state.needed, report
    )
    results = jax.tree.map(lambda x: jnp.where(ok, x, np.nan), results)
    return results, ForceState(ok, neighbors, needed, state.edges)
