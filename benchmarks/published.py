"""Print the speed of a published, long-trained model of molybdenum: forces, and force constants."""

import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import app, flags
from ase.build import bulk

from benchmarks import timing
from benchmarks.deepmd_jobs import ROOT, Library, compare

PEER = flags.DEFINE_string("peer", None, "The Python of an environment with deepmd-kit.")
MODEL = flags.DEFINE_string("model", str(ROOT.parent / "shared/deepmd/published/Mo.pb"), "Mo.pb.")
OURS = Library("jaxops")


def forces(folder, model):
    atoms = bulk("Mo", a=3.16, cubic=True) * 10
    atoms.rattle(0.1, seed=0)
    (folder / "data/set.000").mkdir(parents=True)
    np.savetxt(folder / "data/type.raw", np.zeros(len(atoms)), fmt="%d")
    for name, array in {"coord": atoms.positions, "box": atoms.cell.array}.items():
        np.save(folder / "data/set.000" / name, array.reshape(1, -1))
    peer = Library("tf", PEER.value)
    peer.run(folder, "-m", "deepmd", "convert-from", "-i", model, "-o", "plain.pb")
    peer.run(folder, "-m", "deepmd", "compress", "-i", "plain.pb", "-o", "compressed.pb")
    runs = [
        [library.measure(folder, "inference", name, folder / "data", 1, 8)]
        for library, name in ((peer, "compressed.pb"), (OURS, model))
    ]
    compare("forces of 2,000 atoms, beside deepmd-kit compressed", "seconds", *runs)


def third_order(folder, model):
    for size in (4, 6):
        runs = [
            [OURS.measure(folder, "third_order", model, size, way)] for way in ("phono3py", "exact")
        ]
        name = f"third order, {size}×{size}×{size}, beside phono3py's displacements"
        compare(f"{name}: first call", "first", *runs)
        compare("the same, once compiled", "seconds", *runs)
        compare("peak memory", "mebibytes", *runs)


def main(_):
    print(f"{timing.describe_machine(jax)}\n")
    timing.print_header("Mo", "peer", "jaxops", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for table in [forces] * bool(PEER.value) + [third_order]:
            table(Path(folder), Path(MODEL.value).resolve())


if __name__ == "__main__":
    app.run(main)
