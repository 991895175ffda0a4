"""The public differential operators."""

import contextlib
import functools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._differential.algebra import Polynomial, algebra_for
from jaxops._differential.equation import evaluate_equation
from jaxops._differential.field import (
    HIGHEST_ORDER,
    METHODS,
    Derivative,
    Directions,
    Field,
    Recorder,
)
from jaxops._differential.jaxprs import is_inexact
from jaxops._differential.mixing import is_plainly_elementwise, mixes, speeds_for
from jaxops._differential.one_pass import differentiate, push, read_one
from jaxops._differential.series import zeros
from jaxops._differential.variables import FOR_BATCHES, Variables
from jaxops._operands import check_array
from jaxops._static import is_integer, is_traced, static_number

Function = Callable[..., Any]
Argnum = int | tuple[int, ...]
Term = Sequence[int] | Sequence[str | tuple[Any, ...]] | Mapping[Any, float]


def differential(
    equation: Function, batch_ndim: int | None = None, *, argnum: Argnum = 0
) -> Callable[[Function], Function]:
    """Turn ``equation(u, x, *args)`` into an operator on functions ``f(x, *args)``.

    ``u`` stands for f's result, which may be any pytree, and is indexed as that is. It has
    ``value`` and the methods ``d``, ``grad``, ``hessian``, ``laplacian``, ``div`` and ``curl``,
    which take variables and chain. Their results are arrays. All that the equation uses is
    computed in one pass through f.

    A variable is a key of a dict, a path such as ``("x", 0)``, or an index or slice of a vector.
    With none, a method is over all of x. ``grad`` puts the variables' axes last, and ``div`` and
    ``curl`` take the last axis as the components. ``u.laplacian("x", along=sigma)`` is
    Σₖ (σₖ·∇)² over the columns of a matrix, which may be traced and depend on x.

    Args:
        equation: Any JAX code. It gets ``u`` and then the arguments of f.
        batch_ndim: So many leading axes of each leaf of x count points, which are all moved at
            once. f must keep them apart and in order: it is pointwise, or separable. By default
            x is one point, and what looks like a batch is refused; 0 says that it is none.
        argnum: The position of x among the arguments. With a tuple, x is the tuple of those.

    >>> def burgers(u, z, nu):
    ...     return u.d("t") + u.value * u.d("x") - nu * u.d("x", "x")
    >>> residual = differential(burgers)(lambda z, nu: z["t"] * z["x"] ** 2)
    >>> float(residual({"t": 2.0, "x": 3.0}, 0.5))
    223.0
    """
    _check_callable("differential", "equation", equation)
    if batch_ndim is not None and not (is_integer(batch_ndim) and batch_ndim >= 0):
        raise TypeError(
            f"differential: batch_ndim must be a whole number, got {reprlib.repr(batch_ndim)}"
        )
    call = _Call("differential", argnum, batch_ndim=batch_ndim)
    return functools.partial(_operator, call, equation)


def laplacian(f: Function, argnum: Argnum = 0, has_aux: bool = False) -> Function:
    """The function that gives Σᵢ ∂²f/∂xᵢ², over all elements of x, in one pass through ``f``.

    ``f`` is any JAX function. Its result may be a pytree, and the Laplacian has the same structure
    and shapes. x is the positional argument ``argnum``, or a tuple of them: a real floating array
    of any shape, or a pytree of them. The other arguments may be anything. With ``has_aux``, f
    returns a pair whose second part is passed on, as in ``jax.grad``. Map over points with
    ``jax.vmap``, and train through the result with ``jax.grad``.

    >>> float(laplacian(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0])))
    18.0
    """
    return _operator(_Call("laplacian", argnum, has_aux), lambda u, /, *_, **__: u.laplacian(), f)


def biharmonic(f: Function, argnum: Argnum = 0, has_aux: bool = False) -> Function:
    """The function that gives Σᵢⱼ ∂⁴f/∂xᵢ²∂xⱼ², the Laplacian of the Laplacian, in one pass.

    Arguments and results are as for `laplacian`.

    >>> float(biharmonic(lambda x: (x[0] * x[1]) ** 2)(jnp.ones(2)))
    8.0
    """
    call = _Call("biharmonic", argnum, has_aux)
    return _operator(call, lambda u, /, *_, **__: u.laplacian().laplacian(), f)


