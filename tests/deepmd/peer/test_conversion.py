"""Models written here, converted and evaluated by a real deepmd-kit.

JAXOPS_DEEPMD_KIT names the Python of an environment with deepmd-kit and TensorFlow.
JAXOPS_DEEPMD_MODEL may name a model of O and H to check as well, such as a fully trained one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from tests.checkout import ROOT
from tests.deepmd import model_by_hand
from tests.deepmd.model_by_hand import random_frame, random_model
from tests.deepmd.potentials import assert_close, edit, rewritten, stored_tree
from tests.deepmd.training_runs import TYPES, train, write_input, write_job

PEER = os.environ.get("JAXOPS_DEEPMD_KIT", "")
MODEL = os.environ.get("JAXOPS_DEEPMD_MODEL", "")
OUTPUTS = ["energy", "force", "virial", "atom_energy", "atom_virial"]

pytestmark = pytest.mark.skipif(
    not PEER, reason="set JAXOPS_DEEPMD_KIT to the Python of an environment with deepmd-kit"
)

EVALUATE = """
import sys, numpy, deepmd.infer
frames = numpy.load("frames.npz")
results = deepmd.infer.DeepPot(sys.argv[1]).eval(*frames.values(), atomic=True)
numpy.savez("results.npz", *results)
"""

RAISE_THE_BIAS = """
import sys
from deepmd.dpmodel.utils.serialization import load_dp_model, save_dp_model
tree = load_dp_model(sys.argv[1])
tree["model"]["@variables"]["out_bias"] += 1
save_dp_model(sys.argv[2], tree)
"""


def write_model(model, path):
    model_by_hand.write_model(model, path.with_name("by hand.dp"))
    rewritten(path.with_name("by hand.dp"), path)


def run(folder, python, *arguments, **variables):
    # Not resolved: a virtual environment's Python is a link that must not be followed.
    command = [Path(python).absolute(), *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)


def convert(folder, source, target):
    run(folder, PEER, "-m", "deepmd", "convert-backend", source, target)


def evaluate_there(folder, name, coord, box, atype):
    np.savez(folder / "frames.npz", coord.reshape(-1, len(atype), 3), box.reshape(-1, 9), atype)
    run(folder, PEER, "-c", EVALUATE, name)
    return list(np.load(folder / "results.npz").values())


def assert_same_there(path, folder, frames):
    convert(folder, path, "model.pb")
    descriptor = stored_tree(rewritten(path, folder / "copy.dp"))["model"]["descriptor"]
    cutoffs = descriptor["rcut"], descriptor["rcut_smth"]
    # deepmd-kit rounds the cutoffs to float32.
    is_exact = descriptor["precision"] == "float64" and all(np.float32(cutoffs) == cutoffs)
    here = DeepPot(path, exact=True).eval(*frames, atomic=True)
    there = evaluate_there(folder, "model.pb", *frames)
    for name, ours, theirs in zip(OUTPUTS, here, there, strict=True):
        print(f"{name}: largest difference {abs(ours - theirs).max():.1e}")
        assert_close(ours, theirs, 1e-9 if is_exact else 1e-4)


@pytest.fixture
def water(shared):
    reference = np.load(shared / "deepmd/models/water_full_eval.npz")
    return reference["coord"], reference["box"], reference["atype"]


def test_a_model_trained_here(shared, water, tmp_path):
    settings = json.loads((shared / "deepmd/configs/water_3000.json").read_text())
    settings["training"] = {
        "training_data": {"systems": [str(shared / "deepmd/water/data_0")]},
        "numb_steps": 20,
    }
    (tmp_path / "input.json").write_text(json.dumps(settings))
    train = "-m", "jaxops.deepmd", "train", "input.json"
    run(tmp_path, sys.executable, *train, PYTHONPATH=str(ROOT))
    assert_same_there(tmp_path / "model.dp", tmp_path, water)


@pytest.mark.skipif(not MODEL, reason="set JAXOPS_DEEPMD_MODEL to a model of O and H")
def test_the_named_model(water, tmp_path):
    coord, box, atype = water
    indices = [DeepPot(MODEL).get_type_map().index(name) for name in ("O", "H")]
    assert_same_there(Path(MODEL).absolute(), tmp_path, (coord, box, np.array(indices)[atype]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("model.dp", {"exclude_types": ((0, 2),), "atom_ener": (-1.5,), "activation": "gelu"}),
        ("model.yaml", {"type_one_side": True, "exclude_types": ((1, 1),), "activation": "silu"}),
        ("model.dp", {"dtype": "float32", "resnet_dt": False, "activation": "softplus"}),
        ("model.dp", {"type_map": (), "neuron": (1, 3, 3), "fitting": (5, 7, 7)}),
        ("model.dp", {"type": "se_e2_r", "exclude_types": ((0, 2),)}),
        ("model.dp", {"type": "se_e2_r", "type_one_side": True, "exclude_types": ((0, 2),)}),
    ],
)
def test_each_kind_of_model(tmp_path, name, settings):
    write_model(random_model(**settings), tmp_path / name)
    assert_same_there(tmp_path / name, tmp_path, random_frame())


def test_too_small_a_sel_keeps_the_same_neighbours(tmp_path):
    write_model(random_model(sel=(2, 3, 1)), tmp_path / "model.dp")
    with pytest.warns(UserWarning, match=r"sel = \[2, 3, 1\] is too small"):
        assert_same_there(tmp_path / "model.dp", tmp_path, random_frame(natoms=24))


@pytest.mark.parametrize("one_side", [False, True])
def test_a_model_trained_here_can_be_compressed_there(tmp_path, one_side):
    changes = {
        "model__descriptor__neuron": [4, 8, 16],
        "model__descriptor__type_one_side": one_side,
        "model__descriptor__exclude_types": [[0, 0]],
        "model__fitting_net__atom_ener": [None, -1.0],
    }
    assert train(write_job(tmp_path, **changes)) == 0
    convert(tmp_path, "model.dp", "model.pb")
    compress = "compress", "-i", "model.pb", "-o", "compressed.pb", "-t", "input.json"
    run(tmp_path, PEER, "-m", "deepmd", *compress)
    frames = [np.load(tmp_path / f"données d'eau/set.000/{name}.npy") for name in ("coord", "box")]
    here = DeepPot(tmp_path / "model.dp", exact=True).eval(*frames, TYPES, atomic=True)
    there = evaluate_there(tmp_path, "compressed.pb", *frames, TYPES)
    for ours, theirs in zip(here, there, strict=True):
        assert_close(ours, theirs, 1e-7)


@pytest.mark.parametrize("backend", ["jaxops", "PyTorch"])
def test_exclusions_and_pinned_energies_in_deepmd_kits_numpy_back_end(tmp_path, backend):
    """It shares the rules of PyTorch's, and evaluates a .dp file as it stands."""
    model = random_model(type_one_side=True, exclude_types=((0, 2),), atom_ener=(-1.5,))
    write_model(model, path := tmp_path / "model.dp")
    if backend == "PyTorch":
        edit(path, "backend", backend)
        edit(path, "model.descriptor.@variables.davg", random_model().statistics["davg"])
        edit(path, "model.fitting.atom_ener", [-1.5])
    energies = DeepPot(path, exact=True).eval(*random_frame(), atomic=True)[3]
    assert_close(evaluate_there(tmp_path, "model.dp", *random_frame())[3], energies)


