"""What interpreters of jaxprs may assume about each declared primitive."""

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import Primitive

from jaxops._sums import fence


class Traits(NamedTuple):
    elementwise: bool = False
    linear: tuple[int, ...] = ()
    """The operands in each of which it is linear while the others stay fixed."""
    derivative: Primitive | None = None
    """For a smooth function, the primitive whose parameter ``order`` gives any derivative."""
    cheap: bool = False
    """Whether those derivatives are faster to compute again at each use than to store."""


traits: dict[Primitive, Traits] = {fence: Traits(elementwise=True, linear=(0,))}

# Each is called with an operator's primitive before the operator runs.
listeners: list[Callable[[Primitive], None]] = []
