"""Many devices, many processes, many systems, and batches in chunks."""

import itertools
import signal
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from jaxops.deepmd._engine import plan
from jaxops.deepmd._engine.survey import Survey
from jaxops.deepmd._files.checkpoint import read_checkpoint
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._models.pairs import NeighborCounts
from jaxops.deepmd._training import feed, loop
from jaxops.deepmd._training.curve import read_curve
from tests.checkout import ROOT
from tests.compiling import compilations
from tests.deepmd.data_files import write_npy
from tests.deepmd.model_by_hand import atom_energies_by_hand, random_model
from tests.deepmd.opened import opened
from tests.deepmd.potentials import assert_close, trained_by_hand
from tests.deepmd.training_runs import (
    cluster_options,
    finish,
    flat,
    labelled_arrays,
    start_process,
    train,
    weights,
    write_input,
    write_job,
)

pytestmark = pytest.mark.slow


def assert_same_run(uninterrupted, folder, tolerance):
    expected = weights(uninterrupted / "model.dp")
    np.testing.assert_allclose(weights(folder / "model.dp"), expected, rtol=0, atol=tolerance)
    assert (folder / "lcurve.out").read_text() == (uninterrupted / "lcurve.out").read_text()


def test_four_devices_with_padding_give_the_weights_of_one(
    uninterrupted, tmp_path, monkeypatch, capsys
):
    def padded(*arguments, covering=feed._covering):
        own = covering(*arguments)
        more = {"tiles": 1, "frames": 1, "atoms": 3, "neighbors": 4}
        return replace(own, **{name: getattr(own, name) + x for name, x in more.items()})

    monkeypatch.setattr(feed, "_covering", padded)
    assert train(write_job(tmp_path), devices=4) == 0
    assert "on 4 cpu devices" in capsys.readouterr().err
    assert_same_run(uninterrupted, tmp_path, 1e-11)


def two_processes(tmp_path, **second):
    folders = [write_job(tmp_path / name) for name in ("first", "second")]
    cluster = cluster_options()
    return finish(
        start_process(folders[0], *cluster, 0), start_process(folders[1], *cluster, 1, **second)
    )


def test_two_processes_give_the_weights_of_one_and_only_the_first_writes(uninterrupted, tmp_path):
    statuses, messages = two_processes(tmp_path)
    assert statuses == [0, 0], messages
    assert "on 2 cpu devices in 2 processes" in messages[0] and "step 0/" not in messages[1]
    assert_same_run(uninterrupted, tmp_path / "first", 1e-11)
    assert [path.name for path in (tmp_path / "second").iterdir() if path.is_file()] == [
        "input.json"
    ]


def test_two_processes_take_the_sections_of_a_model_that_jax_has_to_convert(tmp_path):
    old = ROOT / "tests/deepmd/stored/format-1-atom-ener/model.ckpt"
    sections = {"model__descriptor": {}, "model__fitting_net": {}}
    write_job(tmp_path, **sections, training__numb_steps=0, training__disp_training=False)
    options = "--init-model", old, "--use-pretrain-script", *cluster_options()
    statuses, messages = finish(*(start_process(tmp_path, *options, index) for index in (0, 1)))
    assert statuses == [0, 0], messages
    expected = flat(read_checkpoint(old).model.params)
    np.testing.assert_array_equal(weights(tmp_path / "model.dp"), expected)


def test_a_signal_to_one_process_stops_both_at_one_step(uninterrupted, tmp_path):
    statuses, messages = two_processes(tmp_path, signal=signal.SIGTERM, at="ready")
    assert statuses == [128 + signal.SIGTERM] * 2, messages
    assert read_checkpoint(tmp_path / "first/model.ckpt").step == 0
    assert train(tmp_path / "first", "--restart", "model.ckpt") == 0
    assert_same_run(uninterrupted, tmp_path / "first", 1e-11)


def test_sigterm_during_start_up_ends_both_processes(tmp_path):
    statuses, messages = two_processes(tmp_path, signal=signal.SIGTERM, at="type.raw")
    assert statuses == [1, -signal.SIGTERM], messages
    assert "error: lost contact with another process" in messages[0]
    assert not (tmp_path / "first/model.ckpt").exists()


