"""Train and test a small se_a potential with `jaxops-dp`.

    python examples/deepmd_demo.py [--data FOLDER] [--workdir FOLDER] [--steps N]

Without --data, it labels rattled crystals of argon and krypton with a Lennard-Jones potential.
With it, it trains on the deepmd-kit systems under FOLDER and tests on the last of them.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from ase.build import bulk
from ase.neighborlist import neighbor_list

ELEMENTS = ["Ar", "Kr"]
EPSILON = np.array([0.0103, 0.0140])  # eV
SIGMA = np.array([3.40, 3.65])  # Å
CUTOFF = 6.0  # Å


def lennard_jones(atoms, types):
    """Energy, forces and virial. Each pair's energy and force fall to zero at the cutoff."""
    i, j, r, d = neighbor_list("ijdD", atoms, CUTOFF)
    epsilon = np.sqrt(EPSILON[types[i]] * EPSILON[types[j]])
    sigma = (SIGMA[types[i]] + SIGMA[types[j]]) / 2

    def energy_and_slope(r):
        x = (sigma / r) ** 6
        return 4 * epsilon * (x * x - x), -24 * epsilon * (2 * x * x - x) / r

    (energy, slope), (last_energy, last_slope) = energy_and_slope(r), energy_and_slope(CUTOFF)
    energy = energy - last_energy - last_slope * (r - CUTOFF)
    pull = ((slope - last_slope) / r)[:, None] * d
    force = np.zeros((len(atoms), 3))
    np.add.at(force, i, pull)
    return energy.sum() / 2, force, -pull.T @ d / 2  # The list holds each pair twice.


def write_system(folder, frames, random):
    """Write 32-atom frames in deepmd-kit's npy format."""
    types = np.repeat([0, 1], 16)
    rows = []
    for _ in range(frames):
        atoms = bulk("Ar", "fcc", a=random.uniform(5.2, 5.7), cubic=True).repeat(2)
        atoms = atoms[random.permutation(len(atoms))]
        atoms.rattle(0.12, rng=random)
        rows.append((atoms.positions, atoms.cell.array, *lennard_jones(atoms, types)))
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "type.raw", types, fmt="%d")
    np.savetxt(folder / "type_map.raw", ELEMENTS, fmt="%s")
    names = ["coord", "box", "energy", "force", "virial"]
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        np.save(folder / "set.000" / f"{name}.npy", np.reshape(values, (frames, -1)))
    return folder


def training_input(training, validation, steps):
    return {
        "model": {
            "descriptor": {
                "type": "se_e2_a",
                "sel": "auto",
                "rcut": CUTOFF,
                "rcut_smth": 0.5,
                "neuron": [8, 16],
                "axis_neuron": 4,
                "type_one_side": True,
            },
            "fitting_net": {"neuron": [32, 32]},
        },
        "learning_rate": {"start_lr": 1e-2, "stop_lr": 1e-4, "decay_steps": max(steps // 50, 1)},
        "loss": {"start_pref_e": 1, "limit_pref_e": 10, "start_pref_f": 1000, "limit_pref_f": 100},
        "training": {
            "training_data": {"systems": [str(path) for path in training]},
            "validation_data": {"systems": [str(validation)], "numb_btch": 3},
            "numb_steps": steps,
            "disp_freq": max(steps // 10, 1),
            "seed": 1,
        },
    }


def jaxops_dp(workdir, *arguments):
    print("\n$", shlex.join(["jaxops-dp", *arguments]), flush=True)
    # The same as the installed command, but certain to be this Python's.
    command = [sys.executable, "-m", "jaxops.deepmd", *arguments]
    if status := subprocess.run(command, cwd=workdir, check=False).returncode:
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", metavar="FOLDER", type=Path, help="real systems to train on")
    parser.add_argument("--workdir", metavar="FOLDER", type=Path, default="build/deepmd-demo")
    parser.add_argument("--steps", metavar="N", type=int, help="default: 6000, or 1000 with --data")
    options = parser.parse_args()
    workdir = options.workdir.resolve()
    workdir.mkdir(parents=True, exist_ok=True)

    if options.data:
        systems = sorted(path.parent for path in options.data.resolve().rglob("type.raw"))
        systems = systems or [options.data.resolve()]  # An HDF5 file, or a fault for train to name.
        training, validation = systems[:-1] or systems, systems[-1]
        if len(systems) == 1:
            print("There is only one system, so the test is on the training data.")
    else:
        random = np.random.default_rng(0)
        training = [write_system(workdir / "training", 200, random)]
        validation = write_system(workdir / "validation", 32, random)
    steps = options.steps or (1000 if options.data else 6000)
    document = training_input(training, validation, steps)
    (workdir / "input.json").write_text(json.dumps(document, indent=2))

    jaxops_dp(workdir, "train", "input.json")
    jaxops_dp(workdir, "test", "-m", "model.dp", "-s", str(validation), "--plot", "parity.png")
    jaxops_dp(workdir, "plot", "lcurve.out")
    print(f"The model, its learning curve and the plots are in {workdir}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
