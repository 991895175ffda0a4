"""The tangent kernel J·Jᵀ of a residual in its weights.

A dense layer's gradient for one point is Σ_c a_c ⊗ g_c over the rows c that it multiplies, with a
a row and g the cotangent of its product. So the kernel of points i and j gains
Σ_cd (a_ic·a_jd)(g_ic·g_jd), and that gradient is never formed.
"""

import functools
import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxops._device import platform
from jaxops._differential.dense import dense_p
from jaxops._differential.jaxprs import as_function, inlined, live_equations, walk
from jaxops._differential.series import total
from jaxops._sums import total as summed

# The numbers that a chunk of points may hold: within a CPU's cache for the diagonal, and enough
# for large products in the whole kernel. An accelerator takes 16 times as many.
_DIAGONAL_CHUNK, _GRADIENT_CHUNK = 2**20, 2**25
# A kernel is solved with, which magnifies the rounding of a GPU's fast products.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class _Product(NamedTuple):
    """One operand of an equation, times a weight matrix."""

    weight: int
    operand: int
    result: int
    summed_axis: int  # Of the operand.
    new_axis: int  # Of the result.
    is_transposed: bool


class _Gradients(NamedTuple):
    """Of a point's R residuals. A layer's is Σ_c left[:, c] ⊗ right[:, c]; 1 may stand for R."""

    layers: list[tuple[jax.Array, jax.Array]]  # (R, C, k) and (R, C, n)
    plain: jax.Array  # (R, P), in all other weights


def ntk(residual: Callable[..., Any], diagonal: bool = False) -> Callable[..., jax.Array]:
    """The function of ``(weights, points, *args)`` that gives J·Jᵀ, or only its diagonal.

    J is the Jacobian of ``residual(weights, point, *args)`` in the floating leaves of ``weights``.
    ``points`` is an array or a pytree, with N points along the first axis. The residual is any
    real array or pytree, of R elements in all, and may hold differential operators. The kernel is
    an (N·R, N·R) matrix, whose rows go point by point, and within a point as in ``ravel_pytree``.

    A matrix that is only multiplied with, as in a dense layer, needs no gradient for each point.

    >>> ntk(lambda w, x: w @ x)(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 0.0]])).tolist()
    [[5.0, 3.0], [3.0, 9.0]]
    """
    if not callable(residual):
        raise TypeError(f"ntk: residual must be callable, got {reprlib.repr(residual)}")

    def kernel(weights: Any, points: Any, /, *args: Any, **kwargs: Any) -> jax.Array:
        leaves, tree = jax.tree.flatten(weights)
        floating = [i for i, leaf in enumerate(leaves) if _is_weight(leaf)]
        if not floating:
            raise TypeError(f"ntk: weights must hold a floating array, got {reprlib.repr(weights)}")
        count, points = _count(points), jax.tree.map(jnp.asarray, points)

        def flat(arrays: list[jax.Array], point: Any) -> jax.Array:
            given = dict(zip(floating, arrays, strict=True))
            own = jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
            return _raveled(residual(own, point, *args, **kwargs))

        # Under shard_map, the gradients of weights that all devices share would be summed.
        first, arrays, traced = jax.tree.leaves(points)[0], [leaves[i] for i in floating], []
        arrays = [w + _zeros_beside(first, jax.typeof(w)) for w in arrays]

        def trace(point: Any) -> None:
            traced.append(inlined(jax.make_jaxpr(flat)(arrays, point)))

        jax.eval_shape(jax.vmap(trace), points)  # Only vmap knows the type of one sharded point.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            gradients = functools.partial(_gradients, traced[0], arrays)
            return (_diagonal if diagonal else _whole)(jax.jit(gradients), points, count)

    return kernel


def _is_weight(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)
    return is_array and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _zeros_beside(x: jax.Array, aval: Any) -> jax.Array:
    """Zeros that vary over the devices of a ``shard_map`` as x does."""
    return jnp.broadcast_to(lax.full_like(x, 0, aval.dtype, shape=()), aval.shape)


def _count(points: Any) -> int:
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(points)}
    if len(lengths) != 1 or () in lengths:
        shapes = reprlib.repr(jax.tree.map(np.shape, points))
        raise ValueError(f"ntk: points must be arrays with one first axis, got shapes {shapes}")
    return lengths.pop()[0]


def _raveled(residual: Any) -> jax.Array:
    parts = list(map(jnp.ravel, map(jnp.asarray, jax.tree.leaves(residual))))
    if not parts or not all(jnp.issubdtype(part.dtype, jnp.floating) for part in parts):
        raise TypeError(
            f"ntk: residual must return real floating arrays, got {[str(x.dtype) for x in parts]}; "
            "return a complex one as its real and imaginary parts"
        )
    return jnp.concatenate(parts)


