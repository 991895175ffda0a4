"""The energy as a pure function, for the user's own transformations."""

import math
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
from jaxops.deepmd._energy.chunks import chunk_atoms
from jaxops.deepmd._energy.layout import Layout, count_types, make_layout
from jaxops.deepmd._energy.predict import atom_energies, checked_neighbors
from jaxops.deepmd._energy.programs import programs_for
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._model.architecture import Architecture
from jaxops.deepmd._model.model import Model, Params, Statistics
from jaxops.deepmd._settings import own_settings

EnergyFunction = Callable[[Params, ArrayLike, ArrayLike | None], jax.Array]

# Capacities cannot grow under the user's jit, so they are sized for the example with every length
# multiplied by this, which doubles its density.
_COMPRESSION = 0.79
# Of an accelerator's memory, for a chunk. The user's vmap and higher derivatives multiply it.
_MEMORY_SHARE = 1 / 32
# The gradients in the cell and the weights are running sums along a loop over chunks. Short loops
# within loops make those as accurate as pairwise sums.
_LONGEST_LOOP = 16


def make_energy_function(model: Model, example: Frames) -> EnergyFunction:
    """The energy of atoms with the types of `example`, a single frame that sizes the search."""
    if len(example) != 1:
        raise InputError(f"energy_function takes one frame, but coords has {len(example)}")
    a, statistics, atype = model.architecture, model.statistics, example.atype[0]
    counts = survey_frames(example, a.rcut, a.ntypes).max_neighbors
    a.warn_if_truncated(counts, stacklevel=3)
    plan = _plan_with_headroom(model, example, counts)
    loops = _loop_lengths(math.ceil(len(atype) / chunk_atoms(a, plan, len(atype), _MEMORY_SHARE)))
    chunks = math.prod(loops)
    blocks = make_layout(atype, -(-count_types(atype, a.ntypes) // chunks), chunks)
    layout = tuple(block.reshape(*loops, block.shape[1]) for block in blocks)
    programs = programs_for(a)
    bias = float(statistics.bias[atype].sum())

    @own_settings()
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
        unbiased = programs.jit(_energy, "plan")
        return unbiased(params, statistics, coord, atype, box, layout, plan=plan) + bias

    return energy


def _loop_lengths(chunks: int) -> tuple[int, ...]:
    """The lengths of nested loops that make at least so many passes.

    >>> [_loop_lengths(chunks) for chunks in (1, 16, 17, 369)]
    [(), (16,), (5, 4), (8, 7, 7)]
    """
    if chunks == 1:
        return ()
    length = math.ceil(chunks ** (1 / math.ceil(math.log(chunks, _LONGEST_LOOP))))
    return length, *_loop_lengths(math.ceil(chunks / length))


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
        fullest_bin = programs_for(a).jit(_fullest_bin, "plan")
        fullest = int(fullest_bin(example.coord[0], example.atype[0], box, plan=plan))
        plan = plan.grown([0, round(fullest / _COMPRESSION**3), *counts])
    return plan


def _fullest_bin(
    _: Architecture, coord: jax.Array, atype: jax.Array, box: jax.Array | None, *, plan: Plan
) -> jax.Array:
    prepared = prepare(plan, coord, atype, box)
    return find_neighbors(plan, prepared, jnp.zeros(1, np.int32)).needed[1]


def _energy(
    architecture: Architecture,
    params: Params,
    statistics: Statistics,
    coord: jax.Array,
    atype: jax.Array,
    box: jax.Array | None,
    layout: Layout,
    *,
    plan: Plan,
) -> jax.Array:
    prepared = prepare(plan, coord, atype, box)

    def chunk(blocks: Layout) -> tuple[jax.Array, jax.Array]:
        centres = jnp.concatenate(blocks)
        found = checked_neighbors(plan, prepared, centres)
        rij = displacements(coord, box, centres, found.index, found.shift)
        rij, filled = rij.astype(architecture.dtype), found.index >= 0
        energies = atom_energies(architecture, params, statistics, rij, filled, blocks)
        return energies.astype(coord.dtype).sum(), found.valid & found.complete

    def total(blocks: Layout) -> tuple[jax.Array, jax.Array]:
        if blocks[0].ndim == 1:
            return chunk(blocks)
        # Recomputing each chunk keeps the memory of a gradient bounded too.
        inner = jax.checkpoint(chunk, prevent_cse=False) if blocks[0].ndim == 2 else total
        energies, sound = lax.map(inner, blocks)
        return energies.sum(), sound.all()

    energy, sound = total(layout)
    poison = jnp.where(sound, 0.0, np.nan).astype(coord.dtype)
    # The sine carries a NaN into the derivatives of every order, for every atom and the cell.
    everything = coord.sum() + (0 if box is None else box.sum())
    return energy * (1 + poison) + poison * jnp.sin(everything)
