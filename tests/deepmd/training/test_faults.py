"""Runs that are stopped, diverge, run out of disk or get bad input."""

import errno
import functools
import os
import re
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.deepmd.training_runs import (
    after_saving,
    assert_ends_as,
    command,
    contents,
    finish,
    saved,
    saved_step,
    start_process,
    train,
    weights,
    write_input,
    write_job,
)


def assert_restart_matches(uninterrupted, folder):
    assert train(folder, "--restart", "model.ckpt") == 0
    assert_ends_as(uninterrupted, folder)


@pytest.fixture
def finished(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "job")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_restart_is_exact(
    uninterrupted, tmp_path, monkeypatch, capsys, number
):
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        after_saving(patch, 4, lambda: signal.raise_signal(number))
        assert train(write_job(tmp_path)) == 128 + number
    step = saved_step(tmp_path / "model.ckpt")
    assert 4 <= step <= 6 and not (tmp_path / "model.dp").exists()
    assert f"stopped at step {step}; go on with --restart model.ckpt" in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    assert_restart_matches(uninterrupted, tmp_path)


@pytest.mark.slow
def test_the_restart_of_a_killed_process_is_exact(uninterrupted, tmp_path):
    statuses, _ = finish(
        start_process(write_job(tmp_path), signal=signal.SIGKILL, at="model.ckpt-8")
    )
    assert statuses == [-signal.SIGKILL]
    assert saved_step(tmp_path / "model.ckpt") == 4
    curve = tmp_path / "lcurve.out"
    assert curve.read_text().splitlines()[-1].split()[0] == "6"
    curve.write_text(curve.read_text() + "      9      1.2")  # As if cut off in mid-row.
    assert (tmp_path / ".model.ckpt.lock").exists()
    assert_restart_matches(uninterrupted, tmp_path)
    assert not list(tmp_path.glob("*.lock"))


def test_a_second_ctrl_c_acts_at_once_and_a_second_sigterm_does_not(tmp_path, monkeypatch, capsys):
    survived = []

    def send_three():
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
            survived.append(number)

    after_saving(monkeypatch, 4, send_three)
    assert train(write_job(tmp_path)) == 128 + signal.SIGINT
    assert survived == [signal.SIGTERM] * 2 and "interrupted" in capsys.readouterr().err


def test_old_checkpoints_are_deleted_and_a_first_run_needs_no_backup(uninterrupted):
    names = {path.name for path in uninterrupted.iterdir()} - {
        "input.json",
        "données d'eau",
        "held out",
    }
    assert names == {"lcurve.out", "model.dp", "model.ckpt", "model.ckpt-8", "model.ckpt-12"}


CHECKPOINTS_AND_CURVE = ["model.ckpt", "model.ckpt-8", "model.ckpt-12", "lcurve.out"]


def steps_in_curve(folder):
    return np.loadtxt(folder / "lcurve.out", ndmin=2)[:, 0].tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--init-model", "model.ckpt-8"],
        ["--init-model", "."],
        ["--init-frz-model", "model.dp", "--skip-neighbor-stat"],
        ["--restart", "model.ckpt-8"],
    ],
    ids=" ".join,
)
def test_another_run_in_the_same_folder_loses_nothing(finished, capsys, arguments):
    before = contents(finished)
    write_input(finished, training__numb_steps=9, training__seed=8)
    (finished / "backup-1").mkdir()
    assert train(finished, *arguments) == 0
    kept = CHECKPOINTS_AND_CURVE
    assert contents(finished / "backup-2") == {name: before[name] for name in [*kept, "model.dp"]}
    assert f"kept the earlier {', '.join(kept)} in backup-2\n" in capsys.readouterr().err
    assert not (finished / "model.ckpt-12").exists()
    assert steps_in_curve(finished) == [0, 3, 6, 9]


