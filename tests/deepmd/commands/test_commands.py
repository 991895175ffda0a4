"""What ``jaxops-dp`` prints, writes and draws."""

import importlib.metadata
import re
import runpy
import shutil

import numpy as np
import pytest

from tests.checkout import ROOT
from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import (
    TYPES,
    command,
    labelled_arrays,
    train,
    weights,
    write_input,
    write_job,
)

PNG = b"\x89PNG"

# From deepmd-kit 3.2.0: `dp test` of models/resnet_dt on formats/nopbc and formats/npy together.
POOLED = {
    "Energy MAE": 1.100653e02,
    "Energy RMSE": 1.741497e02,
    "Energy MAE/Natoms": 2.189788e01,
    "Energy RMSE/Natoms": 3.482649e01,
    "Force  MAE": 6.639934e-01,
    "Force  RMSE": 8.499547e-01,
    "Virial MAE": 1.561863e00,
    "Virial RMSE": 1.834521e00,
    "Virial MAE/Natoms": 2.603106e-01,
    "Virial RMSE/Natoms": 3.057536e-01,
    "Stress MAE": 8.725120e-03,
    "Stress RMSE": 1.023711e-02,
}


def figures(output):
    """For each block of ``test``'s output, its figures by name."""
    blocks = [block.splitlines() for block in output.strip().split("\n\n")]
    rows = [[line.split(":") for line in block if line[0] != "#"] for block in blocks]
    return [{name.strip(): float(value.split()[0]) for name, value in block} for block in rows]


@pytest.mark.slow
def test_figures_and_details_equal_deepmd_kits(shared, tmp_path, capsys):
    model, formats = shared / "deepmd/models/resnet_dt.dp", shared / "deepmd/formats"
    systems = ("-s", formats / "nopbc", formats / "npy")
    assert command(tmp_path, "test", "-m", model, *systems, "-d", "v1.0", "--exact") == 0
    cluster, crystal, pooled = figures(capsys.readouterr().out)
    assert pooled == POOLED and list(pooled) == list(POOLED)
    assert (cluster["Force  RMSE"], crystal["Force  RMSE"]) == (9.295744e-01, 8.072051e-01)
    assert "Virial MAE" not in cluster

    tables = {path.suffixes[1]: np.loadtxt(path) for path in tmp_path.glob("v1.0.*.out")}
    assert {name: table.shape for name, table in tables.items()} == {
        **dict.fromkeys([".e", ".e_peratom"], (8, 2)),
        **dict.fromkeys([".v", ".v_peratom"], (8, 18)),
        ".f": (45, 6),
        ".s": (5, 18),
    }
    np.testing.assert_allclose(tables[".e"][0], [-626.5459058475974, -910.835228488981])
    np.testing.assert_allclose(tables[".f"][1, [0, 3]], [-1.970261863219054, -0.368602233985618])
    np.testing.assert_allclose(tables[".s"][0, [1, 10]], [2.1304919486259e-3, -3.6133425412096e-3])
    assert np.isnan(tables[".v"][:3, :9]).all()
    headers = [line for line in (tmp_path / "v1.0.e.out").read_text().splitlines() if "#" in line]
    assert headers == [f"# {formats / name}: data_e pred_e" for name in ("nopbc", "npy")]


@pytest.mark.slow
def test_padding_atoms_of_mixed_type_data_do_not_count(uninterrupted, tmp_path, capsys):
    plain = labelled_arrays(2)
    padded = {**plain, "real_atom_types": np.tile([*TYPES, -1], (2, 1))}
    for name, width in (("coord", 3), ("force", 3), ("atom_ener", 1)):
        padded[name] = np.hstack([plain[name], np.full((2, width), 9.0)])
    longer = {name: np.concatenate([values, values[:1]]) for name, values in plain.items()}
    write_npy(tmp_path / "a", longer, types=TYPES)
    write_npy(tmp_path / "b", padded, types=[0] * 6)
    arguments = ("-m", uninterrupted / "model.dp", "-s", ".", "-n", 2, "--plot", "parity.PNG")
    assert command(tmp_path, "test", *arguments) == 0
    first, second, _ = figures(capsys.readouterr().out)
    assert first == second and "Atomic ener RMSE" in first
    assert (tmp_path / "parity.PNG").read_bytes().startswith(PNG)


