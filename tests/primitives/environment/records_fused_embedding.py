import jax.numpy as jnp
import numpy as np
from jaxops.primitives.environment.fused_embedding import fused_embedding

from tests.primitives.record import Record

EDGES, SEL = np.array([-1.0, -0.25, 0.5, 2.0]), (2, 3)
RNG = np.random.default_rng(0)


def fused(table, descrpt):
    return fused_embedding(table, jnp.asarray(EDGES, table.dtype), descrpt, sel=SEL)


def neighbor_by_neighbor(table, descrpt):
    s, kinds, embedded = descrpt[0, ..., None], np.repeat([0, 1], SEL), 0
    for piece, (low, high) in enumerate(zip(EDGES[:-1].tolist(), EDGES[1:].tolist(), strict=True)):
        x = (2 * s - low - high) / (high - low)
        value = sum(table[kinds, piece, d] * x**d for d in range(table.shape[2]))
        embedded += jnp.where((low <= s) & (s < high), value, 0)
    return jnp.einsum("cik,ikm->icm", descrpt, embedded)


RECORDS = [
    Record(
        "fused_embedding",
        fused,
        neighbor_by_neighbor,
        RNG.normal(size=(2, 3, 4, 2)),
        RNG.uniform(-0.9, 1.9, (4, 2, 5)),
        kind="structured",
        dtypes=["float32", "float64"],
        order=3,
    ),
]
