"""The length of a run and its learning rate, as the learning curve shows them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxops.deepmd._config import LearningRateInput
from jaxops.deepmd._config.document import parse_input, read_input
from jaxops.deepmd._training.curve import read_curve
from jaxops.deepmd._training.schedule import learning_rate
from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import (
    INPUT,
    TYPES,
    assert_ends_as,
    labelled_arrays,
    train,
    weights,
    write_input,
    write_job,
)

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1/model.ckpt"
# The tiny job, with the keys of its training data in the place that version 1 has for them.
FLAT = {
    "training__training_data": None,
    **{f"training__{key}": value for key, value in INPUT["training"]["training_data"].items()},
}


def test_learning_rate_follows_deepmd_kits_curve(shared):
    config = read_input(shared / "deepmd/configs/water_3000.json")
    curve = read_curve(shared / "deepmd/models/water_full_lcurve.out")
    rates = [learning_rate(config.learning_rate, 3000, int(step)) for step in curve["step"]]
    assert [float(f"{rate:.1e}") for rate in rates] == curve["lr"].tolist()


@pytest.mark.parametrize(
    ("settings", "total", "step", "expected"),
    [
        ({"decay_steps": 5000}, 200, 7, 0.01 ** (6 / 200)),  # The period becomes 3.
        ({"decay_steps": 5000}, 2000, 199, 0.01 ** (100 / 2000)),
        ({"smooth": True}, 100, 15, 0.01**0.15),
        ({"decay_rate": 0.5}, 100, 35, 0.125),
        ({"decay_rate": 0.5}, 100, 95, 0.01),
        ({"warmup_steps": 20, "warmup_start_factor": 0.2}, 120, 5, 0.4),
        ({"warmup_steps": 20}, 120, 75, 0.1),
        ({"stop_lr": 0.0}, 100, 50, 1e-5),
    ],
)
def test_learning_rate_options(settings, total, step, expected):
    settings = {"start_lr": 1.0, "stop_lr": 0.01, "decay_steps": 10, **settings}
    assert learning_rate(LearningRateInput(**settings), total, step) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "steps", "last"),
    [
        ({"training_data": {"systems": "a"}}, 4000, 1e-3),
        ({"training_data": {"systems": "a"}}, 5000, 0.95e-3),
        ({"training_data": {"systems": "a"}}, 2 * 10**6, 5e-8),
        ({"systems": "a"}, 4000, 1e-3 * 0.95**0.8),
        ({"systems": "a"}, 2 * 10**6, 1e-10),  # It would reach 1.2e-12.
        ({"systems": "a", "validation_data": {"systems": "b"}}, 4000, 1e-3 * 0.95**0.8),
    ],
)
def test_the_last_rate_under_decay_rate(data, steps, last):
    rate = {"start_lr": 1e-3, "decay_rate": 0.95, "decay_steps": 5000}
    training = {**data, "stop_batch": steps}
    config = parse_input({"model": INPUT["model"], "learning_rate": rate, "training": training})
    assert learning_rate(config.learning_rate, steps, steps) == pytest.approx(last, 1e-12, 0)


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({}, [1e-2] * 5),
        (FLAT, [1e-2, 8.4e-3, 7.1e-3, 5.9e-3, 5e-3]),  # 0.25 ** (step / 24)
        ({"training__warmup_steps": 6}, [0, 5e-3, 1e-2, 1e-2, 1e-2]),
        (
            {"training__warmup_ratio": 0.5, "training__warmup_start_factor": 0.2},
            [2e-3, 6e-3, 1e-2, 1e-2, 1e-2],
        ),
    ],
)
def test_the_curve_of_a_run_that_is_shorter_than_decay_steps(tmp_path, changes, rates):
    rate = {"start_lr": 0.01, "decay_rate": 0.25, "decay_steps": 24}
    assert train(write_job(tmp_path, learning_rate=rate, **changes)) == 0
    assert read_curve(tmp_path / "lcurve.out")["lr"].tolist() == rates


@pytest.mark.parametrize(
    "changes",
    [
        FLAT,
        {"training__opt_type": "Adam", "training__warmup_steps": 0},
        {"training__gradient_max_norm": 0},
        {"training__numb_steps": None, "training__num_epochs": 3},  # Of 5 // 2 + 4 // 2 batches.
    ],
    ids=["systems beside validation_data", "opt_type", "no clipping", "epochs"],
)
def test_another_spelling_of_the_input_gives_the_same_run(uninterrupted, tmp_path, changes):
    assert train(write_job(tmp_path, **changes)) == 0
    assert_ends_as(uninterrupted, tmp_path)


@pytest.mark.parametrize(
    ("sampling", "epochs", "steps"),
    [
        ({}, 1, 15),  # In float64, 11 / (11 / 15) is above 15.
        ({}, 0.5, 8),
        ({"auto_prob": "prob_uniform"}, 0.5, 11),
        ({"sys_probs": [0.7, 0.3]}, 1, 16),
        ({"sys_probs": [0, 1]}, 2, 8),
    ],
)
@pytest.mark.slow
def test_an_epoch_lasts_until_the_slowest_system_is_through(tmp_path, sampling, epochs, steps):
    for name, frames in (("a", 23), ("b", 8)):
        write_npy(tmp_path / name, labelled_arrays(frames), types=TYPES)
    data = {"systems": ["a", "b"], "batch_size": 2, **sampling}
    run = {"training_data": data, "numb_epoch": epochs, "disp_freq": 1, "seed": 1}
    write_input(tmp_path, training=run, learning_rate__warmup_ratio=0.5)
    assert train(tmp_path) == 0
    curve = read_curve(tmp_path / "lcurve.out")
    assert (curve["step"][-1], curve["lr"].argmax()) == (steps, steps // 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training__numb_epoch": 1e300}, "an epoch has 4 steps, but a run may have at most"),
        ({"training__numb_epoch": 2, "training__warmup_steps": 8}, "numb_epoch, here 8"),
    ],
)
def test_epochs_that_do_not_fit_are_named(tmp_path, capsys, changes, message):
    assert train(write_job(tmp_path, training__numb_steps=None, **changes)) == 1
    assert message in capsys.readouterr().err


def warnings_of_restart(folder, capsys, checkpoint):
    capsys.readouterr()
    assert train(folder, "--restart", checkpoint) == 0
    return [line for line in capsys.readouterr().err.splitlines() if "warning" in line]


def test_a_format_1_checkpoint_is_warned_only_of_real_changes(tmp_path, capsys):
    assert warnings_of_restart(write_job(tmp_path), capsys, FORMAT_1) == []
    write_input(tmp_path, loss__use_default_pf=True)
    (warning,) = warnings_of_restart(tmp_path, capsys, FORMAT_1)
    assert warning.endswith("apply from step 8 on: loss")


def test_other_copies_of_frames_count_as_other_data(uninterrupted, tmp_path, capsys):
    folder = shutil.copytree(uninterrupted, tmp_path / "job")
    np.save(folder / "données d'eau/set.001/numb_copy.npy", [9, 1, 1, 1])
    (warning,) = warnings_of_restart(folder, capsys, "model.ckpt-8")
    assert warning.endswith("on: training_data")


@pytest.mark.slow
def test_copies_of_a_frame_train_as_that_frame_stored_so_often(tmp_path):
    frame = labelled_arrays(1)
    repeated = {name: np.repeat(array, 2, axis=0) for name, array in frame.items()}
    for name, arrays in (("copied", frame | {"numb_copy": [2]}), ("stored", repeated)):
        write_npy(tmp_path / name / "data", arrays, types=TYPES)
        data = {"systems": ["data"], "batch_size": 2}
        write_input(tmp_path / name, training__training_data=data, training__validation_data=data)
        assert train(tmp_path / name) == 0
    copied, stored = (weights(tmp_path / name / "model.dp") for name in ("copied", "stored"))
    np.testing.assert_array_equal(copied, stored)