def _products(jaxpr: Any, weights: int) -> dict[int, list[_Product]]:
    """By the equation's id, the products with each matrix that is used for nothing else."""
    # Each view of a matrix: its number, and whether it is transposed.
    views = {v: (i, False) for i, v in enumerate(jaxpr.invars[:weights]) if v.aval.ndim == 2}
    found, others = {}, set[int]()
    for equation in live_equations(jaxpr):
        uses = [None if isinstance(v, Literal) else views.get(v) for v in equation.invars]
        if not any(uses):
            continue
        primitive, params = equation.primitive, equation.params
        avals: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
        is_real = len({x.dtype for x in avals}) == 1 and jnp.issubdtype(
            avals[0].dtype, jnp.floating
        )
        position = next(i for i, use in enumerate(uses) if use)
        weight, is_transposed = uses[position] or (0, False)
        is_alone = is_real and sum(map(bool, uses)) == 1
        if is_alone and primitive in (lax.transpose_p, lax.convert_element_type_p, lax.copy_p):
            swaps = tuple(params.get("permutation", ())) == (1, 0)
            views[equation.outvars[0]] = weight, is_transposed != swaps
        elif is_alone and primitive is dense_p and position == 0:
            rows = range(len(equation.outvars))
            found[id(equation)] = [_Product(weight, i + 1, i, -1, -1, is_transposed) for i in rows]
        elif is_alone and primitive is lax.dot_general_p and _is_dense(params):
            (axis,), (other,) = (
                params["dimension_numbers"][0][i] for i in (position, 1 - position)
            )
            product = _Product(weight, 1 - position, 0, other, -position, is_transposed != axis)
            found[id(equation)] = [product]
        else:
            others.update(use[0] for use in uses if use)
    others.update(views[v][0] for v in jaxpr.outvars if not isinstance(v, Literal) and v in views)
    return {key: own for key, own in found.items() if own[0].weight not in others}


def _is_dense(params: Any) -> bool:
    (summed_axes, _), (batch, _) = params["dimension_numbers"]
    return len(summed_axes) == 1 and not batch


def _gradients(program: Any, weights: list[jax.Array], point: Any) -> _Gradients:
    """One reverse pass for each residual, in the other weights and in a zero added to products."""
    products = _products(program.jaxpr, len(weights))
    equations = [e for e in program.eqns if id(e) in products]
    every = [(e, product) for e in equations for product in products[id(e)]]
    plain = sorted(set(range(len(weights))) - {product.weight for _, product in every})

    def perturbed(offsets: list[jax.Array], others: list[jax.Array]) -> tuple[jax.Array, Any]:
        rows, rest = [], iter(offsets)

        def apply(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
            results = as_function(equation)(*operands)
            for product in products.get(id(equation), ()):
                rows.append(jnp.asarray(operands[product.operand]))
                results[product.result] += next(rest)
            return results

        given = dict(zip(plain, others, strict=True))
        operands = [given.get(i, w) for i, w in enumerate(weights)] + jax.tree.leaves(point)
        return walk(program, operands, apply)[0], rows

    avals = [e.outvars[product.result].aval for e, product in every]
    offsets = [_zeros_beside(weights[0], aval) for aval in avals]
    others = [weights[i] for i in plain]
    y, pull_back, rows = jax.vjp(perturbed, offsets, others, has_aux=True)
    cotangents, slopes = jax.vmap(pull_back)(jnp.diag(jnp.ones_like(y)))

    by_weight: dict[int, list[Any]] = {}
    for (_, product), a, g in zip(every, rows, cotangents, strict=True):
        a = _as_rows(a[None], product.summed_axis)
        g = _as_rows(g, product.new_axis)
        by_weight.setdefault(product.weight, []).append((g, a) if product.is_transposed else (a, g))
    layers = [tuple(map(_joined, zip(*pairs, strict=True))) for pairs in by_weight.values()]
    parts = [x.reshape(len(y), math.prod(x.shape[1:])) for x in slopes]
    parts = [own for x in parts for own in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    dtype = jnp.result_type(y, *parts, *cotangents, jnp.float32)
    return _Gradients(
        jax.tree.map(lambda x: x.astype(dtype), layers),
        jnp.concatenate([jnp.zeros((len(y), 0), dtype), *parts], axis=1, dtype=dtype),
    )


def _as_rows(x: jax.Array, axis: int) -> jax.Array:
    """(R, ...) as (R, C, features), where `axis` counts without R."""
    x = jnp.moveaxis(x, axis + (axis >= 0), -1)
    return x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])


