"""Dynamics that never leaves the device: a DeePMD model under JAX-MD's integrators.

    python examples/jax_md_dynamics.py model.dp [--ensemble nvt] [--structure FILE]

Without a structure it starts from a small box of water. JAX-MD does not import on JAX 0.12.2.
"""

import argparse

import ase.io
import jax
import numpy as np
from ase import units
from jax_md import quantity, simulate, space
from nve_dynamics import water_box

from jaxops.deepmd import DeepPot


def block_function(step, cell, integrator, conserved, steps):
    """So many steps in one compiled call. It also returns the energy and the conserved quantity."""

    @jax.jit
    def block(atoms, state):
        # An integrator asks for forces in the middle of its step, and has no place for the
        # neighbour list. So the state lives in references, which the force function updates.
        held = jax.tree.map(jax.new_ref, (0.0 * atoms.position[0, 0], state))

        def read():
            return jax.tree.map(lambda reference: reference[...], held)

        def force(position):
            (energy, forces, _), state = step(read()[1], position, cell)
            jax.tree.map(lambda reference, x: reference.set(x), held, (energy, state))
            return forces

        _, advance = integrator(force)
        atoms = jax.lax.fori_loop(0, steps, lambda _, atoms: advance(atoms), atoms)
        energy, state = read()
        return atoms, state, energy, conserved(energy, atoms)

    return block


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a .dp or .yaml model")
    parser.add_argument("--structure", help="a periodic one that ASE reads; by default, water")
    parser.add_argument("--per-side", type=int, default=3, help="water molecules along an edge")
    parser.add_argument("--ensemble", choices=["nve", "nvt"], default="nve")
    parser.add_argument("--blocks", type=int, default=50)
    parser.add_argument("--steps", type=int, default=20, help="in each block")
    parser.add_argument("--timestep", type=float, default=0.25, help="in fs")
    parser.add_argument("--temperature", type=float, default=300.0, help="in K")
    options = parser.parse_args(arguments)
    jax.config.update("jax_enable_x64", True)

    random = np.random.default_rng(0)
    start = (
        ase.io.read(options.structure) if options.structure else water_box(options.per_side, random)
    )
    pot, cell, types = DeepPot(options.model), start.cell.array, start.get_chemical_symbols()
    # In Å, eV and atomic mass units, as in ASE. The atoms need no wrapping.
    dt, kT, (_, shift) = options.timestep * units.fs, options.temperature * units.kB, space.free()

    def integrator(force):
        if options.ensemble == "nve":
            return simulate.nve(force, shift, dt)
        return simulate.nvt_nose_hoover(force, shift, dt, kT, tau=20 * units.fs)

    def conserved(energy, atoms):
        if options.ensemble == "nve":
            return energy + quantity.kinetic_energy(momentum=atoms.momentum, mass=atoms.mass)
        return simulate.nvt_nose_hoover_invariant(lambda _: energy, atoms, kT)

    step, state = pot.force_function(start.positions, cell, types)
    initialise, _ = integrator(lambda position, **_: step(state, position, cell)[0][1])
    atoms = initialise(jax.random.key(0), start.positions, kT=kT, mass=start.get_masses())
    block, totals = block_function(step, cell, integrator, conserved, options.steps), []
    print(f"#{'time/fs':>9} {'potential/eV':>16} {'temperature/K':>14} {'conserved/eV':>16}")
    while len(totals) < options.blocks:
        moved, state, energy, total = block(atoms, state)
        if not state.ok:  # Something fell short, so the block is redone with more room.
            step, state = pot.force_function(atoms.position, cell, types, state=state)
            block = block_function(step, cell, integrator, conserved, options.steps)
            continue
        atoms = moved
        totals.append(float(total))
        kelvin = quantity.temperature(momentum=atoms.momentum, mass=atoms.mass) / units.kB
        time = len(totals) * options.steps * options.timestep
        print(f"{time:10.2f} {energy:16.7f} {kelvin:14.2f} {total:16.7f}", flush=True)
    print(f"# the conserved quantity drifts by {1e3 * np.ptp(totals) / len(start):.2g} meV/atom")


if __name__ == "__main__":
    main()
