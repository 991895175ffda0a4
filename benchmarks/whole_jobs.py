"""Time whole jobs on JAX's default device, with their compilation. Each row is written at once.

Every job has a process of its own, so that none holds the device's memory or another's programs.
"""

import functools
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import water_like
from benchmarks.deepmd_jobs import ROOT, Library, read_config

DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
OUTPUT = flags.DEFINE_string("output", "build/whole-jobs.md", "Where the tables go.")
SMALL = flags.DEFINE_bool("small", False, "Use sizes that suit a CPU.")

OURS = Library("jaxops")
_DEVICE = "import jax; print(jax.devices()[0].device_kind, 'with JAX', jax.__version__)"


def trainings(folder, data):
    """Inputs by name. Without the reference data the water is generated, and there is no alloy."""
    if (path := data / "configs/water_3000.json").is_file():
        water, more = read_config(path), {"se_a, alloy": read_config(data / "alloy/full.json")}
    else:
        water, more = water_like.write_job(folder / "water"), {}
    descriptor = {"type": "se_atten_v2", "sel": 120, "neuron": [25, 50, 100], "attn_layer": 0}
    dpa1 = water | {"model": water["model"] | {"descriptor": descriptor | {"axis_neuron": 16}}}
    return {"se_a, water": water, **more, "DPA-1, water": dpa1}


def deepmd_rows(folder, data):
    """Each row's name, and a function that gives its time, its compilation and a peer's time."""
    steps, repeats, verlet = (20, 2, 5) if SMALL.value else (2000, 8, 200)
    peer = importlib.util.find_spec("deepmd") and Library("pt")
    runs = []

    def training(config, is_compared):
        runs.append(ours := OURS.train(folder, config, steps))
        cells = [f"{1e3 * ours['seconds']:.2f} ms", f"{ours['first']:.0f} s"]
        if is_compared and peer:
            theirs = peer.train(folder, config, min(steps, 200))
            cells.append(f"{1e3 * theirs['seconds']:.1f} ms, {theirs['first']:.0f} s")
        return cells

    def per_atom(task, count):
        model, system = data / "models/water_full.dp", data / "water/data_3"
        if not model.is_file():
            model, system = runs[0]["folder"] / "model.dp", folder / "water"
        ours = OURS.measure(folder, task, model, system, repeats, count)
        return f"{1e6 * ours['seconds'] / (192 * repeats**3):.3f} µs", f"{ours['first']:.0f} s"

    for number, (name, config) in enumerate(trainings(folder, data).items()):
        yield f"training step: {name}", functools.partial(training, config, number == 0)
    atoms = f"for each of {192 * repeats**3:,} atoms"
    yield f"`eval`, {atoms}", functools.partial(per_atom, "inference", 5)
    yield f"`force_function`, {atoms}", functools.partial(per_atom, "compiled_dynamics", verlet)


def main(_):
    output, failures = Path(OUTPUT.value), 0
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as folder:

        def write(line):
            for stream in (sys.stdout, file):
                print(line, file=stream, flush=True)

        write(OURS.run(folder, "-c", _DEVICE))
        write("| DeePMD, float64 | time | to the first result, nothing cached | deepmd-kit |")
        write("| --- | --: | --: | --: |")
        for name, job in deepmd_rows(Path(folder), Path(DATA.value).resolve()):
            try:
                cells = [*job(), "–"][:3]
            except SystemExit as failure:  # A device may be brief, so the other rows still run.
                print(failure, file=sys.stderr)
                cells, failures = ["failed", "–", "–"], failures + 1
            write(f"| {name} | {' | '.join(cells)} |")
        write("")
        command = [sys.executable, "-m", "benchmarks.pinn", "--brief"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as run:
            for line in run.stdout:
                write(line.rstrip())
    return int(bool(failures or run.returncode))


if __name__ == "__main__":
    app.run(main)
