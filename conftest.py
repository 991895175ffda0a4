"""Settings and fixtures shared by the tests and the doctests."""

import gc
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

from tests.compiling import quick_compilation, set_quick

jax.config.update("jax_num_cpu_devices", 4)  # For the sharding tests.
jax.config.update("jax_traceback_in_locations_limit", 0)  # They only slow the lowering.
set_quick(False)  # Before XLA first reads its flags.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run a compilation cache of its own, which workers and subprocesses inherit."""
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="jaxops-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["JAXOPS_CACHE_DIR"] = folder.name
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    jax.config.update("jax_compilation_cache_dir", None)


def pytest_collection_finish():
    """JAX's caches hold millions of objects, and looking through them took a tenth of the run."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def _quick_if_marked(request):
    with quick_compilation() if request.node.get_closest_marker("quick") else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _bounded_programs():
    """Each live kernel is mapped apart, and past Linux's 65,530 mappings XLA crashes."""
    started, mappings = time.monotonic(), Path("/proc/self/maps")
    yield
    may_have_compiled = time.monotonic() - started > 0.3 and mappings.exists()
    if may_have_compiled and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def shared():
    """The reference data, which is other people's and so lives beside the checkout."""
    folder = Path(__file__).resolve().parent.parent / "shared"
    if not (folder / "deepmd").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the reference data in ../shared is missing")
    return folder
