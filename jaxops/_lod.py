"""Paddle's LoDTensor: rows of concatenated sequences, with the offsets that divide them."""

import reprlib
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._operands import ArrayOperand, Convertible, as_int32, check_uncut, unboxed
from jaxops._static import is_traced

Data = ArrayOperand | Sequence[Any]
Levels = Sequence[ArrayOperand | Sequence[int]]


class LoDTensor:
    """Variable-length sequences stored end to end along axis 0.

    ``lod`` holds one array of offsets per level, outermost first. Sequence ``i`` of the last level
    is ``data[lod[-1][i]:lod[-1][i + 1]]``; an outer level indexes the next level's sequences.
    Each level starts at 0, never decreases, and ends at the count of what it indexes. Concrete
    offsets that break these rules raise ``ValueError``. Traced ones cannot raise, and the sequence
    operators that read them give NaN, or the most extreme integer.

    With ``spare_rows=True`` the last level may end before the rows do. The rest belong to no
    sequence, so batches with different totals can share one shape and one compilation.

    The tensor is an immutable pytree whose offsets are leaves, so new offsets of the same length
    do not recompile. They are integers: differentiate with respect to ``data``, or pass
    ``allow_int=True`` to ``jax.grad``. ``jax.tree.map`` would change them too; use `with_data`.

    >>> x = LoDTensor.from_lengths(jnp.arange(5.0), [[2, 0, 3]])
    >>> x.lod
    (Array([0, 2, 2, 5], dtype=int32),)
    """

    __slots__ = ("_data", "_lod")

    def __init__(self, data: Data, lod: Levels, *, spare_rows: bool = False) -> None:
        rows = _as_rows(data)
        levels = _as_levels("LoDTensor: lod", lod)
        _check_levels("LoDTensor: lod", levels, rows.shape, spare_rows)
        arrays = list(map(_as_offsets, levels))
        for depth, offsets in enumerate(arrays[:-1] if spare_rows else arrays):
            if is_traced(offsets):
                arrays[depth] = _spoiled_if_short(offsets, _count_below(arrays, depth, rows.shape))
        self._data, self._lod = rows, tuple(arrays)

    @classmethod
    def from_lengths(cls, data: Data, lengths: Levels, *, spare_rows: bool = False) -> "LoDTensor":
        """Build a tensor from each level's sequence lengths instead of its offsets."""
        lod = []
        for depth, level in enumerate(_as_levels("LoDTensor: lengths", lengths)):
            if isinstance(level, np.ndarray) and (level < 0).any():
                raise ValueError(
                    f"LoDTensor: lengths[{depth}] must not be negative, got {level.min()}"
                )
            summands = _as_summands(level)
            lod.append(level.__array_namespace__().cumulative_sum(summands, include_initial=True))
        return cls(data, lod, spare_rows=spare_rows)

    def with_data(self, data: Data) -> "LoDTensor":
        """The same sequences over other data, which has as many rows, of any shape and dtype.

        >>> x = LoDTensor.from_lengths(jnp.ones((3, 2)), [[1, 2]])
        >>> x.with_data(x.data @ jnp.ones((2, 5))).shape
        (3, 5)
        """
        rows = _as_rows(data)
        if self._lod and rows.shape[:1] != self.shape[:1]:
            raise ValueError(
                f"LoDTensor: data must have the {self.shape[0]} rows that it replaces, "
                f"got shape {rows.shape}"
            )
        return unchecked_lod_tensor(rows, self._lod)

    @property
    def data(self) -> jax.Array:
        """The rows of all sequences."""
        return self._data

    @property
    def lod(self) -> tuple[jax.Array, ...]:
        """The int32 offsets of each level, outermost first."""
        return self._lod

    @property
    def lengths(self) -> tuple[jax.Array, ...]:
        """The int32 lengths of each level's sequences, as `from_lengths` takes them."""
        with jax.ensure_compile_time_eval():
            return tuple(jnp.diff(offsets) for offsets in self._lod)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``data``."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The rank of ``data``."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements in ``data``."""
        return self._data.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype of ``data``."""
        return self._data.dtype

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("LoDTensor: NumPy's arithmetic would lose the LoD; apply it to .data")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """``np.array(x)`` gives the rows, as in Paddle."""
        if is_traced(self._data):
            raise TypeError(
                "LoDTensor: only jaxops operators take it; give .data to any other function, "
                "and put the result back with .with_data"
            )
        return np.asarray(self._data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"LoDTensor(data={self._data!r}, lod={self._lod!r})"


# `def op(x: Like[Tensor]) -> Tensor` keeps the type of a JAX array or a LoDTensor. Any other
# operand leaves the variable unsolved, so that the result is its default.
if TYPE_CHECKING:  # Defaults need Python 3.13, but type checkers bring typing_extensions along.
    from typing_extensions import TypeVar

    Tensor = TypeVar("Tensor", bound=jax.Array | LoDTensor, default=jax.Array)
else:
    Tensor = typing.TypeVar("Tensor")
Like: TypeAlias = Tensor | Convertible
Operand: TypeAlias = LoDTensor | ArrayOperand


def unchecked_lod_tensor(data: Any, lod: Sequence[Any]) -> LoDTensor:
    """Pair rows with offsets known to fit them, or with the placeholders that JAX passes."""
    tensor = object.__new__(LoDTensor)
    tensor._data, tensor._lod = data, tuple(lod)
    return tensor


def checked_lod(name: str, argument: str, x: LoDTensor) -> LoDTensor:
    """Check again a tensor that JAX may have rebuilt from other leaves, as ``tree.map`` does."""
    subject = f"{name}: {argument}.lod"
    levels = _as_levels(subject, x.lod)
    _check_levels(subject, levels, x.shape, spare_rows=True)
    if all(getattr(offsets, "dtype", None) == np.int32 for offsets in x.lod):
        return x
    return unchecked_lod_tensor(x.data, list(map(_as_offsets, levels)))


def rows_of(x: Any) -> Any:
    """The data of a LoDTensor; anything else, unboxed."""
    return unboxed(x.data if isinstance(x, LoDTensor) else x)


def _as_rows(data: Any) -> jax.Array:
    data = unboxed(data)
    if isinstance(data, jax.Array):
        return data
    expected = "LoDTensor: data must be an array"
    if not isinstance(data, np.ndarray | np.generic | int | float | complex | list | tuple):
        raise TypeError(f"{expected}, got {reprlib.repr(data)}")
    if is_traced(data):
        return jnp.asarray(data)
    try:
        host = np.asarray(data)
    except ValueError:
        raise ValueError(
            f"{expected} of equal rows, got {reprlib.repr(data)}; "
            "join sequences of different lengths with np.concatenate"
        ) from None
    if not (jnp.issubdtype(host.dtype, jnp.number) or host.dtype == np.bool_):
        raise TypeError(f"{expected} of numbers, got {reprlib.repr(data)}")
    if host.dtype.kind in "iu":  # Token ids, say, may need the 64 bits that JAX would drop.
        check_uncut("LoDTensor", "data", host)
    return jnp.asarray(data)


def _as_summands(level: Any) -> Any:
    """Lengths in the dtype to add up in. A traced sum may wrap, and then its offsets decrease."""
    return level.astype(np.int64) if isinstance(level, np.ndarray) else as_int32(level)


def _as_offsets(level: Any) -> jax.Array:
    if is_traced(level):
        return as_int32(level)
    with jax.ensure_compile_time_eval():  # Concrete offsets stay concrete under jit.
        return jnp.asarray(level.astype(np.int32))


def _as_levels(subject: str, levels: Any) -> list[Any]:
    """Each level as a 1-D integer array: NumPy's if it is concrete, JAX's if it is traced."""
    expected = f"{subject} must be a list of levels, each a 1-D sequence of integers"
    levels = unboxed(levels)
    if not isinstance(levels, list | tuple) and np.ndim(levels) != 2:
        raise ValueError(f"{expected}, got {reprlib.repr(levels)}")
    if isinstance(levels, jax.Array) and not is_traced(levels):
        levels = np.asarray(levels)  # Under jit, its rows would be traced and go unchecked.
    arrays = []
    for depth, level in enumerate(map(unboxed, levels)):
        try:
            array = jnp.asarray(level) if is_traced(level) else np.asarray(level)
        except ValueError:  # Unevenly nested.
            array = None
        if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"{expected}, got {reprlib.repr(level)} as level {depth}")
        arrays.append(array)
    return arrays


