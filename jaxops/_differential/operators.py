"""The public differential operators."""

import contextlib
import functools
import itertools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._differential.algebra import VALUE, Algebra, Block, FrozenPolynomial, algebra_for
from jaxops._differential.equations import is_inexact
from jaxops._differential.interpreter import evaluate_written
from jaxops._differential.mixing import is_plainly_elementwise, mixes, speeds_for
from jaxops._differential.polynomials import (
    checked_index,
    checked_term,
    for_point,
    power_of_laplacian,
    size_of,
)
from jaxops._differential.series import Series, channels_of, scaled, total, value_of, zeros
from jaxops._operands import check_array
from jaxops._static import is_integer, is_traced

Term = Sequence[int] | Sequence[str | tuple[Any, ...]] | Mapping[Any, float]
# From x to the polynomials of the operators.
Polynomials = Callable[[Any], tuple[FrozenPolynomial, ...]]


def laplacian(f: Callable[..., Any], argnum: int = 0) -> Callable[..., Any]:
    """The function that gives Σᵢ ∂²f/∂xᵢ², over all elements of x, in one pass through ``f``.

    ``f`` is any JAX function. Its result may be a pytree, and the Laplacian has the same structure
    and shapes. x is the positional argument ``argnum``: a real floating array of any shape, or a
    pytree of them. The other arguments may be anything. Map over points with ``jax.vmap``, and
    train through the result with ``jax.grad``.

    >>> float(laplacian(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0])))
    18.0
    """
    function = _operator("laplacian", f, argnum, lambda x: power_of_laplacian(1, size_of(x)))
    return _like(f, lambda *args, **kwargs: function(*args, **kwargs)[0])


def biharmonic(f: Callable[..., Any], argnum: int = 0) -> Callable[..., Any]:
    """The function that gives Σᵢⱼ ∂⁴f/∂xᵢ²∂xⱼ², the Laplacian of the Laplacian, in one pass.

    Arguments and results are as for `laplacian`.

    >>> float(biharmonic(lambda x: (x[0] * x[1]) ** 2)(jnp.ones(2)))
    8.0
    """
    function = _operator("biharmonic", f, argnum, lambda x: power_of_laplacian(2, size_of(x)))
    return _like(f, lambda *args, **kwargs: function(*args, **kwargs)[0])


def partials(
    f: Callable[..., Any], *terms: Term, argnum: int = 0
) -> Callable[..., tuple[Any, ...]]:
    """The function that gives a tuple of partial derivatives of ``f``, all in one pass.

    A term is a multi-index, with a derivative's order for each element of x. For a dict, whose
    order JAX does not keep, it names a coordinate for each differentiation: ``("x", "x")`` is
    ∂²/∂x², and ``()`` is f itself. A coordinate that lies deeper is named by its path, such as
    ``("position", 0)``. A mapping from terms to constant coefficients stands for their sum, which
    is often cheaper than its parts. ``f`` and ``argnum`` are as for `laplacian`.

    >>> def u(x):
    ...     return x[0] ** 2 * x[1] ** 3
    >>> [float(y) for y in partials(u, (0, 0), (1, 0), {(2, 0): 1, (0, 2): -4})(jnp.ones(2))]
    [1.0, 2.0, -22.0]
    >>> float(partials(lambda z: z["t"] * z["x"] ** 3, ("x", "x"))({"x": 1.0, "t": 2.0})[0])
    12.0
    """
    if not terms:
        raise TypeError("partials: give at least one multi-index after f, such as (2, 0)")
    sums = list(map(checked_term, terms))
    return _like(f, _operator("partials", f, argnum, functools.partial(for_point, sums)))


