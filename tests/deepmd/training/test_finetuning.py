"""Going on from a trained model: ``change-bias``, ``--finetune`` and a larger ``sel``."""

import contextlib
import json
import re
import shutil

import h5py
import numpy as np
import pytest

import jaxops.deepmd
from jaxops.deepmd import DeepPot
from tests.deepmd.data_files import write_npy
from tests.deepmd.models.jobs import DESCRIPTOR
from tests.deepmd.training_runs import (
    TYPES,
    command,
    flat,
    labelled_arrays,
    saved,
    saved_step,
    train,
    weights,
    write_input,
)

pytestmark = pytest.mark.slow

SHIFT = np.array([3.0, -0.5])
COMPOSITIONS = {"new/a": TYPES, "new/b": (0, 0, 0, 1, 0)}
ON_NEW_DATA = {"training__training_data__systems": ["new"], "training__validation_data": None}


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, np.array(expected, float), 0, tolerance, strict=True)


@contextlib.contextmanager
def opened(path, mode="r"):
    """A .dp file, and its tree, in which each array is the name of a dataset."""
    with h5py.File(path, mode) as file:
        yield file, json.loads(file.attrs["json"])["model"]


def bias_of(path):
    with opened(path) as (file, model):
        names = model["@variables"]["out_bias"], model["fitting"]["@variables"]["bias_atom_e"]
        return sum(file[name][()].ravel() for name in names)


def results(model, arrays, types):
    """Energies, forces, virials and atomic energies."""
    pot = DeepPot(model, exact=True)
    return pot.eval(arrays["coord"], arrays["box"], np.array(types), atomic=True)[:4]


def labelled_by(model, types, shift, seed=0):
    """Frames whose energies are a model's own, but for a `shift` on each type."""
    arrays = labelled_arrays(4, seed, len(types))
    arrays["atom_ener"] = results(model, arrays, types)[3][..., 0] + np.take(shift, types)
    return arrays | {"energy": arrays["atom_ener"].sum(axis=1)}


@pytest.fixture(scope="module")
def old_bias(uninterrupted):
    return bias_of(uninterrupted / "model.dp")


@pytest.fixture(scope="module")
def new_data(uninterrupted):
    compositions = enumerate(COMPOSITIONS.values())
    return [labelled_by(uninterrupted / "model.dp", x, SHIFT, seed) for seed, x in compositions]


@pytest.fixture
def folder(uninterrupted, tmp_path, new_data):
    """The old model, and data whose energies are its own but for `SHIFT` on each type."""
    shutil.copy(uninterrupted / "model.dp", tmp_path / "old.dp")
    shutil.copy(uninterrupted / "model.ckpt", tmp_path / "old.ckpt")
    for arrays, (name, types) in zip(new_data, COMPOSITIONS.items(), strict=True):
        write_npy(tmp_path / name, arrays, types=types)
    return tmp_path


def mean_energies(folder):
    return [np.load(folder / name / "set.000/energy.npy").mean() for name in COMPOSITIONS]


def without_steps(folder, *arguments, **changes):
    quick = {"training__numb_steps": 0, "training__disp_training": False}
    write_input(folder, **quick | ON_NEW_DATA | changes)
    return train(folder, *arguments)


def test_change_bias_finds_the_shift_and_changes_nothing_else(folder, old_bias, capsys):
    assert command(folder, "change-bias", "old.dp", "-s", "new") == 0
    new, output = bias_of(folder / "old_updated.dp"), capsys.readouterr()
    assert_close(new, old_bias + SHIFT, 1e-6)
    assert_close(weights(folder / "old_updated.dp"), weights(folder / "old.dp"), 0)
    assert f"O {old_bias[0]:.6f} -> {new[0]:.6f}" in output.out and "undetermined" not in output.err


def test_set_fits_the_labels_alone(folder):
    assert command(folder, "change-bias", "old.dp", "-s", "new", "-m", "set", "-o", "set.dp") == 0
    expected = np.linalg.solve([[2, 3], [4, 1]], mean_energies(folder))
    assert_close(bias_of(folder / "set.dp"), expected)


