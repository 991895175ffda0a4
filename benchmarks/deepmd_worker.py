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


def load_supercells(folder, repeats):
    """Every frame of a system, as a supercell."""
    types = np.loadtxt(Path(folder) / "type.raw", int)
    coords = np.load(Path(folder) / "set.000/coord.npy").reshape(-1, len(types), 3).astype(float)
    cells = np.load(Path(folder) / "set.000/box.npy").reshape(-1, 3, 3).astype(float)
    shifts = np.indices((repeats,) * 3).reshape(3, -1).T
    for coord, cell in itertools.cycle(zip(coords, cells, strict=True)):
        whole = (coord + (shifts @ cell)[:, None]).reshape(1, -1, 3)
        yield whole, (repeats * cell).reshape(1, 9), np.tile(types, len(shifts))


def inference(library, model, folder, repeats, calls, boundary="periodic"):
    if library == "jaxops":
        from jaxops.deepmd import DeepPot
    else:
        from deepmd.infer import DeepPot

    potential = DeepPot(model)
    warm_up, seconds = min(3, int(calls)), []
    for coord, cell, types in itertools.islice(
        load_supercells(folder, int(repeats)), warm_up + int(calls)
    ):
        cell = {"periodic": cell, "open": None, "vacuum": 100 * cell}[boundary]
        start = time.perf_counter()
        potential.eval(coord, cell, types)
        seconds.append(time.perf_counter() - start)
    return {"seconds": float(np.median(seconds[warm_up:])), "first": seconds[0]}


def compiled_dynamics(_, model, folder, repeats, steps):
    """Verlet steps of 0.25 fs of water at 300 K through `force_function`, in one call."""
    import jax

    from jaxops.deepmd import DeepPot

    jax.config.update("jax_enable_x64", True)
    (coord,), (cell,), types = next(load_supercells(folder, int(repeats)))
    mass, dt, started = np.array([16.0, 1.0])[types, None], 0.0246, time.perf_counter()
    velocity = np.random.default_rng(0).normal(0, np.sqrt(0.0259 / mass), coord.shape)
    step, state = DeepPot(model).force_function(coord, cell, types)

    def advance(_, carry):
        x, v, state = carry
        (_, force, _), state = step(state, x + dt * v, cell)
        return x + dt * v, v + dt * force / mass, state

    run = jax.jit(lambda *carry: jax.lax.fori_loop(0, int(steps), advance, carry))
    run = run.lower(coord, velocity, state).compile()
    compiled = time.perf_counter()
    if not run(coord, velocity, state)[2].ok:
        raise SystemExit("the dynamics outgrew its force function")
    return {"seconds": (time.perf_counter() - compiled) / int(steps), "first": compiled - started}


def dynamics(library, model, cells, steps):
    """Steps of 2 fs through ASE, on a random fcc alloy with a kinetic energy of 1000 K."""
    from ase import build, units
    from ase.md.verlet import VelocityVerlet

    if library == "jaxops":
        from jaxops.deepmd.calculator import DP
    else:
        from deepmd.calculator import DP

    atoms, random = build.bulk("Cu", a=3.85, cubic=True) * int(cells), np.random.default_rng(0)
    atoms.symbols = random.choice(["Cu", "Ag", "Au", "Ni"], len(atoms))
    deviation = np.sqrt(1000 * units.kB * atoms.get_masses())[:, None]
    atoms.set_momenta(random.normal(0, deviation, (len(atoms), 3)))
    atoms.calc = DP(model=model)
    ends = [time.time() for _ in VelocityVerlet(atoms, 2 * units.fs).irun(int(steps))]
    return {"seconds": step_time(ends)}


def third_order(library, model, size, way):
    """From the file to the compact constants of a supercell of bcc, and then the same again."""
    from ase import Atoms, build
    from phono3py import Phono3py
    from phonopy.structure.atoms import PhonopyAtoms

    from jaxops.deepmd.calculator import DP

    unit, ends = build.bulk("Mo", a=3.16), [time.time()]
    cell, calculator = PhonopyAtoms(["Mo"], cell=unit.cell, positions=unit.positions), DP(model)
    for _ in range(2):
        crystal = Phono3py(cell, [int(size)] * 3)
        if way == "exact":
            frame = crystal.supercell.positions, crystal.supercell.cell, [0] * int(size) ** 3
            calculator.dp.force_constants(*frame, order=3, atoms=crystal.primitive.p2s_map)
        else:
            crystal.generate_displacements()
            cells = crystal.supercells_with_displacements
            frames = (Atoms(x.symbols, x.positions, cell=x.cell, pbc=True) for x in cells)
            crystal.forces = np.array(list(map(calculator.get_forces, frames)))
            crystal.produce_fc3(is_compact_fc=True)
        ends.append(time.time())
    return dict(zip(("first", "seconds"), np.diff(ends).tolist(), strict=True))


def training(library, config, launched):
    """Run the library's own command, noting the time whenever a step has ended."""
    ends, compilations = [], []

    def note_after(owner, name, counts=lambda *_: True):
        def noted(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            result = original(*args, **kwargs)
            ends.extend([time.time()] * counts(*args))
            return result

        setattr(owner, name, noted)

    def is_step(_, fetches, *rest):
        first = fetches[0] if isinstance(fetches, list) else fetches
        return getattr(first, "name", "").startswith(("train_step", "group_deps"))

    def note_compilation(event, _, fun_name="", **details):
        if event.endswith("backend_compile_duration") and "train_block" in fun_name:
            compilations.append(time.time())

    def note_block(loop, *arguments):
        """A block's steps end evenly spaced, and after any compilation within it."""
        before = loop.step
        report = block(loop, *arguments)
        began = max([*ends[-1:], *compilations])
        if count := loop.step - before:
            pace = (time.time() - began) / count
            ends.extend(began + pace * np.arange(1, count + 1))
        return report

    if library == "jaxops":
        import jax

        from jaxops._launcher import main
        from jaxops.deepmd._training.loop import Loop

        block, Loop._block = Loop._block, note_block
        jax.monitoring.register_event_duration_secs_listener(note_compilation)
        sys.argv[1:] = "train", config
        main()
    else:
        from deepmd.main import main

        if library == "tf":
            from deepmd.tf.train import trainer

            note_after(trainer, "run_sess", is_step)
        else:
            import torch

            note_after(torch.optim.Adam, "step")
        main([f"--{library}", "train", config])
    first, last = (end - float(launched) for end in (ends[0], ends[-1]))
    return {"seconds": step_time(ends), "first": first, "last": last, "compiled": len(compilations)}


def step_time(ends):
    """The mean interval after the first six. Those that hold a compilation are left out."""
    intervals = np.diff(ends)[min(6, len(ends) // 3) :]
    return float(intervals[intervals < max(10 * np.median(intervals), 1)].mean())


if __name__ == "__main__":
    tasks = inference, compiled_dynamics, dynamics, third_order, training
    result = {task.__name__: task for task in tasks}[sys.argv[1]](*sys.argv[2:])
    result["mebibytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(result))
