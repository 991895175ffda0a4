"""Active learning of a Cu-Ag-Au alloy, with ASE's EMT in the place of a DFT code.

    python examples/active_learning.py [--workdir FOLDER] [--small]

A committee that has seen only cold crystals explores the hot alloy in LAMMPS. The frames on which
it disagrees are labelled, and it is fine-tuned on them. Run this with the Python of the
environment that holds LAMMPS; see docs/lammps.md.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

from jaxops.deepmd import train

ELEMENTS = ["Cu", "Ag", "Au"]
HOT = 2000  # K
# In eV/Å. Below, the models agree. Above, the frame is probably not physical.
TRUST_LOW, TRUST_HIGH = 0.05, 2.0
EVERY = 10  # Steps of dynamics between two frames.
PROGRAMS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

EXPLORE = """
units metal
read_data start.data
{pair_lines}
velocity all create {temperature} {seed}
timestep 0.004
fix thermostat all nvt temp {temperature} {temperature} 0.2
dump frames all custom {every} explored.dump id element x y z
dump_modify frames element {elements} sort id
run {steps}
"""


@dataclass(frozen=True)
class Size:
    models: int = 4
    rounds: int = 3
    training_steps: int = 3000
    explored_frames: int = 200
    labelled_frames: int = 40  # At first, and then at most in each round.
    held_out_frames: int = 40


SMALL = Size(2, 1, 500, 40, 20, 8)


@dataclass(frozen=True)
class Round:
    """The committee after some labelling, and the exploration that chose those frames."""

    labelled: int
    true_forces: np.ndarray  # On the held-out hot frames.
    forces: np.ndarray  # The first model's.
    deviation: np.ndarray | None = None  # The largest on any atom, for each explored frame.
    picked: np.ndarray | None = None

    @property
    def error(self):
        return np.sqrt(np.mean(np.square(self.forces - self.true_forces)))


def crystal(random):
    atoms = bulk("Cu", a=random.uniform(3.95, 4.1), cubic=True).repeat(2)
    atoms.symbols = random.permutation(np.resize(ELEMENTS, len(atoms)))
    return atoms


def labelled(atoms):
    """A copy with EMT's energy, forces and stress."""
    atoms, emt = atoms.copy(), EMT()
    results = {name: emt.get_property(name, atoms) for name in ("stress", "forces", "energy")}
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def cold_frames(count, random):
    for _ in range(count):
        atoms = crystal(random)
        atoms.rattle(0.05, rng=random)
        yield labelled(atoms)


def hot_frames(count, random):
    """From EMT's own dynamics, so that no model has chosen or seen them."""
    atoms = crystal(random)
    atoms.calc = EMT()
    settings = {"temperature_K": HOT, "friction": 0.02 / units.fs, "fixcm": False, "rng": random}
    dynamics = Langevin(atoms, 5 * units.fs, **settings)
    dynamics.run(60)
    for _ in range(count):
        dynamics.run(2 * EVERY)
        yield labelled(atoms)


def training_input(files, folder, seed, steps):
    """DPA-1. ZBL keeps atoms from falling into each other while the net knows little."""
    return {
        "model": {
            "type_map": ELEMENTS,
            "descriptor": {
                "type": "se_atten_v2",
                "attn_layer": 0,
                "sel": 64,
                "rcut": 5.0,
                "neuron": [8, 16],
                "axis_neuron": 4,
            },
            "fitting_net": {"neuron": [32, 32]},
            "use_srtab": "zbl",
            "sw_rmin": 1.0,
            "sw_rmax": 1.8,
        },
        "learning_rate": {"start_lr": 1e-2, "stop_lr": 2e-4, "decay_steps": steps // 50},
        "loss": {"start_pref_e": 0.1, "limit_pref_f": 100, "start_pref_v": 0.1, "limit_pref_v": 1},
        "training": {
            "training_data": {"systems": files, "batch_size": 2},
            "numb_steps": steps,
            "seed": seed,
            "disp_file": folder / f"lcurve-{seed}.out",
            "save_ckpt": folder / f"model-{seed}.ckpt",
        },
    }


def train_committee(files, folder, earlier, size):
    """Write 0.dp, 1.dp, ... in `folder`, and return the first model."""
    models = [
        train(
            training_input(files, folder, seed, size.training_steps),
            folder / f"{seed}.dp",
            finetune=earlier and earlier / f"{seed}.dp",
        ).model
        for seed in range(size.models)
    ]
    return models[0]


def run(folder, *command):
    environment = os.environ | {"PATH": PROGRAMS}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed in {folder}:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def explore(folder, size, random):
    """Run the committee in `folder`. Return the frames, and the largest force deviation in each."""
    models = [f"{seed}.dp" for seed in range(size.models)]
    pair_lines = run(folder, sys.executable, "-m", "jaxops.deepmd", "lammps", "-m", *models)
    ase.io.write(
        folder / "start.data", crystal(random), "lammps-data", specorder=ELEMENTS, masses=True
    )
    script = EXPLORE.format(
        pair_lines=pair_lines.replace("out_freq 100", f"out_freq {EVERY}"),
        temperature=HOT,
        seed=random.integers(1, 10**6),
        every=EVERY,
        elements=" ".join(ELEMENTS),
        steps=EVERY * size.explored_frames,
    )
    (folder / "in.lammps").write_text(script)
    run(folder, "lmp", "-in", "in.lammps")
    frames = ase.io.read(folder / "explored.dump", ":", "lammps-dump-text")
    return frames, np.loadtxt(folder / "model_devi.out")[:, 4]


def pick(deviation, count, random):
    """As DP-GEN does: a random few of the frames between the two levels of trust."""
    candidates = np.flatnonzero((deviation > TRUST_LOW) & (deviation < TRUST_HIGH))
    return np.sort(random.permutation(candidates)[:count])


def learn(workdir, size):
    """Yield a `Round` for the cold data, and one after each exploration that finds new frames."""
    if not shutil.which("lmp", path=PROGRAMS):
        sys.exit("lmp is not in this environment; docs/lammps.md says how to install it")
    random = np.random.default_rng(0)
    held_out = list(hot_frames(size.held_out_frames, random))
    true_forces = np.array([atoms.get_forces() for atoms in held_out])
    new, exploration = list(cold_frames(size.labelled_frames, random)), ()
    files, count, earlier = [], 0, None
    for number in range(size.rounds + 1):
        if earlier:
            frames, deviation = explore(earlier, size, random)
            picked = pick(deviation, size.labelled_frames, random)
            new, exploration = [labelled(frames[index]) for index in picked], (deviation, picked)
        if not new:
            return
        (folder := workdir / f"round-{number}").mkdir(parents=True, exist_ok=True)
        files.append(folder / "labelled.xyz")
        ase.io.write(files[-1], new)
        model = train_committee(files, folder, earlier, size)
        forces = [model.eval(x.positions, x.cell.array, list(x.symbols))[1][0] for x in held_out]
        count, earlier = count + len(new), folder
        yield Round(count, true_forces, np.array(forces), *exploration)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", metavar="FOLDER", type=Path, default="build/active-learning")
    parser.add_argument("--small", action="store_true", help="one short round with two models")
    options = parser.parse_args()
    for result in learn(options.workdir, SMALL if options.small else Size()):
        print(f"{result.labelled} labelled frames: {result.error:.3f} eV/Å on held-out hot frames")
    print(f"The models, the data and LAMMPS's files are in {options.workdir}")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
