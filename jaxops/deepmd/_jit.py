"""`jax.jit` for the application's outermost programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# Older JAX drops optimisation barriers before it fuses loops for a CPU, where they are needed most.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


class outermost_jit:
    """The back end is looked up at the first call, so that an import starts none."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        self._function, self._settings = function, settings

    @functools.cached_property
    def jitted(self) -> Any:
        options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
        return jax.jit(self._function, compiler_options=options, **self._settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jitted(*args, **kwargs)
