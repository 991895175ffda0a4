"""The energy as a pure function, for the user's own transformations."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._neighbors.plan import Plan, plan_search
from jaxops._neighbors.planned import displacements, find_neighbors, prepare
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._data.geometry import survey_frames
from jaxops.deepmd._energy.layout import Layout, count_chunks, count_types, make_layout
from jaxops.deepmd._energy.predict import atom_energies, checked_neighbors
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, Params, Statistics

EnergyFunction = Callable[[Params, ArrayLike, ArrayLike | None], jax.Array]

# Capacities cannot grow under the user's jit, so they are sized for the example with every length
# multiplied by this, which doubles its density.
_COMPRESSION = 0.79


def make_energy_function(model: Model, example: Frames) -> EnergyFunction:
    """The energy of atoms with the types of `example`, a single frame that sizes the search."""
    if len(example) != 1:
        raise InputError(f"energy_function takes one frame, but coords has {len(example)}")
    a, statistics, atype = model.architecture, model.statistics, example.atype[0]
    counts = survey_frames(example, a.rcut, a.ntypes).max_neighbors
    a.warn_if_truncated(counts, stacklevel=3)
    plan = _plan_with_headroom(model, example, counts)
    chunks = count_chunks(plan, len(atype))
    layout = make_layout(atype, -(-count_types(atype, a.ntypes) // chunks), chunks)
    bias = float(statistics.bias[atype].sum())

    def energy(params: Params, coords: ArrayLike, cell: ArrayLike | None = None) -> jax.Array:
        """The energy in eV of `coords` (N, 3) in `cell` (3, 3), or None for open boundaries."""
        if a.dtype == "float64" and jnp.result_type(float) != np.float64:
            raise InputError(
                "the energy function of a float64 model needs JAX's 64-bit mode: call "
                "jax.config.update('jax_enable_x64', True), or use `with jax.enable_x64(True):` "
                "around the outermost jit or grad"
            )
        if (cell is None) != (example.box is None):
            made_for = "open boundaries" if example.box is None else "a periodic cell"
            raise InputError(f"cell: this energy function was made for {made_for}")
        coord = _with_rows("coords", coords, len(atype))
        coord = coord.astype(jnp.promote_types(coord.dtype, a.dtype))
        box = None if cell is None else _with_rows("cell", cell, 3).astype(coord.dtype)
        return _energy(a, plan, params, statistics, coord, atype, box, layout) + bias

    return energy


def _with_rows(name: str, value: ArrayLike, rows: int) -> jax.Array:
    array = jnp.asarray(value)
    if array.shape not in [(rows, 3), (3 * rows,)]:
        raise InputError(
            f"{name} has shape {array.shape}; it must be ({rows}, 3) or ({3 * rows},). "
            "For several frames use jax.vmap"
        )
    return array.reshape(rows, 3)


def _plan_with_headroom(model: Model, example: Frames, counts: tuple[int, ...]) -> Plan:
    a = model.architecture
    box = None if example.box is None else example.box[0]
    boxes = None if box is None else np.stack([box, _COMPRESSION * box])
    plan = plan_search(
        example.natoms,
        boxes,
        rcut=a.rcut,
        sel=a.sel,
        ordered=model.needs_ordered_slots,
        counts=counts,
    )
    if plan.bin_capacity:
        fullest = int(_fullest_bin(plan, example.coord[0], example.atype[0], box))
        plan = plan.grown([0, round(fullest / _COMPRESSION**3), *counts])
    return plan


@functools.partial(jax.jit, static_argnums=0)
def _fullest_bin(
    plan: Plan, coord: jax.Array, atype: jax.Array, box: jax.Array | None
) -> jax.Array:
    prepared = prepare(plan, coord, atype, box)
    return find_neighbors(plan, prepared, jnp.zeros(1, np.int32)).needed[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _energy(
    architecture: Architecture,
    plan: Plan,
    params: Params,
    statistics: Statistics,
    coord: jax.Array,
    atype: jax.Array,
    box: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    prepared = prepare(plan, coord, atype, box)

    def chunk(blocks: Layout) -> tuple[jax.Array, jax.Array]:
        centres = jnp.concatenate(blocks)
        found = checked_neighbors(plan, prepared, centres)
        rij = displacements(coord, box, centres, found.index, found.shift)
        rij, filled = rij.astype(architecture.dtype), found.index >= 0
        energies = atom_energies(architecture, params, statistics, rij, filled, blocks)
        return energies.astype(coord.dtype).sum(), found.valid & found.complete

    if len(layout[0]) == 1:
        energy, sound = chunk(tuple(block[0] for block in layout))
    else:  # Recomputing each chunk keeps the memory of a gradient bounded too.
        energy, sound = lax.map(jax.checkpoint(chunk, prevent_cse=False), layout)
    poison = jnp.where(sound.all(), 0.0, np.nan).astype(coord.dtype)
    # The sine carries a NaN into the derivatives of every order, for every atom and the cell.
    everything = coord.sum() + (0 if box is None else box.sum())
    return energy.sum() * (1 + poison) + poison * jnp.sin(everything)
