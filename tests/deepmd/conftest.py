"""Compilation is most of what these tests cost, so it is quick, and their processes share it.

Those on real models or large frames ask for `full_compilation`, which the end-to-end tests have.
"""

import os
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxops.deepmd._engine import programs
from tests.compiling import quick_compilation
from tests.deepmd.training_runs import finished_job, write_job

_PROGRAMS = {}


@pytest.fixture(autouse=True, scope="module")
def _shared_compilations():
    settings = {
        "jax_compilation_cache_dir": str(Path(os.environ["JAXOPS_CACHE_DIR"], "compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in settings}
    _configure(settings)
    with quick_compilation():
        yield
    _configure(before)


@pytest.fixture(autouse=True, scope="module")
def _kept_programs():
    """Users' programs go with their model. Here they stay, to be traced only once."""
    with mock.patch.object(programs, "_in_use", _PROGRAMS):
        yield


@pytest.fixture(scope="module")
def uninterrupted(_shared_compilations):
    """The folder of the tiny job, run from start to end on one device. Tests only read it.

    As a fixture it runs before a test patches anything, and so is a reference for patched runs.
    """
    return Path(finished_job(write_job).name)


def _configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