@pytest.mark.parametrize("name", ["frozen.dp", "frozen.yaml"])
def test_freeze_gives_the_trained_model(uninterrupted, tmp_path, name):
    assert command(tmp_path, "freeze", "-c", uninterrupted, "-o", name) == 0
    np.testing.assert_array_equal(weights(tmp_path / name), weights(uninterrupted / "model.dp"))


def test_neighbor_stat_reports_the_counts_of_the_water_data(shared, tmp_path, capsys):
    system = shared / "deepmd/water/data_0"
    for name in ("type.raw", "type_map.raw"):
        shutil.copy(system / name, tmp_path)
    coord, box = (np.load(system / f"set.000/{name}.npy")[:1] for name in ("coord", "box"))
    (tmp_path / "set.000").mkdir()
    np.save(tmp_path / "set.000/coord.npy", coord)
    np.save(tmp_path / "set.000/box.npy", box)
    assert command(tmp_path, "neighbor-stat", "-s", ".", "-r", 6, "-t", "H", "O") == 0

    atoms, edges = coord.reshape(192, 3).astype(float), box[0, ::4].astype(float)
    d = atoms[:, None] - atoms
    r = np.linalg.norm(d - edges * np.round(d / edges), axis=-1) + 99 * np.eye(192)
    counts = [int((block < 6).sum(axis=1).max()) for block in (r[:, 64:], r[:, :64])]
    expected = f"type_map: ['H', 'O']\nmin_nbor_dist: {r.min():f}\nmax_nbor_size: {counts}\n"
    assert capsys.readouterr().out.startswith(expected)


def test_curve_has_deepmd_kits_layout(shared, tmp_path):
    write_job(tmp_path, training__numb_steps=0, loss={"start_pref_v": 1, "limit_pref_v": 1})
    assert train(tmp_path) == 0
    paths = tmp_path / "lcurve.out", shared / "deepmd/models/resnet_dt_lcurve.out"
    ours, theirs = (path.read_text().splitlines() for path in paths)
    assert ours[0] == theirs[0] and ours[1].startswith("#")
    assert re.sub(r"[-+\d]", "0", ours[2]) == re.sub(r"[-+\d]", "0", theirs[2])


@pytest.mark.slow
def test_a_v1_input_tests_on_the_last_set_and_marks_missing_labels(tmp_path, capsys):
    sets = [labelled_arrays(2, seed) for seed in (0, 1)]
    del sets[0]["virial"]
    write_npy(tmp_path / "data", *sets, types=TYPES)
    run = {"systems": ["data"], "stop_batch": 2, "batch_size": 2, "numb_test": 2, "disp_freq": 2}
    write_input(tmp_path, training=run)
    assert train(tmp_path, "--exact") == 0
    messages = capsys.readouterr().err
    assert "warning: 1 of the 1 training sets have no virial labels" in messages
    assert "step 2/2" in messages and "ETA" in messages
    assert (tmp_path / "lcurve.out").read_text().startswith("# batch      rmse_tst    rmse_trn ")
    curve = np.genfromtxt(tmp_path / "lcurve.out", names=True)
    assert np.isnan(curve["rmse_v_trn"]).all() and np.isfinite(curve["rmse_v_tst"]).all()
    assert np.isfinite(curve["rmse_trn"]).all()


def test_runs_without_any_seed_differ(tmp_path):
    write_npy(tmp_path / "data", labelled_arrays(2), types=TYPES)
    run = {"training_data": {"systems": "data"}, "numb_steps": 0, "disp_training": False}
    write_input(tmp_path, training=run)
    assert train(tmp_path, "-o", "a.dp") == train(tmp_path, "-o", "b.dp") == 0
    assert (weights(tmp_path / "a.dp") != weights(tmp_path / "b.dp")).all()
    assert not (tmp_path / "lcurve.out").exists()


