"""The cache of compiled programs, and the note on a slow compilation."""

import logging
import os
import threading

import jax
import numpy as np
import pytest

from jaxops.deepmd._cli import accuracy, report_fault
from jaxops.deepmd._runtime import settings as _compilation
from jaxops.deepmd._runtime.settings import announced_compilations, compilation_cache
from tests.compiling import warnings_are_errors
from tests.deepmd.training_runs import command

pytestmark = warnings_are_errors


@pytest.fixture(scope="module")
def _shared_compilations():
    """These tests start without a cache."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    return tmp_path / "compiled"


def cache_hits():
    """Run a new function with the same program as ever, and count what came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert jax.jit(lambda x: 3 * x + 1)(np.float32(2)).item() == 7
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return events.count("/jax/compilation_cache/cache_hits")


def run(**options):
    with compilation_cache(**options):
        return cache_hits()


def test_the_command_keeps_small_programs_and_restores_the_settings(folder, monkeypatch):
    monkeypatch.setattr(accuracy, "run", lambda options: cache_hits())
    arguments, before = (folder.parent, "test", "-s", "data"), dict(jax.config.values)
    assert command(*arguments, "--no-compilation-cache") == 0 and not folder.exists()
    assert [command(*arguments), command(*arguments)] == [0, 1]
    assert command(*arguments, "--no-compilation-cache") == 0
    assert jax.config.values == before and cache_hits() == 0


def test_jaxs_own_settings_win(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_compilation, "MAX_CACHE_BYTES", 0)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
    try:
        assert [run(), run(), run(enabled=False)] == [0, 1, 0]
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert [run(), run()] == [0, 0]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not folder.exists()


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_entry_is_compiled_again_and_then_replaced(folder, kept):
    run()
    (entry,) = folder.iterdir()
    os.truncate(entry, kept)
    assert [run(), run(), run()] == [0, 0, 1]


def test_a_folder_that_cannot_be_made_stops_nothing(folder, caplog):
    folder.touch()
    with caplog.at_level(logging.INFO, "jaxops.deepmd"):
        assert [run(), run()] == [0, 0]
    assert f"cannot keep compiled programs in {folder}" in caplog.text


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(_compilation, "MAX_CACHE_BYTES", 25)
    folder.mkdir()
    for name, (read, written) in {"a-cache": (9, 1), "b-cache": (2, 2), "c-cache": (3, 3)}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (read, written))
    (folder / "notes").write_bytes(bytes(99))
    with compilation_cache():
        assert {path.name for path in folder.iterdir()} == {"a-cache", "c-cache", "notes"}


def test_a_slow_compilation_is_announced_while_it_lasts(monkeypatch, caplog):
    announced = threading.Event()
    monkeypatch.setattr(_compilation._log, "filters", [lambda record: announced.set() or True])

    def hold_up(event, value, **_):
        assert event != _compilation.COMPILING or announced.wait(60)

    def slow_step(x):
        return x + 1

    with caplog.at_level(logging.INFO, "jaxops.deepmd"), announced_compilations():
        monkeypatch.setattr(_compilation, "SLOW_SECONDS", 600)
        cache_hits()
        assert not caplog.messages
        monkeypatch.setattr(_compilation, "SLOW_SECONDS", 1e-6)
        jax.monitoring.register_scalar_listener(hold_up)
        try:
            jax.jit(slow_step)(np.float32(1))
        finally:
            jax.monitoring.unregister_scalar_listener(hold_up)
    cache_hits()
    first, second = caplog.messages
    assert first == "compiling jit(slow_step) ..." and "compiled jit(slow_step) in " in second


@pytest.mark.slow
def test_out_of_memory_is_told_by_its_status_and_not_by_its_words(caplog):
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.numpy.zeros(2**50, "int8").block_until_ready()
    report_fault(caught.value)
    report_fault(ValueError("RESOURCE_EXHAUSTED/type.raw: the file is empty"))
    assert [message.startswith("out of memory") for message in caplog.messages] == [True, False]
