"""Compilation is nearly all that these tests cost, and most of that is LLVM's optimiser."""

from functools import partial

import jax

quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
