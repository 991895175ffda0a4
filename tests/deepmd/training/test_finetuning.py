"""Going on from a trained model: ``change-bias``, ``--finetune`` and a larger ``sel``."""

import contextlib
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import jaxops.deepmd
from jaxops.deepmd._files.checkpoint import read_checkpoint
from jaxops.deepmd._files.containers import read_model, write_model
from tests.deepmd.data_files import write_npy
from tests.deepmd.model_by_hand import atom_energies_by_hand, by_hand, random_frame, with_parts
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import (
    TYPES,
    command,
    flat,
    labelled_arrays,
    train,
    write_input,
)

SHIFT = np.array([3.0, -0.5])
COMPOSITIONS = {"new/a": TYPES, "new/b": (0, 0, 0, 1, 0)}
ON_NEW_DATA = {"training__training_data__systems": ["new"], "training__validation_data": None}


@pytest.fixture(scope="module")
def old(uninterrupted):
    return read_model(uninterrupted / "model.dp")


def energies_by_hand(model, arrays, types):
    frames = zip(arrays["coord"].reshape(-1, 5, 3), arrays["box"].reshape(-1, 3, 3), strict=True)
    return np.array([atom_energies_by_hand(model, *x, np.array(types)).real for x in frames])


@pytest.fixture
def folder(uninterrupted, tmp_path, old):
    """The old model, and data whose energies are its own but for `SHIFT` on each type."""
    shutil.copy(uninterrupted / "model.dp", tmp_path / "old.dp")
    shutil.copy(uninterrupted / "model.ckpt", tmp_path / "old.ckpt")
    for seed, (name, types) in enumerate(COMPOSITIONS.items()):
        arrays = labelled_arrays(4, seed)
        arrays["atom_ener"] = energies_by_hand(old, arrays, types) + SHIFT[list(types)]
        arrays["energy"] = arrays["atom_ener"].sum(axis=1)
        write_npy(tmp_path / name, arrays, types=types)
    return tmp_path


def mean_energies(folder):
    return [np.load(folder / name / "set.000/energy.npy").mean() for name in COMPOSITIONS]


def without_steps(folder, *arguments, **changes):
    write_input(
        folder, training__numb_steps=0, training__disp_training=False, **ON_NEW_DATA, **changes
    )
    return train(folder, *arguments)


def test_change_bias_finds_the_shift_and_changes_nothing_else(folder, old, capsys):
    assert command(folder, "change-bias", "old.dp", "-s", "new") == 0
    new = read_model(folder / "old_updated.dp")
    assert_close(new.bias, old.bias + SHIFT, 1e-6)
    assert_close(flat(new.params), flat(old.params), 0)
    assert f"O {old.bias[0]:.6f} -> {new.bias[0]:.6f}" in capsys.readouterr().out


def test_set_fits_the_labels_alone(folder):
    assert command(folder, "change-bias", "old.dp", "-s", "new", "-m", "set", "-o", "set.yaml") == 0
    expected = np.linalg.solve([[2, 3], [4, 1]], mean_energies(folder))
    assert_close(read_model(folder / "set.yaml").bias, expected)


@pytest.mark.parametrize("mode", ["change", "set"])
def test_an_absent_type_and_a_limit_on_the_frames(folder, old, mode, capsys):
    arrays = labelled_arrays(4)
    write_npy(folder / "oxygen", arrays, types=[0] * 5)
    assert command(folder, "change-bias", "old.dp", "-s", "oxygen", "-m", mode, "-n", 1) == 0
    expected = np.array([arrays["energy"][0] / 5, 0])
    if mode == "change":
        expected += old.bias - [energies_by_hand(old, arrays, [0] * 5)[0].mean(), 0]
    assert_close(read_model(folder / "old_updated.dp").bias, expected, 1e-6)
    assert "the data has no H atoms" in capsys.readouterr().err


def test_a_pinned_type_keeps_its_energy(folder, old):
    pinned = with_parts(old, fitting={"atom_ener": (None, old.bias[1])})
    write_model(pinned, folder / "pinned.dp")
    assert command(folder, "change-bias", "pinned.dp", "-s", "new/a", "-m", "set") == 0
    expected = [(mean_energies(folder)[0] - 3 * old.bias[1]) / 2, old.bias[1]]
    assert_close(read_model(folder / "pinned_updated.dp").bias, expected)


def test_a_checkpoint_stays_one(folder):
    assert command(folder, "change-bias", "old.ckpt", "-b", -1.5, "-2e2") == 0
    before, after = (read_checkpoint(folder / name) for name in ("old.ckpt", "old_updated.ckpt"))
    assert (after.step, after.model.bias.tolist()) == (before.step, [-1.5, -200])
    assert_close(flat(after.second_moment), flat(before.second_moment), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", 1], "has 1 values, but old.dp needs one for each of its 2 types"),
        (["-s", "bare"], "bare has no energies"),
        (["-b", 1, 2, "-o", "new.pb"], "must end in .dp"),
        (["-b", 1, 2, "-l", "old_updated.dp"], "--log-path is old_updated.dp, which is named"),
    ],
)
def test_faults_of_change_bias(folder, arguments, message, capsys):
    arrays = labelled_arrays(1)
    write_npy(folder / "bare", {key: arrays[key] for key in ("coord", "box")}, types=TYPES)
    assert command(folder, "change-bias", "old.dp", *arguments) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "old_updated.dp").exists()


