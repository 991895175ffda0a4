"""Files that earlier releases wrote must open for ever, so nothing under stored/ is rewritten.

Each folder holds the tiny job of `training_runs` at step 8 of 12, and the model that it ended with.
expected.json is a frame, and deepmd-kit's results for that model on it. A new format version
gets a new folder.
"""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from jaxops.deepmd._training.checkpoint import read_checkpoint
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


@pytest.mark.parametrize("name", ["model.dp", "model.yaml"])
def test_the_model_gives_what_deepmd_kit_made_of_it(folder, name):
    expected = json.loads((folder / "expected.json").read_text())
    frame = [expected[key] for key in ("coord", "box", "atype")]
    results = DeepPot(folder / name, exact=True).eval(*frame)
    for key, result in zip(("energy", "force", "virial"), results, strict=True):
        assert_close(result.squeeze(), expected[key])
