"""`jax.jit` for the application's outermost programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# Older JAX drops optimisation barriers before it fuses loops for a CPU, where they are needed most.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def outermost_jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """The back end is looked up at the first call, so that an import starts none."""

    @functools.cache
    def jitted() -> Callable[..., Any]:
        options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
        return jax.jit(function, compiler_options=options, **settings)

    return functools.wraps(function)(lambda *args, **kwargs: jitted()(*args, **kwargs))
