"""DPA-1 in training: restarts, devices, mixed batches, many types and fine-tuning."""

import json

import numpy as np
import pytest
from ase.data import chemical_symbols

from jaxops import deepmd
from jaxops.deepmd import DeepPot, InputError
from tests.deepmd.data_files import write_npy
from tests.deepmd.models.jobs import DESCRIPTOR, JOBS, NO_TABLE, QUICK, held_out, write_job
from tests.deepmd.potentials import assert_close, stored_tree
from tests.deepmd.training_runs import INPUT, TYPES, labelled_arrays, train, weights

pytestmark = pytest.mark.slow

for_each_job = pytest.mark.parametrize("name", JOBS)


@for_each_job
def test_a_restart_ends_with_the_same_bits(tmp_path, request, name):
    whole = request.getfixturevalue(f"{name}_run")
    assert train(write_job(tmp_path, name), "--restart", whole / "model.ckpt-8") == 0
    np.testing.assert_array_equal(weights(tmp_path / "model.dp"), weights(whole / "model.dp"))


def test_several_devices_give_the_weights_of_one(attention_run, tmp_path):
    assert train(write_job(tmp_path, "attention"), devices=3) == 0
    assert_close(weights(tmp_path / "model.dp"), weights(attention_run / "model.dp"), 1e-7)


def test_the_table_trains_as_the_nets_do_also_on_several_devices(zbl_run, tmp_path):
    assert train(write_job(tmp_path, "zbl"), "--exact", devices=2) == 0
    assert_close(weights(tmp_path / "model.dp"), weights(zbl_run / "model.dp"), 1e-6)


def test_a_mixed_batch_has_the_errors_of_its_frames(tmp_path):
    """Each system has one frame, a batch has three, and the weights hardly move."""
    write_job(tmp_path, "zbl", learning_rate={"start_lr": 1e-12, "stop_lr": 0})
    for path in [*tmp_path.glob("bulk/*/*.npy"), *tmp_path.glob("cluster/*/*.npy")]:
        np.save(path, np.load(path)[:1])
    assert train(tmp_path) == 0
    errors = []
    for name, types in [("bulk", TYPES), ("cluster", (0, 1, 1, 0))]:
        data = {path.stem: np.load(path).ravel() for path in tmp_path.glob(f"{name}/*/*.npy")}
        results = DeepPot(tmp_path / "model.dp").eval(data["coord"], data.get("box"), types)
        labels = zip(
            results, ("energy", "force", "virial"), (len(types), 1, len(types)), strict=True
        )
        errors.append([(x.ravel() - data[key]) / n if key in data else [] for x, key, n in labels])
    names = (tmp_path / "lcurve.out").read_text().split("\n")[0].split()[1:]
    rows = np.loadtxt(tmp_path / "lcurve.out")[:, [names.index(f"rmse_{x}_trn") for x in "efv"]]
    batches = [[errors[0]] * bulk + [errors[1]] * (3 - bulk) for bulk in (1, 2, 3)]
    expected = [
        pytest.approx([np.sqrt(np.mean(np.r_[*x] ** 2)) for x in zip(*batch, strict=True)], 6e-3)
        for batch in batches
    ]
    with_bulk = [row for row in rows.tolist() if not np.isnan(row[2])]
    assert all(row in expected for row in with_bulk)
    assert any(row in expected[:2] for row in with_bulk)


def test_of_sixty_types_any_may_meet(tmp_path):
    """The table sums by the types that are present, of which here there are first 2 and then 9."""
    names = ["O", "H", *chemical_symbols[20:78]]
    changes = {"model__type_map": names, **NO_TABLE}
    assert train(write_job(tmp_path, "zbl", **changes, **QUICK)) == 0
    pots = [DeepPot(tmp_path / "model.dp", exact=exact) for exact in (False, True)]
    coord = np.array(list(np.ndindex(3, 2, 2))) * 1.7 + np.random.default_rng(0).random((12, 3)) / 3
    for types in (np.arange(12) % 2 * 59, np.arange(12) % 9 * 7):
        for ours, exact in zip(*(pot.eval(coord, None, types) for pot in pots), strict=True):
            assert_close(ours, exact, 1e-6)
        assert (ours != exact).any()


