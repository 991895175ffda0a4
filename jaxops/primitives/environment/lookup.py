"""Looking rows up by an index, and its transpose, which sums many terms onto each row.

JAX's own transpose of a lookup is a scatter, which drifts over a long sum.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops import define
from jaxops._neighbors.bits import take
from jaxops.primitives.kernels.summation import add_in_float64, add_unsorted


def _summing(add: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def formula(terms: jax.Array, index: jax.Array, *, rows: int) -> jax.Array:
        """The sum of the ``terms`` whose index, clamped as in the lookup, is each row's."""
        row_shape = terms.shape[index.ndim :]
        totals = jnp.zeros_like(terms, shape=(rows, *row_shape))
        clamped = jnp.clip(index, 0, rows - 1).reshape(index.size)
        return add(totals, clamped, terms.reshape(index.size, *row_shape))

    return formula


look_up: define.Operator = define.structured(
    "look_up",
    take,
    infer=lambda table, index: table.update(shape=(*index.shape, *table.shape[1:])),
    jvp=("linear", None),
    transpose=(lambda ct, table, index: sum_by_index(ct, index, rows=table.shape[0]), None),
)
sum_by_index: define.Operator = define.structured(
    "sum_by_index",
    _summing(add_unsorted),
    cpu_formula=_summing(add_in_float64),
    infer=lambda terms, index, *, rows: terms.update(shape=(rows, *terms.shape[index.ndim :])),
    jvp=("linear", None),
    transpose=(lambda ct, terms, index, *, rows: look_up(ct, index), None),
)
