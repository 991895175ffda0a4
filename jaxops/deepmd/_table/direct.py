"""Running a stack of nets directly, on inputs that each name their net."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.bits import take
from jaxops.deepmd._models.network import Layer, Weights, apply_net, select_nets
from jaxops.deepmd._models.pairs import rank_in_group

_LONGEST_RUN = 256


def embed_directly(
    layers: Sequence[Layer], weights: Sequence[Weights], nets: jax.Array, s: jax.Array, most: int
) -> jax.Array:
    """The output (..., M) of the net ``nets[...]`` at ``s[...]``. At `most` so many nets occur.

    The inputs are sorted into runs of equal length that share a net, so that the work does not
    grow with the number of nets, and which nets occur is data.
    """
    count, net = len(weights[0]["w"]), nets.ravel()
    if count == 1:
        return apply_net(layers, select_nets(weights, 0), s.reshape(-1, 1)).reshape(*s.shape, -1)
    most = min(most, count)
    length = min(_LONGEST_RUN, -(-net.size // (8 * most)))
    runs = (net.size + most * (length - 1)) // length
    own_runs = -(-jnp.zeros(count, np.int32).at[net].add(1) // length)
    ends = jnp.cumsum(own_runs, dtype=np.int32)
    place = take(ends - own_runs, net) * length + rank_in_group(net)
    inputs = jnp.zeros(runs * length, s.dtype).at[place].add(s.ravel(), mode="promise_in_bounds")
    net_of_run = (np.arange(runs, dtype=np.int32)[:, None] >= ends).sum(axis=1, dtype=np.int32)
    outputs = apply_net(layers, select_nets(weights, net_of_run), inputs.reshape(runs, length, 1))
    return take(outputs.reshape(runs * length, -1), place).reshape(*s.shape, -1)