def test_fine_tuning_adds_and_reorders_elements(zbl_run, tmp_path, capsys):
    data = {"systems": ["bulk", "new"], "batch_size": "mixed:3"}
    changes = {"model__type_map": ["H", "C", "O"], "training__training_data": data}
    write_job(tmp_path, "zbl", **changes, **QUICK)
    write_npy(tmp_path / "new", labelled_arrays(4, 5), types=(0, 1, 1, 0, 1), names=("C", "H"))
    assert train(tmp_path, "--finetune", zbl_run / "model.dp") == 0
    assert "does not know: C" in capsys.readouterr().err

    frames = held_out(zbl_run) | {"atom_types": ["H", "O", "H", "H", "O"]}
    before, after = (DeepPot(folder / "model.dp", exact=True) for folder in (zbl_run, tmp_path))
    assert_close(after.eval(**frames)[1], before.eval(**frames)[1])
    with_carbon = after.eval(**frames | {"atom_types": ["H", "C", "H", "H", "O"]})[1]
    assert np.abs(with_carbon - before.eval(**frames)[1]).max() > 1e-4

    assert train(tmp_path, "--init-model", zbl_run / "model.dp") == 1
    assert "type_map" in capsys.readouterr().err


def test_a_larger_sel_keeps_the_results_if_empty_slots_hold_zeros(zbl_run, tmp_path):
    descriptor, frames = DESCRIPTOR | {"set_davg_zero": True}, held_out(zbl_run)
    results = []
    for sel, options in [(14, []), (30, ["--init-model", tmp_path / "14/model.dp"])]:
        (folder := tmp_path / str(sel)).mkdir()
        write_job(folder, "zbl", model__descriptor=descriptor | {"sel": sel}, **QUICK)
        assert train(folder, *options) == 0
        pot = DeepPot(folder / "model.dp", exact=True)
        assert pot.get_sel() == [sel]
        results.append(pot.eval(**frames))
    for small, large in zip(*results, strict=True):
        assert_close(large, small)


def test_a_pretrained_descriptor_may_grow_under_a_fitting_without_parameters(
    attention_run, tmp_path
):
    old, descriptor = attention_run / "model.dp", JOBS["attention"]["model__descriptor"]
    changes = {"model__descriptor": descriptor | {"sel": 20}, "model__fitting_net": {"neuron": [4]}}
    write_job(tmp_path, "attention", **changes, **QUICK)
    for option, fparam in [("--model-branch=RANDOM", 0), ("--use-pretrain-script", 1)]:
        assert train(tmp_path, "--finetune", old, option) == 0
        pot = DeepPot(tmp_path / "model.dp")
        assert (pot.get_sel(), pot.get_dim_fparam()) == ([20], fparam)


def test_a_pretrained_model_gives_sel_and_trainable_their_meaning(attention_run, tmp_path):
    sections = {
        "model__descriptor": {"sel": 20},
        "model__fitting_net": {"trainable": [False, True]},
    }
    write_job(tmp_path, "attention", **sections, **QUICK)
    assert train(tmp_path, "--init-model", attention_run / "model.dp", "--use-pretrain-script") == 0
    d, fitting = (stored_tree(tmp_path / "model.dp")["model"][x] for x in ("descriptor", "fitting"))
    assert (d["sel"], d["attn_layer"]) == ([20], 1)
    assert (fitting["neuron"], fitting["trainable"]) == ([4], [False, True])


@for_each_job
def test_the_input_in_a_model_describes_it(tmp_path, request, name):
    whole = request.getfixturevalue(f"{name}_run")
    section = stored_tree(whole / "model.dp")["model_def_script"]
    write_job(tmp_path, name, model=section, training__disp_training=False)
    assert train(tmp_path, "--restart", whole / "model.ckpt") == 0
    assert stored_tree(tmp_path / "model.dp")["model_def_script"] == section


@pytest.mark.parametrize(
    ("section", "entries", "named"),
    [
        *(("descriptor", {"type": kind}, kind) for kind in ("dpa2", "dpa3", "se_e3", "hybrid")),
        *(("fitting_net", {"type": kind}, kind) for kind in ("dipole", "polar", "dos")),
        (None, {"spin": {"use_spin": [True, False]}}, "spin"),
        ("descriptor", {"attn_mask": True}, "attn_mask"),
        ("descriptor", {"use_econf_tebd": True}, "use_econf_tebd"),
        ("descriptor", {"type": "se_atten", "set_davg_zero": False}, "order of the atoms"),
        ("descriptor", {"tebd_input_mode": "concat"}, "tebd_input_mode"),
        ("fitting_net", {"numb_fparam": 1, "atom_ener": [1.0]}, "atom_ener"),
        ("fitting_net", {"numb_fparam": 1, "default_fparam": [1, 2]}, "default_fparam"),
        (None, {"use_srtab": "zbl"}, "sw_rmin"),
        (None, {"use_srtab": "zbl", "sw_rmin": 2, "sw_rmax": 1}, "below sw_rmax"),
        (None, {"atom_exclude_types": [2]}, "atom_exclude_types"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(section, entries, named):
    model = json.loads(json.dumps(INPUT["model"] | {"descriptor": DESCRIPTOR}))
    (model[section] if section else model).update(entries)
    with pytest.raises(InputError, match=named):
        deepmd.train(INPUT | {"model": model})