@pytest.mark.parametrize("roll_back", [shutil.copy, os.symlink])
def test_rolling_back_by_hand_loses_nothing(finished, roll_back):
    (finished / "model.ckpt").unlink()
    roll_back(finished / "model.ckpt-8", finished / "model.ckpt")
    before = contents(finished)
    write_input(finished, training__numb_steps=9, training__seed=8)
    assert train(finished, "--restart", "model.ckpt") == 0
    kept = [*CHECKPOINTS_AND_CURVE, "model.dp"]
    assert contents(finished / "backup-1") == {name: before[name] for name in kept}
    assert [saved_step(finished / f"model.ckpt-{step}") for step in (8, 9)] == [8, 9]


def test_a_restart_from_another_run_neither_deletes_nor_continues_this_one(finished, tmp_path):
    other = write_job(tmp_path, training__seed=8)
    assert train(other) == 0
    before = contents(finished)
    write_input(finished, training__numb_steps=20)
    assert train(finished, "--restart", other) == 0
    kept = [*CHECKPOINTS_AND_CURVE, "model.dp"]
    assert contents(finished / "backup-1") == {name: before[name] for name in kept}
    assert steps_in_curve(finished) == [12, 15, 18]


def test_a_linked_checkpoint_of_another_folder_is_not_written_to(finished, tmp_path):
    before = contents(finished)
    write_job(tmp_path, training__numb_steps=9)
    for name in ("model.ckpt", "model.ckpt-8"):
        (tmp_path / name).symlink_to(finished / "model.ckpt-8")
    assert train(tmp_path, "--restart", "model.ckpt") == 0
    assert contents(finished) == before
    assert saved_step(tmp_path / "model.ckpt") == 9


def test_rows_that_another_run_added_to_the_curve_are_kept(finished):
    with (finished / "lcurve.out").open("a") as curve:
        curve.write("     24      1.0e+00\n")
    before = contents(finished)
    assert train(finished, "--restart", "model.ckpt") == 0
    assert contents(finished / "backup-1")["lcurve.out"] == before["lcurve.out"]


def test_freezing_during_a_run_overwrites_no_backup(finished, monkeypatch):
    original = contents(finished)["model.dp"]
    once = functools.cache(lambda: command(finished, "freeze", "-c", "model.ckpt-12"))
    after_saving(monkeypatch, 15, once)
    write_input(finished, training__numb_steps=15)
    assert train(finished, "--restart", "model.ckpt") == 0
    assert contents(finished / "backup-1") == {"model.dp": original}
    assert contents(finished / "backup-2")["model.dp"] != original