def partials(f: Function, *terms: Term, argnum: Argnum = 0, has_aux: bool = False) -> Function:
    """The function that gives a tuple of partial derivatives of ``f``, all in one pass.

    A term is a multi-index, with a derivative's order for each element of x. For a dict, whose
    order JAX does not keep, it names a coordinate for each differentiation: ``("x", "x")`` is
    ∂²/∂x², and ``()`` is f itself. A coordinate that lies deeper is named by its path, such as
    ``("position", 0)``. A mapping from terms to constant coefficients stands for their sum, which
    is often cheaper than its parts. The other arguments are as for `laplacian`.

    >>> def u(x):
    ...     return x[0] ** 2 * x[1] ** 3
    >>> [float(y) for y in partials(u, (0, 0), (1, 0), {(2, 0): 1, (0, 2): -4})(jnp.ones(2))]
    [1.0, 2.0, -22.0]
    >>> float(partials(lambda z: z["t"] * z["x"] ** 3, ("x", "x"))({"x": 1.0, "t": 2.0})[0])
    12.0
    """
    if not terms:
        raise TypeError("partials: give at least one multi-index after f, such as (2, 0)")
    sums = list(map(_checked_term, terms))

    def of_term(term: dict[Any, float], u: Field) -> Field:
        pairs = ((_monomial(index, u.variables), Fraction(c)) for index, c in term.items())
        return u.applied(Polynomial.sum_of(pairs), ())

    def equation(u: Any, /, *_: Any, **__: Any) -> tuple[Any, ...]:
        return tuple(jax.tree.map(functools.partial(of_term, term), u) for term in sums)

    return _operator(_Call("partials", argnum, has_aux), equation, f)


