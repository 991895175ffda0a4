"""The fitting nets, and how `atom_ener` fixes the energy of an isolated atom."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.direct_embedding import embed_directly
from jaxops.deepmd._model.model import Model, Params, Statistics
from jaxops.deepmd._model.network import apply_net


def fit(architecture: Architecture, params: Params, kind: int, contracted: jax.Array) -> jax.Array:
    """The outputs (C,) of one type's net for its atoms' contracted embeddings (C, 4, M)."""
    axes = contracted[..., : architecture.axis_neuron]
    descriptor = jnp.einsum("icm,icp->imp", contracted, axes, precision="highest")
    descriptor = descriptor.reshape(len(contracted), -1)
    return apply_net(architecture.fitting, params["fitting"][kind], descriptor)[:, 0]


def isolated_outputs(
    architecture: Architecture, params: Params, statistics: Statistics
) -> dict[int, jax.Array]:
    """Each pinned type's output for an atom without neighbours.

    It is subtracted from every atom of that type, so an isolated one has exactly its bias.
    """
    a = architecture
    if a.set_davg_zero or not a.pinned_types:
        return _outputs_at_zero(a, params, a.pinned_types)
    kinds = np.array(a.pinned_types)
    empty_slots = jnp.asarray(-statistics.davg[kinds] / statistics.dstd[kinds], a.dtype)
    contracted = embed_directly(a, params["embedding"], jnp.moveaxis(empty_slots, -1, 0), kinds)
    return {t: fit(a, params, t, contracted[i, None])[0] for i, t in enumerate(a.pinned_types)}


def bias_shift(model: Model, zeroed_types: Sequence[int]) -> np.ndarray:
    """How much larger the bias (T,) is here than under deepmd-kit's rule, for equal energies.

    That rule, which format 1 shares, subtracts the output of `zeroed_types` for a zero descriptor.
    An isolated atom has that descriptor only if davg is zero.
    """
    a, shift = model.architecture, np.zeros(model.architecture.ntypes)
    pinned = list(a.pinned_types)
    if list(zeroed_types) == pinned and not np.asarray(model.statistics.davg)[pinned].any():
        return shift
    wide = replace(a, dtype="float64") if a.can_use_float64 else a

    @jax.jit
    def both(params: Params, statistics: Statistics) -> tuple[dict[int, jax.Array], ...]:
        params = jax.tree.map(lambda array: array.astype(wide.dtype), params)
        ours = isolated_outputs(wide, params, statistics)
        return ours, _outputs_at_zero(wide, params, zeroed_types)

    with jax.enable_x64(a.can_use_float64):
        ours, theirs = jax.device_get(both(model.params, model.statistics))
    return np.array([float(ours.get(t, 0)) - float(theirs.get(t, 0)) for t in range(a.ntypes)])


def _outputs_at_zero(
    architecture: Architecture, params: Params, kinds: Sequence[int]
) -> dict[int, jax.Array]:
    zero = jnp.zeros((1, 4, architecture.embedding[-1].n_out), architecture.dtype)
    return {kind: fit(architecture, params, kind, zero)[0] for kind in kinds}