@pytest.mark.parametrize("mode", ["change", "set"])
def test_an_absent_type_and_a_limit_on_the_frames(folder, old_bias, mode, capsys):
    arrays = labelled_arrays(4)
    write_npy(folder / "oxygen", arrays, types=[0] * 5)
    assert command(folder, "change-bias", "old.dp", "-s", "oxygen", "-m", mode, "-n", 1) == 0
    expected = [arrays["energy"][0] / 5, old_bias[1]]
    if mode == "change":
        expected[0] += old_bias[0] - results(folder / "old.dp", arrays, [0] * 5)[0][0, 0] / 5
    assert_close(bias_of(folder / "old_updated.dp"), expected, 1e-6)
    assert "the data has no H atoms" in capsys.readouterr().err


def test_one_composition_moves_known_types_only_along_it(folder, old_bias, capsys):
    assert command(folder, "change-bias", "old.dp", "-s", "new/a") == 0
    counts = np.array([2, 3])
    expected = old_bias + counts * (counts @ SHIFT) / (counts @ counts)
    assert_close(bias_of(folder / "old_updated.dp"), expected, 1e-6)
    assert "leave the energy bias of O, H undetermined" in capsys.readouterr().err


def test_a_pinned_type_keeps_its_energy(folder):
    assert without_steps(folder, model__fitting_net__atom_ener=[None, -7.0]) == 0
    assert command(folder, "change-bias", "model.ckpt", "-s", "new/a", "-m", "set") == 0
    expected = [(mean_energies(folder)[0] + 3 * 7) / 2, -7]
    assert_close(saved(folder / "model_updated.ckpt", "statistics/bias"), expected)


def test_a_checkpoint_stays_one(folder):
    assert command(folder, "change-bias", "old.ckpt", "-b", -1.5, "-2e2") == 0
    before, after = folder / "old.ckpt", folder / "old_updated.ckpt"
    assert saved_step(after) == saved_step(before)
    assert saved(after, "statistics/bias").tolist() == [-1.5, -200]
    assert_close(saved(after, "second_moment"), saved(before, "second_moment"), 0)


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


@pytest.mark.parametrize("names", [["O", "H"], ["o", "h"]])
def test_finetuning_keeps_the_weights_and_moves_the_bias(folder, old_bias, names):
    assert without_steps(folder, "--finetune", "old.ckpt", model__type_map=names) == 0
    start = folder / "model.ckpt"
    assert saved_step(start) == 0 and not saved(start, "second_moment").any()
    for group in ("params", "statistics/dstd"):
        assert_close(saved(start, group), saved(folder / "old.ckpt", group), 0)
    assert_close(saved(start, "statistics/bias"), old_bias + SHIFT, 1e-6)


def test_the_pretrained_sections_fill_an_empty_input(folder, old_bias):
    sections = {"model__descriptor": {"trainable": False}, "model__fitting_net": {}}
    write_input(
        folder, training__numb_steps=0, training__disp_training=False, **ON_NEW_DATA, **sections
    )
    with contextlib.chdir(folder):
        jaxops.deepmd.train("input.json", finetune="old.dp", use_pretrain_script=True, devices=1)
    assert_close(weights(folder / "model.dp"), weights(folder / "old.dp"), 0)
    assert_close(bias_of(folder / "model.dp"), old_bias + SHIFT, 1e-6)
    with opened(folder / "model.dp") as (_, model):
        assert model["descriptor"]["trainable"] is False
    assert train(folder, "--restart", "model.ckpt", "--use-pretrain-script") == 0


def test_the_random_branch_keeps_only_the_descriptor(folder):
    arguments = "--finetune", "old.dp", "--model-branch", "RANDOM"
    assert without_steps(folder, *arguments, model__fitting_net__neuron=[5]) == 0
    new, old = (DeepPot(folder / name, exact=True).params for name in ("model.dp", "old.dp"))
    assert_close(flat(new["embedding"]), flat(old["embedding"]), 0)
    assert new["fitting"][0][0]["w"].shape == (6, 5)
    expected = np.linalg.solve([[2, 3], [4, 1]], mean_energies(folder))
    assert_close(bias_of(folder / "model.dp"), expected)