def _count_below(levels: list[Any], depth: int, shape: tuple[int, ...]) -> Any:
    return shape[0] if depth == len(levels) - 1 else levels[depth + 1].size - 1


def _spoiled_if_short(offsets: jax.Array, count: int) -> jax.Array:
    """Operators would take what is left over for spare rows, but give NaN for an end past them."""
    is_end = jnp.arange(offsets.size) == offsets.size - 1
    return jnp.where(is_end & (offsets < count), count + 1, offsets)


def _check_levels(
    subject: str, levels: list[Any], shape: tuple[int, ...], spare_rows: bool
) -> None:
    if levels and not shape:
        raise ValueError(f"{subject} needs data with an axis of rows, got a 0-d array")
    for depth, offsets in enumerate(levels):
        if offsets.size < 2:
            raise ValueError(f"{subject}[{depth}] needs at least two offsets, got {offsets.size}")
    for depth, offsets in enumerate(levels):
        if not isinstance(offsets, np.ndarray):
            continue
        prefix, end = f"{subject}[{depth}] must", offsets[-1]
        if offsets[0] != 0:
            raise ValueError(f"{prefix} start at 0, got {offsets[0]}")
        for drop in np.flatnonzero(offsets[1:] < offsets[:-1])[:1]:
            before, after = offsets[drop : drop + 2]
            raise ValueError(f"{prefix} never decrease, got {before} then {after} at index {drop}")
        is_last = depth == len(levels) - 1
        count = _count_below(levels, depth, shape)
        if not jax.export.is_symbolic_dim(count) and end != count:
            if not is_last:
                raise ValueError(f"{prefix} end at the {count} sequences below it, got {end}")
            if end > count or not spare_rows:
                hint = "; if the rest are padding, pass spare_rows=True" if end < count else ""
                raise ValueError(f"{prefix} end at the {count} rows, got {end}{hint}")
        if end > np.iinfo(np.int32).max:
            raise ValueError(f"{prefix} fit in int32, got {end}")


jax.tree_util.register_pytree_with_keys(
    LoDTensor,
    lambda x: (
        ((jax.tree_util.GetAttrKey("data"), x.data), (jax.tree_util.GetAttrKey("lod"), x.lod)),
        None,
    ),
    lambda _, children: unchecked_lod_tensor(*children),
    lambda x: ((x.data, x.lod), None),
)
jax.export.register_pytree_node_serialization(
    LoDTensor,
    serialized_name="jaxops.LoDTensor",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)
