"""``jaxops-dp lammps``. tests/lammps has the real jobs."""

import pickle

import pytest

from jaxops.deepmd import InputError
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_model, write_model
from tests.deepmd.training_runs import command, contents


@pytest.fixture
def folder(tmp_path):
    write_model(random_model(), tmp_path / "model.dp")
    write_model(random_model(type_map=("O", "H", "C")), tmp_path / "other.dp")
    return tmp_path


def test_the_file_needs_no_model_beside_it(folder, capsys):
    assert command(folder, "lammps") == 0
    assert capsys.readouterr().out.splitlines() == [
        "pair_style mliap unified model.pkl 0",
        "pair_coeff * * C H O",
        'python jaxops_setup input 2 SELF "" format ps exists',
        "python jaxops_setup invoke",
    ]
    (folder / "model.dp").unlink()
    style = pickle.loads((folder / "model.pkl").read_bytes())
    assert (style.element_types, style.rcutfac) == (["C", "H", "O"], 3.5 / 2)


def test_types_without_names_go_by_their_indices(tmp_path, capsys):
    write_model(random_model(type_map=()), tmp_path / "model.dp")
    assert command(tmp_path, "lammps") == 0
    assert "pair_coeff * * 0 1 2\n" in capsys.readouterr().out


def test_an_earlier_file_is_kept(folder):
    (folder / "model.pkl").write_text("earlier")
    assert command(folder, "lammps") == 0
    assert (folder / "backup-1/model.pkl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "missing.dp"], "missing.dp: cannot read the model"),
        (
            ["-m", "model.dp", "other.dp"],
            "model.dp are ['C', 'H', 'O'] and those of other.dp are ['O', 'H', 'C']",
        ),
        (["--fparam", "300"], "--fparam was given, but this model takes none"),
        (["-o", "model.dp"], "--model and --output are both model.dp"),
        (["-o", "other.dp"], "end its name in .pkl"),
        (["-o", "model.pt"], "end its name in .pkl"),
        (["-o", "nowhere/model.pkl"], "there is no folder nowhere"),
        (["-o", "a\nshell b.pkl"], "cannot be written in a LAMMPS script"),
        (["-o", "modèle.pkl"], "choose a plain ASCII name"),
        (["-o", "模型.pkl"], "choose a plain ASCII name"),
        (["-o", ".pth"], "end its name in .pkl"),
        (["-o", "./EXISTS"], "end its name in .pkl"),
        (["-l", "model.dp"], "--log-path and the models are both model.dp"),
    ],
)
def test_a_fault_is_named_and_nothing_written(folder, capsys, arguments, message):
    before = contents(folder)
    assert command(folder, "lammps", *arguments) == 1
    assert message in capsys.readouterr().err
    assert contents(folder) == before


def test_the_stored_file_loads_and_a_later_format_asks_for_an_upgrade():
    content = (ROOT / "tests/deepmd/stored/lammps-1/model.pkl").read_bytes()
    assert pickle.loads(content).element_types == ["O", "H"]
    with pytest.raises(InputError, match=r"format version 99, .* upgrade jaxops"):
        pickle.loads(content.replace(b"format\x94K\x01", b"format\x94K\x63", 1))


def test_the_kokkos_style_is_told_what_to_change():
    """Only a build for a GPU has that style, so this stands in for what it hands over."""
    style = pickle.loads((ROOT / "tests/deepmd/stored/lammps-1/model.pkl").read_bytes())
    data = type("MLIAPDataPy", (), {"__module__": "mliap_unified_couple_kokkos"})()
    with pytest.raises(InputError, match=r"mliap/kk is not supported: .* `suffix off`"):
        style.compute_forces(data)