def test_a_model_that_deepmd_kit_rewrites_or_changes_still_opens(tmp_path):
    write_model(random_model(exclude_types=((0, 1),)), tmp_path / "model.dp")
    convert(tmp_path, "model.dp", "copy.yaml")
    run(tmp_path, PEER, "-c", RAISE_THE_BIAS, "copy.yaml", "raised.dp")
    before, copy, raised = (
        DeepPot(tmp_path / name, exact=True).eval(*random_frame())[0]
        for name in ("model.dp", "copy.yaml", "raised.dp")
    )
    assert_close(copy, before, 0)
    assert_close(raised, before + 12)


def test_a_model_comes_back_from_deepmd_kit_unchanged(tmp_path):
    write_model(random_model(exclude_types=((0, 1),)), tmp_path / "model.dp")
    convert(tmp_path, "model.dp", "model.pb")
    convert(tmp_path, "model.pb", "back.dp")
    before, after = (DeepPot(tmp_path / n).eval(*random_frame()) for n in ("model.dp", "back.dp"))
    for one, other in zip(before, after, strict=True):
        assert_close(one, other)


@pytest.mark.parametrize("kind", ["se_e2_a", "se_e2_r"])
def test_tensorflow_refuses_the_widths_that_it_would_misread(tmp_path, kind):
    write_model(random_model(type=kind, fitting=(5, 10), type_one_side=True), tmp_path / "model.dp")
    with pytest.raises(RuntimeError, match="env_protection"):
        convert(tmp_path, "model.dp", "model.pb")
    energy = DeepPot(tmp_path / "model.dp", exact=True).eval(*random_frame())[0]
    assert_close(evaluate_there(tmp_path, "model.dp", *random_frame())[0], energy)


def test_se_r_with_a_doubling_fitting_trained_there_runs_here_and_goes_back(tmp_path):
    descriptor = {"type": "se_e2_r", "sel": [8, 8], "rcut": 3.0, "neuron": [3, 6]}
    data = {"systems": ["held out"], "batch_size": 3}
    training = {"training_data": data, "numb_steps": 3, "stat_file": "statistics.h5"}
    model = {"model__descriptor": descriptor, "model__fitting_net__neuron": [6, 12, 12]}
    write_job(tmp_path, **model, training=training)
    run(tmp_path, PEER, "-m", "deepmd", "train", "input.json", "--skip-neighbor-stat")
    run(tmp_path, PEER, "-m", "deepmd", "freeze", "-o", "theirs.pb")
    convert(tmp_path, "theirs.pb", "theirs.dp")
    frames = *(np.load(tmp_path / f"held out/set.000/{x}.npy") for x in ("coord", "box")), TYPES
    here = DeepPot(tmp_path / "theirs.dp").eval(*frames, atomic=True)
    for ours, theirs in zip(here, evaluate_there(tmp_path, "theirs.pb", *frames), strict=True):
        assert_close(ours, theirs)
    assert_same_there(rewritten(tmp_path / "theirs.dp", tmp_path / "ours.dp"), tmp_path, frames)

    theirs = stored_tree(tmp_path / "theirs.dp")["model"]["descriptor"]["@variables"]
    training |= {"numb_steps": 0, "save_ckpt": "ours.ckpt", "disp_training": False}
    for stat_file in ({"stat_file": None}, {"stat_file_mode": "read"}):
        write_input(tmp_path, **model, training=training | stat_file)
        assert train(tmp_path) == 0
        ours = stored_tree(tmp_path / "model.dp")["model"]["descriptor"]["@variables"]
        for name, values in theirs.items():
            assert_close(ours[name], values)
