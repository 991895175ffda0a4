"""Files that earlier releases wrote must open for ever, so nothing under stored/ is rewritten.

Each folder holds the tiny job of `training_runs` at step 8 of 12, and the model that it ended with.
A new format version gets a new folder.
"""

from pathlib import Path

import h5py
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from jaxops.deepmd._model_files.containers import read_model
from jaxops.deepmd._training.checkpoint import read_checkpoint
from tests.deepmd.model_by_hand import by_hand, random_frame
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import train, weights, write_job

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def test_the_checkpoint_resumes_to_the_stored_model(folder, tmp_path):
    checkpoint = read_checkpoint(folder / "model.ckpt")
    with h5py.File(folder / "model.ckpt") as file:
        stored = file["second_moment/fitting/1/0/w"][()]
    np.testing.assert_array_equal(checkpoint.second_moment["fitting"][1][0]["w"], stored)
    assert checkpoint.step == 8
    assert train(write_job(tmp_path), "--restart", folder / "model.ckpt") == 0
    assert_close(weights(tmp_path / "model.dp"), weights(folder / "model.dp"), 1e-6)


def test_the_model_evaluates(folder):
    frame = random_frame(natoms=5, ntypes=2)
    energy, force, _ = DeepPot(folder / "model.dp", exact=True).eval(*frame)
    atom_energies, expected, _ = by_hand(read_model(folder / "model.dp"), *frame)
    assert_close(energy[0, 0], atom_energies.sum())
    assert_close(force[0], expected)
