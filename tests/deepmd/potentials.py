"""Helpers for the tests of inference."""

import numpy as np

from jaxops.deepmd import DeepPot
from jaxops.deepmd._model_files.containers import write_model


def load(model, folder):
    write_model(model, folder / "model.dp")
    return DeepPot(folder / "model.dp", exact=True)


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def supercell(coord, box, atype, times):
    shifts = np.array(list(np.ndindex(times, times, times))) @ box
    return (shifts[:, None] + coord).reshape(-1, 3), times * box, np.tile(atype, times**3)
