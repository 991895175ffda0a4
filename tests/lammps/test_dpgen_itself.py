"""A whole iteration of DP-GEN, set up as the manual says, with EMT for the labels."""

import json
import os
import subprocess

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT

from jaxops.deepmd import DeepPot
from tests.checkout import titled_block
from tests.deepmd.data_files import write_npy
from tests.lammps.jobs import ENVIRONMENT

pytestmark = pytest.mark.skipif(not os.environ.get("JAXOPS_DPGEN"), reason="use `make test-dpgen`")

LABEL = """
import ase.io
from ase.calculators.emt import EMT
atoms = ase.io.read("frame.vasp")
atoms.calc = EMT()
atoms.get_stress()
ase.io.write("labels.traj", atoms)
"""
TRAINING = {
    "model": {
        "type_map": ["Cu"],
        "descriptor": {"type": "se_e2_a", "sel": [40], "rcut": 4.0, "neuron": [4, 8]},
        "fitting_net": {"neuron": [8, 8]},
    },
    "learning_rate": {"start_lr": 1e-2, "stop_lr": 1e-3, "decay_steps": 20},
    "loss": {},
    "training": {"training_data": {}, "numb_steps": 200},
}
JOB = {"sys_idx": [0], "temps": [600], "trj_freq": 5, "nsteps": 30, "ensemble": "nvt"}
PARAMETERS = {
    **{"type_map": ["Cu"], "mass_map": [63.5], "init_data_prefix": ".", "init_data_sys": ["data"]},
    **{"sys_configs": [["POSCAR"]], "sys_batch_size": [1], "init_batch_size": [2]},
    **{"numb_models": 2, "train_backend": "jax", "default_training_param": TRAINING},
    **{"model_devi_jobs": [JOB], "model_devi_dt": 0.002, "model_devi_skip": 0},
    **{"model_devi_f_trust_lo": 1e-6, "model_devi_f_trust_hi": 10.0},
    **{"fp_style": "custom", "fp_task_min": 1, "fp_task_max": 3},
    "fp_params": {
        **{"input_fn": "frame.vasp", "input_fmt": "vasp/poscar"},
        **{"output_fn": "labels.traj", "output_fmt": "ase/traj"},
    },
}


def write_job(folder):
    frames, emt = [bulk("Cu", cubic=True) * 2 for _ in range(8)], EMT()
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.08, seed)
    ase.io.write(folder / "POSCAR", frames[0])
    arrays = {"coord": [x.positions for x in frames], "box": [x.cell.array for x in frames]}
    arrays["energy"] = list(map(emt.get_potential_energy, frames))
    arrays["force"] = list(map(emt.get_forces, frames))
    arrays = {name: np.reshape(x, (8, -1)) for name, x in arrays.items()}
    write_npy(folder / "data", arrays, types=[0] * 32, names=["Cu"])
    (folder / "label.py").write_text(LABEL)
    (folder / "explore.sh").write_text(titled_block("active-learning.md", "explore.sh"))
    (folder / "explore.sh").chmod(0o755)
    commands = {"train": "jaxops-dp", "model_devi": f"{folder}/explore.sh"}
    commands["fp"] = f"python {folder}/label.py"
    local = {"batch_type": "Shell", "context_type": "LocalContext", "local_root": "./"}
    resources = {"number_node": 1, "cpu_per_node": 1, "gpu_per_node": 0, "group_size": 0}
    where = {"machine": local | {"remote_root": str(folder / "jobs")}, "resources": resources}
    machines = {stage: {"command": command, **where} for stage, command in commands.items()}
    (folder / "machine.json").write_text(json.dumps({"api_version": "1.0", **machines}))
    (folder / "param.json").write_text(json.dumps(PARAMETERS))


def test_it_trains_explores_labels_and_trains_again(tmp_path):
    write_job(tmp_path)
    command, environment = ["dpgen", "run", "param.json", "machine.json"], os.environ | ENVIRONMENT
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=1500)
    first, second = tmp_path / "iter.000000", tmp_path / "iter.000001"
    deviations = np.loadtxt(first / "01.model_devi/task.000.000000/model_devi.out")
    assert deviations[:, 0].tolist() == list(range(0, 31, 5))

    atoms = ase.io.read(tmp_path / "POSCAR")
    models = sorted(first.glob("00.train/graph.*.savedmodel"))
    forces = np.array([DeepPot(x).eval(atoms.positions, atoms.cell, [0] * 32)[1] for x in models])
    np.testing.assert_allclose(deviations[0, 4], np.sqrt(forces.var(0).sum(-1).max()), rtol=1e-3)

    assert len(np.load(first / "02.fp/data.000/Cu32/set.000/energy.npy")) == 3
    trained_on = json.loads((second / "00.train/000/input.json").read_text())["training"]
    assert len(trained_on["training_data"]["systems"]) == 2
    assert len(list(second.glob("00.train/graph.*.savedmodel"))) == 2
