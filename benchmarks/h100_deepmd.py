"""DeePMD's programs, compiled for an H100. `benchmarks.h100` prints these rows."""

import contextlib
import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax

from benchmarks import timing, water_like
from jaxops.deepmd import DeepPot, train
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.graph import as_batch, update
from jaxops.deepmd._engine.programs import Programs

# The most launches that these may take.
LIMITS = {"training step with its search, 192 atoms": 250, "search, 98,304 atoms": 150}


class Called(Exception):
    """Carries a program and its arguments out of the application, in place of running it."""


def program_of(name, action, real=Programs.jit):
    def jit(self, function, *static, **settings):
        jitted = real(self, function, *static, **settings)

        def stop(*arguments, **keywords):
            raise Called(jitted, arguments, keywords)

        return stop if function.__name__ == name else jitted

    with mock.patch.object(Programs, "jit", jit):
        try:
            action()
        except Called as called:
            return called.args
    raise RuntimeError(f"{name} was never called")


def report(cost, memory):
    """Print the table, and return the rows that are past their limits."""
    excessive = []

    def row(name, jitted, arguments, keywords, passes=None):
        found = cost(jitted, *arguments, passes=passes, **keywords)
        timing.print_row(name, found.kernels, found.launches, f"{found.temporary_bytes >> 20:,}")
        excessive.extend([name] * (found.launches > LIMITS.get(name, found.launches)))

    timing.print_header("DeePMD, float64", "kernels", "launches", "temporary MiB")
    # JAX takes three quarters of a card's memory.
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": memory * 3 // 4})
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch("jaxops._device.default_device", lambda: card),
        jax.enable_x64(True),
    ):
        job = water_like.write_job(Path("data"))
        row(next(iter(LIMITS)), *program_of("train_block", lambda: train(job)))
        job["training"] |= {"numb_steps": 0, "disp_training": False}
        train(job)
        for cells in (4, 32):
            frame, pot = water_like.frame(cells), DeepPot("model.dp")
            jitted, arguments, keywords = program_of("predict", functools.partial(pot.eval, *frame))
            plan, (coord, box, atype) = keywords["plan"], (x[None] for x in frame)
            batch = as_batch([Frames(coord, atype, box)], plan.atoms, plan.frames)
            # A bin of water holds up to 64 atoms, which the search tests in two runs.
            search, atoms = jax.jit(update, static_argnums=0), f"{atype.size:,} atoms"
            row(f"search, {atoms}", search, (plan, batch, pot.get_rcut()), {}, {"runs": 2})
            row(f"forces, {atoms}", jitted, arguments, keywords, {"chunks": plan.chunks})
    return excessive
