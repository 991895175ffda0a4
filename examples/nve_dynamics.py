"""Constant-energy molecular dynamics with an se_a model and ASE.

    python examples/nve_dynamics.py model.dp [--structure FILE] [--steps 1000]

Without a structure it starts from a small box of water, for a model of O and H.
"""

import argparse

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import molecule
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet

from jaxops.deepmd import InputError
from jaxops.deepmd.calculator import DP


def water_box(per_side: int, rng: np.random.Generator) -> Atoms:
    """Randomly turned molecules on a cubic grid, at the density of liquid water."""
    spacing = 3.104
    atoms = Atoms(cell=[per_side * spacing] * 3, pbc=True)
    for site in np.ndindex(per_side, per_side, per_side):
        water = molecule("H2O")
        water.euler_rotate(*rng.uniform(0, 360, 3), center="COM")
        water.translate(spacing * np.array(site) - water.get_center_of_mass())
        atoms += water
    return atoms


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a .dp or .yaml model")
    parser.add_argument("--structure", help="any file that ASE reads; by default, water")
    parser.add_argument("--per-side", type=int, default=3, help="water molecules along an edge")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--timestep", type=float, default=0.25, help="in fs")
    parser.add_argument("--temperature", type=float, default=300.0, help="at the start, in K")
    parser.add_argument("--interval", type=int, default=20, help="steps between printed rows")
    options = parser.parse_args(arguments)

    rng = np.random.default_rng(0)
    atoms = (
        ase.io.read(options.structure) if options.structure else water_box(options.per_side, rng)
    )
    thermalize_momenta(atoms, options.temperature, rng=rng)
    Stationary(atoms)
    totals = []

    def report() -> None:
        potential, kinetic = atoms.get_potential_energy(), atoms.get_kinetic_energy()
        totals.append(potential + kinetic)
        time = dynamics.get_time() / units.fs
        print(f"{time:10.2f} {potential:16.7f} {kinetic:14.7f} {totals[-1]:16.7f}", flush=True)

    try:
        atoms.calc = DP(model=options.model)
        dynamics = VelocityVerlet(atoms, timestep=options.timestep * units.fs)
        dynamics.attach(report, interval=options.interval)
        print(f"#{'time/fs':>9} {'potential/eV':>16} {'kinetic/eV':>14} {'total/eV':>16}")
        dynamics.run(options.steps)
        if options.steps % options.interval:
            report()
    except InputError as error:
        parser.exit(1, f"error: {error}\n")
    print(f"# the total stays within {1e3 * np.ptp(totals) / len(atoms):.2g} meV/atom")


if __name__ == "__main__":
    main()