METALS, CU_AG_BIAS, ALLOY = ["Cu", "Ag", "Au"], [-40.0, -70.0], (0, 2, 2, 0, 2)


@pytest.fixture
def metals(tmp_path):
    """Trains DPA-1 for no steps. "old" has Cu and Ag, and "new" has one alloy of Cu and Au."""
    for name, types in [("old/a", TYPES), ("old/b", (0,) * 5), ("new", ALLOY)]:
        energy = np.full(4, np.take([*CU_AG_BIAS, -900], types).sum())
        write_npy(
            tmp_path / name, labelled_arrays(4) | {"energy": energy}, types=types, names=METALS
        )

    def run(data, names, *arguments):
        changes = {"model__descriptor": DESCRIPTOR, "training__training_data__systems": data}
        return without_steps(tmp_path, *arguments, model__type_map=names, **changes)

    return run


@pytest.mark.parametrize(
    ("old_names", "names", "arguments"),
    [
        (METALS[:2], METALS, []),
        (METALS[:2], ["CU", "ag", "Au"], []),
        (METALS[:2], METALS, ["--model-branch", "RANDOM"]),
        (METALS, METALS, []),  # The model has a name for Au, and has never seen it.
    ],
)
def test_a_new_type_takes_what_the_compositions_leave_open(
    metals, tmp_path, capsys, old_names, names, arguments
):
    assert metals("old", old_names, "-o", "old.dp") == 0
    assert metals("new", names, "--finetune", "old.dp", *arguments) == 0
    assert "to the new types (Au) and not to the known ones (Cu)" in capsys.readouterr().err
    assert DeepPot(tmp_path / "model.dp", exact=True).get_type_map() == METALS
    bias = bias_of(tmp_path / "model.dp")
    assert_close(bias[:2], CU_AG_BIAS)
    if arguments:
        assert_close(bias[2], -900)
    else:
        energies = results(tmp_path / "model.dp", labelled_arrays(4), ALLOY)[0]
        assert_close(energies.mean(), -2780, 1e-5)


@pytest.mark.parametrize("mode", ["change", "set"])
def test_so_it_does_in_change_bias(metals, tmp_path, capsys, mode):
    assert metals("old", METALS) == 0
    assert command(tmp_path, "change-bias", "model.dp", "-s", "new", "-m", mode) == 0
    assert "to the new types (Au) and not to the known ones (Cu)" in capsys.readouterr().err
    bias = bias_of(tmp_path / "model_updated.dp")
    assert_close(bias[:2], CU_AG_BIAS)
    assert_close(bias[2], -900, 1e-9 if mode == "set" else 3)


def test_a_rare_type_of_a_mixed_system_gets_its_bias(metals, tmp_path):
    types = np.tile(TYPES, (200, 1))
    types[[57, 131]] = ALLOY, (0,) * 5
    arrays = labelled_arrays(200) | {"energy": np.take([*CU_AG_BIAS, -900], types).sum(axis=1)}
    write_npy(tmp_path / "mixed", arrays | {"real_atom_types": types}, types=[0] * 5, names=METALS)
    assert metals("mixed", METALS) == 0
    assert_close(bias_of(tmp_path / "model.dp"), [*CU_AG_BIAS, -900], 1e-8)


def shift_energies(system, by):
    for path in system.glob("**/energy.npy"):
        np.save(path, np.load(path) + by)


@pytest.mark.parametrize(
    ("option", "shifted", "per_atom"),
    [("-i", "new", 300), ("-i", "new", -8), ("-i", "new/b", 300), ("-r", "new", 300)],
)
def test_a_bias_that_misses_the_data_is_refused(folder, capsys, option, shifted, per_atom):
    shift_energies(folder / shifted, 5 * per_atom)
    assert without_steps(folder, option, "old.ckpt", training__numb_steps=20) == 1
    message = capsys.readouterr().err
    size = re.search(
        r"bias of old.ckpt misses the training data by up to (\S+) eV.*--finetune", message
    )
    assert float(size[1]) == pytest.approx(abs(per_atom), abs=3)
    assert not (folder / "model.ckpt").exists()


