"""The compiled training step."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxops.deepmd._config import OptimizerInput
from jaxops.deepmd._data import LABELS
from jaxops.deepmd._engine.partition import tabulate
from jaxops.deepmd._engine.predict import predict
from jaxops.deepmd._jit import outermost_jit
from jaxops.deepmd._models.model import Architecture, Operands
from jaxops.deepmd._models.network import Params, Statistics
from jaxops.deepmd._table.tabulated import TableError
from jaxops.deepmd._training.devices import AXIS
from jaxops.deepmd._training.embedding import TRAINING_TOLERANCE
from jaxops.deepmd._training.loss import squared_errors
from jaxops.deepmd._training.padding import Share, Targets
from jaxops.deepmd._training.shapes import Shape
from jaxops.primitives.environment.lookup import sum_by_index

# A step with this number is never due, so it only reports.
DRY_RUN = -1


@dataclass(frozen=True)
class Program:
    """Everything that is static in a step, apart from the shapes of its arrays."""

    architecture: Architecture
    optimizer: OptimizerInput
    relative_f: float | None
    shape: Shape
    mesh: Mesh
    with_gradient: bool = True


class State(NamedTuple):
    """What training changes. Adam's count is the number of steps applied."""

    params: Params  # Stacked, unless the tiles' types are fixed.
    adam: optax.ScaleByAdamState


class Control(NamedTuple):
    """The host's scalars for one step."""

    step: Any
    rate: Any
    weights: Any  # The factor of each sum of squares in the loss.
    signal: Any  # Passed through the step so that all processes stop at the same one.


class Report(NamedTuple):
    """What a step found, before its update. All devices have the same report."""

    applied: Any
    loss: Any
    sums: Any
    table_error: TableError
    signal: Any


@functools.partial(outermost_jit, static_argnums=0, donate_argnums=1)
def train_step(
    program: Program,
    state: State,
    statistics: Statistics,
    edges: jax.Array | None,
    batch: tuple[Share, Targets, Control],
) -> tuple[State, Report]:
    """Apply one Adam step, unless it is faulty or out of turn. `batch` has a row for each device.

    The host need not wait for a report before it issues the next step: after one that is
    refused, those behind it are out of turn and change nothing either.
    """
    step = functools.partial(_device_step, program)
    if program.mesh.size > 1:
        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        specs = (whole, whole, whole, split)
        step = jax.shard_map(  # type: ignore[assignment]
            step, mesh=program.mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
    return step(state, statistics, edges, batch)


def _device_step(
    program: Program,
    state: State,
    statistics: Statistics,
    edges: jax.Array | None,
    batch: tuple[Share, Targets, Control],
) -> tuple[State, Report]:
    share, targets, control = jax.tree.map(lambda rows: rows[0], batch)
    a, shape, is_shared = program.architecture, program.shape, program.mesh.size > 1

    def own_part(params: Params) -> tuple[dict[str, jax.Array], TableError]:
        params = jax.tree.map(
            lambda array, trained: array if trained else lax.stop_gradient(array),
            params,
            a.trainable(stacked=shape.tiling.fixed_types is None),
        )
        table = None if edges is None else tabulate(a, params, edges)
        model = Operands(params, statistics, table)
        result = predict(a, model, *share, tiling=shape.tiling, natoms=shape.atoms)
        predicted = {
            "energy": sum_by_index(result.atom_energy, targets.frame, rows=shape.frames),
            "force": result.force,
            "virial": sum_by_index(result.virial, targets.frame, rows=shape.frames),
            "atom_energy": result.atom_energy,
        }
        return {x: predicted[x] for x in LABELS if x in targets.labels}, result.table_error

    def weighted_loss(predicted: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums = squared_errors(predicted, targets.labels, targets.natoms, program.relative_f)
        return (control.weights * sums[0]).sum(), sums

    # The chain rule is split by hand around the sum over the devices.
    predicted, pull_back, error = jax.vjp(own_part, state.params, has_aux=True)
    signal = control.signal
    if is_shared:
        predicted, (error, signal) = lax.psum(predicted, AXIS), lax.pmax((error, signal), AXIS)
    (loss, sums), slopes = jax.value_and_grad(weighted_loss, has_aux=True)(predicted)
    gradient = pull_back(slopes)[0] if program.with_gradient else None
    if is_shared:
        gradient = lax.psum(gradient, AXIS)

    # A gradient that is not finite shows in the next loss, and no state is saved before that.
    sound = jnp.isfinite(loss) & (error.force <= TRAINING_TOLERANCE)
    applied = sound & (control.step == state.adam.count)
    if gradient is not None:
        # Not `where`, for which XLA copies the moments instead of updating them in place.
        update = functools.partial(_adam_step, program.optimizer, gradient, control.rate)
        state = lax.cond(applied, update, lambda same: same, state)
    return state, Report(applied, loss, sums, error, signal)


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
