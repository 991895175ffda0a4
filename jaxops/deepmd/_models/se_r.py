"""se_e2_r: a descriptor of distances alone. With s the first column of R̂ and G a slot's net,

features = Σ_k G_k(s_k) / (5·K)
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._neighbors.bits import take
from jaxops.deepmd._models.descriptor import NetsByType, extended
from jaxops.deepmd._models.embedding import Table, embed_directly
from jaxops.deepmd._models.network import Params, Statistics, Tree
from jaxops.deepmd._models.pairs import Pairs, pair_mask


class SeR(NetsByType):
    names = ("se_e2_r", "se_r")
    ncolumns = 1

    @property
    def width(self) -> int:
        return self.neuron[-1]

    def __call__(
        self, params: Params, statistics: Statistics, pairs: Pairs, table: Table | None
    ) -> tuple[jax.Array, Any]:
        # A row's slots are followed by one entry for the empty slots of each type.
        ntypes, listed = self.ntypes, pairs.neighbor_type >= 0
        empty = np.array(self.sel, np.int32) - pairs.count_by_type(ntypes)
        xyz, filled = extended(pairs.xyz, 0, ntypes), extended(listed, False, ntypes)
        number = extended(listed.astype(xyz.dtype), empty, ntypes)
        types = extended(jnp.maximum(pairs.neighbor_type, 0), np.arange(ntypes), ntypes)

        def of_pair(values: Any) -> jax.Array:
            return take(jnp.ravel(values), pairs.centre_type[:, None, None] * ntypes + types)

        s = self.columns(xyz, filled)[0] - of_pair(statistics["davg"])
        s *= of_pair(statistics["inverse_dstd"])
        if self.exclude_types:
            # deepmd-kit gives a shared net the input 0, but leaves out a pair's own net.
            excluded = of_pair(pair_mask(self.exclude_types, ntypes))
            if self.type_one_side:
                s = jnp.where(excluded & filled, 0, s)
            else:
                number = jnp.where(excluded, 0, number)
        nets, most = of_pair(self.net_of_pair), len(s) * ntypes
        embedded = embed_directly(self.layers, params["embedding"], nets, s, most)
        sums = jnp.einsum("bzk,bzkm->bzm", number, embedded, precision="highest")
        return sums * (1 / (5 * sum(self.sel))), None

    def weights_tree(self, params: Params, type_map: Sequence[str]) -> Tree:
        return super().weights_tree(params, type_map) | {"type": "se_r"}

    def growth(self, ratio: float) -> tuple[np.ndarray, bool]:
        return np.full(self.width, 1 / ratio), False  # An empty slot adds G(s), whatever s is.