def _joined(parts: Sequence[jax.Array]) -> jax.Array:
    residuals = max(map(len, parts))
    return jnp.concatenate([jnp.broadcast_to(x, (residuals, *x.shape[1:])) for x in parts], axis=1)


def _chunk(shapes: Any, numbers: int, points: Any) -> int | None:
    """How many points have about so many numbers, or None if all do or they are sharded."""
    each = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(shapes))
    size = max(1, numbers * (1 if platform() == "cpu" else 16) // max(1, each))
    first = jax.tree.leaves(points)[0]
    if size >= len(first) or jax.typeof(first).sharding.spec[0]:
        return None
    return math.ceil(len(first) / math.ceil(len(first) / size))


def _in_chunks(points: Any, count: int, size: int) -> Any:
    """The last point fills the last chunk, so that one compilation serves them all."""
    rows = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    return jax.tree.map(lambda x: x[rows], points)


def _diagonal(gradients: Any, points: Any, count: int) -> jax.Array:
    def squares(point: Any) -> jax.Array:
        layers, plain = gradients(point)
        grams = [[_einsum("rck,rdk->rcd", x, x) for x in layer] for layer in layers]
        return total([summed(plain * plain, 1), *(summed(a * g, (1, 2)) for a, g in grams)])

    size = _chunk(jax.eval_shape(jax.vmap(gradients), points), _DIAGONAL_CHUNK, points)
    if size is None:
        return lax.collapse(jax.vmap(squares)(points), 0, 2)
    chunks = lax.map(jax.vmap(squares), _in_chunks(points, count, size))
    return lax.collapse(lax.collapse(chunks, 0, 2)[:count], 0, 2)


def _whole(gradients: Any, points: Any, count: int) -> jax.Array:
    def split(point: Any) -> _Gradients:
        """A small layer's gradient costs less than the pairs of its rows."""
        layers, plain = gradients(point)
        kept, formed = [], [plain]
        for a, g in layers:
            pairs = a.shape[1] * (a.shape[1] + 1) // 2
            by_pairs = pairs * sum(len(x) ** 2 * x.shape[2] for x in (a, g))
            if by_pairs < len(plain) ** 2 * a.shape[2] * g.shape[2]:
                kept.append((a, g))
            else:
                formed.append(lax.collapse(_einsum("rck,rcn->rkn", a, g), 1, 3))
        return _Gradients(kept, jnp.concatenate(formed, axis=1))

    every = jax.vmap(split)(_replicated(points))
    side = count * every.plain.shape[1]

    def rows(points: Any) -> jax.Array:
        return jax.vmap(split)(points).plain

    size = _chunk(every.plain, _GRADIENT_CHUNK, every.plain)
    if size is None:
        kernel = _einsum("irp,jsp->irjs", every.plain, every.plain).reshape(side, side)
    else:
        chunks = _in_chunks(_replicated(points), count, size)

        def band(own: Any) -> jax.Array:
            left = rows(own)
            return lax.map(lambda other: _einsum("irp,jsp->irjs", left, rows(other)), chunks)

        blocks = jnp.moveaxis(lax.map(band, chunks), 1, 3)  # (chunk, i, r, chunk, j, s)
        kernel = lax.collapse(lax.collapse(blocks, 3, 6), 0, 3)[:side, :side]
    if not every.layers:
        return kernel
    half = total(_half_kernel(*layer).reshape(side, side) for layer in every.layers)
    return kernel + (half + half.T)


def _half_kernel(left: jax.Array, right: jax.Array) -> jax.Array:
    """A layer's kernel is this plus its transpose, which saves the pairs of rows with c > d."""
    factors = [jnp.moveaxis(x, 2, 0) for x in (left, right)]

    def of_pair(c: Any, d: Any) -> jax.Array:
        a, g = (_einsum("irk,jsk->irjs", x[c], x[d]) for x in factors)
        return a * g * jnp.where(c == d, 0.5, 1).astype(a.dtype)

    pairs = np.array(np.triu_indices(left.shape[2]), np.int32)
    start = jnp.zeros_like(of_pair(0, 0))
    return lax.scan(lambda half, pair: (half + of_pair(*pair), None), start, tuple(pairs))[0]


def _replicated(points: Any) -> Any:
    """Each point meets every other, so explicitly sharded ones are gathered first."""

    def whole(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        everywhere = sharding.update(spec=jax.sharding.PartitionSpec())
        return jax.sharding.reshard(x, everywhere) if any(sharding.spec) else x

    return jax.tree.map(whole, points)
