"""Print the speed of water in LAMMPS, beside DeepPot and ``pair_style deepmd``, and its scaling."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
import jax
from absl import app, flags

from benchmarks import timing
from benchmarks.deepmd_jobs import ROOT, THREADS, Library, read_config
from benchmarks.deepmd_worker import load_supercells

PEER = flags.DEFINE_string("peer", None, "The Python of an environment with deepmd-kit[lmp].")
DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
COMPRESSED = flags.DEFINE_string("compressed", None, "deepmd-kit's model, to save making one.")
RUNS = flags.DEFINE_integer("runs", 3, "Timed runs of ten steps in each job.", lower_bound=1)

STEPS, ATOMS, FEW_ATOMS = 10, 1536, 192
GHOST_DEPTH, DENSITY = 8.0, 0.1  # The cutoff and the skin in Å, and atoms per Å³.
OUR_STYLE = "mliap unified model.pkl 0"
OUR_SETUP = 'python jaxops_setup input 2 SELF "" format ps exists\npython jaxops_setup invoke'
# The step is short, since deepmd-kit's model is barely trained. Speed does not depend on it.
SCRIPT = """
clear
units metal
read_data water-{atoms}.data
pair_style {style}
pair_coeff * * O H
{setup}
neighbor 2.0 bin
neigh_modify every 10 delay 0 check no
velocity all create 300 1
timestep 0.0001
fix nve all nve
timer sync
run 2
"""
# What the projection assumes of a cluster. A ghost's position goes out, and its force comes back.
CORES_PER_NODE, LATENCY, BYTES_PER_SECOND = 64, 5e-6, 10e9
MESSAGES, BYTES_PER_GHOST = 12, 48


def prepare(folder, data):
    for repeats in (1, 2):
        [coord], cell, types = next(load_supercells(data / "water/data_3", repeats))
        atoms = ase.Atoms([("O", "H")[t] for t in types], coord, cell=cell.reshape(3, 3), pbc=True)
        atoms.wrap()
        path = folder / f"water-{len(atoms)}.data"
        ase.io.write(path, atoms, "lammps-data", specorder=["O", "H"], masses=True)
    command = "-m", "jaxops.deepmd", "lammps", "-m", data / "models/water_full.dp"
    Library("jaxops").run(folder, *command)


def run_lammps(folder, python, style, ranks=None, sizes=(ATOMS,)):
    """The median run of each size. With `ranks` each has one core, and else one rank has all."""
    programs = Path(python).parent
    setup, runs = OUR_SETUP * (style == OUR_STYLE), f"run {STEPS}\n" * RUNS.value
    script = "".join(SCRIPT.format(atoms=n, style=style, setup=setup) + runs for n in sizes)
    (folder / "in.lammps").write_text(script)
    launcher = ["mpirun", "-n", str(ranks), "--bind-to", "core"] if ranks else []
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "JAXOPS_CACHE_DIR": str(folder),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        **dict.fromkeys(THREADS, "1" if ranks else str(os.cpu_count())),
    }
    command = [*launcher, "lmp", "-in", "in.lammps"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    pattern = rf"Loop time of (\S+) on \d+ procs for {STEPS} steps with (\d+) atoms"
    pattern += r".*?Comm +\| \S+ +\| (\S+).*?Nghost: +(\S+)"
    found = [list(map(float, run)) for run in re.findall(pattern, done.stdout, re.S)]
    medians = []
    for size in sizes:
        step, _, comm, ghosts = statistics.median_low(run for run in found if run[1] == size)
        medians.append({"step": step / STEPS, "per_ghost": comm / STEPS / ghosts})
    return medians


def compressed_model(folder, data):
    """Only a model that deepmd-kit trained itself compresses."""
    if COMPRESSED.value:
        return Path(COMPRESSED.value).resolve()
    peer = Library("tf", PEER.value)
    trained = peer.train(folder, read_config(data / "configs/water_3000.json"), 10)
    return peer.compress(trained["folder"])


def print_speeds(times):
    timing.print_header(f"{ATOMS:,} atoms of water", "ms per step", "µs per atom", "relative")
    for name, seconds in times.items():
        cells = f"{seconds * 1e3:.1f}", f"{seconds / ATOMS * 1e6:.0f}"
        timing.print_row(name, *cells, f"{seconds / next(iter(times.values())):.2f}")


def print_projection(few, many, per_ghost, total=10**6):
    per_atom = (many - few) / (ATOMS - FEW_ATOMS)
    per_call = max(0.0, few - FEW_ATOMS * per_atom)
    print(
        f"\nOn one core a step costs {per_call * 1e3:.1f} ms, {per_atom * 1e6:.0f} µs per atom and "
        f"{per_ghost * 1e9:.0f} ns per ghost.\nProjected for {total:,} atoms in equal cubes, "
        f"{CORES_PER_NODE} ranks a node, {LATENCY * 1e6:.0f} µs a message and "
        f"{BYTES_PER_SECOND / 1e9:.0f} GB/s a node:\n"
    )
    timing.print_header("nodes", "atoms per rank", "ghosts per rank", "ms per step", "efficiency")
    for nodes in (1, 4, 16, 64):
        atoms = total / (nodes * CORES_PER_NODE)
        ghosts = DENSITY * ((atoms / DENSITY) ** (1 / 3) + 2 * GHOST_DEPTH) ** 3 - atoms
        padding = 128 if atoms > 1024 else 64  # Half a tile for each of two types.
        network = MESSAGES * LATENCY + ghosts * BYTES_PER_GHOST * CORES_PER_NODE / BYTES_PER_SECOND
        step = per_call + per_atom * (atoms + padding) + per_ghost * ghosts + network
        cells = f"{atoms:,.0f}", f"{ghosts:,.0f}", f"{step * 1e3:.0f}"
        timing.print_row(nodes, *cells, f"{per_atom * atoms / step:.0%}")


def measure(folder, data):
    prepare(folder, data)
    model, water = data / "models/water_full.dp", data / "water/data_3"
    deep_pot = Library("jaxops").measure(folder, "inference", model, water, 2, STEPS * RUNS.value)
    [threaded] = run_lammps(folder, sys.executable, OUR_STYLE)
    one, few = run_lammps(folder, sys.executable, OUR_STYLE, 1, (ATOMS, FEW_ATOMS))
    [two] = run_lammps(folder, sys.executable, OUR_STYLE, 2)
    times = {
        "`DeepPot.eval`, all cores": deep_pot["seconds"],
        "jaxops in LAMMPS, 1 rank on all cores": threaded["step"],
        "jaxops in LAMMPS, 1 rank on 1 core": one["step"],
        "jaxops in LAMMPS, 2 ranks on 2 cores": two["step"],
    }
    peers = []
    if PEER.value:
        style = f'deepmd "{compressed_model(folder, data)}"'
        for ranks, name in [(None, "1 rank on all cores"), (2, "2 ranks on 2 cores")]:
            peers.append(run_lammps(folder, PEER.value, style, ranks)[0]["step"])
            times[f"`pair_style deepmd`, compressed, {name}"] = peers[-1]
    print_speeds(times)
    print(f"\nTwo ranks are {one['step'] / two['step']:.2f}× as fast as one.")
    if peers:
        print(
            f"jaxops is {peers[0] / threaded['step']:.1f}× as fast as deepmd-kit on one rank, and "
            f"{peers[1] / two['step']:.1f}× on two."
        )
    print_projection(few["step"], one["step"], two["per_ghost"])


def main(_):
    data = Path(DATA.value).resolve()
    if not (data / "configs/water_3000.json").is_file():
        raise app.UsageError(f"--data: {data} does not hold the reference data")
    print(timing.describe_machine(jax), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), data)


if __name__ == "__main__":
    app.run(main)
