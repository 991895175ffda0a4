"""From the caller's examples to the subject of the checks."""

import inspect
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.define import Operator
from jaxops.testing._random import Random, takes
from jaxops.testing._subject import Elementwise, Subject, convert, is_float, is_inexact, unwrapped

# Both signs, and clear of the round numbers at which functions have kinks.
_POINTS = (0.83, -1.37, 2.21, -0.29, 3.43, -2.63, 0.11, 1.69, -0.71, 6.47, -3.79, 0.41)


def subject_for(
    op: Any, reference: Any, examples: Sequence[Any], *, kind: str, **options: Any
) -> Subject:
    make, operands = _operands(kind, op, reference, examples, options["dtypes"][0])
    linear = options["linear"]
    positions = range(0 if kind == "random" else len(operands))
    if not isinstance(linear, list | tuple) or not all(i in positions for i in linear):
        raise ValueError(f"check_op: linear must list positions of operands, got {linear!r}")
    subject = make(op, reference, operands, **options)
    if (
        kind == "structured"
        and not subject.moving
        and is_inexact(np.zeros((), options["dtypes"][0]))
    ):
        raise ValueError(
            "check_op: the examples hold no floats, so no derivative would be checked; write "
            "floats, or list only integers in dtypes"
        )
    return subject


def main_dtype_first(dtypes: Any) -> list[np.dtype]:
    if not isinstance(dtypes, list | tuple) or not dtypes:
        raise TypeError(f"check_op: dtypes must be a list of at least one dtype, got {dtypes!r}")
    default = jax.dtypes.canonicalize_dtype(float)
    return sorted(dict.fromkeys(map(jnp.dtype, dtypes)), key=lambda dtype: dtype != default)


def _operands(
    kind: str, op: Any, reference: Any, examples: Sequence[Any], dtype: np.dtype
) -> tuple[type[Subject], list[Any]]:
    if kind == "elementwise":
        vectors = [_array(x) for x in examples] or _default_examples(op, reference)
        try:
            vectors = list(np.broadcast_arrays(*vectors))
        except ValueError:
            shapes = [x.shape for x in vectors]
            raise ValueError(f"check_op: examples must broadcast, got shapes {shapes}") from None
        if not vectors[0].size:
            raise ValueError(f"check_op: examples must not be empty, got shape {vectors[0].shape}")
        length = -(-vectors[0].size // 4) * 4  # So that they can be reshaped and sharded.
        return Elementwise, [convert(np.resize(x, length), dtype) for x in vectors]
    if not examples and (kind == "structured" or not takes(op, "shape")):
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


def _positional(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _default_examples(op: Any, reference: Any) -> list[np.ndarray]:
    # A parameter with a default may be static, unless the operator declares it as an operand.
    declared = len(_positional(op)) if isinstance(unwrapped(op), Operator) else 0
    count = getattr(reference, "nin", None) or sum(
        p.default is p.empty or i < declared for i, p in enumerate(_positional(reference))
    )
    if not count:
        raise TypeError("check_op: pass an example of each operand; the reference names none")
    return [np.roll(_POINTS, 3 * i) * 0.9**i for i in range(count)]
