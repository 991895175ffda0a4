"""se_a's embedding and its contraction as one operator, with no network in the per-neighbour work.

The embedding G is a function of the single number s = descrpt[0, i, k]. Given it as polynomials,
G(s) = Σ_d table[piece(s), d]·x(s)ᵈ, the sum over neighbours moves inside:

    A[i, c] = Σ_k descrpt[c, i, k]·G(s) = Σ_{piece, d} moments[i, c, piece, d]·table[piece, d]

The moments depend on the geometry alone, and A is linear in the table, through which the gradient
of a training loss reaches the network's weights.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jaxops import define
from jaxops._neighbors.slots import slot_types

Sel = tuple[int, ...]


def fused_embedding(
    table: jax.Array, edges: jax.Array, descrpt: jax.Array, *, sel: Sel
) -> jax.Array:
    """A (C, 4, M) from ``table`` (T, P, D, M), ``edges`` (P + 1,) and ``descrpt`` (4, C, K).

    Neighbour type t owns ``sel[t]`` of the K slots and has the polynomials ``table[t]``, constant
    term first, in an x that runs from -1 to 1 over each piece. The outer pieces extend beyond the
    edges, which have no derivative.

    >>> identity = jnp.array([0.0, 1.0]).reshape(1, 1, 2, 1)  # G(s) = s on [-1, 1].
    >>> descrpt = jnp.array([0.5, 1.0, 2.0, 4.0]).reshape(4, 1, 1)
    >>> fused_embedding(identity, jnp.array([-1.0, 1.0]), descrpt, sel=(1,)).ravel().tolist()
    [0.25, 0.5, 1.0, 2.0]
    """
    return _fused_embedding(table, edges, descrpt, sel=sel)[0]


def piece_of(edges: jax.Array, s: jax.Array) -> jax.Array:
    """The index of the piece that serves each s."""
    return sum(
        ((s >= edges[i]).astype(np.int32) for i in range(1, len(edges) - 1)),
        start=jnp.zeros_like(s, np.int32),
    )


class _Places(NamedTuple):
    row: jax.Array  # Among all (atom, neighbour type, piece).
    x: jax.Array
    dx_ds: jax.Array


def _locate(edges: jax.Array, descrpt: jax.Array, sel: Sel) -> _Places:
    edges, s, pieces = jax.lax.stop_gradient(edges), descrpt[0], len(edges) - 1
    piece = piece_of(edges, s)
    centre, dx_ds = (
        values.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for values in ((edges[1:] + edges[:-1]) / 2, 2 / jnp.diff(edges))
    )
    block = jnp.arange(s.shape[0], dtype=np.int32)[:, None] * len(sel) + slot_types(sel)
    return _Places(block * pieces + piece, (s - centre) * dx_ds, dx_ds)


def _outer(weights: jax.Array, x: jax.Array, terms: int, order: int = 0) -> jax.Array:
    """For each slot, a row of weights[c] times the derivative of xᵈ of the given order, 0 or 1.

    Selects on the position in the row vectorise; a stack of powers does not.
    """
    column, degree = np.divmod(np.arange(4 * terms), terms)
    exponent = np.maximum(degree - order, 0)
    result, square = weights[0].reshape(-1, 1), x.reshape(-1, 1)
    for c in range(1, 4):
        result = jnp.where(column == c, weights[c].reshape(-1, 1), result)
    for bit in range((terms - 1).bit_length()):
        result, square = jnp.where(exponent >> bit & 1, result * square, result), square * square
    return result * degree.astype(x.dtype) if order else result


def _moments_shape(edges: Any, descrpt: Any, sel: Sel, terms: int) -> tuple[Any, ...]:
    return descrpt.shape[1], len(sel), edges.shape[0] - 1, 4, terms


def _accumulate(shape: tuple[Any, ...], row: jax.Array, values: jax.Array) -> jax.Array:
    rows = jnp.zeros((shape[0] * shape[1] * shape[2], values.shape[1]), values.dtype)
    added = rows.at[row.ravel()].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    return added.reshape(shape)


def _contract(moments: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.einsum("itpcd,tpdm->icm", moments, table, precision="highest")


def _formula(table: jax.Array, edges: jax.Array, descrpt: jax.Array, *, sel: Sel) -> Any:
    terms, (row, x, _) = table.shape[2], _locate(edges, descrpt, sel)
    values = _outer(descrpt, x, terms)
    moments = _accumulate(_moments_shape(edges, descrpt, sel, terms), row, values)
    return _contract(moments, table), moments


def _infer(table: Any, edges: Any, descrpt: Any, *, sel: Sel) -> Any:
    def require(holds: bool, argument: str, expected: str, value: Any) -> None:
        if not (holds and value.dtype == table.dtype and jnp.issubdtype(value.dtype, jnp.floating)):
            raise ValueError(
                f"fused_embedding: {argument} must have shape {expected} and the table's floating "
                f"dtype, got {value.shape} and {value.dtype}"
            )

    require(
        table.ndim == 4 and table.shape[0] == len(sel), "table", f"({len(sel)}, P, D, M)", table
    )
    require(edges.shape == (table.shape[1] + 1,), "edges", f"({table.shape[1] + 1},)", edges)
    require(
        descrpt.shape[::2] == (4, sum(sel)) and descrpt.ndim == 3,
        "descrpt",
        f"(4, C, {sum(sel)})",
        descrpt,
    )
    return (
        ShapeDtypeStruct((descrpt.shape[1], 4, table.shape[3]), table.dtype),
        ShapeDtypeStruct(_moments_shape(edges, descrpt, sel, table.shape[2]), table.dtype),
    )


def _descrpt_rule(tangent: Any, _: Any, table: Any, edges: Any, descrpt: Any, *, sel: Sel) -> Any:
    d_moments = _moments_jvp(edges, descrpt, tangent, sel=sel, terms=table.shape[2])
    return _contract(d_moments, table), d_moments


def _push(edges: jax.Array, descrpt: jax.Array, tangent: jax.Array, *, sel: Sel, terms: int) -> Any:
    """The moments' tangent. Its two terms share one pass."""
    row, x, dx_ds = _locate(edges, descrpt, sel)
    values = _outer(tangent, x, terms) + _outer(descrpt * (tangent[0] * dx_ds), x, terms, order=1)
    return _accumulate(_moments_shape(edges, descrpt, sel, terms), row, values)


