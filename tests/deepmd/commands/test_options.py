"""The options that ``jaxops-dp`` shares with deepmd-kit's ``dp``, and the files that they write."""

import functools
import os
import re
import shutil

import numpy as np
import pytest

from tests.deepmd.commands.test_commands import figures
from tests.deepmd.data_files import write_hdf5, write_npy
from tests.deepmd.training_runs import (
    TYPES,
    command,
    files_limited_to,
    labelled_arrays,
    saved,
    train,
    tree,
    weights,
    write_input,
    write_job,
)


@pytest.fixture
def run_test(uninterrupted, tmp_path):
    return functools.partial(command, tmp_path, "test", "-m", uninterrupted / "model.dp")


@pytest.mark.parametrize(
    ("options", "count", "expected"),
    [  # From deepmd-kit 3.2.0's `dp test` with the same files and options.
        ((), 5, (5.606283, 0.5980276, 0.7670722)),
        (("--shuffle-test",), 14, (5.892547, 0.5527695, 0.7182373)),
        (("--shuffle-test", "-n", 6, "-r", -5), 6, (5.638802, 0.5199206, 0.6826207)),
    ],
)
def test_shuffles_copies_and_weights_give_deepmd_kits_figures(
    shared, tmp_path, capsys, options, count, expected
):
    for number, source in enumerate(sorted((shared / "deepmd/formats/npy").glob("set.*"))):
        arrays = {path.stem: np.load(path) for path in source.iterdir()}
        nframes = len(arrays["coord"])
        arrays["atom_pref"] = np.arange(6.0 * nframes).reshape(nframes, 6) % 4
        arrays["numb_copy"] = 3 * np.arange(nframes) + number
        (tmp_path / source.name).mkdir()
        for stem, values in arrays.items():
            np.save(tmp_path / source.name / stem, values)
    for path in (shared / "deepmd/formats/npy").glob("*.raw"):
        shutil.copy(path, tmp_path)
    model = shared / "deepmd/models/resnet_dt.dp"
    assert command(tmp_path, "test", "-m", model, "-s", ".", "--exact", *options) == 0
    output = capsys.readouterr().out
    assert f"number of test data : {count}\n" in output
    names = ("Energy RMSE", "Force weighted MAE", "Force weighted RMSE")
    assert tuple(figures(output)[0][name] for name in names) == expected


def test_copies_weigh_the_energy_bias_of_a_training(tmp_path):
    arrays = labelled_arrays(4) | {"energy": [-4.0, -8, -12, -16], "numb_copy": [9, 1, 1, 1]}
    write_npy(tmp_path / "s", arrays, types=TYPES)
    run = {
        "training_data": {"systems": "s", "batch_size": 2},
        "numb_steps": 0,
        "disp_training": False,
    }
    write_input(tmp_path, training=run, model__data_stat_nbatch=6)
    assert train(tmp_path) == 0
    bias = saved(tmp_path / "model.ckpt", "statistics/bias")
    assert bias[list(TYPES)].sum() == pytest.approx(-(9 * 4 + 8 + 12 + 16) / 12)


def test_a_datafile_lists_systems(run_test, tmp_path, capsys):
    write_npy(tmp_path / "my water", labelled_arrays(2), types=TYPES)
    write_hdf5(tmp_path / "b.h5", labelled_arrays(2, 1) | {"spin": [0, 0]}, TYPES, "ice")
    (tmp_path / "list").write_text('\ufeff# tests\r\n"my water" \r\n\r\nb.h5#/ice', newline="")
    assert run_test("-s", "my water", "b.h5#/ice") == 0
    expected = capsys.readouterr()
    assert "warning: passing over spin.npy" in expected.err
    assert run_test("--datafile", "list", "--atomic") == 0
    assert capsys.readouterr().out == expected.out and len(figures(expected.out)) == 3
    (tmp_path / "list").write_text("\n")
    assert run_test("-f", "list") == 1
    assert "list: it lists no system" in capsys.readouterr().err


def test_atomic_needs_atomic_energies_in_every_set(run_test, tmp_path, capsys):
    lacking = labelled_arrays(2)
    del lacking["atom_ener"]
    write_npy(tmp_path / "s", labelled_arrays(2), lacking, types=TYPES)
    assert run_test("-s", "s", "-a") == 1
    assert "s/set.001 has no atom_ener" in capsys.readouterr().err