def derivatives(f: Callable[..., Any], order: int) -> Callable[..., tuple[Any, ...]]:
    """The function that gives f, f′, …, f⁽ⁿ⁾ of an elementwise ``f``, at every element of x.

    x is the first argument, of any shape. The orders share their work, such as an exponential.
    An ``f`` that mixes the elements raises ``ValueError``, or gives NaN where values are traced.

    >>> import jaxops
    >>> [float(y) for y in derivatives(jaxops.tanh, 3)(0.0)]
    [0.0, 1.0, -0.0, -2.0]
    """
    _check_callable("derivatives", f)
    (order,) = checked_index("derivatives: order", [order], order)
    polynomials = for_point([{(n,): 1} for n in range(order + 1)], 0.0)

    def function(x: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        x = _checked_point("derivatives", x)
        algebra = algebra_for(polynomials)
        traced = _traced("derivatives", lambda x: f(x, *args, **kwargs), [x])
        for y in jax.tree.leaves(traced.shapes):
            if y.shape != x.shape:
                raise ValueError(
                    f"derivatives: f must be elementwise, but gives shape {y.shape} "
                    f"for x of shape {x.shape}"
                )

        def along(speeds: jax.Array) -> tuple[Any, ...]:
            seeds = dict.fromkeys(algebra.blocks(1), speeds)
            return _one_pass(traced, algebra, polynomials, [x], [seeds])

        with _standard_promotion():
            ones = zeros(x) + 1
            if order == 0 or x.size in (0, 1) or is_plainly_elementwise(traced.jaxpr):
                return along(ones)
            speeds = ones * speeds_for(x)
            both = jax.vmap(along)(jnp.stack([ones, speeds]))
            together, apart = (jax.tree.map(operator.itemgetter(i), both) for i in range(2))
            refused = mixes(speeds, together, apart)
            if not is_traced(refused) and refused:
                raise ValueError(
                    "derivatives: f must be elementwise, but an element of its result depends on "
                    "other elements of x; use partials, or jax.vmap over a function of one element"
                )
            return jax.tree.map(lambda y: y * jnp.where(refused, jnp.nan, 1.0), together)

    return _like(f, function)


def _like(f: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the name is taken over: ``functools.wraps`` would also copy a model's attributes."""
    function.__name__ = getattr(f, "__name__", function.__name__)
    return function


def _operator(
    name: str, f: Callable[..., Any], argnum: int, polynomials_for: Polynomials
) -> Callable[..., tuple[Any, ...]]:
    _check_callable(name, f)
    if not is_integer(argnum):
        raise TypeError(f"{name}: argnum must be an integer, got {reprlib.repr(argnum)}")

    def function(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not -len(args) <= argnum < len(args):
            raise TypeError(
                f"{name}: argnum is {argnum}, but the call has {len(args)} positional arguments"
            )
        leaves, tree = jax.tree.flatten(args[argnum])
        leaves = [_checked_point(name, leaf) for leaf in leaves]
        polynomials = polynomials_for(jax.tree.unflatten(tree, leaves))
        algebra = algebra_for(polynomials)

        def of_leaves(*leaves: jax.Array) -> Any:
            arguments = list(args)
            arguments[argnum] = jax.tree.unflatten(tree, leaves)
            return f(*arguments, **kwargs)

        traced = _traced(name, of_leaves, leaves)
        with _standard_promotion():
            return _one_pass(traced, algebra, polynomials, leaves, _seeds(algebra, leaves))

    return function


class _Traced(NamedTuple):
    jaxpr: Any
    shapes: Any


def _traced(name: str, f: Callable[..., Any], point: Sequence[jax.Array]) -> _Traced:
    jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*point)
    for shape in jax.tree.leaves(shapes):
        if not is_inexact(shape):
            raise TypeError(f"{name}: f must return floating arrays, got dtype {shape.dtype}")
    return _Traced(jaxpr, shapes)


@contextlib.contextmanager
def _standard_promotion() -> Iterator[None]:
    """The caller's strictness is meant for f, and not for the rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _one_pass(
    f: _Traced,
    algebra: Algebra,
    polynomials: Sequence[FrozenPolynomial],
    point: Sequence[jax.Array],
    seeds: Sequence[dict[Block, jax.Array]],
) -> tuple[Any, ...]:
    # vmap leaves NumPy's points as they are, which JAX cannot stage as a custom_jvp's operands.
    inputs = [
        Series(jnp.copy(x), seed, algebra.order) if seed else x
        for x, seed in zip(point, seeds, strict=True)
    ]
    outputs, tree = evaluate_written(algebra, f.jaxpr, inputs), jax.tree.structure(f.shapes)
    return tuple(
        jax.tree.unflatten(tree, [_read(algebra, p, y) for y in outputs]) for p in polynomials
    )


def _seeds(algebra: Algebra, leaves: Sequence[jax.Array]) -> list[dict[Block, jax.Array]]:
    """The channels of x itself, which are the coefficients of the first-order polynomials."""
    starts = itertools.accumulate((leaf.size for leaf in leaves), initial=0)
    seeds: list[dict[Block, jax.Array]] = [{} for _ in leaves]
    for seed, leaf, start in zip(seeds, leaves, starts, strict=False):
        for block in algebra.blocks(1):
            entries = [
                (row, variable - start, float(coefficient))
                for row, polynomial in enumerate(algebra.polynomials[block])
                for (variable,), coefficient in polynomial.items()
                if 0 <= variable - start < leaf.size
            ]
            if entries:
                # Scattered, since a constant of d × d elements would bloat the program.
                rows, columns, values = map(np.array, zip(*entries, strict=True))
                matrix = jnp.zeros((block.size, leaf.size), leaf.dtype)
                own = matrix.at[rows, columns].set(values.astype(leaf.dtype))
                # The zeros give the seed the sharding of x.
                zero = zeros(leaf, block)
                seed[block] = zero + own.reshape(zero.shape)
    return seeds


def _read(algebra: Algebra, polynomial: FrozenPolynomial, y: Any) -> jax.Array:
    """An operator's result. In the basis, its coefficients are those of the pivots."""
    value = jnp.asarray(value_of(y))
    blocks = {VALUE: value, **channels_of(y)}
    parts = []
    for monomial, coefficient in polynomial:
        block, row = algebra.pivots.get(monomial, (None, 0))
        if block in blocks:
            array = blocks[block]
            parts.append(scaled(float(coefficient), array[row] if block.stacked else array))
    return total(parts) if parts else jnp.zeros_like(value)


def _check_callable(name: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{name}: f must be callable, got {reprlib.repr(f)}")


def _checked_point(name: str, x: Any) -> jax.Array:
    x = jnp.asarray(check_array(name, "x", x))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name}: x must be real and floating, got dtype {x.dtype}")
    return x
