"""The short-range table: ZBL against its formula, and tables as people write them."""

import mpmath
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd._data.pair_table import load_pair_table
from jaxops.deepmd._model_files.containers import read_model
from tests.deepmd import training_runs
from tests.deepmd.models.jobs import finished, write_job
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import train

QUICK = {"training__numb_steps": 0, "training__disp_training": False}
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
def test_close_atoms_repel_as_zbl_says(r):
    path = finished("zbl") / "model.dp"
    energy, force = dimer(DeepPot(path, exact=True), r)
    assert energy - read_model(path).bias.sum() == pytest.approx(float(zbl(r)), rel=1e-6)
    assert force == pytest.approx(-float(mpmath.diff(zbl, r)), rel=1e-4)


def test_se_a_gains_a_table_and_cannot_lose_it(tmp_path, capsys):
    bare = training_runs.uninterrupted() / "model.dp"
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
