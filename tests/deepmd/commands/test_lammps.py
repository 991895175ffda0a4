"""``jaxops-dp lammps``, and the choices of a rank. tests/lammps has the real jobs."""

import pickle
from pathlib import Path

import pytest

from jaxops.deepmd import InputError
from jaxops.deepmd._files.containers import write_model
from jaxops.deepmd._lammps import stored
from jaxops.deepmd._lammps.deviation_file import Keywords, parse_keywords
from jaxops.deepmd._lammps.ranks import Place, find_place, own_device, share_of_cores
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_model
from tests.deepmd.training_runs import command, contents


@pytest.fixture
def folder(tmp_path):
    write_model(random_model(), tmp_path / "model.dp")
    write_model(random_model(type_map=("O", "H", "C")), tmp_path / "other.dp")
    return tmp_path


def test_the_file_needs_no_model_beside_it(folder, capsys):
    assert command(folder, "lammps") == 0
    assert capsys.readouterr().out == "pair_style mliap unified model.pkl 0\npair_coeff * * C H O\n"
    (folder / "model.dp").unlink()
    style = pickle.loads((folder / "model.pkl").read_bytes())
    assert (style.element_types, style.rcutfac) == (["C", "H", "O"], 3.5 / 2)


def test_types_without_names_go_by_their_indices(tmp_path, capsys):
    write_model(random_model(type_map=()), tmp_path / "model.dp")
    assert command(tmp_path, "lammps") == 0
    assert capsys.readouterr().out.endswith("pair_coeff * * 0 1 2\n")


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
        (["-l", "model.dp"], "--log-path and the models are both model.dp"),
    ],
)
def test_a_fault_is_named_and_nothing_written(folder, capsys, arguments, message):
    before = contents(folder)
    assert command(folder, "lammps", *arguments) == 1
    assert message in capsys.readouterr().err
    assert contents(folder) == before


def test_the_stored_file_loads_and_a_later_format_asks_for_an_upgrade(monkeypatch):
    content = (ROOT / "tests/deepmd/stored/lammps-1/model.pkl").read_bytes()
    assert pickle.loads(content).element_types == ["O", "H"]
    monkeypatch.setattr(stored, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match=r"format version 1, .* upgrade jaxops"):
        pickle.loads(content)


def test_keywords_are_those_of_pair_style_deepmd():
    assert parse_keywords("") == Keywords(100, Path("model_devi.out"), False, None, None)
    text = "relative_v 2 out_file 'a b' atomic out_freq 0 relative 1e-1"
    assert parse_keywords(text) == Keywords(0, Path("a b"), True, 0.1, 2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("freq 10", "unknown keyword 'freq'"),
        ("out_freq", "out_freq needs a value"),
        ("out_freq 1.5", "out_freq must be an integer from 0 on, not '1.5'"),
        ("out_freq -1", "not '-1'"),
        ("relative nan", "relative must be a number"),
        ("out_file 'a", "cannot read"),
    ],
)
def test_bad_keywords_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_keywords(text)


def test_a_rank_finds_its_place_under_each_launcher():
    srun = {"STEP_TASKS_PER_NODE": "4(x2),3", "PROCID": "9", "LOCALID": "1", "NODEID": "2"}
    srun = {f"SLURM_{name}": value for name, value in srun.items()}
    open_mpi = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}
    open_mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in open_mpi.items()}
    mpich = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    assert find_place({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == (0, 1, 0, 1)
    assert find_place(srun) == (9, 11, 1, 3)
    assert find_place(srun | open_mpi) == (5, 8, 1, 4)
    assert find_place(mpich) == (3, 4, 1, 2)


def shares(ranks, own, launchers):
    return [share_of_cores(Place(n, ranks, n, ranks), own, launchers) for n in range(ranks)]


def test_unbound_ranks_divide_the_cores():
    cores = [0, 4, 1, 5, 2, 6, 3]
    assert shares(3, cores, cores) == [([0, 4], 2), ([1, 5], 2), ([2, 6, 3], 3)]
    assert shares(4, [2, 3], [2, 3]) == [([2], 1), ([2], 1), ([3], 1), ([3], 1)]


def test_a_launchers_binding_stands_and_threads_are_limited():
    machine, socket = list(range(16)), list(range(8))
    assert shares(2, [5], machine)[1] == ([5], 1)
    assert shares(4, socket, machine)[1] == (socket, 4)


def test_the_ranks_of_a_machine_take_its_devices_in_turn():
    assert [own_device(Place(6 + n, 12, n, 6), "abcd") for n in range(6)] == list("abcdab")