def test_but_not_for_a_few_collisions_nor_if_the_net_makes_up_for_it(folder):
    shift_energies(folder / "new/a", [0, 5000, 0, 0])
    assert without_steps(folder, "-i", "old.dp") == 0
    with opened(folder / "old.dp", "r+") as (file, model):
        file[model["fitting"]["@variables"]["bias_atom_e"]][...] -= 300
        for net in model["fitting"]["nets"]["networks"]:
            file[net["layers"][-1]["@variables"]["b"]][...] += 300
    assert without_steps(folder, "-i", "old.dp") == 0


def test_an_atom_ener_far_from_the_labels_is_announced(folder, capsys):
    assert without_steps(folder, model__fitting_net__atom_ener=[0, 0]) == 0
    assert "warning: atom_ener misses the training data by up to" in capsys.readouterr().err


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


def test_a_larger_sel_keeps_the_results_if_empty_slots_hold_zeros(folder):
    with opened(folder / "old.dp", "r+") as (file, model):
        file[model["descriptor"]["@variables"]["davg"]][...] = 0
    assert without_steps(folder, "-i", "old.dp", model__descriptor__sel=[8, 13]) == 0
    assert DeepPot(folder / "model.dp", exact=True).get_sel() == [8, 13]
    both = (results(folder / x, labelled_arrays(4, 9), TYPES) for x in ("model.dp", "old.dp"))
    for ours, theirs in zip(*both, strict=True):
        assert_close(ours, theirs, 1e-12)


@pytest.mark.parametrize("new_data_is", ["alike", "dense", "without H"])
def test_otherwise_the_old_frames_move_little_and_the_log_says_how_far(folder, capsys, new_data_is):
    own, new = labelled_arrays(200, 5), labelled_arrays(200, 6)
    if new_data_is == "dense":
        new |= {name: 0.8 * new[name] for name in ("coord", "box")}
    del new["energy"], new["atom_ener"]
    write_npy(folder / "c", new, types=[0] * 5 if new_data_is == "without H" else TYPES)
    changes = {"model__descriptor__sel": [8, 13], "training__training_data__systems": "c"}
    assert without_steps(folder, "-i", "old.dp", **changes) == 0
    said = max(map(float, re.findall(r"energy by up to (\S+) eV/atom", capsys.readouterr().err)))
    # What undoing the divisor alone would give.
    rescaled = shutil.copy(folder / "model.dp", folder / "rescaled.dp")
    old_nets = DeepPot(folder / "old.dp", exact=True).params["fitting"]
    with opened(rescaled, "r+") as (file, model):
        for net, (first, _) in zip(model["fitting"]["nets"]["networks"], old_nets, strict=True):
            names = net["layers"][0]["@variables"]
            file[names["w"]][...], file[names["b"]][...] = first["w"] * (21 / 16) ** 2, first["b"]
    before, *others = (
        results(x, own, TYPES)[0] / 5 for x in (folder / "old.dp", folder / "model.dp", rescaled)
    )
    moved, by_rescaling = (np.sqrt(np.mean((x - before) ** 2)) for x in others)
    assert moved < said < 4 * np.abs(others[0] - before).max()
    assert moved < by_rescaling / 3


def test_an_automatic_sel_grows_only_where_the_data_needs_it(folder):
    arrays = labelled_arrays(2, natoms=10)
    arrays["coord"] *= 0.3  # Every atom sees the other nine.
    del arrays["energy"], arrays["atom_ener"]
    write_npy(folder / "new/dense", arrays, types=[1] * 10)
    changes = {"model__descriptor__sel": "auto:1.3"}
    assert without_steps(folder, "-i", "old.dp", **changes) == 0
    assert DeepPot(folder / "model.dp", exact=True).get_sel() == [8, 12]
