"""Compiled programs that like models share, and that go when the last such model does.

JAX keeps a jitted function's programs for as long as the function lives, which for one at a
module's top level is for ever. So each architecture has jitted functions of its own.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxops._device import platform
from jaxops.deepmd._engine.graph import update
from jaxops.deepmd._models.model import Architecture

# Older JAX drops optimisation barriers before it fuses loops for a CPU, where they are needed most.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def _outermost_jit(function: Callable[..., Any], **settings: Any) -> Any:
    options = _CPU_OPTIONS if platform() == "cpu" else None
    return jax.jit(function, compiler_options=options, **settings)


@functools.cache
def search_program() -> Any:
    """`update` as a program of its own, which all models and tables share."""
    return _outermost_jit(update, static_argnums=0)


class Programs:
    """The jitted functions of one architecture. Whoever is going to call them keeps this."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._jitted: dict[Callable[..., Any], Any] = {}

    def jit(
        self, function: Callable[..., Any], *static: str, outermost: bool = True, **settings: Any
    ) -> Any:
        """`function` with the architecture as its first argument and these keywords static.

        One that users may transform must not be `outermost`.
        """
        if function not in self._jitted:
            bound = functools.wraps(function)(functools.partial(function, self._architecture))
            del bound.__wrapped__  # Or JAX would count the architecture among the arguments.
            jit = _outermost_jit if outermost else jax.jit
            self._jitted[function] = jit(bound, static_argnames=static, **settings)
        return self._jitted[function]


_in_use: weakref.WeakValueDictionary[Architecture, Programs] = weakref.WeakValueDictionary()


# The latest also stays, so that a loop which opens like models one at a time compiles once.
@functools.lru_cache(maxsize=1)
def programs_for(architecture: Architecture) -> Programs:
    return _in_use.setdefault(architecture, Programs(architecture))
