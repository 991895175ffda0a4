from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxops.primitives.environment.moments import polynomial_moments
from tests.primitives.record import Record

EDGES, TYPES, TERMS = np.array([-1.0, -0.25, 0.5, 2.0]), 2, 4
RNG = np.random.default_rng(0)


def moments(types, entries, **sizes):
    return polynomial_moments(jnp.asarray(EDGES, entries.dtype), types, entries, **sizes)


def piece_by_piece(types, entries):
    s, is_type = entries[0], (types[..., None] == np.arange(TYPES)).astype(entries.dtype)
    pieces = []
    for low, high in zip(EDGES[:-1].tolist(), EDGES[1:].tolist(), strict=True):
        x = (2 * s - low - high) / (high - low)
        pieces.append([jnp.where((low <= s) & (s < high), x**d, 0) for d in range(TERMS)])
    return jnp.einsum("wck,ckt,pdck->cwtpd", entries[1:], is_type, jnp.array(pieces))


RECORDS = [
    Record(
        "polynomial_moments",
        partial(moments, ntypes=TYPES, terms=TERMS),
        piece_by_piece,
        RNG.integers(TYPES, size=(2, 5), dtype=np.int32),
        RNG.uniform(-0.9, 1.9, (3, 2, 5)),
        kind="structured",
        dtypes=["float32", "float64"],
        order=3,
    ),
]