def _pull(
    edges: jax.Array, descrpt: jax.Array, cotangent: jax.Array, *, sel: Sel, terms: int
) -> Any:
    """The transpose of `_push`: each slot's four polynomials and their slopes, by Horner's rule."""
    row, x, dx_ds = _locate(edges, descrpt, sel)
    coefficients = (
        cotangent.reshape(-1, 4, terms)
        .at[row]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    values, along_s = [], jnp.zeros_like(x)
    for c in range(4):
        value, slope = coefficients[..., c, -1], jnp.zeros_like(x)
        for d in reversed(range(terms - 1)):
            value, slope = value * x + coefficients[..., c, d], slope * x + value
        values.append(value)
        along_s += slope * descrpt[c]
    return jnp.stack([values[0] + along_s * dx_ds, *values[1:]])


def _through_formula(formula: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The rule for ``descrpt``, which only Hessians in the coordinates need."""

    def rule(tangent: Any, _: Any, edges: Any, descrpt: Any, linear: Any, **params: Any) -> Any:
        moved = functools.partial(formula, edges, **params)
        return jax.jvp(lambda descrpt: moved(descrpt, linear), (descrpt,), (tangent,))[1]

    return rule


_fused_embedding = define.structured(
    "fused_embedding",
    _formula,
    infer=_infer,
    outputs=2,  # The moments come along, so that the rule for the table need not find them again.
    jvp=(lambda d, result, *_, sel: (_contract(result[1], d), None), None, _descrpt_rule),
)
_moments_jvp: define.Operator = define.structured(
    "fused_embedding_jvp",
    _push,
    infer=lambda edges, descrpt, _, *, sel, terms: ShapeDtypeStruct(
        _moments_shape(edges, descrpt, sel, terms), descrpt.dtype
    ),
    jvp=(None, _through_formula(_push), "linear"),
    transpose=(None, None, lambda ct, edges, x, _, **params: _moments_vjp(edges, x, ct, **params)),
)
_moments_vjp: define.Operator = define.structured(
    "fused_embedding_grad",
    _pull,
    infer=lambda edges, descrpt, _, **params: descrpt,
    jvp=(None, _through_formula(_pull), "linear"),
    transpose=(None, None, lambda ct, edges, x, _, **params: _moments_jvp(edges, x, ct, **params)),
)
