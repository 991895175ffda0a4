"""The embedding nets and their contraction with the environment matrix, computed directly."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import unstack_net
from jaxops.deepmd._model.network import Weights, apply_net


def embed_directly(
    architecture: Architecture, weights: Sequence[Weights], descrpt: jax.Array, kinds: np.ndarray
) -> jax.Array:
    """A[i, c, m] = mean over slots k of descrpt[c, i, k] * net(descrpt[0, i, k])[m].

    `weights` is `params["embedding"]`, `descrpt` (4, C, K) the normalised environment matrices,
    and `kinds` (C,) the type of each centre.
    """
    # All centre types go through at once, so that the time to compile is linear in the types.
    a, matrix = architecture, jnp.moveaxis(descrpt, 0, -1)
    total = jnp.zeros((len(matrix), 4, a.embedding[-1].n_out), matrix.dtype)
    for neighbor, slots in enumerate(a.slots):
        nets = np.array([a.embedding_index(centre, neighbor) for centre in kinds])
        block = matrix[:, slots]
        embedded = apply_net(a.embedding, _weights_for_rows(weights, nets), block[..., :1])
        total += jnp.einsum("ikc,ikm->icm", block, embedded, precision="highest")
    return total / sum(a.sel)


def _weights_for_rows(weights: Sequence[Weights], nets: np.ndarray) -> list[Weights]:
    """The weights of net `nets[i]` for row i, shaped to broadcast over that row's slots."""
    if (nets == nets[0]).all():
        return unstack_net(weights, int(nets[0]))
    return [
        {
            name: array[nets] if name == "w" else array[nets][:, None]
            for name, array in layer.items()
        }
        for layer in weights
    ]
