"""The public entry: its arguments, and the examples made from them."""

import math
import reprlib
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
from jax.typing import DTypeLike

from jaxops._lod import LoDTensor
from jaxops.testing._checks import CHECKS, run_checks
from jaxops.testing._compare import summary
from jaxops.testing._examples import main_dtype_first, subject_for
from jaxops.testing._subject import Subject, unwrapped

_FLOATS = ("float16", "bfloat16", "float32", "float64")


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
    that cannot run gives a warning, or a ``RuntimeError`` if ``only`` names it. Checks of
    derivatives apply only if an operand and a result are floating or complex, so a structured
    operator whose examples are all integers must not list a float in ``dtypes``.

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
        kind: By default that of an operator from `jaxops.define`. Any other function is taken as
            structured if an example is a ``LoDTensor``, and otherwise as elementwise.
        dtypes: Those that the operator takes; add integer and complex ones here. Most checks run
            in JAX's default float if it is listed, and otherwise in the first.
        order: The highest derivative to compare. Random operators are checked at the first.
        linear: The positions of the operands in which ``op`` is linear, and so has a transpose.
            A declared operator's transpose rules are tried even without this.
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
    declared = unwrapped(op)
    name = name or getattr(declared, "__name__", None) or repr(op)
    kind = kind or getattr(declared, "kind", None) or _kind_of(examples)
    if kind not in CHECKS:
        raise ValueError(f"check_op: kind must be one of {tuple(CHECKS)}, got {kind!r}")
    if not callable(reference) and (kind != "random" or reference is not None):
        raise TypeError(
            f"check_op: reference must be callable, got {reprlib.repr(reference)}; "
            f"only kind='random' may do without, and {name} is taken as {kind}"
        )
    if type(order) is not int or order < 1:
        raise ValueError(f"check_op: order must be an integer from 1, got {order!r}")
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ValueError(f"check_op: tolerance must be finite and not negative, got {tolerance!r}")
    selected = _selected(kind, only, skip, has_reference=reference is not None)
    if not {"grad", "jacobians", "jet"} & set(selected):
        order = 1
    listed = main_dtype_first(dtypes)
    needs_x64 = jax.dtypes.canonicalize_dtype(listed[0]) != listed[0]
    x64 = jax.enable_x64(needs_x64 or jax.enable_x64.value)
    with x64, jax.disable_jit(False):
        options = {"dtypes": listed, "order": order, "linear": linear, "tolerance": tolerance}
        subject = subject_for(op, reference, examples, kind=kind, **options)
        if kind != "random":
            _try_reference(name, subject)
        unavailable = run_checks(name, subject, selected)
    for reason in dict.fromkeys(unavailable.values()):
        names = [check for check in unavailable if unavailable[check] == reason]
        message = f"check_op: {name} was not checked for {', '.join(names)}, as {reason}"
        if only is not None:
            raise RuntimeError(message)
        warnings.warn(f"{message}, or pass skip={names}", stacklevel=2)


def _kind_of(examples: Sequence[Any]) -> Literal["elementwise", "structured"]:
    return "structured" if any(isinstance(x, LoDTensor) for x in examples) else "elementwise"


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


def _try_reference(name: str, subject: Subject) -> None:
    """A reference that does not work is the caller's error, and no finding about the operator."""
    try:
        truth = subject.truth
    except Exception as error:
        raise ValueError(
            f"check_op: the reference for {name} fails on the examples, with {summary(error)}. It "
            f"must be written in jax.numpy, and take the operands of kind={subject.kind!r}"
        ) from error
    if not any((y == y).any() for y in truth.value):
        raise ValueError(f"check_op: the reference for {name} gives no number on the examples")
