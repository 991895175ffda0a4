"""Sums of powers over an atom's neighbours, which let a table replace an embedding net.

An embedding G is a function of the single number s. Given it as polynomials,
G(s) = Σ_d table[type, piece(s), d]·x(s)ᵈ, the sum over the neighbours k moves inside:

    Σ_k weight[c, k]·G(s[k]) = Σ_{type, piece, d} moments[c, type, piece, d]·table[type, piece, d]

The moments depend on the geometry alone, so no net runs for a neighbour, in training either.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from jaxops import define
from jaxops._device import cpu_barrier
from jaxops._sums import broadcast_like, fenced


def polynomial_moments(
    edges: jax.Array, types: jax.Array, entries: jax.Array, *, ntypes: int, terms: int
) -> jax.Array:
    """The moments (C, W, ntypes, P, terms) of C atoms with K neighbours of ``types`` (C, K).

    ``entries`` (1 + W, C, K) holds s and then W weights. x runs from -1 to 1 over each of the P
    pieces between ``edges``, which have no derivative. The outer pieces extend beyond them.

    >>> entries = jnp.array([0.5, 4.0]).reshape(2, 1, 1)
    >>> edges, types = jnp.array([-1.0, 1.0]), jnp.zeros((1, 1), int)
    >>> polynomial_moments(edges, types, entries, ntypes=1, terms=3).ravel().tolist()
    [4.0, 2.0, 1.0]
    """
    return _moments(edges, types, entries, ntypes=ntypes, terms=terms)


def piece_of(edges: jax.Array, s: jax.Array) -> jax.Array:
    """The index of the piece that serves each s."""
    return sum(
        ((s >= edges[i]).astype(np.int32) for i in range(1, len(edges) - 1)),
        start=jnp.zeros_like(s, np.int32),
    )


class _Places(NamedTuple):
    row: jax.Array  # (W, C, K), among all (atom, weight, neighbour type, piece).
    x: jax.Array
    dx_ds: jax.Array


# The barriers here keep XLA from fusing a step into a lookup or a wider loop, which would compute
# it again for every element and leave it unvectorised.


def _locate(edges: jax.Array, types: jax.Array, entries: jax.Array, ntypes: int) -> _Places:
    edges, pieces, s = lax.stop_gradient(edges), len(edges) - 1, entries[0]
    piece = cpu_barrier(piece_of(edges, s))
    centre, dx_ds = (
        _look_up(x, piece) for x in ((edges[1:] + edges[:-1]) / 2, 2 / jnp.diff(edges))
    )
    weight, atom = (lax.broadcasted_iota(np.int32, entries[1:].shape, axis) for axis in (0, 1))
    block = (atom * (len(entries) - 1) + weight) * ntypes + types.astype(np.int32)[None]
    return _Places(block * pieces + piece[None], *cpu_barrier(((s - centre) * dx_ds, dx_ds)))


def _look_up(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _powers(x: jax.Array, terms: int, order: int = 0) -> jax.Array:
    """The derivative of xᵈ of order 0 or 1, as (1, C, K, terms).

    Selects on the degree vectorise; a stack of powers does not.
    """
    degree = np.arange(terms).reshape(1, 1, 1, terms)
    exponent, square = np.maximum(degree - order, 0), x[None, ..., None]
    result = jnp.broadcast_to((degree**order).astype(x.dtype), (1, *x.shape, terms))
    for bit in range((terms - 1).bit_length()):
        result, square = jnp.where(exponent >> bit & 1, result * square, result), square * square
    return cpu_barrier(result)


def _weighted(weights: jax.Array, powers: jax.Array) -> jax.Array:
    shape = (*weights.shape, powers.shape[-1])
    weights, powers = (fenced(jnp.broadcast_to(x, shape)) for x in (weights[..., None], powers))
    return weights * powers


def _accumulate(edges: jax.Array, row: jax.Array, values: jax.Array, ntypes: int) -> jax.Array:
    weights, atoms, _, terms = values.shape
    rows = jnp.zeros((atoms * weights * ntypes * (len(edges) - 1), terms), values.dtype)
    added = rows.at[row].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    return added.reshape(atoms, weights, ntypes, len(edges) - 1, terms)


def _formula(
    edges: jax.Array, types: jax.Array, entries: jax.Array, *, ntypes: int, terms: int
) -> jax.Array:
    row, x, _ = _locate(edges, types, entries, ntypes)
    return _accumulate(edges, row, _weighted(entries[1:], _powers(x, terms)), ntypes)


def _infer(edges: Any, types: Any, entries: Any, *_: Any, ntypes: int, terms: int) -> Any:
    if entries.ndim != 3 or entries.shape[1:] != types.shape or entries.dtype != edges.dtype:
        raise ValueError(
            f"polynomial_moments: entries must have the shape (1 + W, *{types.shape}) of types and "
            f"the dtype {edges.dtype} of edges, got {entries.shape} and {entries.dtype}"
        )
    shape = (types.shape[0], entries.shape[0] - 1, ntypes, edges.shape[0] - 1, terms)
    return ShapeDtypeStruct(shape, entries.dtype)


def _push(
    edges: jax.Array,
    types: jax.Array,
    entries: jax.Array,
    tangent: jax.Array,
    *,
    ntypes: int,
    terms: int,
) -> jax.Array:
    """The moments' tangent. Its two terms share one pass."""
    row, x, dx_ds = _locate(edges, types, entries, ntypes)
    dx = broadcast_like((tangent[0] * dx_ds)[None], entries[1:])
    along_s = _weighted(entries[1:] * dx, _powers(x, terms, order=1))
    return _accumulate(edges, row, _weighted(tangent[1:], _powers(x, terms)) + along_s, ntypes)


