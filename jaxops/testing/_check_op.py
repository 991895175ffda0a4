"""The public entry: its arguments, and the examples made from them."""

import inspect
import math
import reprlib
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.testing._checks import CHECKS, run_checks
from jaxops.testing._random import Random, takes_shape
from jaxops.testing._subject import Elementwise, Subject, convert, is_float

_FLOATS = ("float16", "bfloat16", "float32", "float64")
# Both signs, and clear of the round numbers at which functions have kinks.
_POINTS = (0.83, -1.37, 2.21, -0.29, 3.43, -2.63, 0.11, 1.69, -0.71, 6.47, -3.79, 0.41)


def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any] | None,
    *examples: Any,
    kind: Literal["elementwise", "random", "structured"] | None = None,
    dtypes: Sequence[DTypeLike] = _FLOATS,
    order: int = 4,
    linear: Sequence[int] = (),
    tolerance: float = 32,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    name: str | None = None,
) -> None:
    """Put an operator through every JAX transformation, and compare it with a reference.

    The checks, by name:

    - Every kind: ``values``, ``dtypes``, ``grad``, ``vmap``, ``symbolic_shapes``,
      ``serialization``, ``platforms``, ``auto_sharding``, ``explicit_sharding``, ``shard_map``,
      ``disable_jit``, ``debug_nans``, ``strict_promotion``, ``enable_checks``, ``checking_leaks``.
    - Elementwise and structured: ``jvp``, ``jacobians``, ``transpose``, ``zeros``, ``checkpoint``,
      ``custom_vjp``, ``control_flow``.
    - Elementwise: ``scalars``, ``shapes``, ``broadcasting``, ``jet``.
    - Random: ``keys``, ``key_reuse``, ``distribution``, ``shapes``.

    ``serialization`` needs flatbuffers, and the three sharding checks need several devices. A check
    that cannot run gives a warning, or a ``RuntimeError`` if ``only`` names it.

    Args:
        op: A function of its operands; bind static parameters with ``functools.partial``. A random
            one is called as ``op(key, shape, *operands, dtype=dtype)`` or, if it has no parameter
            ``shape``, as ``op(key, *operands)`` with a first operand of that shape and dtype.
        reference: The same function in ``jax.numpy``, which is differentiated and run in float64.
            A structured one gets integer arrays as NumPy's, so it may loop over them. For a random
            operator, the distribution function ``reference(x, *operands)``, or ``None``.
        *examples: One per operand. Elementwise: the values to try, away from jumps and kinks; by
            default a dozen between -4 and 7. Structured: arrays or pytrees such as ``LoDTensor``,
            whose shapes and integers are kept. Random: a number per parameter of the distribution.
        kind: By default that of an operator from `jaxops.define`, and otherwise elementwise.
        dtypes: Those that the operator takes; add integer and complex ones here. Most checks run
            in JAX's default float if it is listed, and otherwise in the first.
        order: The highest derivative to compare. Random operators are checked at the first.
        linear: The positions of the operands in which ``op`` is linear, and so has a transpose.
        tolerance: The error allowed in a value, in machine epsilons, relative to the expected
            element plus a typical one. Each derivative order is allowed four times more.
        only: Run these checks and no others.
        skip: Leave these checks out.
        name: What messages call the operator; by default its ``__name__``.

    Raises:
        AssertionError: Naming the operator, the first check that it fails, and what differed.

    >>> import jaxops
    >>> check_op(jaxops.tanh, jnp.tanh, only=["values"])
    >>> check_op(jaxops.tanh, jnp.sin, only=["values"])
    Traceback (most recent call last):
    AssertionError: tanh fails the check 'values': an eager call: got 0.68..., expected 0.73...
    """
    if not callable(op):
        raise TypeError(f"check_op: op must be callable, got {reprlib.repr(op)}")
    declared = getattr(op, "func", op)  # Through functools.partial.
    name = name or getattr(declared, "__name__", None) or repr(op)
    kind = kind or getattr(declared, "kind", None) or "elementwise"
    if kind not in CHECKS:
        raise ValueError(f"check_op: kind must be one of {tuple(CHECKS)}, got {kind!r}")
    if not callable(reference) and (kind != "random" or reference is not None):
        raise TypeError(f"check_op: reference must be callable, got {reprlib.repr(reference)}")
    if type(order) is not int or order < 1:
        raise ValueError(f"check_op: order must be an integer from 1, got {order!r}")
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ValueError(f"check_op: tolerance must be finite and not negative, got {tolerance!r}")
    selected = _selected(kind, only, skip, has_reference=reference is not None)
    if not {"grad", "jacobians", "jet"} & set(selected):
        order = 1
    listed = _main_dtype_first(dtypes)
    needs_x64 = jax.dtypes.canonicalize_dtype(listed[0]) != listed[0]
    with jax.enable_x64(needs_x64 or jax.config.jax_enable_x64), jax.disable_jit(False):
        make, operands = _operands(kind, op, reference, examples, listed[0])
        if not all(i in range(len(operands)) for i in linear) or (linear and kind == "random"):
            raise ValueError(f"check_op: linear must list positions of operands, got {linear!r}")
        subject = make(
            op, reference, operands, dtypes=listed, order=order, linear=linear, tolerance=tolerance
        )
        if kind != "random":
            _try_reference(name, subject)
        unavailable = run_checks(name, subject, selected)
    for reason in dict.fromkeys(unavailable.values()):
        names = [check for check in unavailable if unavailable[check] == reason]
        message = f"check_op: {name} was not checked for {', '.join(names)}, as {reason}"
        if only is not None:
            raise RuntimeError(message)
        warnings.warn(f"{message}, or pass skip={names}", stacklevel=2)


