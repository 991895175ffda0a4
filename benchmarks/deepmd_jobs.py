"""Running jaxops and deepmd-kit in processes of their own, for the DeePMD benchmarks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import timing

ROOT = Path(__file__).resolve().parent.parent
THREADS = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")


@dataclass(frozen=True)
class Library:
    name: str  # "jaxops", or a back end of deepmd-kit: "tf" or "pt".
    python: str = sys.executable
    environment: dict = field(default_factory=dict)

    def run(self, folder, *arguments):
        threads = dict.fromkeys(THREADS, str(os.cpu_count()))
        if self.name == "pt":
            threads[THREADS[-1]] = "1"
        environment = {**os.environ, **threads, "PYTHONPATH": str(ROOT), **self.environment}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        # -P keeps this folder, whose deepmd.py would hide the peer's package, off the path.
        command = [self.python, "-P", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return done.stdout

    def measure(self, folder, task, *arguments):
        worker = ROOT / "benchmarks/deepmd_worker.py"
        return json.loads(self.run(folder, worker, task, self.name, *arguments).splitlines()[-1])

    def train(self, parent, config, steps, cache=None):
        """Without the folder of a `cache`, jaxops compiles everything."""
        folder = Path(tempfile.mkdtemp(dir=parent))
        config = config | {"training": config["training"] | {"numb_steps": steps}}
        (folder / "input.json").write_text(json.dumps(config))
        library = Library(self.name, self.python, {"JAXOPS_CACHE_DIR": str(cache or folder)})
        result = library.measure(folder, "training", "input.json", time.time())
        return result | {"folder": folder}

    def freeze(self, folder):
        """The model of a training by deepmd-kit."""
        model = folder / {"tf": "plain.pb", "pt": "plain.pth"}[self.name]
        self.run(folder, *self._tool, "freeze", "-o", model)
        return model

    def compress(self, folder):
        plain = self.freeze(folder)
        self.run(folder, *self._tool, "compress", "-i", plain, "-o", plain.with_stem("compressed"))
        return plain.with_stem("compressed")

    def test(self, folder, model, systems):
        """What the library's own `test` command reports."""
        self.run(folder, *self._tool, "test", "-m", model, "-s", systems, "-l", "test.log")
        return (folder / "test.log").read_text(encoding="utf-8")

    @property
    def _tool(self):
        return (
            ("-m", "jaxops.deepmd") if self.name == "jaxops" else ("-m", "deepmd", f"--{self.name}")
        )


def read_config(path, precision="float64"):
    """An input of the reference data, to be run from any folder."""
    config = json.loads(path.read_text())
    for net in ("descriptor", "fitting_net"):
        config["model"][net]["precision"] = precision
    for key in config["training"].keys() & {"training_data", "validation_data"}:
        systems = config["training"][key]["systems"]
        config["training"][key]["systems"] = (
            str(path.parent / systems)
            if isinstance(systems, str)
            else [str(path.parent / system) for system in systems]
        )
    return config


def compare(name, key, peer_runs, our_runs):
    """A shared machine only ever adds time, so the best runs are compared. The worst are shown."""
    unit, scale = {"seconds": ("ms", 1e3), "mebibytes": ("MiB", 1)}.get(key, ("s", 1))
    peer, ours = (sorted(run[key] * scale for run in runs) for runs in (peer_runs, our_runs))

    def cell(values):
        ends = dict.fromkeys(f"{v:.{0 if v >= 100 else 1}f}" for v in (values[0], values[-1]))
        return f"{'–'.join(ends)} {unit}"

    timing.print_row(name, cell(peer), cell(ours), f"{peer[0] / ours[0]:.1f}×")