def _pull(
    edges: jax.Array,
    types: jax.Array,
    entries: jax.Array,
    cotangent: jax.Array,
    *,
    ntypes: int,
    terms: int,
) -> jax.Array:
    """The transpose of `_push`: each neighbour's polynomials and their slopes, by Horner's rule."""
    row, x, dx_ds = _locate(edges, types, entries, ntypes)
    coefficients = cpu_barrier(_look_up(cotangent.reshape(-1, terms), row))
    value, slope = coefficients[..., -1], jnp.zeros_like(entries[1:])
    x = broadcast_like(x[None], value)
    for d in reversed(range(terms - 1)):
        value, slope = value * x + coefficients[..., d], slope * x + value
    value, weighted = cpu_barrier((value, slope * entries[1:]))
    return jnp.concatenate([(sum(jnp.unstack(weighted)) * dx_ds)[None], value])


def _through_formula(formula: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The rule for ``entries``, which only Hessians in the coordinates need."""

    def rule(
        tangent: Any, _: Any, edges: Any, types: Any, entries: Any, linear: Any, **params: Any
    ) -> Any:
        moved = functools.partial(formula, edges, types, **params)
        return jax.jvp(lambda entries: moved(entries, linear), (entries,), (tangent,))[1]

    return rule


_moments: define.Operator = define.structured(
    "polynomial_moments",
    _formula,
    infer=_infer,
    jvp=(
        None,
        None,
        lambda tangent, _, *operands, **params: _moments_jvp(*operands, tangent, **params),
    ),
)
_moments_jvp: define.Operator = define.structured(
    "polynomial_moments_jvp",
    _push,
    infer=_infer,
    jvp=(None, None, _through_formula(_push), "linear"),
    transpose=(
        None,
        None,
        None,
        lambda ct, *operands, **params: _moments_vjp(*operands[:3], ct, **params),
    ),
)
_moments_vjp: define.Operator = define.structured(
    "polynomial_moments_grad",
    _pull,
    infer=lambda edges, types, entries, _, **params: entries,
    jvp=(None, None, _through_formula(_pull), "linear"),
    transpose=(
        None,
        None,
        None,
        lambda ct, *operands, **params: _moments_jvp(*operands[:3], ct, **params),
    ),
)
