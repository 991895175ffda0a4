"""Helpers for the tests of inference."""

import json
from dataclasses import replace

import h5py
import jax
import numpy as np

from jaxops.deepmd import DeepPot
from tests.deepmd.model_by_hand import random_model, write_model
from tests.deepmd.training_runs import command, saved


def load(model, folder):
    write_model(model, folder / "model.dp")
    return DeepPot(folder / "model.dp", exact=True)


def trained_by_hand(folder):
    """The model that a run of the tiny job has left in this folder, for `by_hand`."""
    pot, checkpoint = DeepPot(folder / "model.dp", exact=True), folder / "model.ckpt"
    sizes = {"sel": tuple(pot.get_sel()), "neuron": (3,), "fitting": (4,), "rcut": pot.get_rcut()}
    like = random_model(**sizes, type_map=pot.get_type_map(), rcut_smth=0.5, type_one_side=True)
    statistics = {
        name: saved(checkpoint, f"statistics/{name}").reshape(x.shape)
        for name, x in like.statistics.items()
    }
    return replace(like, params=pot.params, statistics=statistics)


def rewritten(source, target):
    """The model as jaxops writes it."""
    assert command(target.parent, "compress", "-i", source, "-o", target) == 0
    return target


def stored_tree(path):
    """A .dp file's tree, with each array in place of its name."""
    with h5py.File(path) as file:

        def load(entry):
            return file[entry][()] if str(entry).startswith("/variable_") else entry

        return jax.tree.map(load, json.loads(file.attrs["json"]))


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
