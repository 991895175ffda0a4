"""Print what the deviation of four models costs, beside the forces of one."""

import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import jax
from absl import app, flags

from benchmarks import timing
from benchmarks.deepmd_jobs import ROOT
from benchmarks.deepmd_worker import load_supercells
from jaxops.deepmd import DeepPot, calc_model_devi
from jaxops.deepmd._files.containers import read_model, write_model
from jaxops.deepmd._runtime.settings import keep_freed_memory

DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")


def committee_like(model, folder):
    """Four models whose weights differ a little, as their times do not depend on them."""
    for number in range(4):
        params = jax.tree.map(lambda x, number=number: x * (1 + number / 1000), model.params)
        write_model(replace(model, params=params), folder / f"{number}.dp")
        yield DeepPot(folder / f"{number}.dp")


def main(_):
    data = Path(DATA.value)
    keep_freed_memory()  # As the command does.
    with tempfile.TemporaryDirectory() as folder:
        models = list(committee_like(read_model(data / "models/water_full.dp"), Path(folder)))
    calls = models[0].eval, lambda *frame: calc_model_devi(*frame, models)
    print(timing.describe_machine(jax), end="\n\n")
    timing.print_header("atoms of water", "one model", "four models", "ratio")
    for repeats, count in ((1, 30), (2, 10)):
        seconds = [], []
        for frame in itertools.islice(load_supercells(data / "water/data_3", repeats), count):
            for call, own in zip(calls, seconds, strict=True):
                start = time.perf_counter()
                call(*frame)
                own.append(time.perf_counter() - start)
        one, four = (1e3 * statistics.median(own[2:]) for own in seconds)
        timing.print_row(
            f"{192 * repeats**3:,}", f"{one:.1f} ms", f"{four:.1f} ms", f"{four / one:.1f}"
        )


if __name__ == "__main__":
    app.run(main)
