"""The short-range table: ZBL against its formula, and tables as people write them."""

import jax
import mpmath
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd._files.containers import read_model
from jaxops.deepmd._models.short_range import load_pair_table
from tests.deepmd import training_runs
from tests.deepmd.models.jobs import QUICK, write_job
from tests.deepmd.potentials import assert_close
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


@pytest.mark.parametrize("r", [0.1013, 0.2571, 0.4932])
def test_close_atoms_repel_as_zbl_says(zbl_run, r):
    path = zbl_run / "model.dp"
    energy, force = dimer(DeepPot(path, exact=True), r)
    assert energy - read_model(path).bias.sum() == pytest.approx(float(zbl(r)), rel=1e-6)
    assert force == pytest.approx(-float(mpmath.diff(zbl, r)), rel=1e-4)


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


def read(folder, text):
    (folder / "table.txt").write_bytes(text.encode())
    return load_pair_table(str(folder / "table.txt"), ("O", "H"), 2, 3.0, 1.0)["pair_table"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# r O-O O-H H-H\r\n" + "\r\n\r\n".join(ROWS),
        "\n".join(ROWS).replace(" ", ";"),
        "\n".join(ROWS).replace(" ", "\t") + "\n\n",
    ],
)
def test_the_file_may_be_saved_in_any_usual_way(tmp_path, text):
    assert_close(read(tmp_path, text), np.loadtxt(ROWS), 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row.rpartition(" ")[0] for row in ROWS], "rows of 3 numbers, but it needs .* 4"),
        ([*ROWS[:5], *ROWS[6:]], "row 6: r is 1.5, but .* even grid"),
        (ROWS[::-1], "r must rise"),
        (["0 inf 1 1", *ROWS[1:]], "row 1: .* must be finite"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"table\.txt.*{message}"):
        read(tmp_path, "\n".join(rows))


def test_zbl_needs_elements():
    with pytest.raises(InputError, match="'Ow' is not a chemical symbol"):
        load_pair_table("zbl", ("Ow", "H"), 2, 3.0, 1.0)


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


def test_a_restart_keeps_its_table_and_says_so(zbl_run, tmp_path, capsys):
    write_job(tmp_path, "zbl", model__use_srtab="other.txt")
    assert train(tmp_path, "--restart", zbl_run / "model.ckpt") == 0
    assert "a restart keeps the checkpoint's 'zbl'" in capsys.readouterr().err
    assert read_model(tmp_path / "model.dp").model_def_script["use_srtab"] == "zbl"
