"""Frame and atomic parameters reach the model by every route, as they do through `DeepPot.eval`."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

from jaxops.deepmd import DeepPot, InputError, calc_model_devi
from jaxops.deepmd.calculator import DP
from tests.deepmd.models.jobs import write_job
from tests.deepmd.potentials import assert_close
from tests.deepmd.test_stored_files import STORED
from tests.deepmd.training_runs import command, train

MODEL = STORED / "format-3-attention/model.dp"
EXPECTED = {
    k: np.array(x) for k, x in json.loads(MODEL.with_name("expected.json").read_text()).items()
}
PARAMETERS = {name: EXPECTED[name] for name in ("fparam", "aparam")}
FRAME = EXPECTED["coord"], EXPECTED["box"], EXPECTED["atype"]


@pytest.fixture
def atoms():
    symbols = np.array(["O", "H"])[EXPECTED["atype"]]
    atoms = Atoms(symbols, EXPECTED["coord"], cell=EXPECTED["box"], pbc=True)
    atoms.info["fparam"] = EXPECTED["fparam"].copy()
    atoms.arrays["aparam"] = EXPECTED["aparam"].copy()
    return atoms


@pytest.mark.slow
def test_the_calculator_reads_them_and_notices_a_change(atoms):
    atoms.calc = DP(MODEL)
    assert_close(atoms.get_forces(), EXPECTED["force"])
    for values in (atoms.info["fparam"], atoms.arrays["aparam"]):
        before = atoms.get_potential_energy()
        values *= 1.5
        assert abs(atoms.get_potential_energy() - before) > 1e-4


def test_given_pairs(atoms):
    centre, neighbor, rij = neighbor_list("ijD", atoms, 3.5)
    types = EXPECTED["atype"]
    energies, gradient = DeepPot(MODEL).eval_pairs(
        rij, centre, types, types[neighbor], **PARAMETERS
    )
    assert_close(energies.sum(), EXPECTED["energy"])
    assert_close(-(gradient.T @ rij).ravel(), EXPECTED["virial"])


@pytest.mark.slow
def test_commands_take_them_from_ases_files(atoms, tmp_path, capsys):
    atoms.calc = SinglePointCalculator(atoms, energy=EXPECTED["energy"], forces=EXPECTED["force"])
    ase.io.write(tmp_path / "frame.xyz", atoms)
    assert command(tmp_path, "model-devi", "-m", MODEL, "-s", "frame.xyz", "--real_error") == 0
    assert np.loadtxt(tmp_path / "model_devi.out")[4:].max() < 1e-6

    atoms.info["temperature"] = atoms.info.pop("fparam")
    ase.io.write(tmp_path / "frame.xyz", atoms)
    test = "test", "-m", MODEL, "-s", "frame.xyz", "-d", "found"
    assert command(tmp_path, *test) == 1
    assert "there is no fparam" in capsys.readouterr().err
    assert command(tmp_path, *test, "--label-keys", "fparam=temperature") == 0
    assert_close(np.loadtxt(tmp_path / "found.f.out")[:, 3:], EXPECTED["force"], 1e-6)


def test_a_committee_takes_them():
    labels = {"force": EXPECTED["force"]}
    assert calc_model_devi(*FRAME, [MODEL], real_data=labels, **PARAMETERS)[0, 4] < 1e-9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fparam": None}, "fparam is missing, but the model's numb_fparam is 1"),
        ({"fparam": [1.0, 2.0]}, r"fparam has shape \(2,\)"),
        ({"aparam": EXPECTED["aparam"].T}, r"aparam has shape \(2, 5\)"),
        ({"aparam": [0.0, np.nan]}, "aparam holds nan"),
    ],
)
def test_wrong_ones_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        DeepPot(MODEL).eval(*FRAME, **PARAMETERS | changes)


def test_a_set_without_them_stops_a_training_at_once(tmp_path, capsys):
    (write_job(tmp_path, "attention") / "held out/set.000/aparam.npy").unlink()
    assert train(tmp_path) == 1
    assert "held out/set.000: there is no aparam" in capsys.readouterr().err
    assert not (tmp_path / "model.ckpt").exists()
