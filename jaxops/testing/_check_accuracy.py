"""Measure an operator's derivatives against mpmath: the arguments, JAX's side and the verdict."""

import functools
import importlib.util
import math
import reprlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import jet
from jax.typing import DTypeLike

from jaxops._dtypes import checked_float_dtype
from jaxops._operands import ArrayOperand, unboxed
from jaxops.testing._subject import unwrapped

_MODES = ("reverse", "forward", "taylor")
# The reference is called once per order for each pair of variables.
_MOST_VARIABLES = 64


def check_accuracy(
    op: Callable[..., Any],
    reference: Callable[..., Any],
    *points: ArrayOperand | Sequence[Any],
    dtype: DTypeLike = "float32",
    order: int = 4,
    bound: float = 64,
    mode: Literal["reverse", "forward", "taylor"] = "reverse",
    name: str | None = None,
) -> np.ndarray:
    """Measure an operator and its derivatives against the same function in mpmath.

    The error of the n-th derivative is in units of eps·(|f⁽ⁿ⁾| + |x·f⁽ⁿ⁺¹⁾|), which is what
    rounding x and the result would cost. Where the true value is too small to be a normal number,
    any result that small has error 0; where it overflows, so has the right infinity. A NaN has an
    infinite error.

    With several operands or arrays, f is each element of the result, f⁽ⁿ⁾ is ∂ⁿf/∂xᵢⁿ for each
    floating element xᵢ of the operands, and the second term is Σⱼ |xⱼ·∂f⁽ⁿ⁾/∂xⱼ|. Mixed
    derivatives are not measured. The time grows with the square of the number of those elements,
    which may be 64 at most.

    Args:
        op: A function of its operands; bind static parameters with ``functools.partial``. Its
            integer results are ignored.
        reference: The plain definition in mpmath, which runs with enough bits to survive what
            cancels. It gets mpmath numbers, NumPy object arrays of them, and integers as they are.
            It returns a number, or lists or arrays with the elements of the result in order.
            For a point on a kink, it must choose its branch by ``float(x)`` and not by ``x``.
        *points: One array per operand, whose first axis runs over the points; a number, or a
            first axis of 1, serves them all. Integer and boolean arrays are not differentiated.
            By default, one operand with 96 values of either sign, from 1e-12 to 100 in size.
        dtype: The floating or complex dtype to measure in, whether or not x64 is on. The points
            are rounded to it.
        order: The highest derivative to measure.
        bound: The largest error allowed. ``math.inf`` only measures.
        mode: Derivatives come from nested ``grad``, from nested ``jvp`` or from ``jet``.
        name: What messages call the operator; by default its ``__name__``.

    Returns:
        The errors, with a row per order from 0 and a column per point. Each is the worst over the
        elements of the operands and of the result.

    Raises:
        AssertionError: Naming the operator, the lowest order past the bound, its worst point and
            the error there.
        ImportError: If mpmath is not installed.

    >>> import jaxops, mpmath
    >>> check_accuracy(jaxops.tanh, mpmath.tanh, [0.5, 3.0, 30.0], order=2).shape
    (3, 3)
    >>> check_accuracy(jnp.tanh, mpmath.tanh, [0.5, 30.0], order=2)
    Traceback (most recent call last):
    AssertionError: tanh is inaccurate at order 1: at 30.0, got 0.0, expected 3.502604...e-26, ...
    """
    if importlib.util.find_spec("mpmath") is None:
        raise ImportError("check_accuracy needs mpmath: pip install mpmath", name="mpmath")
    for argument, function in [("op", op), ("reference", reference)]:
        if not callable(function):
            raise TypeError(
                f"check_accuracy: {argument} must be callable, got {reprlib.repr(function)}"
            )
    if type(order) is not int or order < 0:
        raise ValueError(f"check_accuracy: order must be an integer from 0, got {order!r}")
    if not (isinstance(bound, Real) and bound >= 0):
        raise ValueError(f"check_accuracy: bound must be a number from 0, got {bound!r}")
    if mode not in _MODES:
        raise ValueError(f"check_accuracy: mode must be one of {_MODES}, got {mode!r}")
    name = name or getattr(unwrapped(op), "__name__", None) or repr(op)
    dtype = checked_float_dtype("check_accuracy", dtype, allow_complex=True)
    operands = _operands(points or [_default_points()], dtype)
    needs_x64 = jax.dtypes.canonicalize_dtype(dtype) != dtype
    with jax.enable_x64(needs_x64 or jax.enable_x64.value), jax.disable_jit(False):
        at_point = functools.partial(_derivatives, _flattened(name, op, dtype), order, mode)
        blocks = jax.jit(jax.vmap(at_point))(operands)
    computed = np.concatenate([np.stack(orders, axis=1) for orders in blocks], axis=2)
    errors, true = _errors(name, reference, operands, computed)
    for n in range(order + 1):
        if errors[:, n].max() > bound:
            raise AssertionError(
                f"{name} is inaccurate at order {n}: "
                + _finding(operands, computed[:, n], true[:, n], errors[:, n], n, bound)
            )
    return errors.max(axis=(2, 3)).T


