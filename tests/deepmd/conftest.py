"""Compilation is most of what these tests cost, so it is quick, and their processes share it.

Those on real models or large frames ask for `full_compilation`, which the end-to-end tests have.
"""

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxops.deepmd._compilation import cache_folder
from jaxops.deepmd._model.initial_weights import _draw
from tests.compiling import quick_compilation


@pytest.fixture(autouse=True, scope="module")
def _shared_compilations():
    settings = {
        "jax_compilation_cache_dir": str(cache_folder()),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in settings}
    _configure(settings)
    _draw.clear_cache()  # Collection compiles it in full, which changes the weights' last bits.
    with quick_compilation():
        yield
    _configure(before)


def _configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
