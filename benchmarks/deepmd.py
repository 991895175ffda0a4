"""Print the speed and memory of se_a on water, beside deepmd-kit's TensorFlow back end."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from absl import app, flags

from benchmarks import timing

ROOT = Path(__file__).resolve().parent.parent
PEER = flags.DEFINE_string("peer", None, "The Python of an environment with deepmd-kit.")
DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
TABLES = flags.DEFINE_list("tables", "peer,scale", "Which tables to print.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Alternating runs of each training.", lower_bound=1)

THREADS = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")


def run(folder, library, *arguments):
    python = PEER.value if library == "deepmd-kit" else sys.executable
    environment = {
        **os.environ,
        **dict.fromkeys(THREADS, str(os.cpu_count())),
        "PYTHONPATH": str(ROOT),
    }
    # -P keeps this folder, whose deepmd.py would hide the peer's package, off the path.
    command = [python, "-P", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def measure(folder, task, library, *arguments):
    output = run(folder, library, ROOT / "benchmarks/deepmd_worker.py", task, library, *arguments)
    return json.loads(output.splitlines()[-1])


def train(parent, data, library, precision):
    config = json.loads((data / "configs/water_3000.json").read_text())
    config["training"]["numb_steps"] = 40 if library == "deepmd-kit" else 150
    for net in ("descriptor", "fitting_net"):
        config["model"][net]["precision"] = precision
    for section in (config["training"][key] for key in ("training_data", "validation_data")):
        section["systems"] = [str(data / "configs" / system) for system in section["systems"]]
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "input.json").write_text(json.dumps(config))
    return {**measure(folder, "training", library, "input.json", time.time()), "folder": folder}


def compare(name, unit, scale, key, peer_runs, our_runs):
    """A shared machine only ever adds time, so the best runs are compared. The worst are shown."""
    peer, ours = (sorted(run[key] * scale for run in runs) for runs in (peer_runs, our_runs))

    def cell(values):
        ends = dict.fromkeys(f"{v:.{0 if v >= 100 else 1}f}" for v in (values[0], values[-1]))
        return f"{'–'.join(ends)} {unit}"

    timing.print_row(name, cell(peer), cell(ours), f"{peer[0] / ours[0]:.1f}×")


def peer_table(folder, data):
    model, water = data / "models/water_full.dp", data / "water/data_3"
    timing.print_header("", "deepmd-kit", "jaxops", "ratio")
    trainings = {}
    for precision in ("float64", "float32"):
        runs = [
            [train(folder, data, library, precision) for library in ("deepmd-kit", "jaxops")]
            for _ in range(REPEATS.value)
        ]
        trainings[precision] = list(zip(*runs, strict=True))
        compare(f"training step, {precision}", "ms", 1e3, "seconds", *trainings[precision])
    # Only a model that deepmd-kit trained itself compresses; its speed does not depend on weights.
    folder, tool = trainings["float64"][0][0]["folder"], ("deepmd-kit", "-m", "deepmd", "--tf")
    run(folder, *tool, "freeze", "-o", "plain.pb")
    run(folder, *tool, "compress", "-i", "plain.pb", "-o", "small.pb")
    for repeats, calls in ((1, 30), (2, 8)):
        ours = measure(folder, "inference", "jaxops", model, water, repeats, calls)
        for name, file in (("compressed", "small.pb"), ("plain", "plain.pb")):
            peer = measure(folder, "inference", "deepmd-kit", file, water, repeats, calls)
            row = f"forces and virial, {192 * repeats**3} atoms, deepmd-kit {name}"
            compare(row, "ms", 1e3, "seconds", [peer], [ours])
    compare("command to first step", "s", 1, "start", *trainings["float64"])
    compare("peak memory in training", "MiB", 1, "mebibytes", *trainings["float64"])


def scale_table(folder, data):
    timing.print_header("atoms", "boundary", "µs per atom", "relative", "peak MiB")
    model, water, first = data / "models/water_full.dp", data / "water/data_3", None
    for repeats, calls, boundary in [
        (1, 30, "periodic"),
        (3, 5, "periodic"),
        (8, 2, "periodic"),
        (3, 5, "open"),
        (3, 5, "vacuum"),
    ]:
        result = measure(folder, "inference", "jaxops", model, water, repeats, calls, boundary)
        atoms = 192 * repeats**3
        each = result["seconds"] / atoms * 1e6
        first = first or each
        cells = f"{each:.0f}", f"{each / first:.2f}", f"{result['mebibytes']:.0f}"
        timing.print_row(f"{atoms:,}", boundary, *cells)


def main(_):
    data = Path(DATA.value).resolve()
    if not (data / "configs/water_3000.json").is_file():
        raise app.UsageError(f"--data: {data} does not hold the reference data")
    if "peer" in TABLES.value and not PEER.value:
        raise app.UsageError("--peer is needed for the table beside deepmd-kit")
    print(timing.describe_machine(jax))
    for name, table in (("peer", peer_table), ("scale", scale_table)):
        if name in TABLES.value:
            with tempfile.TemporaryDirectory() as folder:
                print()
                table(folder, data)


if __name__ == "__main__":
    app.run(main)