def test_any_500_systems_fit_eight_plans():
    a, random = opened(random_model(sel=(8, 8))).architecture, np.random.default_rng(0)
    demands = []
    for atoms in np.geomspace(2, 30_000, 500).astype(int).tolist():
        frames, oxygens = -(-32 // atoms), int(random.integers(atoms))
        survey = Survey(NeighborCounts((8, 8), 16), (oxygens, atoms - oxygens), 1.0, atoms, 2, 1)
        demands.append(feed._Demand(frames, frames * atoms, survey))
    classes = feed._classes(demands, a)
    assert len(classes) <= 8 and sum(map(len, classes)) == 500
    for own, devices in itertools.product(classes, (1, 4, 6)):
        sizes = feed._covering(own, a, devices, len(classes))
        for demand in own:
            tiles = sum(-(-demand.frames * n // sizes.size) for n in demand.survey.max_type_counts)
            assert demand.frames <= sizes.frames and demand.atoms <= sizes.atoms
            assert tiles <= devices * sizes.chunks * sizes.tiles


@pytest.mark.parametrize("batch_size", [2, "mixed:2"])
def test_data_that_does_not_fit_the_device_comes_in_pages(tmp_path, monkeypatch, batch_size):
    changes = {"training__training_data__batch_size": batch_size}
    assert train(write_job(tmp_path / "resident", **changes)) == 0
    monkeypatch.setattr(feed, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(feed, "_PAGE_ATOMS", 50)
    assert train(write_job(tmp_path, **changes)) == 0
    assert_same_run(tmp_path / "resident", tmp_path, 1e-11)
    assert_resumes_to_the_same_bits(tmp_path)


def assert_resumes_to_the_same_bits(folder):
    whole = read_checkpoint(folder)
    assert train(folder, "--restart", "model.ckpt-8") == 0
    states = (
        flat((each.model.params, each.first_moment, each.second_moment))
        for each in (read_checkpoint(folder), whole)
    )
    np.testing.assert_array_equal(*states)


def test_compositions_of_similar_size_compile_one_training_step_and_one_prediction(tmp_path):
    systems = {"a": (0,) * 5, "b": (1,) * 6, "c": (0, 1, 1, 1), "d": (1, 0, 0, 1, 0, 0, 0)}
    arrays = {name: labelled_arrays(3, 3, len(types)) for name, types in systems.items()}
    for name, types in systems.items():
        write_npy(tmp_path / "data" / name, arrays[name], types=types)
    write_input(
        tmp_path,
        model__descriptor__rcut=2.875,  # No other test compiles this model.
        training__training_data__systems="data",
        training__validation_data__systems="data/c",
    )
    with compilations() as compiled:
        assert train(tmp_path) == 0
        pot = DeepPot(tmp_path / "model.dp")
        energies = {
            name: pot.eval(arrays[name]["coord"], arrays[name]["box"], types)[0].ravel()
            for name, types in systems.items()
        }
    assert [compiled.count(f"jit({name})") for name in ("train_block", "predict")] == [1, 1]

    model = trained_by_hand(tmp_path)
    for name, types in systems.items():
        frame = arrays[name]["coord"][0].reshape(-1, 3), 5 * np.eye(3), np.array(types)
        assert_close(energies[name][0], atom_energies_by_hand(model, *frame).real.sum(), 1e-6)
    error = np.sqrt(np.mean((energies["c"] - arrays["c"]["energy"]) ** 2)) / 4
    assert read_curve(tmp_path / "lcurve.out")["rmse_e_val"][-1] == float(f"{error:.2e}")
    assert_resumes_to_the_same_bits(tmp_path)


def test_a_batch_in_chunks_has_the_gradient_of_a_whole_one(uninterrupted, tmp_path, monkeypatch):
    """Its neighbours come from the cell list too, as those of large frames do."""
    plans, covering = [], feed._covering

    def by_bins(*arguments):
        plans.append(replace(covering(*arguments), all_pairs=None))
        return plans[-1]

    monkeypatch.setitem(plan._PAIRS_ON_CPU, "training", 32)
    monkeypatch.setattr(feed, "_covering", by_bins)
    assert train(write_job(tmp_path)) == 0
    assert plans[0].chunks > 2
    assert_same_run(uninterrupted, tmp_path, 1e-11)
    # Unlike the weights, Adam's mean of the gradients would show a wrong factor.
    chunked, whole = (flat(read_checkpoint(x).first_moment) for x in (tmp_path, uninterrupted))
    assert_close(chunked, whole, 1e-11 * np.abs(whole).max())
    assert_resumes_to_the_same_bits(tmp_path)


def test_500_systems_of_several_shapes_train_with_one_compilation(tmp_path, monkeypatch):
    # The same rule as for 8, at a quarter of the cost.
    monkeypatch.setattr(feed, "MAX_SHAPES", 2)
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
    with compilations() as compiled:
        assert train(tmp_path) == 0
    assert compiled.count("jit(train_block)") == 1
    errors = read_curve(tmp_path / "lcurve.out")["rmse_e_trn"]
    assert errors[-5:].mean() < errors[0] / 5


def test_the_program_without_gradient_changes_no_result(uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_BORROWED_STEPS", 4)
    assert train(write_job(tmp_path)) == 0
    assert_same_run(uninterrupted, tmp_path, 1e-11)


def test_float32_fine_tuning_keeps_frozen_layers_and_resolves_energies(uninterrupted, tmp_path):
    source = read_model(uninterrupted / "model.dp")
    write_job(
        tmp_path,
        model__descriptor__precision="float32",
        model__descriptor__trainable=False,
        model__fitting_net__precision="float32",
        model__fitting_net__trainable=[False, True],
    )
    assert train(tmp_path, "--init-model", uninterrupted / "model.dp") == 0
    tuned = read_model(tmp_path / "model.dp")
    assert flat(tuned.params).dtype == np.float32 and not jax.config.jax_enable_x64
    np.testing.assert_array_equal(tuned.bias, source.bias)
    before, after = (
        [flat(p["embedding"]), *(flat([net[layer] for net in p["fitting"]]) for layer in (0, 1))]
        for p in (source.params, tuned.params)
    )
    unchanged = [(b.astype(np.float32) == a).all() for b, a in zip(before, after, strict=True)]
    assert unchanged == [True, True, False]
    first, last = read_curve(tmp_path / "lcurve.out"), read_curve(uninterrupted / "lcurve.out")
    assert all(
        first[f"rmse_{x}_val"][0] == last[f"rmse_{x}_val"][-1] for x in ("e", "f", "v", "ae")
    )


def test_a_large_crystal_with_a_shell_exactly_at_the_cutoff_trains(tmp_path):
    coord = 1.5 * np.indices((11, 11, 11)).reshape(3, -1).T + 0.2
    arrays = {"coord": [coord], "box": [16.5 * np.eye(3)], "force": [0 * coord], "energy": [0.0]}
    write_npy(tmp_path / "data", arrays, types=[0] * len(coord))
    run = {"training_data": {"systems": "data"}, "numb_steps": 1}
    write_input(tmp_path, loss={}, training=run, model__descriptor__sel=[26, 0])
    assert train(tmp_path) == 0
    assert read_curve(tmp_path / "lcurve.out")["rmse_f_trn"].max() < 1e-9  # By symmetry.
