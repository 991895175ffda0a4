"""The compiled training step."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxops._neighbors.plan import Plan
from jaxops.deepmd._data import LABELS
from jaxops.deepmd._energy.predict import Prediction, predict
from jaxops.deepmd._energy.table import make_table
from jaxops.deepmd._input import OptimizerInput
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Params, Statistics, trainable_mask
from jaxops.deepmd._training.devices import AXIS
from jaxops.deepmd._training.embedding import TOLERANCE
from jaxops.deepmd._training.loss import squared_errors
from jaxops.deepmd._training.padding import Batch

# A step with this number is never due, so it only reports.
DRY_RUN = -1


@dataclass(frozen=True)
class Program:
    """Everything that is static in a step, apart from the shapes of its arrays."""

    architecture: Architecture
    optimizer: OptimizerInput
    relative_f: float | None
    plan: Plan
    mesh: Mesh
    sharers: int
    with_gradient: bool = True


class State(NamedTuple):
    """What training changes. Adam's count is the number of steps applied."""

    params: Params
    adam: optax.ScaleByAdamState


class Control(NamedTuple):
    """The host's scalars for one step, with a row for each device."""

    step: Any
    rate: Any
    weights: Any  # The factor of each sum of squares in the loss.
    signal: Any  # Passed through the step so that all processes stop at the same one.


class Report(NamedTuple):
    """What a step found, before its update. All devices have the same report."""

    applied: Any
    loss: Any
    sums: Any
    valid: Any
    needed: Any  # For `Plan.grown`.
    force_error: Any  # This and the next are those of `TableError`.
    reach: Any
    signal: Any


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(
    program: Program,
    state: State,
    statistics: Statistics,
    edges: jax.Array | None,
    batch: Batch,
    control: Control,
) -> tuple[State, Report]:
    """Apply one Adam step, unless it is faulty or out of turn.

    The host need not wait for a report before it issues the next step: after one that is
    refused, those behind it are out of turn and change nothing either.
    """
    step = functools.partial(_device_step, program)
    if program.mesh.size > 1:
        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        specs = (whole, whole, whole, split, split)
        step = jax.shard_map(  # type: ignore[assignment]
            step, mesh=program.mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
    return step(state, statistics, edges, batch, control)


def _device_step(
    program: Program,
    state: State,
    statistics: Statistics,
    edges: jax.Array | None,
    batch: Batch,
    control: Control,
) -> tuple[State, Report]:
    batch, control = jax.tree.map(lambda rows: rows[0], (batch, control))
    architecture, devices = program.architecture, program.mesh.size

    def own_part(params: Params) -> tuple[dict[str, jax.Array], Prediction]:
        params = jax.tree.map(
            lambda array, trained: array if trained else lax.stop_gradient(array),
            params,
            trainable_mask(architecture),
        )
        inputs = (batch.coord, batch.atype, batch.box, batch.layout)
        table = None
        if edges is not None:
            table = make_table(architecture.embedding, params["embedding"], edges)
        result = predict(architecture, params, statistics, *inputs, table, plan=program.plan)
        return {label: getattr(result, label) for label in LABELS if label in batch.labels}, result

    def group_loss(predicted: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums = squared_errors(predicted, batch.labels, batch.atype, program.relative_f)
        return (control.weights * sums[0]).sum(), sums

    # The chain rule is split by hand around the sum over the devices that share frames.
    predicted, pull_back, result = jax.vjp(own_part, state.params, has_aux=True)
    if program.sharers > 1:
        starts = range(0, devices, program.sharers)
        groups = [list(range(start, start + program.sharers)) for start in starts]
        predicted = lax.psum(predicted, AXIS, axis_index_groups=groups)
    slopes, sums = jax.grad(group_loss, has_aux=True)(predicted)
    gradient = pull_back(slopes)[0] if program.with_gradient else None

    found = result.diagnostics
    error, _, reach = result.table_error or jnp.zeros(3, architecture.dtype)
    search = ~found.valid.all(), ~found.complete.all(), found.needed.max(0)
    worst = (*search, error, reach, control.signal)
    if devices > 1:
        gradient, sums = lax.psum((gradient, sums / program.sharers), AXIS)
        worst = lax.pmax(worst, AXIS)
    invalid, incomplete, needed, error, reach, signal = worst
    loss = (control.weights * sums[0]).sum()

    # A gradient that is not finite shows in the next loss, and no state is saved before that.
    sound = jnp.isfinite(loss) & ~invalid & ~incomplete & (error <= TOLERANCE)
    applied = sound & (control.step == state.adam.count)
    if gradient is not None:
        # Not `where`, for which XLA copies the moments instead of updating them in place.
        update = functools.partial(_adam_step, program.optimizer, gradient, control.rate)
        state = lax.cond(applied, update, lambda same: same, state)
    return state, Report(applied, loss, sums, ~invalid, needed, error, reach, signal)


def _adam_step(settings: OptimizerInput, gradient: Params, rate: jax.Array, state: State) -> State:
    if settings.gradient_max_norm:
        gradient = _clipped(gradient, settings.gradient_max_norm)
    adam = optax.scale_by_adam(settings.adam_beta1, settings.adam_beta2, eps=1e-8)
    direction, moments = adam.update(gradient, state.adam)
    return State(jax.tree.map(lambda p, d: p - rate * d, state.params, direction), moments)


def _clipped(gradient: Params, max_norm: float) -> Params:
    norm = optax.tree.norm(gradient)
    # A norm that overflows must stop the run, and not scale the gradient to zero.
    factor = jnp.where(jnp.isfinite(norm), jnp.minimum(1, max_norm / (norm + 1e-6)), jnp.nan)
    return jax.tree.map(lambda array: factor * array, gradient)
