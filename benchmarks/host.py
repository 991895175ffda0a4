"""Print DeePMD's host time: that of a job whose compiled calls give remembered results."""

import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
from absl import app, flags

from benchmarks import timing
from benchmarks.deepmd_jobs import ROOT, read_config
from benchmarks.deepmd_worker import load_supercells
from jaxops.deepmd import DeepPot, train
from jaxops.deepmd._engine.programs import Programs, search_program

DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared/deepmd"), "The reference data.")
STEPS = 5000


def remembering(name, answer, real=Programs.jit):
    """Run the program once. Later, give ``answer(its result, *arguments)``."""
    results = []

    def jit(self, function, *static, **settings):
        jitted = real(self, function, *static, **settings)

        def call(*arguments, **keywords):
            if not results:
                results.append(jax.block_until_ready(jitted(*arguments, **keywords)))
                return results[0]
            return answer(results[0], *arguments)

        return call if function.__name__ == name else jitted

    return mock.patch.object(Programs, "jit", jit)


def remembered_search():
    graphs = []

    def search(*arguments):
        if not graphs:
            graphs.append(search_program()(*arguments))
        return graphs[0]

    return mock.patch("jaxops.deepmd._inference.evaluator.search_program", lambda: search)


def training_step(data, frames):
    config, times = read_config(data / "configs/water_3000.json"), []
    config["training"] |= {"numb_steps": STEPS, "disp_freq": 1000, "save_freq": STEPS}
    config["training"]["training_data"]["batch_size"] = frames

    def answer(result, state, *operands):
        _, end, applies, _ = operands[-1][0]
        times.extend([time.perf_counter()] * applies)
        return state, result[1]._replace(reached=end)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # noqa: SIM117
        with remembering("train_block", answer):
            train(config)
    return (times[-1] - times[0]) / STEPS


def evaluation(data, repeats):
    pot, seconds = DeepPot(data / "models/water_full.dp"), []
    with remembering("predict", lambda result, *_: result), remembered_search():
        for frame in itertools.islice(load_supercells(data / "water/data_3", repeats), 40):
            start = time.perf_counter()
            pot.eval(*frame)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main(_):
    data = Path(DATA.value).resolve()
    timing.keep_freed_memory()
    print(timing.describe_machine(jax), end="\n\n")
    timing.print_header("water", "host time")
    for frames in (1, 16):
        timing.print_row(
            f"training step, {frames} frames", timing.duration(training_step(data, frames))
        )
    for repeats in (1, 8):
        timing.print_row(
            f"`eval`, {192 * repeats**3:,} atoms", timing.duration(evaluation(data, repeats))
        )


if __name__ == "__main__":
    app.run(main)
