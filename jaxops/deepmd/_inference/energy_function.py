"""The energy as a pure function, for the user's own transformations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._neighbors.atoms import box_shift, wrap
from jaxops._neighbors.bits import take
from jaxops._neighbors.candidates import sort_into_bins
from jaxops._neighbors.lattice import times
from jaxops._neighbors.search import coincident, list_neighbors
from jaxops.deepmd._data.frames import Frames
from jaxops.deepmd._engine.chunks import atoms_in_memory, atoms_on_cpu, fold_chunks
from jaxops.deepmd._engine.geometry import COINCIDENT
from jaxops.deepmd._engine.neighbor_list import NeighborSearch
from jaxops.deepmd._engine.pair_sources import Rows
from jaxops.deepmd._engine.parameters import atom_parameters
from jaxops.deepmd._engine.predict import as_pairs
from jaxops.deepmd._engine.programs import programs_for
from jaxops.deepmd._engine.survey import survey_frames
from jaxops.deepmd._engine.tiles import Tiles, Tiling, cheapest_tiling, sort_into_tiles
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.model import (
    Architecture,
    Model,
    Operands,
    atom_energies,
    isolated_outputs,
    listed_pairs,
)
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._runtime.settings import own_settings

EnergyFunction = Callable[[Params, ArrayLike, ArrayLike | None], jax.Array]

# Of an accelerator's memory, for a chunk. The user's vmap and higher derivatives multiply it.
_MEMORY_SHARE = 1 / 32
_PAIRS_ON_CPU, _VALUES_ON_CPU = 36 * 1024, 2**23


def make_energy_function(model: Model, example: Frames) -> EnergyFunction:
    """The energy of atoms with the types of `example`, a single frame that sizes the search."""
    if len(example) != 1:
        raise InputError(f"energy_function takes one frame, but coords has {len(example)}")
    a, statistics, atype = model.architecture, model.compact_statistics(), example.atype[0]
    [(_, found)] = NeighborSearch(a.rcut).over([(None, example)])
    [survey] = survey_frames(found, a.ntypes)
    a.warn_if_truncated(survey.neighbors, stacklevel=3)
    # Nothing can grow under the user's jit. An overflow has been announced only if the example has
    # one, and then there are slots for twice its density.
    overflows = a.descriptor.needed_sel(survey.neighbors) != a.descriptor.sel
    capacity = max(sum(a.descriptor.sel), 2 * survey.neighbors.total * overflows)
    if example.box is None:
        capacity = max(1, min(capacity, len(atype) - 1))
    chunk = atoms_in_memory(a, capacity, _MEMORY_SHARE) or atoms_on_cpu(
        a, capacity, _PAIRS_ON_CPU, _VALUES_ON_CPU
    )
    tiling = cheapest_tiling(a, [(len(atype), survey.max_type_counts)], capacity, chunk)
    tiles = tiling.fill(*sort_into_tiles(atype, tiling.size)).with_parameters(
        atom_parameters(model, example)
    )
    static = {"tiling": tiling, "capacity": capacity, "may_overflow": overflows}
    programs = programs_for(a)
    bias = float(model.bias[atype].sum())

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
        unbiased = programs.jit(_energy, *static, outermost=False)
        return unbiased(Operands(params, statistics), coord, atype, box, tiles, **static) + bias

    return energy


def _with_rows(name: str, value: ArrayLike, rows: int) -> jax.Array:
    array = jnp.asarray(value)
    if array.shape not in [(rows, 3), (3 * rows,)]:
        raise InputError(
            f"{name} has shape {array.shape}; it must be ({rows}, 3) or ({3 * rows},). "
            "For several frames use jax.vmap"
        )
    return array.reshape(rows, 3)


def _energy(
    architecture: Architecture,
    model: Operands,
    coord: jax.Array,
    atype: jax.Array,
    box: jax.Array | None,
    tiles: Tiles,
    *,
    tiling: Tiling,
    capacity: int,
    may_overflow: bool,
) -> jax.Array:
    a = architecture
    frame = wrap(coord, atype, box, cutoff=a.rcut, ntypes=a.ntypes)
    frame = frame._replace(resolution=jnp.maximum(frame.resolution, COINCIDENT))
    bins = sort_into_bins(frame.atoms, a.rcut)
    model = model._replace(params=jax.tree.map(lambda x: x.astype(a.dtype), model.params))
    isolated = isolated_outputs(a, model)
    if tiling.fixed_types is None:
        model = model._replace(params=a.fitting.stacked(model.params, jnp))

    def add_chunk(chunk: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        centres = tiles.centres[chunk].ravel()
        slots, count = list_neighbors(frame.atoms, bins, centres, a.rcut, capacity)
        # As a linear, and so differentiable, function of the caller's coordinates and cell.
        rij = take(coord, slots.index) - take(coord, centres)[:, None]
        if box is not None:
            rij += times(box_shift(frame, centres, slots), box)
        types = jnp.where(slots.index >= 0, take(atype, slots.index), -1)
        pairs = as_pairs(
            a, Rows(slots.index, types, jnp.moveaxis(rij, -1, 0)), tiles, tiling, chunk
        )
        energies = atom_energies(a, model, listed_pairs(a, pairs), isolated)
        energy = jnp.where(centres >= 0, energies.ravel(), 0).astype(coord.dtype).sum()
        sound = (count <= capacity).all() & ~coincident(frame, centres, slots).any()
        if not may_overflow:
            sound &= ~a.descriptor.overflows(pairs)
        return state[0].at[chunk].add(energy), state[1] & sound

    start = jnp.zeros(tiling.chunks, coord.dtype), frame.valid
    energies, sound = fold_chunks(add_chunk, start, tiling.chunks)
    energy = energies.sum()
    poison = jnp.where(sound & jnp.isfinite(energy), 0.0, np.nan).astype(coord.dtype)
    # The sine carries a NaN into the derivatives of every order, for every atom and the cell.
    everything = coord.sum() + (0 if box is None else box.sum())
    return energy * (1 + poison) + poison * jnp.sin(everything)
