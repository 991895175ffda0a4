"""Many devices, many processes, many systems, and steps that must be redone."""

import logging
import signal
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxops.deepmd._data import Frames
from jaxops.deepmd._data.geometry import Survey
from jaxops.deepmd._data.survey import SystemSurvey
from jaxops.deepmd._model_files.containers import read_model
from jaxops.deepmd._training import shapes, trainer
from jaxops.deepmd._training.checkpoint import read_checkpoint
from jaxops.deepmd._training.curve import read_curve
from jaxops.deepmd._training.padding import pad_frames
from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import (
    cluster_options,
    finish,
    flat,
    labelled_arrays,
    start_process,
    train,
    uninterrupted,
    weights,
    write_input,
    write_job,
)


def assert_same_run(folder, tolerance):
    expected = weights(uninterrupted() / "model.dp")
    np.testing.assert_allclose(weights(folder / "model.dp"), expected, rtol=0, atol=tolerance)
    assert (folder / "lcurve.out").read_text() == (uninterrupted() / "lcurve.out").read_text()


def test_four_devices_with_padding_give_the_weights_of_one(tmp_path, monkeypatch, capsys):
    covering = shapes._covering_shape

    def roomier(demands, devices):
        return replace(covering(demands, devices), frames=2, natoms=7, capacities=(1, 2))

    monkeypatch.setattr(shapes, "_covering_shape", roomier)
    # The two frames of a batch go to two pairs of devices, and each pair divides its atoms.
    assert train(write_job(tmp_path), devices=4) == 0
    assert "on 4 cpu devices" in capsys.readouterr().err
    assert_same_run(tmp_path, 1e-11)


def two_processes(tmp_path, monkeypatch, **second):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # To compile sooner.
    folders = [write_job(tmp_path / name) for name in ("first", "second")]
    cluster = cluster_options()
    return finish(
        start_process(folders[0], *cluster, 0), start_process(folders[1], *cluster, 1, **second)
    )


def test_two_processes_give_the_weights_of_one_and_only_the_first_writes(tmp_path, monkeypatch):
    statuses, messages = two_processes(tmp_path, monkeypatch)
    assert statuses == [0, 0], messages
    assert "on 2 cpu devices in 2 processes" in messages[0] and "step 0/" not in messages[1]
    assert_same_run(tmp_path / "first", 1e-11)
    assert [path.name for path in (tmp_path / "second").iterdir() if path.is_file()] == [
        "input.json"
    ]


def test_a_signal_to_one_process_stops_both_at_one_step(tmp_path, monkeypatch):
    statuses, messages = two_processes(tmp_path, monkeypatch, signal=signal.SIGTERM, at_step=5)
    assert statuses == [128 + signal.SIGTERM] * 2, messages
    assert read_checkpoint(tmp_path / "first/model.ckpt").step == 7
    assert train(tmp_path / "first", "--restart", "model.ckpt") == 0
    assert_same_run(tmp_path / "first", 1e-11)


def test_sigterm_during_start_up_ends_both_processes(tmp_path, monkeypatch):
    statuses, messages = two_processes(tmp_path, monkeypatch, signal=signal.SIGTERM, at_step=-1)
    assert statuses == [1, -signal.SIGTERM], messages
    assert "error: lost contact with another process" in messages[0]
    assert not (tmp_path / "first/model.ckpt").exists()


