"""Active learning: the manual's committee, and DP-GEN 0.14's command lines and files."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.checkout import titled_block
from tests.deepmd.training_runs import command, saved, train, weights, write_job

pytestmark = pytest.mark.slow

FETCHED = {
    *("lcurve.out", "checkpoint", "model.ckpt.jax"),
    *("frozen_model.savedmodel", "frozen_model_compressed.savedmodel"),
}


def dp(folder, line):
    # One device, as in the shared job.
    return command(folder, *line.split(), *["--devices", 1] * ("train" in line))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = write_job(tmp_path_factory.mktemp("iter.000000"))
    for line in ("train input.json --skip-neighbor-stat", "freeze", "compress"):
        assert dp(folder, f"--jax {line}") == 0
    return folder


def test_the_files_have_the_names_that_are_fetched(uninterrupted, first):
    assert {path.name for path in first.iterdir()} >= FETCHED
    assert (first / "checkpoint").read_text() == "model.ckpt.jax\n"
    expected = weights(uninterrupted / "model.dp")
    np.testing.assert_array_equal(weights(first / "frozen_model_compressed.savedmodel"), expected)
    assert dp(first, "--jax train input.json --restart model.ckpt") == 0


@pytest.mark.parametrize(
    "start",
    [
        "--init-model old/model.ckpt",
        "--init-frz-model old/init.savedmodel",
        "--finetune old/init.savedmodel",
    ],
)
def test_the_next_iteration_starts_from_them(first, tmp_path, start):
    (write_job(tmp_path, training__numb_steps=0) / "old").mkdir()
    (tmp_path / "old/model.ckpt.jax").symlink_to(first / "model.ckpt.jax")
    (tmp_path / "old/init.savedmodel").symlink_to(first / "frozen_model.savedmodel")
    assert dp(tmp_path, f"--jax train input.json {start}") == 0
    found, expected = (saved(folder / "model.ckpt.jax", "params") for folder in (tmp_path, first))
    np.testing.assert_array_equal(found, expected)


def test_model_devi_takes_the_linked_models(first, tmp_path):
    assert dp(tmp_path, f"--jax freeze -c {first}/model.ckpt.jax-8") == 0
    for number, folder in enumerate([first, tmp_path]):
        (tmp_path / f"graph.00{number}.savedmodel").symlink_to(folder / "frozen_model.savedmodel")
    shutil.copytree(first / "held out", tmp_path / "data.rest.old/O2H3")
    line = "model-devi -m graph.000.savedmodel graph.001.savedmodel -s data.rest.old -o details"
    assert dp(tmp_path, f"{line} --real_error") == 0
    assert (tmp_path / "details").read_text().startswith("# data.rest.old/O2H3\n")
    rows = np.loadtxt(tmp_path / "details")
    assert rows.shape == (3, 8)
    assert (rows[:, 1:] > 0).all()


def test_without_the_flag_the_names_are_jaxops_own(uninterrupted, tmp_path, capsys):
    shutil.copy(uninterrupted / "model.ckpt", tmp_path)
    assert dp(tmp_path, "freeze") == dp(tmp_path, "compress") == 0
    assert dp(tmp_path, "compress -i model.dp -o other.yaml -s 0.01 -t input.json") == 0
    for name in ("model_compressed.dp", "other.yaml"):
        np.testing.assert_array_equal(weights(tmp_path / name), weights(tmp_path / "model.dp"))
    assert dp(tmp_path, "freeze -o graph.savedmodel") == 1
    assert dp(tmp_path, "compress -o model.dp") == 1
    assert "--input and --output are both model.dp" in capsys.readouterr().err


def test_a_real_saved_model_is_recognised(tmp_path, capsys):
    (tmp_path / "frozen_model.savedmodel").mkdir()
    assert dp(tmp_path, "--jax compress") == 1
    assert "dp convert-backend MODEL.savedmodel MODEL.dp" in capsys.readouterr().err


def test_the_manuals_committee_gives_each_net_its_own_seed(tmp_path):
    seeds = {"model__descriptor__seed": 1, "model__fitting_net__seed": 1}
    data = {"training_data": {"systems": "../held out"}, "disp_training": False}
    write_job(tmp_path, **seeds, training={**data, "numb_steps": 0, "seed": 1})
    script = titled_block("active-learning.md", "round.sh").replace("jaxops-dp", "true")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    assert [train(tmp_path / name) for name in "0123"] == [0] * 4
    first, *others = (weights(tmp_path / name / "model.dp") for name in "0123")
    assert all((first != other).all() for other in others)
    assert command(tmp_path, "lammps", "-m", *tmp_path.glob("?/model.dp")) == 0
