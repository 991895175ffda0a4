"""A block of training steps as one compiled call: gather the frames, search, predict, update."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxops._device import cpu_barrier
from jaxops._neighbors.bits import take
from jaxops.deepmd._config import TERMS, OptimizerInput
from jaxops.deepmd._engine.graph import Batch, update
from jaxops.deepmd._engine.plan import Plan
from jaxops.deepmd._engine.predict import predict, sum_by_frame
from jaxops.deepmd._engine.refiner import tabulate
from jaxops.deepmd._models.embedding import TableError
from jaxops.deepmd._models.model import Architecture, Operands
from jaxops.deepmd._models.network import Params, Statistics
from jaxops.deepmd._training.devices import AXIS

TOLERANCE = 1e-4  # eV/Å. A step on which the table's error is larger is not applied.


@dataclass(frozen=True)
class Program:
    """Everything that is static in a block, apart from the shapes of its arrays."""

    optimizer: OptimizerInput
    terms: tuple[str, ...]
    relative_f: float | None
    plans: tuple[Plan, ...]
    mesh: Mesh
    with_gradient: bool = True


class State(NamedTuple):
    """What training changes."""

    params: Params  # Stacked, unless the tiles' types are fixed.
    first_moment: Params
    second_moment: Params
    count: Any  # Of the steps applied.


class Store(NamedTuple):
    """Frames without their padding. Row 0 is an atom of type -1, and a frame with no atoms.

    Energies are without the bias. A missing label is 0, and so is its frame's weight in the terms.
    """

    by_atom: dict[str, Any]  # coord, atype, parameters and labels
    by_frame: dict[str, Any]  # start, size, box (compact), periodic, weight and labels


class Steps(NamedTuple):
    """The host's choices, with a row for each step."""

    plan: Any
    frames: Any  # Rows of the store.
    rate: Any
    weights: Any  # The factor of each term's sum of squares in the loss.


class Control(NamedTuple):
    """What one process asks of a block. All stop at the earliest end, or at once on a signal."""

    first: Any
    end: Any
    applies: Any  # If not, the steps only measure.
    signal: Any


class Report(NamedTuple):
    """What a block found. All devices have the same report."""

    reached: Any  # The end, or the first step that was refused.
    is_refused: Any
    loss: Any  # These two are of the last step that ran, before its update.
    table_error: TableError
    sums: Any  # Of `_squared_errors`, over the steps before `reached`.
    signal: Any


def train_block(
    a: Architecture,
    state: State,
    statistics: Statistics,
    edges: jax.Array | None,
    store: Store,
    steps: Steps,
    control: jax.Array,
    *,
    program: Program,
) -> tuple[State, Report]:
    """Take steps until one is faulty, which is not applied. `control` has a row per device."""
    is_shared = program.mesh.size > 1

    def block(state: State, inputs: Any, control: jax.Array) -> tuple[State, Report]:
        first, end, applies, signal = Control(*control[0])
        if is_shared:
            end, signal = lax.pmin(end, AXIS), lax.pmax(signal, AXIS)

        def advance(carry: tuple[State, Report]) -> tuple[State, Report]:
            (state, report), (statistics, edges, store, steps) = carry, inputs
            own = cpu_barrier(jax.tree.map(lambda rows: rows[report.reached], steps))
            operands = state.params, statistics, edges, store, own
            gradient, loss, sums, error = _gradient(a, program, *operands)
            # A gradient that is not finite shows in the next loss. No state is saved before that.
            is_sound = (error.force <= TOLERANCE) & (jnp.isfinite(loss) | (applies == 0))
            if program.with_gradient:
                # Or each array's loops would work these out again, which is slow to compile.
                scalars = cpu_barrier((own.rate, is_sound & (applies != 0)))
                state = _adam_step(program.optimizer, state, gradient, *scalars)
            sums = report.sums + jnp.where(is_sound, sums, 0)
            return state, Report(report.reached + is_sound, ~is_sound, loss, error, sums, signal)

        def is_unfinished(carry: tuple[State, Report]) -> jax.Array:
            return (carry[1].reached < end) & ~carry[1].is_refused & (signal == 0)

        loss, sums = np.zeros((), a.dtype), np.zeros((2, len(TERMS)), a.dtype)
        start = Report(first, np.False_, loss, TableError.none(a.dtype), sums, signal)
        return lax.while_loop(is_unfinished, advance, (state, start))

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    specs: Any = {"in_specs": (whole, whole, split), "out_specs": whole, "check_vma": False}
    run = jax.shard_map(block, mesh=program.mesh, **specs) if is_shared else block
    return run(state, (statistics, edges, store, steps), control)


