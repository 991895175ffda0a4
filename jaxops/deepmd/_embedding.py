"""The embedding nets and their contraction with the environment matrix, computed directly."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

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
    a, sizes = architecture, [len(rows) for rows in descrpt.values()]
    # All centre types go through at once, so that the time to compile is linear in the types.
    matrix = jnp.concatenate(list(descrpt.values()))
    total = jnp.zeros((len(matrix), 4, a.embedding[-1].n_out), matrix.dtype)
    for neighbor, slots in enumerate(a.slots):
        nets = np.repeat([a.embedding_index(centre, neighbor) for centre in descrpt], sizes)
        included = np.repeat([not a.excludes(centre, neighbor) for centre in descrpt], sizes)
        if not included.any():
            continue
        block = matrix[:, slots]
        embedded = apply_net(a.embedding, _weights_for_rows(weights, nets), block[..., :1])
        part = jnp.einsum("ikc,ikm->icm", block, embedded, precision="highest")
        total += part if included.all() else jnp.where(included[:, None, None], part, 0)
    parts = jnp.split(total / sum(a.sel), np.cumsum(sizes)[:-1])
    return dict(zip(descrpt, parts, strict=True))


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
