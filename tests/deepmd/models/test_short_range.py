"""The short-range table: ZBL against its formula, and tables as people write them."""

import re

import jax
import mpmath
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.deepmd import training_runs
from tests.deepmd.models.jobs import QUICK, write_job
from tests.deepmd.potentials import assert_close, stored_tree
from tests.deepmd.training_runs import train

ROWS = [f"{r:.2f} {3 - r:.2f} {6 - 2 * r:.2f} {9 - 3 * r:.2f}" for r in np.arange(13) / 4]


def zbl(r, one=8, other=1):
    """As LAMMPS's manual gives it."""
    x = r * (one**0.23 + other**0.23) / 0.46850
    terms = (0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162)
    return 14.399645 * one * other / r * sum(a * mpmath.exp(-b * x) for a, b in terms)


def dimer(pot, r):
    energy, force, _ = pot.eval([[0, 0, 0], [r, 0, 0]], None, ["O", "H"])
    return energy.item(), force[0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("r", [0.1013, 0.2571, 0.4932])
def test_close_atoms_repel_as_zbl_says(zbl_run, r):
    path = zbl_run / "model.dp"
    energy, force = dimer(DeepPot(path, exact=True), r)
    assert energy - stored_tree(path)["model"]["@variables"]["out_bias"].sum() == pytest.approx(
        float(zbl(r)), rel=1e-6
    )
    assert force == pytest.approx(-float(mpmath.diff(zbl, r)), rel=1e-4)


@pytest.mark.slow
def test_se_a_gains_a_table_and_cannot_lose_it(uninterrupted, tmp_path, capsys):
    bare = uninterrupted / "model.dp"
    table = {"model__use_srtab": "ZBL", "model__sw_rmin": 0.5, "model__sw_rmax": 1.0}
    assert train(training_runs.write_job(tmp_path, **table, **QUICK), "--init-model", bare) == 0
    assert "runs only in jaxops" in capsys.readouterr().err
    before, after = (DeepPot(path, exact=True) for path in (bare, tmp_path / "model.dp"))
    assert_close(dimer(after, 1.1), dimer(before, 1.1))
    assert dimer(after, 0.3)[1] == pytest.approx(-float(mpmath.diff(zbl, 0.3)), rel=1e-4)

    training_runs.write_input(tmp_path, **QUICK)
    assert train(tmp_path, "--init-model", "model.dp", "-o", "bare.dp") == 1
    assert "use_srtab" in capsys.readouterr().err


def test_a_model_holds_the_table_of_its_file(tmp_path):
    (tmp_path / "table.txt").write_text("\n".join(ROWS))
    changes = {"model__use_srtab": "table.txt", "model__srtab_add_bias": False}
    assert train(write_job(tmp_path, "zbl", **changes, **QUICK)) == 0
    (tmp_path / "table.txt").unlink()
    assert dimer(DeepPot(tmp_path / "model.dp", exact=True), 0.25)[0] == pytest.approx(5.5, 1e-12)


def train_with(folder, text):
    (folder / "table.txt").write_bytes(text.encode())
    return train(write_job(folder, "zbl", model__use_srtab="table.txt", **QUICK))


def held_table(folder):
    return stored_tree(folder / "model.dp")["model"]["models"][1]["tab"]["@variables"]["vdata"]


def steep(end, step=0.01):
    r = np.arange(round(end / step) + 1) * step
    return [f"{x:.6f}" + f" {1500 * np.exp(-4 * x):.9e}" * 3 for x in r]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# r O-O O-H H-H\r\n" + "\r\n\r\n".join(ROWS),
        "\n".join(ROWS).replace(" ", ";"),
        "\n".join(f'"{row}"' for row in ROWS).replace(" ", '","'),
        "\n".join(ROWS).replace(" ", "\t") + "\n\n",
    ],
)
def test_the_file_may_be_saved_in_any_usual_way(tmp_path, text):
    assert train_with(tmp_path, text) == 0
    assert_close(held_table(tmp_path), np.loadtxt(ROWS), 0)


def test_a_rounded_grid_is_read_as_the_even_one(tmp_path):
    assert train_with(tmp_path, "\n".join(steep(3, 1 / 300))) == 0
    assert_close(held_table(tmp_path)[:, 0], np.arange(901) / 300, 1e-14)
    force = dimer(DeepPot(tmp_path / "model.dp", exact=True), 0.4321)[1]
    assert force == pytest.approx(6000 * np.exp(-4 * 0.4321), rel=1e-6)


