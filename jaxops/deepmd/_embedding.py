"""The embedding nets and their contraction with the environment matrix, computed directly."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops.deepmd._model import Architecture, unstack_net
from jaxops.deepmd._network import Weights, apply_net

# Anything with the signature and the result of `embed_directly` can take its place.
Embed = Callable[[Architecture, Sequence[Weights], dict[int, jax.Array]], dict[int, jax.Array]]


def embed_directly(
    architecture: Architecture, weights: Sequence[Weights], descrpt: dict[int, jax.Array]
) -> dict[int, jax.Array]:
    """A[i, c, m] = mean over slots k of descrpt[i, k, c] * net(descrpt[i, k, 0])[m].

    `weights` is `params["embedding"]`. `descrpt` maps each centre type that is present to its
    atoms' normalised environment matrices (C, K, 4); the result maps it to A (C, 4, M).
    """
    width = architecture.embedding[-1].n_out
    contracted = {}
    for centre, matrix in descrpt.items():
        total = jnp.zeros((len(matrix), 4, width), matrix.dtype)
        for neighbor, slots in enumerate(architecture.slots):
            if architecture.excludes(centre, neighbor):
                continue
            net = unstack_net(weights, architecture.embedding_index(centre, neighbor))
            block = matrix[:, slots]
            embedded = apply_net(architecture.embedding, net, block[..., :1])
            total += jnp.einsum("ikc,ikm->icm", block, embedded, precision="highest")
        contracted[centre] = total / sum(architecture.sel)
    return contracted