def test_freeze_takes_a_checkpoint_folder(uninterrupted, tmp_path):
    assert command(tmp_path, "freeze", "--checkpoint-folder", uninterrupted) == 0
    np.testing.assert_array_equal(
        weights(tmp_path / "model.dp"), weights(uninterrupted / "model.dp")
    )


@pytest.mark.parametrize(
    ("level", "shown"), [("3", 3), ("INFO", 3), ("warning", 2), ("1", 2), ("ERROR", 1), ("0", 1)]
)
def test_the_log_level_filters_the_terminal_and_the_file(tmp_path, capsys, level, shown):
    arrays = labelled_arrays(1)
    arrays["coord"][:] = 0
    write_npy(tmp_path / "s", arrays, types=TYPES, names=None)
    options = ("-s", "s", "s", "-r", 3, "-v", level, "-l", "new/run.log")
    assert command(tmp_path, "neighbor-stat", *options) == 1
    messages = ["no type_map.raw", "is listed 2 times", "coincide"][-shown:]
    for text in (capsys.readouterr().err, (tmp_path / "new/run.log").read_text()):
        assert all(part in line for part, line in zip(messages, text.splitlines(), strict=True))


def test_the_log_gets_the_results_at_every_level(tmp_path, capsys):
    options = ("-s", "held out", "-r", 3, "-v", "ERROR", "-l", "run.log")
    assert command(write_job(tmp_path), "neighbor-stat", *options) == 0
    logged = re.findall(r"(?m)^\[[-\d :,]+\] \w+ +(.*)", (tmp_path / "run.log").read_text())
    printed = capsys.readouterr()
    assert logged == printed.out.splitlines() and len(logged) == 4 and not printed.err


def test_the_log_gains_each_commands_messages_and_results(tmp_path, capsys):
    write_job(tmp_path, training__numb_steps=0)
    assert train(tmp_path, "--log-path", "run.log") == 0
    messages = capsys.readouterr().err.splitlines()
    assert command(tmp_path, "neighbor-stat", "-s", "held out", "-r", 3, "-l", "run.log") == 0
    results = capsys.readouterr()
    assert command(tmp_path, "plot", "absent") == 1  # Without -l, the log is let be.
    logged = re.findall(r"(?m)^\[[-\d :,]+\] \w+ +(.*)", (tmp_path / "run.log").read_text())
    assert logged == messages + results.out.splitlines()
    assert "wrote model.dp" in messages and "max_nbor_size" in results.out and not results.err


def test_a_full_log_disk_does_not_stop_the_command(tmp_path, capsys):
    write_npy(tmp_path / "s", labelled_arrays(1), types=TYPES)
    with files_limited_to(10):
        status = command(tmp_path, "neighbor-stat", "-s", "s", "-r", 3, "-l", "run.log")
    output = capsys.readouterr()
    assert status == 0 and "max_nbor_size" in output.out
    assert re.fullmatch(r"jaxops-dp: warning: the log \S*run.log ends here: .*large\n", output.err)


@pytest.mark.parametrize(
    ("arguments", "log_paths"),
    [
        (
            "train input.json -o out.dp",
            "input.json soft hard out.dp lcurve.out model.ckpt model.ckpt-8 a.h5 s/type.raw",
        ),
        ("train input.json -r s", "s/model.ckpt"),
        ("test -f list -d x --plot p.png", "model.dp list a.h5 x.f.out p.png"),
        ("freeze -c .", "model.ckpt model.dp"),
        ("neighbor-stat -s s a.h5#/ -r 3", "a.h5 s/set.000/force.npy s/nopbc"),
        ("plot", "lcurve.out s/../lcurve.png"),
    ],
)
def test_the_log_is_no_other_file_of_the_command(tmp_path, capsys, arguments, log_paths):
    write_job(tmp_path, training__training_data__systems=["s", "a.h5"])
    write_npy(tmp_path / "s", labelled_arrays(1), types=TYPES)
    write_hdf5(tmp_path / "a.h5", labelled_arrays(1), TYPES)
    (tmp_path / "list").write_text("a.h5\n")
    (tmp_path / "soft").symlink_to("input.json")
    os.link(tmp_path / "input.json", tmp_path / "hard")
    before = tree(tmp_path)
    for log_path in log_paths.split():
        assert command(tmp_path, *arguments.split(), "-l", log_path) == 1
        assert capsys.readouterr().err.startswith("jaxops-dp: error: --log-path ")
        assert tree(tmp_path) == before