def test_a_table_that_has_decayed_may_end_before_the_cutoff(tmp_path):
    assert train_with(tmp_path, "\n".join(["0 4 4 4", "0.5 1 1 1", "1 0 0 0"])) == 0
    assert held_table(tmp_path)[2:].tolist() == [[r / 2, 0, 0, 0] for r in range(2, 7)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row.rpartition(" ")[0] for row in ROWS], "rows of 3 numbers, but it needs .* 4"),
        ([*ROWS[:5], *ROWS[6:]], "row 6: r is 1.5, which is off the even grid"),
        (steep(1), "ends at 1 Å with 27.* eV, but it must reach sw_rmax"),
        (steep(1.5), "ends at 1.5 Å with 3.7.* eV, but .* go on to 3 Å"),
        (["r O-O O-H H-H", *ROWS], "only numbers and # comments.*'r'"),
        ([], "0 rows"),
        (["#N/A 3 6 9", *ROWS[1:]], "'N/A'"),
        (ROWS[::-1], "r must rise"),
        (["0 inf 1 1", *ROWS[1:]], "row 1: .* must be finite"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, capsys, rows, message):
    assert train_with(tmp_path, "\n".join(rows)) == 1
    assert re.search(rf"table\.txt.*{message}", capsys.readouterr().err)


def write_job_of(folder, name):
    """The job with ZBL, and a third type."""
    return write_job(folder, "zbl", model__type_map=["O", "H", name], **QUICK)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Ow", "is not a chemical symbol"),
        *((x, "could be the element") for x in ("CA", "HO", "na")),
    ],
)
def test_zbl_needs_elements(tmp_path, capsys, name, message):
    assert train(write_job_of(tmp_path, name)) == 1
    assert f"{name!r} {message}" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "charge"), [("Ca", 20), ("FE", 26), ("D", 1)])
def test_zbl_takes_a_name_that_has_one_meaning(tmp_path, name, charge):
    assert train(write_job_of(tmp_path, name)) == 0
    r, *_, energy = held_table(tmp_path)[100]
    assert energy == pytest.approx(float(zbl(r, charge, charge)), rel=1e-12)


@pytest.mark.slow
def test_a_pair_below_the_table_is_refused(tmp_path):
    (tmp_path / "table.txt").write_text("\n".join(ROWS[1:]))
    assert train(write_job(tmp_path, "zbl", model__use_srtab="table.txt", **QUICK)) == 0
    with pytest.raises(InputError, match=r"closer than 0\.25 Å, where the short-range table"):
        dimer(DeepPot(tmp_path / "model.dp", exact=True), 0.2)

    energy = (pot := DeepPot(tmp_path / "model.dp")).energy_function(np.eye(2, 3), None, [0, 1])
    with jax.enable_x64(True):
        assert np.isnan(jax.grad(energy, 1)(pot.params, np.eye(2, 3) / 10, None)).all()


@pytest.mark.parametrize("excluded", [[], [[0, 1]]])
def test_such_a_pair_in_any_data_is_named_unless_it_is_excluded(tmp_path, capsys, excluded):
    (tmp_path / "table.txt").write_text("\n".join(ROWS[1:]))
    changes = {"model__use_srtab": "table.txt", "model__pair_exclude_types": excluded}
    path = write_job(tmp_path, "zbl", **changes, **QUICK) / "held out/set.000/coord.npy"
    coord = np.load(path)
    coord[2, 3:6] = coord[2, :3] + 0.1
    np.save(path, coord)
    assert train(tmp_path) == (0 if excluded else 1)
    message = "held out/set.000, frame 2: a pair is closer than 0.25"
    assert (message in capsys.readouterr().err) == (not excluded)


@pytest.mark.slow
def test_fine_tuning_keeps_a_table_with_its_types_and_without_the_bias(tmp_path, capsys):
    (tmp_path / "table.txt").write_text("\n".join(ROWS))
    changes = {"model__use_srtab": "table.txt", **QUICK}
    assert train(write_job(tmp_path, "zbl", **changes), "-o", "old.dp") == 0
    (folder := tmp_path / "new").mkdir()
    changes |= {"model__type_map": ["H", "O"], "model__srtab_add_bias": False}
    write_job(folder, "zbl", **changes | {"model__use_srtab": "../table.txt"})
    assert train(folder, "--finetune", "../old.dp") == 1
    assert "put its columns in the new order" in capsys.readouterr().err

    np.savetxt(tmp_path / "table.txt", np.loadtxt(ROWS)[:, [0, 3, 2, 1]])
    assert train(folder, "--finetune", "../old.dp") == 0
    energy = DeepPot(folder / "model.dp", exact=True).eval(
        np.diag([0.25, 0, 0])[:2], None, ["O"] * 2
    )
    assert energy[0].item() == pytest.approx(2.75, 1e-12)


@pytest.mark.slow
def test_a_restart_keeps_its_table_and_says_so(zbl_run, tmp_path, capsys):
    write_job(tmp_path, "zbl", model__use_srtab="other.txt")
    assert train(tmp_path, "--restart", zbl_run / "model.ckpt") == 0
    assert "a restart keeps model.use_srtab as 'zbl'" in capsys.readouterr().err
    assert stored_tree(tmp_path / "model.dp")["model_def_script"]["use_srtab"] == "zbl"