def _default_points() -> np.ndarray:
    sizes = np.r_[np.geomspace(1e-12, 0.1, 12), np.geomspace(0.137, 100, 36)]
    return np.r_[-sizes, sizes]


def _operands(points: Sequence[Any], dtype: np.dtype) -> list[np.ndarray]:
    """The operands as NumPy arrays with equal first axes, the floating ones in ``dtype``."""
    arrays = [_rounded(f"check_accuracy: points[{i}]", x, dtype) for i, x in enumerate(points)]
    counts = [len(x) for x in arrays]
    if 0 in counts or len(set(counts) - {1}) > 1:
        raise ValueError(
            "check_accuracy: the first axis of each operand runs over the points, and they must "
            f"be equally long and not empty, got shapes {[x.shape for x in arrays]}"
        )
    variables = sum(x[0].size for x in arrays if x.dtype == dtype)
    if not 1 <= variables <= _MOST_VARIABLES:
        raise ValueError(
            f"check_accuracy: a point must have from 1 to {_MOST_VARIABLES} floating elements, "
            f"got {variables}" + ("" if variables else "; write 1.0 and not 1")
        )
    return [np.broadcast_to(x, (max(counts), *x.shape[1:])) for x in arrays]


def _rounded(subject: str, values: Any, dtype: np.dtype) -> np.ndarray:
    expected = f"{subject} must be an array of numbers that {dtype} holds"
    try:
        array = np.atleast_1d(unboxed(values))
    except ValueError:  # Unevenly nested.
        raise ValueError(f"{expected}, got {reprlib.repr(values)}") from None
    if array.dtype.kind in "biu":
        return array
    if not jnp.issubdtype(array.dtype, jnp.inexact if dtype.kind == "c" else jnp.floating):
        raise TypeError(f"{expected}, got {reprlib.repr(values)}")
    with np.errstate(over="ignore"):
        rounded = array.astype(dtype)
    if not np.isfinite(rounded).all():
        raise ValueError(f"{expected}, all finite, got {array[~np.isfinite(rounded)][0]}")
    return rounded


def _flattened(name: str, op: Callable[..., Any], dtype: np.dtype) -> Callable[..., jax.Array]:
    """The operator, with its floating results as one vector."""

    def flat(*operands: jax.Array) -> jax.Array:
        leaves = map(jnp.asarray, jax.tree.leaves(op(*operands)))
        results = [y.ravel() for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact) and y.size]
        if not results:
            raise ValueError(f"check_accuracy: {name} gives no floating result")
        for y in results:
            if y.dtype != dtype:
                raise AssertionError(f"{name} gives {y.dtype} for operands of {dtype}")
        return jnp.concatenate(results)

    return flat