def test_a_test_that_fails_midway_leaves_the_earlier_details(run_test, tmp_path, capsys):
    faulty = labelled_arrays(2)
    faulty["force"][1] = np.nan
    write_npy(tmp_path / "s", labelled_arrays(2), faulty, types=TYPES)
    (tmp_path / "x.e.out").write_text("earlier")
    before = tree(tmp_path)
    assert run_test("-s", "s", "-d", "x") == 1
    assert "set.001/force.npy, frame 1" in capsys.readouterr().err
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "file"), [(("-d", "x"), "x.f.out"), (("--plot", "x.png"), "x.png"), ((), "x.png")]
)
def test_a_full_disk_leaves_the_earlier_files(uninterrupted, tmp_path, capsys, options, file):
    write_npy(tmp_path / "s", labelled_arrays(2), types=TYPES)
    for name in ("x.e.out", "x.f.out", "x.png"):
        (tmp_path / name).write_text("earlier")
    before = tree(tmp_path)
    tested = ("test", "-m", uninterrupted / "model.dp", "-s", "s", *options)
    arguments = tested if options else ("plot", uninterrupted / "lcurve.out", "-o", file)
    with files_limited_to(1000):
        status = command(tmp_path, *arguments)
    assert status == 1 and f"cannot write {file}: File too large" in capsys.readouterr().err
    assert tree(tmp_path) == before


def test_an_xyz_file_is_tested_as_one_system_in_its_own_order(run_test, tmp_path, capsys):
    arrays, lines = labelled_arrays(3), []
    write_npy(tmp_path / "npy", arrays, types=TYPES)
    for frame in range(3):
        cell = 'Lattice="5 0 0 0 5 0 0 0 5"' * (frame != 1)
        columns = "Properties=species:S:1:pos:R:3:F:R:3"
        lines += ["5", f"{cell} {columns} E={arrays['energy'][frame]}"]
        rows = np.hstack([arrays[stem][frame].reshape(5, 3) for stem in ("coord", "force")])
        lines += [" ".join(["OH"[t], *map(str, row)]) for t, row in zip(TYPES, rows, strict=True)]
    (tmp_path / "a.xyz").write_text("\n".join(lines) + "\n")
    assert run_test("-s", "a.xyz", "--label-keys", "E") == 1
    assert "each entry must be LABEL=KEY" in capsys.readouterr().err
    assert run_test("-s", "a.xyz", "--label-keys", "energy=E", "force=F", "-d", "x") == 0
    assert "system : a.xyz\n# number of test data : 3\n" in capsys.readouterr().out
    assert run_test("-s", "npy", "-d", "n") == 0
    for name, periodic in (("e", [0, 2]), ("f", np.r_[:5, 10:15])):
        found, expected = (np.loadtxt(tmp_path / f"{prefix}.{name}.out") for prefix in "xn")
        np.testing.assert_array_equal(found[:, 0], expected[:, 0])
        np.testing.assert_allclose(found[periodic], expected[periodic], atol=1e-6)


def test_a_log_may_not_take_a_name_that_the_input_gives(tmp_path, capsys):
    write_job(tmp_path, training__disp_file="curve.txt")
    assert train(tmp_path, "-l", "curve.txt") == 1
    assert "--log-path and training.disp_file are both curve.txt" in capsys.readouterr().err


def test_negative_numbers_are_values_however_they_are_written(uninterrupted, tmp_path):
    checkpoint = uninterrupted / "model.ckpt"
    assert command(tmp_path, "change-bias", checkpoint, "-b", "-2e2", "-3.", "-o", "new") == 0
    assert saved(tmp_path / "new", "statistics/bias").tolist() == [-200, -3]
