"""Lets ``checkify`` see a zero divisor, though it has rules for JAX's own primitives only."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import define
from jaxops._lod import LoDTensor, rows_of
from jaxops._pallas import in_pallas_kernel
from jaxops._static import is_traced


def shown_to_checkify(result: Any, x: Any, y: Any, *, divides: bool) -> Any:
    """The result, with JAX's remainder and, if it ``divides``, JAX's division traced beside it."""
    rows = rows_of(result)
    if not is_traced(rows) or in_pallas_kernel():
        return result
    floating = jnp.issubdtype(rows.dtype, jnp.floating)
    if not (divides or floating):
        return result
    # A Python integer may be too large to be passed as one.
    number = float if floating else rows.dtype.type
    x, y = (number(v) if isinstance(v, int) else rows_of(v) for v in (x, y))
    rows = _with_stock_operations(rows, x, y, divides=divides)
    return result.with_data(rows) if isinstance(result, LoDTensor) else rows


@define.composite
def _with_stock_operations(result: jax.Array, x: Any, y: Any, *, divides: bool) -> jax.Array:
    x, y = (lax.stop_gradient(jnp.asarray(v).astype(result.dtype)) for v in (x, y))
    stock = [jnp.fmod(x, y)] if jnp.issubdtype(result.dtype, jnp.floating) else []
    if divides:
        stock.append(lax.div(jnp.ones_like(y), y))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for value in stock:
            result = _keep_traced(result, value != 0)  # A bool leaves the result's type as it is.
    return result


# JAX drops an unused value when it differentiates. This uses it until XLA, which drops it then.
_keep_traced = define.elementwise(
    "keep_traced",
    lambda result, unused: result,
    jvp=(lambda tangent, result, unused: tangent, None),
    dtypes="real",
)