def _derivatives(
    flat: Callable[..., jax.Array], order: int, mode: str, point: list[jax.Array]
) -> list[list[jax.Array]]:
    """At one point, per floating operand and order: variables by elements of the result."""
    count = jax.eval_shape(flat, *point).size

    def entry(position: int, variable: Any, element: Any) -> list[jax.Array]:
        x = point[position]
        is_varied = np.arange(x.size, dtype=np.int32).reshape(x.shape) == variable

        def function(t: jax.Array) -> jax.Array:
            varied = jnp.where(is_varied, t, x) if x.ndim else t
            y = flat(*point[:position], varied, *point[position + 1 :])
            return jnp.where(np.arange(count) == element, y, 0).sum() if count > 1 else y[0]

        return _series(function, x.ravel()[variable], order, mode)

    blocks = []
    for position, x in enumerate(point):
        if jnp.issubdtype(x.dtype, jnp.inexact) and x.size:
            over_elements = jax.vmap(functools.partial(entry, position), (None, 0))
            blocks.append(jax.vmap(over_elements, (0, None))(np.arange(x.size), np.arange(count)))
    return blocks


def _series(function: Callable[..., Any], x: jax.Array, order: int, mode: str) -> list[jax.Array]:
    if mode == "taylor" and order:
        line = [jnp.ones_like(x)] + [jnp.zeros_like(x)] * (order - 1)
        # jet's own factorials are exp(lgamma), whose rounding would be blamed on the operator.
        value, rest = jet(function, (x,), (line,), factorial_scaled=False)
        return [value, *(float(math.factorial(n)) * term for n, term in enumerate(rest, 1))]
    functions = [function]
    for _ in range(order):
        if mode == "reverse":
            functions.append(jax.grad(functions[-1], holomorphic=x.dtype.kind == "c"))
        else:
            functions.append(functools.partial(_forward_slope, functions[-1]))
    return [f(x) for f in functions]


def _forward_slope(function: Callable[..., Any], x: jax.Array) -> jax.Array:
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def _errors(
    name: str, reference: Callable[..., Any], operands: list[np.ndarray], computed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The errors and the true values, both shaped like ``computed``."""
    from jaxops.testing import _exact  # It imports mpmath, which jaxops does not require.

    errors, true = np.empty(computed.shape), np.empty(computed.shape, object)
    for k, got in enumerate(computed):
        subject = f"check_accuracy: at {_describe(operands, k)}, the reference for {name}"
        try:
            exact = _exact.exact_derivatives(reference, [x[k, ...] for x in operands], len(got) - 1)
        except _exact.UnfitReference as error:
            raise ValueError(f"{subject} {error}") from error.__cause__
        if exact.derivatives.shape != got.shape:
            raise ValueError(
                f"{subject} gives {exact.derivatives.shape[-1]} numbers, but the operator "
                f"{got.shape[-1]}"
            )
        true[k] = exact.derivatives
        for i in np.ndindex(got.shape):
            errors[k][i] = _exact.scaled_error(got[i], true[k][i], exact.scales[i], got.dtype)
    return errors, true


def _describe(operands: list[np.ndarray], k: int) -> str:
    texts = [np.array2string(x[k, ...], separator=", ", formatter={"all": str}) for x in operands]
    text = " ".join(", ".join(texts).split())
    return text if len(texts) == 1 else f"({text})"


def _finding(
    operands: list[np.ndarray],
    computed: np.ndarray,
    true: np.ndarray,
    errors: np.ndarray,
    order: int,
    bound: float,
) -> str:
    """Describe the worst error of one order, from arrays indexed by point, variable and element."""
    worst = k, variable, element = np.unravel_index(errors.argmax(), errors.shape)
    variables = [
        f"operand {position}{list(index) or ''}"
        for position, x in enumerate(operands)
        if x.dtype == computed.dtype
        for index in np.ndindex(x.shape[1:])
    ]
    place = f"at {_describe(operands, int(k))}"
    if order and len(variables) > 1:
        place += f", along {variables[variable]}"
    if errors.shape[2] > 1:
        place += f", in element {element} of the result"
    with np.errstate(over="ignore"):
        expected = computed.dtype.type(
            (complex if computed.dtype.kind == "c" else float)(true[worst])
        )
    return (
        f"{place}, got {computed[worst]!s}, expected {expected!s}, an error of "
        f"{errors[worst]:.3g} units where the bound is {bound:g} "
        f"({(errors > bound).any(axis=(1, 2)).sum()} of {len(errors)} points in {computed.dtype})"
    )
