"""Print the speed and memory of se_a on water and an alloy, beside deepmd-kit with TensorFlow."""

import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

from benchmarks import timing, water_like
from benchmarks.deepmd_jobs import ROOT, Library, compare, read_config

PEER = flags.DEFINE_string("peer", None, "The Python of an environment with deepmd-kit.")
DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
TABLES = flags.DEFINE_list("tables", "water,alloy,scale,large", "Which tables to print.")
REPEATS = flags.DEFINE_integer("repeats", 2, "Alternating runs of each training.", lower_bound=1)

OURS = Library("jaxops")


def trainings(folder, config, peer_steps, our_steps):
    """The runs of the peer, and ours."""
    peer = Library("tf", PEER.value)
    runs = [
        (peer.train(folder, config, peer_steps), OURS.train(folder, config, our_steps))
        for _ in range(REPEATS.value)
    ]
    return list(zip(*runs, strict=True))


def water_table(folder, data):
    peer, path = Library("tf", PEER.value), data / "configs/water_3000.json"
    timing.print_header("water", "deepmd-kit", "jaxops", "ratio")
    config = read_config(path)
    theirs, ours = trainings(folder, config, 30, 100)
    compare("training step", "seconds", theirs, ours)
    compare(
        "the same in float32", "seconds", *trainings(folder, read_config(path, "float32"), 30, 100)
    )
    compare("command to first step, nothing cached", "first", theirs, ours)
    again = [OURS.train(folder, config, 100, cache=run["folder"]) for run in ours]
    compare("the same on a second run", "first", theirs, again)
    compare("peak memory in training", "mebibytes", theirs, ours)
    # Only a model that deepmd-kit trained itself compresses; its speed does not depend on weights.
    compressed = peer.compress(theirs[0]["folder"])
    for repeats, calls in ((1, 30), (2, 8)):
        runs = [
            [library.measure(folder, "inference", model, data / "water/data_3", repeats, calls)]
            for library, model in ((peer, compressed), (OURS, data / "models/water_full.dp"))
        ]
        compare(f"forces of {192 * repeats**3:,} atoms, deepmd-kit compressed", "seconds", *runs)


def alloy_table(folder, data):
    peer = Library("tf", PEER.value)
    timing.print_header("alloy", "deepmd-kit", "jaxops", "ratio")
    for size, name, steps in (("small", "small", (200, 200)), ("full", "full-size", (40, 100))):
        config = read_config(data / f"alloy/{size}.json")
        theirs, ours = trainings(folder, config, *steps)
        compare(f"{name} nets: training step", "seconds", theirs, ours)
        timing.print_row(f"{name} nets: compilations of the step", "", str(ours[0]["compiled"]), "")
        if size == "small":
            compare(f"{name} nets: command to step 200, nothing cached", "last", theirs, ours)
        models = peer.compress(theirs[0]["folder"]), ours[0]["folder"] / "model.dp"
        runs = [
            [library.measure(folder, "dynamics", model, 8, count)]
            for library, model, count in zip((peer, OURS), models, (12, 40), strict=True)
        ]
        compare(f"{name} nets: ASE step, 2,048 atoms, deepmd-kit compressed", "seconds", *runs)


def scale_table(folder, data):
    timing.print_header("atoms", "boundary", "µs per atom", "relative", "peak MiB")
    model, water, first = data / "models/water_full.dp", data / "water/data_3", None
    for repeats, calls, boundary in [
        (1, 30, "periodic"),
        (3, 5, "periodic"),
        (8, 1, "periodic"),
        (3, 5, "vacuum"),
    ]:
        result = OURS.measure(folder, "inference", model, water, repeats, calls, boundary)
        atoms = 192 * repeats**3
        each = result["seconds"] / atoms * 1e6
        first = first or each
        cells = f"{each:.0f}", f"{each / first:.2f}", f"{result['mebibytes']:.0f}"
        timing.print_row(f"{atoms:,}", boundary, *cells)


def large_table(folder, _):
    timing.print_header("training data", "command to first step", "peak MiB")
    config = water_like.write_job(folder / "unused")
    for name, systems, cells in (
        ("10,000 systems of one frame of 24 atoms", 10_000, 2),
        ("one frame of 10,125 atoms", 1, 15),
    ):
        for number in range(systems):
            coord, box, atype = water_like.frame(cells, seed=number)
            (system := folder / f"{cells}/{number}/set.000").mkdir(parents=True)
            np.savetxt(system.parent / "type.raw", atype, fmt="%d")
            for key, x in {"coord": coord, "box": box, "force": 0 * coord, "energy": 0.0}.items():
                np.save(system / key, np.reshape(x, (1, -1)))
        config["training"]["training_data"]["systems"] = str(folder / str(cells))
        result = OURS.train(folder, config, 2)
        timing.print_row(name, f"{result['first']:.0f} s", f"{result['mebibytes']:.0f}")


def main(_):
    data = Path(DATA.value).resolve()
    if not (data / "configs/water_3000.json").is_file():
        raise app.UsageError(f"--data: {data} does not hold the reference data")
    if {"water", "alloy"} & set(TABLES.value) and not PEER.value:
        raise app.UsageError("--peer is needed for the tables beside deepmd-kit")
    print(timing.describe_machine(jax))
    for table in (water_table, alloy_table, scale_table, large_table):
        if table.__name__.removesuffix("_table") in TABLES.value:
            with tempfile.TemporaryDirectory() as folder:
                print()
                table(Path(folder), data)


if __name__ == "__main__":
    app.run(main)
