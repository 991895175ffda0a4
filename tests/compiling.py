"""Compilation is nearly all that many tests cost, and most of that is LLVM's optimiser."""

import contextlib
import os
from functools import partial

import jax
import pytest

_GIVEN_FLAGS = os.environ.get("XLA_FLAGS", "")
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
# One worker may read a cache entry that another is still writing. JAX then warns, and compiles.
warnings_are_errors = pytest.mark.filterwarnings(
    "error", "ignore:Error (reading|writing) persistent compilation"
)


def gpu_jit(function, jit=quick_jit):
    """Lower for a GPU, and run the result on the device at hand."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=anywhere)
    return lambda *arguments: jit(export(*arguments).call)(*arguments)


def set_quick(quick):
    jax.config.update("jax_disable_most_optimizations", quick)
    # The oldest XLA still has emitters that take half the time. "reset" makes it read flags anew.
    if jax.__version_info__ < (0, 11):
        emitters = f"--xla_cpu_use_fusion_emitters={str(not quick).lower()}"
        os.environ["XLA_FLAGS"] = f"{_GIVEN_FLAGS} --xla_flags_reset=true {emitters}"


@contextlib.contextmanager
def quick_compilation(quick=True):
    """Skip XLA's optimisation, which is most of the cost of a test on a few atoms."""
    before = jax.config.read("jax_disable_most_optimizations")
    set_quick(quick)
    try:
        yield
    finally:
        set_quick(before)


full_compilation = partial(quick_compilation, False)


@contextlib.contextmanager
def compilations():
    """A list that gains a name, such as "jit(predict)", whenever XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