@pytest.mark.parametrize("devices", [1, 4, 6])
def test_any_500_systems_fit_eight_shapes_with_every_atom_placed_once(devices):
    random = np.random.default_rng(0)
    batches, demands = [], []
    for natoms in np.geomspace(2, 300, 500).astype(int):
        atype = np.tile(random.integers(2, size=natoms), (-(-32 // natoms), 1))
        box = 9 * np.eye(3) if random.random() < 0.8 else None
        boxes = None if box is None else np.tile(box, (len(atype), 1, 1))
        coord = random.normal(size=(*atype.shape, 3))
        batches.append(Frames(coord, atype, boxes))
        extremes = Survey((1, 1), tuple(np.bincount(atype[0], minlength=2)))
        demands.append(shapes.Demand(*atype.shape, SystemSurvey(extremes, box)))
    architecture = read_model(uninterrupted() / "model.dp").architecture
    chosen, plans = shapes.choose_shapes(demands, architecture, devices, ordered=False)

    signatures = set()
    for frames, shape in zip(batches, chosen, strict=True):
        batch = pad_frames(frames, shape, frozenset(), np.zeros(2), "float64")
        signatures.add((plans[shape], *(array.shape for array in jax.tree.leaves(batch))))
        for kind, block in enumerate(batch.layout):
            device, _, _ = np.nonzero(block >= 0)
            placed = batch.coord.reshape(devices, -1, 3)[device, block[block >= 0], 0]
            assert sorted(placed) == sorted(frames.coord[frames.atype == kind, 0])
    assert len(signatures) <= 8


def test_500_systems_train_with_one_compilation_for_each_shape(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        shapes, "MAX_SHAPES", 2
    )  # The same rule as for 8, at a quarter of the cost.
    random = np.random.default_rng(0)
    for index in range(500):
        natoms = random.integers(2, 13)
        arrays = labelled_arrays(1, index, natoms)
        arrays["box"] *= 1.5
        arrays["energy"] = np.array([-3.0 * natoms])
        write_npy(tmp_path / f"data/{index}", arrays, types=random.integers(2, size=natoms))
    write_input(
        tmp_path,
        model__descriptor__sel="auto",
        model__data_stat_nbatch=1,
        loss={"start_pref_e": 1, "start_pref_f": 0, "limit_pref_f": 0},
        training={"training_data": {"systems": "data"}, "numb_steps": 300, "disp_freq": 10},
        training__seed=1,
    )
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        assert train(tmp_path) == 0
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 2
    errors = read_curve(tmp_path / "lcurve.out")["rmse_e_trn"]
    assert errors[-5:].mean() < errors[0] / 5


def test_the_program_without_gradient_changes_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_BORROWED_RUNS", 4)
    assert train(write_job(tmp_path)) == 0
    assert_same_run(tmp_path, 1e-11)


def test_a_step_whose_search_was_too_small_is_redone(tmp_path, monkeypatch, capsys):
    plan = shapes.plan_search
    monkeypatch.setattr(shapes, "plan_search", lambda *a, **k: replace(plan(*a, **k), images=1))
    assert train(write_job(tmp_path, training__disp_training=False)) == 0
    assert "step 0: enlarging the neighbour search" in capsys.readouterr().err
    np.testing.assert_array_equal(
        weights(tmp_path / "model.dp"), weights(uninterrupted() / "model.dp")
    )
    write_input(tmp_path)
    assert train(tmp_path, "--restart", "model.ckpt-8") == 0
    assert "enlarging" not in capsys.readouterr().err


def test_float32_fine_tuning_keeps_frozen_layers_and_resolves_energies(tmp_path):
    source = read_model(uninterrupted() / "model.dp")
    write_job(
        tmp_path,
        model__descriptor__precision="float32",
        model__descriptor__trainable=False,
        model__fitting_net__precision="float32",
        model__fitting_net__trainable=[False, True],
    )
    assert train(tmp_path, "--init-model", uninterrupted() / "model.dp") == 0
    tuned = read_model(tmp_path / "model.dp")
    assert flat(tuned.params).dtype == np.float32 and not jax.config.jax_enable_x64
    np.testing.assert_array_equal(tuned.statistics.bias, source.statistics.bias)
    before, after = (
        [flat(p["embedding"]), *(flat([net[layer] for net in p["fitting"]]) for layer in (0, 1))]
        for p in (source.params, tuned.params)
    )
    unchanged = [(b.astype(np.float32) == a).all() for b, a in zip(before, after, strict=True)]
    assert unchanged == [True, True, False]
    first, last = read_curve(tmp_path / "lcurve.out"), read_curve(uninterrupted() / "lcurve.out")
    assert all(
        first[f"rmse_{x}_val"][0] == last[f"rmse_{x}_val"][-1] for x in ("e", "f", "v", "ae")
    )