def test_finetuning_keeps_the_weights_and_moves_the_bias(folder, old):
    assert without_steps(folder, "--finetune", "old.ckpt") == 0
    start = read_checkpoint(folder / "model.ckpt")
    assert start.step == 0
    assert not flat(start.second_moment).any()
    assert_close(flat(start.model.params), flat(old.params), 0)
    assert_close(start.model.statistics["dstd"], old.statistics["dstd"], 0)
    assert_close(start.model.bias, old.bias + SHIFT, 1e-6)


def test_the_pretrained_sections_fill_an_empty_input(folder, old):
    sections = {"model__descriptor": {"trainable": False}, "model__fitting_net": {}}
    write_input(
        folder, training__numb_steps=0, training__disp_training=False, **ON_NEW_DATA, **sections
    )
    with contextlib.chdir(folder):
        jaxops.deepmd.train("input.json", finetune="old.dp", use_pretrain_script=True, devices=1)
    new = read_model(folder / "model.dp")
    assert_close(flat(new.params), flat(old.params), 0)
    assert_close(new.bias, old.bias + SHIFT, 1e-6)
    assert not any(layer.trainable for layer in new.architecture.descriptor.layers)
    assert train(folder, "--restart", "model.ckpt", "--use-pretrain-script") == 0


def test_the_random_branch_keeps_only_the_descriptor(folder, old):
    arguments = "--finetune", "old.dp", "--model-branch", "RANDOM"
    assert without_steps(folder, *arguments, model__fitting_net__neuron=[5]) == 0
    new = read_model(folder / "model.dp")
    assert_close(flat(new.params["embedding"]), flat(old.params["embedding"]), 0)
    assert new.params["fitting"][0][0]["w"].shape == (6, 5)
    assert_close(new.bias, np.linalg.solve([[2, 3], [4, 1]], mean_energies(folder)))


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["--use-pretrain-script"], "needs a model"),
        ({}, ["-i", "old.dp", "--model-branch", "RANDOM"], "applies only to --finetune"),
        ({}, ["-t", "old.dp", "--model-branch", "water"], "--model-branch is 'water'"),
        ({"model__type_map": ["H", "O"]}, ["-t", "old.dp"], "cannot change them"),
        ({"model__fitting_net__neuron": [5]}, ["-t", "old.dp"], "fitting_net.neuron is [5] in"),
        ({"model__descriptor__sel": [9, 7]}, ["-i", "old.dp"], "sel can only grow"),
        ({"model__descriptor__sel": [9, 9]}, ["-r", "old.ckpt"], "sel can only grow"),
    ],
)
def test_faults_of_finetuning(folder, changes, arguments, message, capsys):
    assert without_steps(folder, *arguments, **changes) == 1
    assert message in capsys.readouterr().err


def test_a_larger_sel_keeps_the_results_if_empty_slots_hold_zeros(folder, old):
    statistics = old.statistics | {"davg": np.zeros_like(old.statistics["davg"])}
    write_model(before := replace(old, statistics=statistics), folder / "zero.dp")
    assert without_steps(folder, "-i", "zero.dp", model__descriptor__sel=[8, 13]) == 0
    after, frame = read_model(folder / "model.dp"), random_frame(6, 2)
    assert after.architecture.descriptor.sel == (8, 13)
    for ours, theirs in zip(by_hand(after, *frame), by_hand(before, *frame), strict=True):
        assert_close(ours, theirs, 1e-12)


def test_otherwise_it_says_how_far_they_moved(folder, old, capsys):
    arrays = labelled_arrays(200, 5)
    write_npy(folder / "new/c", arrays, types=TYPES)
    assert without_steps(folder, "-i", "old.dp", model__descriptor__sel=[8, 13]) == 0
    said = float(re.search(r"moves the energy by (\S+) eV/atom", capsys.readouterr().err)[1])
    new = read_model(folder / "model.dp")
    # What undoing the divisor alone would give.
    nets = [
        [net[0] | {"w": net[0]["w"] * (21 / 16) ** 2}, *net[1:]] for net in old.params["fitting"]
    ]
    rescaled = replace(new, params=old.params | {"fitting": nets})
    before, *others = (
        energies_by_hand(x, arrays, TYPES).mean(axis=1) for x in (old, new, rescaled)
    )
    moved, by_rescaling = (np.sqrt(np.mean((x - before) ** 2)) for x in others)
    assert said / 2 < moved < 2 * said
    assert moved < by_rescaling / 3


def test_an_automatic_sel_grows_only_where_the_data_needs_it(folder):
    arrays = labelled_arrays(2, natoms=10)
    arrays["coord"] *= 0.3  # Every atom sees the other nine.
    write_npy(folder / "new/dense", arrays, types=[1] * 10)
    changes = {"model__descriptor__sel": "auto:1.3"}
    assert without_steps(folder, "-i", "old.dp", **changes) == 0
    assert read_model(folder / "model.dp").architecture.descriptor.sel == (8, 12)
