"""A ``stat_file`` passes between jaxops and a real deepmd-kit, in both directions."""

import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import TYPES, labelled_arrays, train, write_input

PEER = os.environ.get("JAXOPS_DEEPMD_KIT", "")

pytestmark = pytest.mark.skipif(
    not PEER, reason="set JAXOPS_DEEPMD_KIT to the Python of an environment with deepmd-kit"
)


def arrays_in(path):
    names = []
    with h5py.File(path) as file:
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def test_both_write_the_same_arrays_under_the_same_names(tmp_path):
    write_npy(tmp_path / "data", labelled_arrays(4), types=TYPES)
    run = {"training_data": {"systems": ["data"], "batch_size": 4}, "disp_training": False}
    write_input(tmp_path, training={**run, "numb_steps": 1, "stat_file": "theirs.h5"})
    command = [Path(PEER).absolute(), "-m", "deepmd", "train", "input.json", "--skip-neighbor-stat"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    run |= {"numb_steps": 0, "save_ckpt": "ours.ckpt"}
    write_input(tmp_path, training={**run, "stat_file": "ours.h5"})
    assert train(tmp_path) == 0
    ours, theirs = arrays_in(tmp_path / "ours.h5"), arrays_in(tmp_path / "theirs.h5")
    assert theirs.keys() - ours.keys() == {"O H/observed_type"}
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], rtol=1e-9, strict=True)

    write_input(tmp_path, training={**run, "stat_file": "theirs.h5", "stat_file_mode": "read"})
    assert train(tmp_path) == 0