def derivatives(f: Function, order: int) -> Callable[..., tuple[Any, ...]]:
    """The function that gives f, f′, …, f⁽ⁿ⁾ of an elementwise ``f``, at every element of x.

    x is the first argument, of any shape. The orders share their work, such as an exponential.
    An ``f`` that mixes the elements raises ``ValueError``, or gives NaN where values are traced.

    >>> import jaxops
    >>> [float(y) for y in derivatives(jaxops.tanh, 3)(0.0)]
    [0.0, 1.0, -0.0, -2.0]
    """
    _check_callable("derivatives", "f", f)
    (order,) = _checked_index("derivatives: order", [order], order)
    polynomials = [Polynomial({(0,) * n: Fraction(1)}) for n in range(order + 1)]

    def function(x: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        x, algebra = _checked_point("derivatives", (), x), algebra_for(polynomials)
        program, shapes = jax.make_jaxpr(lambda x: f(x, *args, **kwargs), return_shape=True)(x)
        for y in _checked_results("derivatives", shapes):
            if y.shape != x.shape:
                raise ValueError(
                    f"derivatives: f must be elementwise, but gives shape {y.shape} "
                    f"for x of shape {x.shape}"
                )

        def along(speeds: jax.Array) -> tuple[Any, ...]:
            outputs = push(program, algebra, [x], [dict.fromkeys(algebra.blocks(1), speeds)])
            rows = ([read_one(algebra.pivots, p, y) for y in outputs] for p in polynomials)
            return tuple(jax.tree.unflatten(jax.tree.structure(shapes), row) for row in rows)

        with _standard_promotion():
            ones = zeros(x) + 1
            if order == 0 or x.size in (0, 1) or is_plainly_elementwise(program):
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


class _Call(NamedTuple):
    """What the user called, and how."""

    name: str
    argnum: Argnum
    has_aux: bool = False
    batch_ndim: int | None = None


def _operator(call: _Call, equation: Function, f: Function) -> Function:
    name, is_tuple = call.name, isinstance(call.argnum, tuple)
    _check_callable(name, "f", f)
    positions: Any = call.argnum if is_tuple else (call.argnum,)
    if not positions or not all(map(is_integer, positions)):
        shown = reprlib.repr(call.argnum)
        raise TypeError(f"{name}: argnum must be an integer or a tuple of them, got {shown}")

    def function(*args: Any, **kwargs: Any) -> Any:
        places = {i % len(args) for i in positions if -len(args) <= i < len(args)}
        if len(places) < len(positions):
            raise TypeError(
                f"{name}: argnum is {call.argnum}, but the call has {len(args)} positional "
                f"arguments{', each of which may be named once' * is_tuple}"
            )
        x = tuple(args[i] for i in positions) if is_tuple else args[positions[0]]
        x = jax.tree.map_with_path(functools.partial(_checked_point, name), x)

        def at(x: Any, function: Function, *first: Any) -> Any:
            arguments = list(args)
            for position, part in zip(positions, x if is_tuple else [x], strict=True):
                arguments[position] = part
            return function(*first, *arguments, **kwargs)

        return _solve(call, x, lambda x: at(x, f), lambda u, x: at(x, equation, u))

    return _like(f, function)


def _solve(call: _Call, x: Any, f: Function, equation: Function) -> Any:
    variables = Variables(call.name, x, call.batch_ndim or 0)

    def with_aux(x: Any) -> Any:
        if not call.has_aux:
            return f(x), None
        if not (isinstance(pair := f(x), tuple | list) and len(pair) == 2):
            shown = reprlib.repr(jax.tree.structure(pair))
            raise TypeError(f"{call.name}: with has_aux, f must return a pair, got {shown}")
        return pair

    program, shapes, aux_from = _traced(with_aux, x)
    outputs = len(_checked_results(call.name, shapes))
    recorder, values = Recorder(variables, program, shapes, call.batch_ndim is None), list[Any]()

    def recorded(x: Any) -> Any:
        return None, (equation(recorder.result(), x), recorder.take_matrices())

    def one_pass(wanted: list[Derivative], directions: list[Directions]) -> list[jax.Array]:
        results = differentiate(program, variables, wanted, directions)
        values[:] = results.values
        return results.derivatives

    try:
        written, _, result_from = _traced(recorded, x)
    except AttributeError as error:
        if not any(str(error).endswith(f"Tracer has no attribute {name}") for name in METHODS):
            raise
        raise AttributeError(
            f"{call.name}: only u, its parts and its derivatives have the method "
            f"{str(error).split()[-1]}, and not what JAX computes from them. Let one equation give "
            "that, such as the flux k * u.grad(), and apply a second to it: "
            "differential(lambda flux, x: flux.div())(differential(first)(f))"
        ) from error
    finally:
        recorder.invalidate()
    with _standard_promotion():
        result, _ = result_from(evaluate_equation(written, variables.leaves, recorder, one_pass))
        if call.has_aux and not values:
            one_pass([], [])
    return (result, aux_from(values[outputs:])) if call.has_aux else result


def _traced(f: Function, x: Any) -> tuple[Any, Any, Callable[[Sequence[Any]], Any]]:
    """For an f that returns a pair: its jaxpr, the first part's shapes, and a maker of the second.

    The second may have any leaves. Its traced ones are the jaxpr's last results.
    """
    found: list[Any] = []

    def arrays(x: Any) -> Any:
        first, second = f(x)
        leaves, tree = jax.tree.flatten(second)
        found.extend([[None if is_traced(leaf) else leaf for leaf in leaves], tree])
        return first, list(filter(is_traced, leaves))

    program, (shapes, _) = jax.make_jaxpr(arrays, return_shape=True)(x)

    def second_from(results: Sequence[Any]) -> Any:
        rest, (leaves, tree) = iter(results), found
        return tree.unflatten([next(rest) if leaf is None else leaf for leaf in leaves])

    return program, shapes, second_from


def _like(f: Function, function: Function) -> Function:
    """Only the name is taken over: ``functools.wraps`` would also copy a model's attributes."""
    function.__name__ = getattr(f, "__name__", function.__name__)
    return function


@contextlib.contextmanager
def _standard_promotion() -> Iterator[None]:
    """The caller's strictness is meant for f, and not for the rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _check_callable(name: str, argument: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{name}: {argument} must be callable, got {reprlib.repr(f)}")


def _checked_point(name: str, path: Any, x: Any) -> jax.Array:
    x = jnp.asarray(check_array(name, leaf := f"x{jax.tree_util.keystr(path)}", x))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name}: {leaf} must be real and floating, got dtype {x.dtype}")
    return x


def _checked_results(name: str, shapes: Any) -> list[Any]:
    for path, shape in jax.tree.leaves_with_path(shapes):
        if not is_inexact(shape):
            got = f"dtype {shape.dtype}" + f" for {jax.tree_util.keystr(path)}" * bool(path)
            raise TypeError(f"{name}: f must return floating arrays, got {got}")
    return jax.tree.leaves(shapes)


def _checked_term(term: Any) -> dict[Any, float]:
    """The coefficient of each multi-index, or of each tuple of names."""
    entries = term.items() if isinstance(term, Mapping) else [(term, 1)]
    checked = {}
    for index, coefficient in entries:
        if not isinstance(index, tuple | list | np.ndarray):
            raise TypeError(
                "partials: a term must be a multi-index such as (2, 0), names such as ('x',) or "
                f"('x', 'x'), or a mapping from those to numbers, got {reprlib.repr(index)}"
            )
        if not any(map(_is_name, index)):
            index = _checked_index("partials: a multi-index", index, index)
        elif not all(map(_is_name, index)) or len(index) > HIGHEST_ORDER:
            raise ValueError(
                f"partials: a term by name must repeat a name for each order, up to "
                f"{HIGHEST_ORDER} in all, as in ('x', 'x'), got {reprlib.repr(index)}"
            )
        index = tuple(index)
        checked[index] = static_number("partials", f"the coefficient of {index}", coefficient)
    return checked


def _checked_index(subject: str, orders: Any, shown: Any) -> tuple[int, ...]:
    if not all(map(is_integer, orders)):
        raise TypeError(f"{subject} must be made of static integers, got {reprlib.repr(shown)}")
    index = tuple(map(int, orders))
    if min(index, default=0) < 0 or sum(index) > HIGHEST_ORDER:
        raise ValueError(
            f"{subject} must be from 0 to {HIGHEST_ORDER} in all, and nowhere negative, "
            f"got {reprlib.repr(shown)}"
        )
    return index


def _is_name(part: Any) -> bool:
    return isinstance(part, str | tuple)


def _monomial(index: tuple[Any, ...], x: Variables) -> tuple[int, ...]:
    if all(map(_is_name, index)):
        return tuple(sorted(map(x.element, index)))
    if len(index) != (numbers := x.array(())).size:
        raise ValueError(
            f"partials: the multi-index {reprlib.repr(index)} needs one order for each element of "
            f"x, which has {x.size}; {FOR_BATCHES}"
        )
    return tuple(np.repeat(numbers.ravel(), index).tolist())