def _gradient(
    a: Architecture,
    program: Program,
    params: Params,
    statistics: Statistics,
    edges: jax.Array | None,
    store: Store,
    step: Steps,
) -> tuple[Params, jax.Array, jax.Array, TableError]:
    """The loss's gradient on one batch, the loss, its sums of squares and the table's error."""
    is_shared, is_stacked = program.mesh.size > 1, program.plans[0].fixed_types is None

    def operands(params: Params) -> Operands:
        trains = a.trainable(stacked=is_stacked)
        params = jax.tree.map(lambda x, yes: x if yes else lax.stop_gradient(x), params, trains)
        return Operands(params, {}, None if edges is None else tabulate(a, params, edges))

    def on_plan(plan: Plan, model: Operands) -> Any:
        batch, known = _gathered(store, step.frames[: plan.frames], plan.atoms)
        graph = update(plan, batch, a.rcut, lax.axis_index(AXIS) if is_shared else 0)

        def own_part(model: Operands) -> tuple[dict[str, jax.Array], Any]:
            wanted: Any = "virial" if "virial" in known else "force"
            result = predict(a, model._replace(statistics=statistics), graph, plan, wanted)
            energy = sum_by_frame(result.atom_energy, batch.frame, plan.frames)
            every = result._asdict() | {"energy": energy}
            return {x: every[x].astype(a.dtype) for x in every if x in known}, result.report

        def weighted_loss(predicted: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
            sums = _squared_errors(program, predicted, known, batch.frame)
            return (step.weights * sums[0]).sum(), sums

        # The chain rule is split by hand around the sum over the devices.
        predicted, pull_back, report = jax.vjp(own_part, model, has_aux=True)
        # The plans have room for all surveyed frames, so this fails only if the files have changed.
        faults = report.table_error, jnp.where(report.is_sound(plan), 0, np.inf).astype(a.dtype)
        if is_shared:
            predicted, faults = lax.psum(predicted, AXIS), lax.pmax(faults, AXIS)
        (loss, sums), slopes = jax.value_and_grad(weighted_loss, has_aux=True)(predicted)
        gradient = pull_back(slopes)[0] if program.with_gradient else None
        return gradient, loss + faults[1], sums + faults[1], faults[0]

    model, pull_back = jax.vjp(operands, params)
    branches = [functools.partial(on_plan, plan) for plan in program.plans]
    gradient, *results = lax.switch(step.plan, branches, model)
    if program.with_gradient:
        (gradient,) = pull_back(gradient)
    return lax.psum(gradient, AXIS) if is_shared else gradient, *results


def _gathered(store: Store, rows: jax.Array, atoms: int) -> tuple[Batch, dict[str, jax.Array]]:
    """The frames in these rows, and all else that the store knows of them."""
    known = {name: take(values, rows) for name, values in store.by_frame.items()}
    place, ends = np.arange(atoms, dtype=np.int32), jnp.cumsum(known["size"], dtype=np.int32)
    frame: Any = (place[:, None] >= ends[:-1]).sum(axis=1, dtype=np.int32)
    index: Any = place + take(known["start"] - ends + known["size"], frame)
    index = jnp.where(place < ends[-1], index, 0)
    known |= {name: take(values, index) for name, values in store.by_atom.items()}
    geometry = known["coord"], known["atype"], frame, known["box"], known["periodic"]
    return Batch(*geometry, known.get("parameters")), known


def _squared_errors(
    program: Program, predicted: dict[str, jax.Array], known: dict[str, jax.Array], frame: jax.Array
) -> jax.Array:
    """Sums of squares with a column for each of `TERMS`: a row for the loss, and one for the curve.

    The loss has the frames' weights, and energy and virial divided by the atoms. The curve has
    them divided by the square of that.
    """
    errors = {label: values - known[label] for label, values in predicted.items()}
    if program.relative_f and "force" in errors:
        size = jnp.linalg.norm(known["force"], axis=-1, keepdims=True)
        errors["force"] /= size + program.relative_f
    columns, atoms = [], jnp.maximum(known["size"], 1).astype(known["weight"].dtype)
    for (term, (_, needed)), weight in zip(TERMS.items(), known["weight"].T, strict=True):
        if term not in program.terms:
            columns.append(jnp.zeros(2, weight.dtype))
            continue
        error, factors = errors[needed[0]], jnp.stack([weight, weight > 0])
        if term in ("energy", "virial"):
            factors /= jnp.stack([atoms, atoms * atoms])
        else:
            factors = take(factors.T, frame).T * (known["atom_pref"] if needed[1:] else 1)
        columns.append((factors[..., None] * error.reshape(len(error), -1) ** 2).sum(axis=(1, 2)))
    return jnp.stack(columns, axis=1)


def _adam_step(
    settings: OptimizerInput, state: State, gradient: Params, rate: jax.Array, is_due: jax.Array
) -> State:
    if settings.gradient_max_norm:
        norm = optax.tree.norm(gradient)
        # A norm that overflows must stop the run, and not scale the gradient to zero.
        factor = jnp.minimum(1, settings.gradient_max_norm / (norm + 1e-6))
        gradient = optax.tree.scale(jnp.where(jnp.isfinite(norm), factor, jnp.nan), gradient)
    # A branch would make a GPU wait. Each array is chosen before it is used, to change in place.
    if_due, moments = functools.partial(optax.tree.where, is_due), []
    betas = settings.adam_beta1, settings.adam_beta2
    for order, (old, beta) in enumerate(zip(state[1:3], betas, strict=True), 1):
        moments.append(if_due(optax.tree.update_moment(gradient, old, beta, order), old))
    mean, square = map(optax.tree.bias_correction, moments, betas, [state.count + 1] * 2)
    direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-8), mean, square)
    params = optax.tree.add_scale(state.params, -rate, direction)
    return State(if_due(params, state.params), moments[0], moments[1], state.count + is_due)
