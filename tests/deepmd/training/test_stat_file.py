"""``training.stat_file``, as a folder and as an HDF5 file."""

import h5py
import numpy as np
import pytest

from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import (
    TYPES,
    assert_ends_as,
    labelled_arrays,
    saved,
    train,
    write_input,
    write_job,
)

# What deepmd-kit 3.2.0 wrote for the job of `untrained`.
SUMS = "O H/c2d98e4bd02ee90da7d9323ad3356fc2c156f853"
BIAS = "O H/bias_atom_energy"
THEIRS = {
    BIAS: [[-76.90549869734076], [-115.35824804601107]],
    "O H/std_atom_energy": [[0.7545362855270461], [0.7545362855270461]],
    f"{SUMS}/a_0": [3840.0, 9.055705572921735, 76.40444362486357],
    f"{SUMS}/a_1": [5760.0, -9.055705572921745, 76.56224100740722],
    f"{SUMS}/r_0": [1280.0, 89.79213589730625, 76.40444362486355],
    f"{SUMS}/r_1": [1920.0, 88.23919174515841, 76.56224100740721],
}

in_both_forms = pytest.mark.parametrize("name", ["stats", "stats.hdf5"])


def store(path, arrays):
    for name, array in arrays.items():
        if path.suffix:
            with h5py.File(path, "a") as file:
                file[name] = array
        else:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            with (path / name).open("wb") as file:
                np.save(file, array)


def stored(path, name):
    if not path.suffix:
        return np.load(path / name)
    with h5py.File(path) as file:
        return file[name][()]


def untrained(folder, stat_file, seed=0, **changes):
    """Write a model of four frames, which `seed` chooses, and return the exit status."""
    write_npy(folder / "data", labelled_arrays(4, seed), types=TYPES)
    run = {"training_data": {"systems": "data", "batch_size": 4}, "disp_training": False}
    write_input(folder, training={**run, "numb_steps": 0, "stat_file": str(stat_file)}, **changes)
    return train(folder)


@in_both_forms
def test_it_is_written_as_deepmd_kit_writes_it(tmp_path, name):
    assert untrained(tmp_path, f"new/{name}") == 0
    for key, expected in THEIRS.items():
        np.testing.assert_allclose(stored(tmp_path / "new" / name, key), expected, strict=True)


@in_both_forms
def test_deepmd_kits_replaces_the_statistics_of_other_data(tmp_path, capsys, name):
    store(tmp_path / name, THEIRS)
    assert untrained(tmp_path, name, seed=1, training__stat_file_mode="read") == 0
    assert f"took the energy bias from {name}, and not from the data" in capsys.readouterr().err
    davg, dstd, bias = (
        saved(tmp_path / "model.ckpt", f"statistics/{key}") for key in ("davg", "dstd", "bias")
    )
    davg, dstd = davg.reshape(2, 16, 4), dstd.reshape(2, 16, 4)
    np.testing.assert_array_equal(bias, np.ravel(THEIRS[BIAS]))
    assert davg[1, 0, 0] == pytest.approx(88.23919174515841 / 1920)
    assert dstd[0, 0, 3] ** 2 == pytest.approx(76.40444362486357 / 3840 - (9.0557056 / 3840) ** 2)


@in_both_forms
def test_what_it_lacks_is_added_and_the_rest_stays(tmp_path, name):
    half_written = {f"{SUMS}/r_0": [1.0, 2, 3]}
    kept = {BIAS: [[-99.0], [-101.0]], "O H/std_atom_energy": [[0.0], [0.0]], "Cu/other": [7]}
    store(tmp_path / name, kept | half_written)
    assert untrained(tmp_path, name) == 0
    for key, expected in (THEIRS | kept).items():
        np.testing.assert_allclose(stored(tmp_path / name, key), expected)
    assert saved(tmp_path / "model.ckpt", "statistics/bias").tolist() == [-99, -101]


def test_writing_it_or_reading_it_back_changes_no_weight(uninterrupted, tmp_path):
    write_job(tmp_path, training__stat_file="stats.h5")
    for _ in range(2):
        assert train(tmp_path) == 0
        assert_ends_as(uninterrupted, tmp_path)


@in_both_forms
@pytest.mark.parametrize(
    ("arrays", "changes", "message"),
    [
        ({BIAS: [[np.nan], [1]]}, {}, "is damaged or holds no statistics"),
        ({BIAS: [1, 2, 3]}, {}, "is damaged or holds no statistics"),
        ({BIAS: [[200.0], [200.0]]}, {}, "misses the training data by up to 300 eV an atom"),
        ({}, {"model__fitting_net__atom_ener": [None, -1]}, "for H, but atom_ener gives -1.0"),
        ({}, {"training__stat_file_mode": "read", "model__descriptor__rcut": 4}, "lacks O H/"),
    ],
)
def test_one_that_does_not_fit_is_named(tmp_path, capsys, name, arrays, changes, message):
    store(tmp_path / name, THEIRS | arrays)
    assert untrained(tmp_path, name, **changes) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert "error" in line and name in line and message in line


def test_a_file_of_another_kind_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "notes").write_text("keep")
    assert untrained(tmp_path, "notes") == 1
    assert "training.stat_file, notes, is damaged or holds no" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "keep"
