"""`jaxops.deepmd.train`, which does what the command does."""

import copy
import signal
from pathlib import Path

import numpy as np
import pytest

from jaxops.deepmd import InputError, train
from tests.deepmd.training_runs import (
    INPUT,
    after_saving,
    assert_ends_as,
    flat,
    saved_step,
    weights,
    write_job,
)


@pytest.fixture(autouse=True)
def _in_the_jobs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_job(tmp_path))


def test_a_path_gives_the_commands_files_with_the_model_and_the_curve(uninterrupted, tmp_path):
    model, curve = train("input.json", devices=1)
    assert_ends_as(uninterrupted, tmp_path)
    np.testing.assert_array_equal(flat(model.params), weights(uninterrupted / "model.dp"))
    names = Path("lcurve.out").read_text().splitlines()[0].split()[1:]
    np.testing.assert_equal(curve, dict(zip(names, np.loadtxt("lcurve.out").T, strict=True)))


def test_a_dict_may_hold_paths_tuples_and_numpys_values(uninterrupted, tmp_path):
    settings = copy.deepcopy(INPUT)
    settings["model"]["type_map"] = ("O", "H")
    settings["model"]["descriptor"] |= {"sel": np.array([8, 8]), "rcut": np.float32(3)}
    settings["training"]["validation_data"]["systems"] = [Path("held out")]
    before = repr(settings)
    result = train(settings, tmp_path / "model.dp", devices=1)
    assert_ends_as(uninterrupted, tmp_path)
    assert result.curve["step"].tolist() == [0, 3, 6, 9, 12]
    assert repr(settings) == before


def test_ctrl_c_saves_a_checkpoint_from_which_the_run_goes_on(uninterrupted, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_saving(patch, 4, lambda: signal.raise_signal(signal.SIGINT))
        train(INPUT, devices=1)
    assert 4 <= saved_step("model.ckpt") < 12 and not Path("model.dp").exists()
    train(INPUT, restart="model.ckpt", devices=1)
    assert_ends_as(uninterrupted, tmp_path)


def test_without_a_curve_that_of_an_earlier_run_is_not_returned(uninterrupted):
    Path("lcurve.out").write_bytes((uninterrupted / "lcurve.out").read_bytes())
    training = INPUT["training"] | {"disp_training": False}
    assert train(INPUT | {"training": training}, devices=1).curve == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": "absent.json"}, r"absent\.json"),
        ({"input": INPUT | {"los": {}}}, "did you mean loss"),
        ({"input": INPUT | {"loss": {1.5j}}}, r"the input holds \{1\.5j\}"),
        ({"output": "input.json"}, r"input\.json"),
        ({"input": INPUT, "output": "lcurve.out"}, r"lcurve\.out"),
        ({"restart": "model.ckpt", "init_model": "model.dp"}, "both"),
        ({"devices": 0}, "devices .* got 0"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, arguments, message):
    before = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        train(**{"input": "input.json", "devices": 1} | arguments)
    assert sorted(tmp_path.iterdir()) == before