def test_plot_takes_resaved_and_unfinished_curves(tmp_path, drawn, capsys):
    path = tmp_path / "lcurve.out"
    text = (
        "\ufeffRun 7\r\n# STEP rmse_trn lr\r\n\r\n0\t2 1e-3\r\n#step rmse_f_trn lr\n5 3 1e-4\n9 1"
    )
    path.write_bytes(text.encode())
    assert command(tmp_path, "plot") == 0
    expected = [([0, 5], values) for values in ([2, np.nan], [np.nan, 3], [1e-3, 1e-4])]
    np.testing.assert_equal([line.get_data() for (line,) in drawn], expected)
    path.write_text("# step rmse_trn lr\n0 2,5 1\n")
    assert command(tmp_path, "plot") == 1
    assert "line 2: expected 3 numbers" in capsys.readouterr().err


def test_plot_draws_each_quantity_of_the_curve(uninterrupted, tmp_path, drawn):
    assert command(tmp_path, "plot", uninterrupted / "lcurve.out") == 0
    columns = np.loadtxt(uninterrupted / "lcurve.out").T[1:].tolist()
    assert sorted(line.get_ydata().tolist() for lines in drawn for line in lines) == sorted(columns)


def test_plot_writes_an_image(tmp_path):
    (tmp_path / "lcurve.out").write_text("# step lr\n0 1\n5 0.5\n")
    assert command(tmp_path, "plot") == 0
    assert (tmp_path / "lcurve.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.json"], "absent.json"),
        (["plot"], "lcurve.out: No such file"),
        (["plot", "-o", "curve.doc"], "its extension must be one of"),
        (["freeze"], "there is no checkpoint model.ckpt"),
        (["test", "-s", "."], "model.dp: cannot read the model"),
        (["test", "-s", ".", "-d", "absent/x"], "there is no folder absent"),
        (["test", "-s", ".", "-d", "./"], "must end in a file prefix"),
        (["neighbor-stat", "-s", ".", "-r", "6"], "no system found"),
        (["neighbor-stat", "-s", ".", "-r", "6", "-t", "O", "O"], "must all differ"),
    ],
)
def test_a_fault_is_one_line(tmp_path, capsys, arguments, message):
    assert command(tmp_path, *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxops-dp: error: ") and message in line


@pytest.mark.parametrize("option", [("neighbor-stat", "-r", "nan"), ("test", "-n", "-1")])
def test_an_option_out_of_range_is_a_usage_error(tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        command(tmp_path, *option, "-s", ".")
    assert f"not {option[-1]}" in capsys.readouterr().err


def test_a_model_is_no_input_and_data_without_labels_no_test(uninterrupted, tmp_path, capsys):
    model = uninterrupted / "model.dp"
    assert command(tmp_path, "train", model) == 1
    assert "this is a model, a checkpoint or data" in capsys.readouterr().err
    arrays = labelled_arrays(1)
    write_npy(tmp_path, {name: arrays[name] for name in ("coord", "box")}, types=TYPES)
    assert command(tmp_path, "test", "-m", model, "-s", ".") == 1
    assert "has no labels to compare with; -d PREFIX" in capsys.readouterr().err


def test_the_version(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(tmp_path, "--version")
    assert capsys.readouterr().out == f"jaxops {importlib.metadata.version('jaxops')}\n"


def test_the_demos_labels_are_derivatives_of_its_energy():
    demo = runpy.run_path(str(ROOT / "examples/deepmd_demo.py"))
    atoms, types = demo["bulk"]("Ar", "fcc", a=5.4, cubic=True), np.array([0, 1, 1, 0])
    atoms.rattle(0.1, seed=1)
    _, force, virial = demo["lennard_jones"](atoms, types)
    random = np.random.default_rng(0)
    move, strain = random.normal(size=(4, 3)), random.normal(size=(3, 3))

    def energy(amount):
        moved = atoms.copy()
        moved.set_cell(atoms.cell @ (np.eye(3) + amount * strain), scale_atoms=True)
        moved.positions += amount * move
        return demo["lennard_jones"](moved, types)[0]

    slope = (energy(1e-6) - energy(-1e-6)) / 2e-6
    assert slope == pytest.approx(-(force * move).sum() - (virial * strain).sum(), rel=1e-6)
