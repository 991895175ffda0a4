"""One measurement of one library in its own process, printed as a last line of JSON.

This file runs under deepmd-kit's Python too, so each library is imported only where it is used.
"""

import itertools
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np


def load_water(folder, repeats):
    """Every frame of a system, as a supercell."""
    types = np.loadtxt(Path(folder) / "type.raw", int)
    coords = np.load(Path(folder) / "set.000/coord.npy").reshape(-1, len(types), 3).astype(float)
    cells = np.load(Path(folder) / "set.000/box.npy").reshape(-1, 3, 3).astype(float)
    shifts = np.indices((repeats,) * 3).reshape(3, -1).T
    for coord, cell in itertools.cycle(zip(coords, cells, strict=True)):
        whole = (coord + (shifts @ cell)[:, None]).reshape(1, -1, 3)
        yield whole, (repeats * cell).reshape(1, 9), np.tile(types, len(shifts))


def inference(library, model, folder, repeats, calls, boundary="periodic"):
    if library == "deepmd-kit":
        from deepmd.infer import DeepPot

        potential = DeepPot(model)
    else:
        from jaxops.deepmd import DeepPot

        potential = DeepPot(model, exact=library == "jaxops-exact")
    warm_up, seconds = min(3, int(calls)), []
    for coord, cell, types in itertools.islice(
        load_water(folder, int(repeats)), warm_up + int(calls)
    ):
        cell = {"periodic": cell, "open": None, "vacuum": 100 * cell}[boundary]
        start = time.perf_counter()
        potential.eval(coord, cell, types)
        seconds.append(time.perf_counter() - start)
    return {"seconds": float(np.median(seconds[warm_up:]))}


def training(library, config, launched):
    """Run the library's own command, noting the time whenever a step has ended."""
    ends = []
    if library == "deepmd-kit":
        from deepmd.main import main
        from deepmd.tf.train import trainer

        def run_sess(session, fetches, *args, run=trainer.run_sess, **kwargs):
            result = run(session, fetches, *args, **kwargs)
            first = fetches[0] if isinstance(fetches, list) else fetches
            if getattr(first, "name", "").startswith(("train_step", "group_deps")):
                ends.append(time.time())
            return result

        trainer.run_sess = run_sess
        main(["--tf", "train", config])
    else:
        from jaxops._launcher import main
        from jaxops.deepmd._training.trainer import Trainer

        def land(self, original=Trainer._land):
            original(self)
            ends.append(time.time())

        Trainer._land = land
        main(["train", config, *(["--exact"] if library == "jaxops-exact" else [])])
    return {"seconds": float(np.median(np.diff(ends)[6:])), "start": ends[0] - float(launched)}


if __name__ == "__main__":
    result = {"inference": inference, "training": training}[sys.argv[1]](*sys.argv[2:])
    result["mebibytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(result))
