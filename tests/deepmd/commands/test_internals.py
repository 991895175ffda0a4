"""What no option reaches: launchers that are not at hand, a plot's limit and a missing module."""

import os
import sys

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot
from jaxops.deepmd._lammps.process import find_place
from tests.deepmd.data_files import write_npy
from tests.deepmd.training_runs import TYPES, command, labelled_arrays, write_input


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


def test_parity_plot_samples_all_systems_alike(uninterrupted, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr("jaxops.deepmd._cli.plots._MAX_POINTS", 1000)
    frame = labelled_arrays(1)
    arrays = {name: np.repeat(frame[name], 40, axis=0) for name in ("coord", "box", "force")}
    for number in range(4):
        arrays["force"][:] = number
        write_npy(tmp_path / str(number), arrays, types=TYPES)
    model = uninterrupted / "model.dp"
    assert command(tmp_path, "test", "-m", model, "-s", ".", "--plot", "parity.svg") == 0
    ((points, _),) = drawn
    label, predicted = points.get_data()
    assert len(label) == 1000
    np.testing.assert_allclose(np.bincount(label.astype(int)), 250, atol=40)
    forces = DeepPot(model).eval(frame["coord"], frame["box"], TYPES)[1].ravel()
    assert np.abs(predicted[:, None] - forces).min(axis=1).max() < 1e-6


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "jaxops.deepmd._cli.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert command(tmp_path, "plot") == 1
    assert 'pip install ".[deepmd]"' in capsys.readouterr().err
