"""Helpers for the tests of inference."""

import contextlib

import jax
import numpy as np

from jaxops.deepmd import DeepPot
from jaxops.deepmd._model_file import write_model


def load(model, folder):
    write_model(model, folder / "model.dp")
    return DeepPot(folder / "model.dp", exact=True)


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def supercell(coord, box, atype, times):
    shifts = np.array(list(np.ndindex(times, times, times))) @ box
    return (shifts[:, None] + coord).reshape(-1, 3), times * box, np.tile(atype, times**3)


@contextlib.contextmanager
def quick_compilation():
    """Skip XLA's optimisation, which is most of the cost of a test on a few atoms."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
