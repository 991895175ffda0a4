"""Print the speed and the errors of DPA-1 on water and an alloy, beside deepmd-kit."""

import re
import statistics
import tempfile
from pathlib import Path

import jax
from absl import app, flags
from ase.data import chemical_symbols

from benchmarks import timing
from benchmarks.deepmd_jobs import ROOT, Library, compare, read_config

PEERS = flags.DEFINE_multi_string(
    "peer", [], "A back end and its Python, as in tf=PATH or pt=PATH."
)
DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
TABLES = flags.DEFINE_list("tables", "speed,types,errors", "Which tables to print.")
STEPS = flags.DEFINE_integer("steps", 2000, "Training steps before the errors.", lower_bound=1)
SEEDS = flags.DEFINE_integer("seeds", 9, "Trainings of DPA-1 by each library.", lower_bound=1)

OURS = Library("jaxops")
# For each material: its input, its sel, and a system with the repeats of the supercell for forces.
MATERIALS = {
    "water": ("configs/water_3000.json", 120, "water/data_3", 1),
    "alloy": ("alloy/full.json", "auto", "alloy/test/Au27Cu54Ni27", 2),
}


def peers():
    return [Library(*peer.split("=", 1)) for peer in PEERS.value]


def as_dpa1(path, sel, layers):
    config = read_config(path)
    config["model"]["descriptor"] |= {"type": "se_atten_v2", "sel": sel, "attn_layer": layers}
    config["model"]["descriptor"].pop("type_one_side", None)
    config["training"].pop("validation_data", None)
    return config


def compare_with_best(name, theirs, ours):
    best = min(theirs, key=lambda backend: theirs[backend]["seconds"])
    compare(f"{name} ({best})", "seconds", [theirs[best]], [ours])


def speed_table(folder, data):
    timing.print_header("DPA-1 (fastest back end)", "deepmd-kit", "jaxops", "ratio")
    for material, (path, sel, system, repeats) in MATERIALS.items():
        for layers, peer_steps, our_steps, calls in ((0, 24, 80, 8), (2, 9, 18, 3)):
            config, name = as_dpa1(data / path, sel, layers), f"{material}, {layers} layers"
            theirs = {peer.name: peer.train(folder, config, peer_steps) for peer in peers()}
            ours = OURS.train(folder, config, our_steps)
            compare_with_best(f"{name}: training step", theirs, ours)
            frames, forces = (data / system, repeats, calls), {}
            for peer in peers():
                finish = peer.freeze if layers else peer.compress
                model = finish(theirs[peer.name]["folder"])
                forces[peer.name] = peer.measure(folder, "inference", model, *frames)
            ours = OURS.measure(folder, "inference", ours["folder"] / "model.dp", *frames)
            compare_with_best(f"{name}: forces", forces, ours)


def types_table(folder, data):
    timing.print_header("alloy, 0 layers", "4 types", "60 types", "ratio")
    path, sel, system, repeats = MATERIALS["alloy"]
    config, trained, forces = as_dpa1(data / path, sel, 0), [], []
    own = config["model"]["type_map"]
    for others in ([], [name for name in chemical_symbols[1:] if name not in own][:56]):
        config["model"]["type_map"] = own + others
        trained.append(OURS.train(folder, config, 80))
        model = trained[-1]["folder"] / "model.dp"
        forces.append(OURS.measure(folder, "inference", model, data / system, repeats, 10))
    for name, runs in (("training step", trained), ("forces", forces)):
        few, many = (run["seconds"] for run in runs)
        timing.print_row(name, f"{few * 1e3:.1f} ms", f"{many * 1e3:.1f} ms", f"{many / few:.2f}")
    timing.print_row("compilations of the step", *(run["compiled"] for run in trained), "")


def seeded(config, seed):
    config["model"]["descriptor"]["seed"] = config["model"]["fitting_net"]["seed"] = seed
    config["training"]["seed"] = 9 + seed
    return config


def held_out_errors(library, folder, config, systems):
    """In meV/atom and meV/Å."""
    trained = library.train(folder, config, STEPS.value)["folder"]
    model = trained / "model.dp" if library is OURS else library.freeze(trained)
    report = library.test(trained, model, systems)
    labels = "Energy RMSE/Natoms", "Force  RMSE"
    return [1e3 * float(re.findall(rf"{label} *: (\S+)", report)[-1]) for label in labels]


def errors_table(folder, data):
    timing.print_header(f"alloy, small nets, {STEPS.value} steps", "meV/atom", "meV/Å")
    path, peer = data / "alloy/small.json", {peer.name: peer for peer in peers()}
    se_a, dpa1, systems = read_config(path), as_dpa1(path, "auto", 0), data / "alloy/test"
    for name, config, library, seeds in [
        ("se_a, deepmd-kit", se_a, peer["tf"], [1]),
        ("se_a, jaxops", se_a, OURS, [1]),
        ("DPA-1, deepmd-kit", dpa1, peer["pt"], range(1, SEEDS.value + 1)),
        ("DPA-1, jaxops", dpa1, OURS, range(1, SEEDS.value + 1)),
    ]:
        runs = [held_out_errors(library, folder, seeded(config, x), systems) for x in seeds]
        timing.print_row(name, *map(mean_and_range, zip(*runs, strict=True)))


def mean_and_range(errors):
    spread = f" ({min(errors):.3g} to {max(errors):.3g})" if len(errors) > 1 else ""
    return f"{statistics.mean(errors):#.3g}".rstrip(".") + spread


def main(_):
    data = Path(DATA.value).resolve()
    if not (data / "alloy/full.json").is_file():
        raise app.UsageError(f"--data: {data} does not hold the reference data")
    if {"speed", "errors"} & set(TABLES.value) and {peer.name for peer in peers()} != {"tf", "pt"}:
        raise app.UsageError("give both --peer tf=PYTHON and --peer pt=PYTHON")
    print(timing.describe_machine(jax))
    for table in (speed_table, types_table, errors_table):
        if table.__name__.removesuffix("_table") in TABLES.value:
            with tempfile.TemporaryDirectory() as folder:
                print()
                table(Path(folder), data)


if __name__ == "__main__":
    app.run(main)
