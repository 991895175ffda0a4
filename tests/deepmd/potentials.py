"""Helpers for the tests of inference."""

import json

import h5py
import numpy as np

from jaxops.deepmd import DeepPot
from jaxops.deepmd._files.containers import write_model


def load(model, folder):
    write_model(model, folder / "model.dp")
    return DeepPot(folder / "model.dp", exact=True)


def edit(path, where, value):
    """Set the entry at a dotted place in the tree; an array goes into a dataset."""
    with h5py.File(path, "r+") as file:
        node = tree = json.loads(file.attrs["json"])
        *parents, last = (int(key) if key.isdigit() else key for key in where.split("."))
        for key in parents:
            node = node[key]
        is_array = isinstance(value, np.ndarray)
        node[last] = file.create_dataset(where, data=value).name if is_array else value
        file.attrs["json"] = json.dumps(tree)


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def supercell(coord, box, atype, times):
    shifts = np.array(list(np.ndindex(times, times, times))) @ box
    return (shifts[:, None] + coord).reshape(-1, 3), times * box, np.tile(atype, times**3)