def _selected(kind: str, only: Any, skip: Any, *, has_reference: bool) -> list[str]:
    known = list(CHECKS[kind])
    only, skip = ([names] if isinstance(names, str) else names for names in (only, skip))
    for argument, names in [("only", only or ()), ("skip", skip)]:
        if unknown := [check for check in names if check not in known]:
            raise ValueError(
                f"check_op: {argument} names {unknown[0]!r}, but the checks of a {kind} operator "
                f"are {', '.join(known)}"
            )
    if not has_reference:
        if "distribution" in (only or ()):
            raise ValueError("check_op: the check 'distribution' needs a reference, got None")
        known.remove("distribution")
    selected = [check for check in known if (only is None or check in only) and check not in skip]
    if not selected:
        raise ValueError(f"check_op: only={only!r} and skip={skip!r} leave no check to run")
    return selected


def _main_dtype_first(dtypes: Any) -> list[np.dtype]:
    if not isinstance(dtypes, list | tuple) or not dtypes:
        raise TypeError(f"check_op: dtypes must be a list of at least one dtype, got {dtypes!r}")
    default = jax.dtypes.canonicalize_dtype(float)
    return sorted(dict.fromkeys(map(jnp.dtype, dtypes)), key=lambda dtype: dtype != default)


def _operands(
    kind: str, op: Any, reference: Any, examples: Sequence[Any], dtype: np.dtype
) -> tuple[type[Subject], list[Any]]:
    if kind == "elementwise":
        vectors = [_array(x) for x in examples] or _default_examples(reference)
        try:
            vectors = np.broadcast_arrays(*vectors)
        except ValueError:
            shapes = [x.shape for x in vectors]
            raise ValueError(f"check_op: examples must broadcast, got shapes {shapes}") from None
        if not vectors[0].size:
            raise ValueError(f"check_op: examples must not be empty, got shape {vectors[0].shape}")
        length = -(-vectors[0].size // 4) * 4  # So that they can be reshaped and sharded.
        return Elementwise, [convert(np.resize(x, length), dtype) for x in vectors]
    if not examples and (kind == "structured" or not takes_shape(op)):
        raise TypeError(f"check_op: this {kind} operator needs an example of each operand")
    if kind == "random":
        numbers = [_array(x) for x in examples]
        if shaped := [x.shape for x in numbers if x.ndim]:
            raise ValueError(f"check_op: examples must be numbers, got shape {shaped[0]}")
        return Random, [x.astype(jnp.finfo(dtype).dtype) for x in numbers]

    def leaf(value: Any) -> np.ndarray:
        x = _array(value)
        return convert(x, dtype) if is_float(x) else np.asarray(jnp.asarray(x))

    return Subject, jax.tree.map(leaf, list(examples))


def _array(example: Any) -> np.ndarray:
    x = np.asarray(example)
    if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == np.bool_):
        raise TypeError(f"check_op: an example must hold numbers, got {reprlib.repr(example)}")
    return x


def _default_examples(reference: Any) -> list[np.ndarray]:
    count = getattr(reference, "nin", None) or sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(reference).parameters.values()
    )
    if not count:
        raise TypeError("check_op: pass an example of each operand; the reference names none")
    return [np.roll(_POINTS, 3 * i) * 0.9**i for i in range(count)]


def _try_reference(name: str, subject: Subject) -> None:
    """A reference that does not work is the caller's error, and no finding about the operator."""
    try:
        truth = subject.truth
    except Exception as error:
        raise ValueError(f"check_op: the reference for {name} fails on the examples") from error
    if not any((y == y).any() for y in truth.value):
        raise ValueError(f"check_op: the reference for {name} gives no number on the examples")
