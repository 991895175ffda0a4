"""Give rows new offsets."""

from collections.abc import Sequence

from jaxops import define
from jaxops._lod import LoDTensor, Operand, unchecked_lod_tensor
from jaxops._operands import ArrayOperand
from jaxops._static import concrete
from jaxops.primitives.sequence import arguments


def lod_reset(
    x: Operand,
    y: Operand | Sequence[int] | None = None,
    target_lod: ArrayOperand | Sequence[int] | None = None,
) -> LoDTensor:
    """Keep the data of ``x`` and replace its LoD, as Paddle's ``lod_reset``.

        lod = the LoD of y, else [the values of y], else [target_lod]

    The values of ``y`` and ``target_lod`` are offsets, not lengths. Concrete ones that do not fit
    the rows of ``x`` raise, and traced ones act as in `LoDTensor`. A ``y`` with a LoD fits if it
    has as many rows as ``x``, spare ones included. The gradient passes through to ``x``.

    >>> lod_reset(jnp.arange(5.0), target_lod=[0, 1, 5]).lod
    (Array([0, 1, 5], dtype=int32),)
    """
    data = _identity(arguments.array_of("lod_reset", "x", x))
    if y is None and target_lod is None:
        raise ValueError("lod_reset: y or target_lod must give the new offsets, got neither")
    argument, source = ("target_lod", target_lod) if y is None else ("y", y)
    if isinstance(source, LoDTensor) and source.lod:
        lod = source.lod
        if source.shape[:1] == data.shape[:1]:
            return unchecked_lod_tensor(data, lod)
        if concrete(lod[-1]) is None:
            raise ValueError(
                f"lod_reset: x must have the {source.shape[0]} rows of {argument}, "
                f"got shape {data.shape}"
            )
    else:
        offsets = arguments.array_of("lod_reset", argument, source)
        lod = (offsets[:, 0] if offsets.shape[1:] == (1,) else offsets,)
    try:
        return LoDTensor(data, lod)
    except ValueError as error:
        cause = str(error).removeprefix("LoDTensor: ").partition("; if the rest")[0]
        raise ValueError(f"lod_reset: {argument} gives no valid LoD for x: {cause}") from None


_identity = define.structured(
    "lod_reset", lambda x: x, infer=lambda x: x, jvp="linear", transpose=lambda ct, x: ct
)
