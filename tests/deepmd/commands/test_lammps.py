"""``jaxops-dp lammps``, and the choices of a rank. tests/lammps has the real jobs."""

import os
import pickle

import jax
import pytest

from jaxops.deepmd import InputError
from jaxops.deepmd._lammps import stored
from jaxops.deepmd._lammps.process import find_place
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_model, write_model
from tests.deepmd.training_runs import command, contents, write_input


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
        (["--fparam", "-2e2", "-3."], "--fparam was given"),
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


def test_the_kokkos_style_is_told_what_to_change():
    """Only a build for a GPU has that style, so this stands in for what it hands over."""
    style = pickle.loads((ROOT / "tests/deepmd/stored/lammps-1/model.pkl").read_bytes())
    data = type("MLIAPDataPy", (), {"__module__": "mliap_unified_couple_kokkos"})()
    with pytest.raises(InputError, match=r"mliap/kk is not supported: .* `suffix off`"):
        style.compute_forces(data)


def slurm(rank, ranks, local_rank, nodes):
    return (
        f"SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={ranks} SLURM_LOCALID={local_rank} "
        f"SLURM_STEP_NUM_NODES={nodes} "
    )


def launch(monkeypatch, variables):
    """Stand in for a launcher, with words such as NAME=1."""
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))


@pytest.mark.parametrize(
    "variables",
    [
        *(
            "{0}RANK=5 {0}SIZE=8 {0}LOCAL_RANK=1 {0}LOCAL_SIZE=4".format(f"{mpi}_COMM_WORLD_")
            for mpi in ("OMPI", "MV2", "MVP")
        ),
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4",
        "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4",
        "PMI_RANK=5 PMI_SIZE=8 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1 "
        "FLUX_JOB_NNODES=2",
        slurm(5, 8, 1, 2),
    ],
)
def test_a_rank_finds_its_place_under_each_launcher_inside_a_slurm_step(monkeypatch, variables):
    launch(monkeypatch, slurm(0, 2, 0, 2) + variables)
    assert find_place(5, 8) == (5, 8, 1, 4)
    assert find_place(0, 1) is None


BY_HAND = ("--coordinator", "localhost:1", "--processes", 2, "--process-id", 1)
FOUR = "CUDA_VISIBLE_DEVICES=0,1,2,3 "


@pytest.mark.parametrize(
    ("options", "variables", "gpus"),
    [  # No GPUs stands for all that the process can see.
        (BY_HAND, "", []),
        (BY_HAND, slurm(0, 1, 0, 1) + FOUR, []),
        (BY_HAND, slurm(0, 4, 0, 1) + FOUR, []),
        (BY_HAND, slurm(1, 2, 0, 2) + FOUR, []),
        (BY_HAND, slurm(1, 2, 1, 1) + FOUR, [1]),
        (["--distributed"], slurm(1, 2, 0, 2) + FOUR, []),
        (["--distributed"], slurm(6, 8, 2, 2) + FOUR, [2]),
        (["--distributed"], slurm(6, 8, 2, 2), [2]),
        (["--distributed"], slurm(6, 8, 2, 2) + "CUDA_VISIBLE_DEVICES=0", []),
        (["--distributed"], slurm(6, 8, 2, 2) + "ROCR_VISIBLE_DEVICES=2", []),
        (["--distributed"], slurm(1, 2, 1, 1) + FOUR + "SLURM_GPUS_PER_TASK=a100:4", []),
        (["--distributed"], slurm(1, 4, 1, 1) + FOUR + "SLURM_GPUS_PER_TASK=1", [1]),
        (["--distributed"], slurm(6, 8, 2, 2) + "JAX_LOCAL_DEVICE_IDS=3", None),
    ],
)
def test_a_training_takes_its_own_gpu_or_all_that_it_was_given(
    tmp_path, monkeypatch, options, variables, gpus
):
    def initialize(address, processes, index, local_device_ids, **_):
        asked.append(local_device_ids)
        raise RuntimeError("This test connects to nothing.")

    asked = []
    write_input(tmp_path)
    launch(monkeypatch, variables)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert command(tmp_path, "train", "input.json", *options) == 1
    assert asked == [gpus]