@pytest.mark.parametrize("location", ["~/run#1.hdf5", "run#1.hdf5#/a"])
def test_a_data_file_is_no_output_however_its_path_is_spelt(
    tmp_path, monkeypatch, capsys, location
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run#1.hdf5").touch()
    write_input(
        tmp_path, training__training_data__systems=location, training__save_ckpt="run#1.hdf5"
    )
    assert train(tmp_path) == 1
    assert "the data and training.save_ckpt are both" in capsys.readouterr().err


def test_freeze_keeps_the_file_that_it_replaces(finished):
    before = contents(finished)
    assert command(finished, "freeze", "-c", "model.ckpt-8") == 0
    assert contents(finished / "backup-1") == {"model.dp": before["model.dp"]}
    assert contents(finished)["model.dp"] != before["model.dp"]


def test_a_run_that_cannot_keep_the_earlier_one_does_not_start(finished, monkeypatch, capsys):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(finished)
    monkeypatch.setattr(shutil, "copy2", no_space)
    assert train(finished) == 1
    assert re.search("cannot keep a copy of model.ckpt, .*: No space", capsys.readouterr().err)
    assert contents(finished) == before


def test_a_type_that_the_data_lacks_is_announced(tmp_path, capsys):
    changes = {"model__type_map": ["O", "H", "Na"], "model__descriptor__sel": [8, 8, 1]}
    write_job(tmp_path, **changes, training__numb_steps=0, training__disp_training=False)
    assert train(tmp_path) == 0
    assert "warning: the training data has no atoms of the types Na," in capsys.readouterr().err


@pytest.mark.parametrize(("stored", "warns"), [("format-1", True), ("format-2", False)])
def test_a_model_whose_isolated_atoms_miss_atom_ener_is_announced(tmp_path, capsys, stored, warns):
    changes = {
        "model__descriptor__exclude_types": [[0, 1]],
        "model__fitting_net__atom_ener": [-3.0, -1.0],
        "training__disp_training": False,
    }
    write_job(tmp_path, **changes)
    checkpoint = Path(__file__).parents[1] / f"stored/{stored}-atom-ener/model.ckpt"
    assert train(tmp_path, "--restart", checkpoint) == 0
    assert ("not at their atom_ener; use --init-model" in capsys.readouterr().err) == warns
    write_input(tmp_path, **changes, training__numb_steps=0)
    assert train(tmp_path, "--init-model", checkpoint) == 0
    assert saved(tmp_path / "model.ckpt", "statistics/bias").tolist() == [-3, -1]


def test_a_longer_run_goes_on_and_says_what_changed(finished, capsys):
    write_input(finished, training__numb_steps=15)
    assert train(finished, "--restart", ".") == 0
    assert "apply from step 12 on: numb_steps\n" in capsys.readouterr().err
    assert steps_in_curve(finished) == [0, 3, 6, 9, 12, 15]
    assert [*contents(finished / "backup-1")] == ["model.dp"]


def test_a_non_finite_loss_leaves_the_last_good_files(uninterrupted, finished, capsys):
    path = finished / "données d'eau/set.001/force.npy"  # Steps 0 and 1 draw from the first set.
    np.save(path, np.full_like(force := np.load(path), 1e200))
    write_input(finished, training__save_freq=1)
    assert train(finished) == 1
    message = capsys.readouterr().err
    assert "error: the loss is inf at step 2, on the batch that starts with donn" in message
    # The weights of step 2 have given no finite loss, and so are not saved.
    assert "model.ckpt holds step 1" in message and saved_step(finished / "model.ckpt") == 1
    assert (finished / "model.dp").read_bytes() == (uninterrupted / "model.dp").read_bytes()
    np.save(path, force)
    assert_restart_matches(uninterrupted, finished)


def test_a_diverging_run_saves_no_ruined_weights(tmp_path, capsys):
    write_job(tmp_path, learning_rate={"start_lr": 1e200}, training__save_freq=1)
    assert train(tmp_path) == 1
    assert "model.ckpt holds step 0" in capsys.readouterr().err
    assert np.abs(saved(tmp_path / "model.ckpt", "params")).max() < 10


@pytest.mark.parametrize(("mode", "file"), [("xb", "model.ckpt-8"), ("a", "lcurve.out")])
def test_a_full_disk_is_named_and_loses_nothing(
    uninterrupted, tmp_path, monkeypatch, capsys, mode, file
):
    real_open = Path.open

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_on_full_disk(path, how="r", *arguments, **keywords):
        opened = real_open(path, how, *arguments, **keywords)
        if how == mode:
            opened.write = no_space
        return opened

    with monkeypatch.context() as patch:
        after_saving(patch, 4, lambda: patch.setattr(Path, "open", open_on_full_disk))
        assert train(write_job(tmp_path)) == 1
    assert f"error: cannot write {file}: No space left on device" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.partial"))
    assert_restart_matches(uninterrupted, tmp_path)


@pytest.mark.parametrize("start", ["model.ckpt", "model.ckpt-8", "another run", None])
def test_a_run_that_cannot_save_leaves_every_file_as_it_was(finished, monkeypatch, capsys, start):
    replace = Path.replace

    def no_space_for_checkpoints(path, target):
        if target.name.startswith("model.ckpt") and not target.parent.name.startswith("backup"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    if start == "another run":
        assert train(write_job(finished / start, training__seed=8)) == 0
    before = contents(finished)
    monkeypatch.setattr(Path, "replace", no_space_for_checkpoints)
    assert train(finished, *(["--restart", start] if start else [])) == 1
    assert "error: cannot write model.ckpt" in capsys.readouterr().err
    assert contents(finished) == before


def test_a_model_too_large_for_the_memory_limit_is_refused(tmp_path):
    types = {"model__type_map": ["O", "H", "Na"], "model__descriptor__sel": [8, 8, 1]}
    write_job(tmp_path, **types, model__fitting_net__neuron=[16384, 16384])
    (status,), (message,) = finish(start_process(tmp_path, limit="-v 6000000"))
    assert status == 1, message
    # With n = 16384, a type has (6n + n) + (n² + 2n) + (n + 1) weights to fit, and 6 to embed.
    assert "error: out of memory: model.fitting_net.neuron [16384, 16384] and" in message
    assert "805,797,909 weights for 3 types" in message


def test_a_damaged_checkpoint_is_refused_and_never_misread(finished, capsys):
    path = finished / "model.ckpt"
    content, expected = path.read_bytes(), weights(finished / "model.dp")
    damaged = [content[:size] for size in (0, 5, 1000, len(content) - 1)]
    for needle in (b'"step": 12', saved(path, "first_moment/fitting/1/0/w").tobytes()):
        at = content.index(needle) + 9
        damaged.append(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    for variant in damaged:
        path.write_bytes(variant)
        assert train(finished, "--restart", "model.ckpt") == 1
        assert "error: model.ckpt is damaged, cut short or not a" in capsys.readouterr().err
    assert train(finished, "--restart", "model.ckpt-8") == 0
    np.testing.assert_array_equal(weights(finished / "model.dp"), expected)


def test_a_checkpoint_of_a_later_format_is_refused(finished, capsys):
    with h5py.File(finished / "model.ckpt", "a") as file:
        file.attrs["jaxops_checkpoint"] = 99
    assert command(finished, "freeze") == 1
    assert "model.ckpt has format version 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"training__disp_frq": 1}, [], "disp_freq"),
        ({}, ["--restart", "absent"], "there is no checkpoint absent"),
        ({}, ["--restart", "model.dp"], "use --init-model"),
        ({"training__numb_steps": 5}, ["-r", "model.ckpt"], "at step 12, past"),
        ({"model__descriptor__rcut": 4}, ["-r", "model.ckpt"], "rcut is 4.0 in the input, but 3.0"),
        ({"model__fitting_net__neuron": [5]}, ["-i", "model.dp"], "fitting_net.neuron is [5] in"),
        ({"model__type_map": ["H", "O"]}, ["-i", "model.ckpt"], 'type_map is ["H", "O"] in'),
        ({}, ["--output", "model.pb"], "must end in .dp"),
        ({}, ["--output", "absent/model.dp"], "there is no folder absent"),
        ({"training__save_ckpt": "model.dp"}, [], "--output and training.save_ckpt are both"),
        ({"training__stat_file": "model.ckpt"}, [], "save_ckpt and training.stat_file are both"),
        ({"training__stat_file": "input.json"}, [], "the input and training.stat_file are both"),
        ({"training__disp_file": "input.json"}, [], "the input and training.disp_file are both"),
        ({"training__training_data__systems": "model.ckpt#/a"}, [], "the data and training.save_"),
        ({"training__disp_file": "held out"}, [], "cannot write held out: it is a folder"),
        ({}, ["--devices", "99"], "--devices is 99, but JAX finds only"),
        ({}, ["--processes", "2"], "give all of --coordinator"),
        ({}, ["--coordinator", "x", "--processes", "2", "--process-id", "0"], "HOST:PORT"),
        ({}, ["--coordinator", "x", "--processes", "2", "--process-id", "2"], "count from 0"),
    ],
)
def test_bad_input_is_one_line_and_touches_no_file(
    uninterrupted, finished, capsys, changes, arguments, message
):
    write_input(finished, **changes)
    capsys.readouterr()
    assert train(finished, *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxops-dp: error: ") and message in line
    for name in ("model.dp", "model.ckpt", "lcurve.out"):
        assert (finished / name).read_bytes() == (uninterrupted / name).read_bytes()


@pytest.mark.parametrize("arguments", [("train", "input.json"), ("test", "-s", "held out")])
def test_coincident_atoms_are_named_before_any_result(finished, capsys, arguments):
    path = finished / "held out/set.000/coord.npy"
    coord = np.load(path)
    coord[2, 9:12] = coord[2, 3:6]
    np.save(path, coord)
    assert command(finished, *arguments) == 1
    output = capsys.readouterr()
    assert "held out/set.000, frame 2: atoms 1 and 3 coincide" in output.err and not output.out
    assert saved_step(finished / "model.ckpt") == 12
