"""Cell lists: the atoms in the bins around a centre, tested 32 at a time for a word of bits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._device import platform
from jaxops._neighbors import bits
from jaxops._neighbors.atoms import Atoms, Slots, of_frame
from jaxops._neighbors.bits import WORD, take

BINS_AT_ONCE = 27

# A bin's key keeps this many bits of each grid coordinate. Bins that far apart share a key, which
# costs a few more distance tests and lets the grid be as large and empty as it likes.
_KEY_BITS = 10
_LARGEST = 1 << 3 * _KEY_BITS
_MAX_GRID = 1 << 23


class Bins(NamedTuple):
    """The atoms sorted by frame, and then by the bin, at least one cutoff wide, that holds them."""

    grid: jax.Array  # (F, 3) bins along each lattice vector
    stencil: jax.Array  # (F, 3) how many of them can hold neighbours of an atom in the middle one
    frame_start: jax.Array  # (F + 1,) places in the sorted order
    home: jax.Array  # (N, 3) each atom's bin, in input order
    place: jax.Array  # (N,) each atom's place in the sorted order, which the fields below follow
    key: jax.Array  # (N,)
    end: jax.Array  # (N,) one past the last atom of the same bin
    atom: jax.Array  # (N + 32,) the index in input order
    position: jax.Array  # (3, N + 32)


class Nearby(NamedTuple):
    """27 bins around each of C centres, by places in the sorted order."""

    start: jax.Array  # (C, 27)
    end: jax.Array
    itself: jax.Array  # The centre's own place, or -1 in another image.
    origin: jax.Array  # (C, 27, 3) the centre's position as that image sees it
    image: jax.Array


class Candidates(NamedTuple):
    """A run of 32 atoms from each of 27 bins around C centres."""

    words: jax.Array  # (C, 27) a bit for each atom of a run that is a neighbour
    start: jax.Array  # (C, 27) the place of a run's first atom
    image: jax.Array  # (C, 27, 3)


def sort_into_bins(atoms: Atoms, cutoff: jax.Array | float) -> Bins:
    """Bin the atoms, in time and memory that do not depend on the empty space between them."""
    periodic = atoms.periodic[:, None]
    grid = jnp.clip(jnp.floor(atoms.spacing / cutoff), 1, _MAX_GRID)
    layers = jnp.where(periodic, jnp.maximum(jnp.ceil(cutoff / atoms.spacing), 1), 1)
    size = of_frame(grid, atoms.frame)
    middle = jnp.floor(size / 2)  # Added last, so that no precision is lost near the origin.
    in_cell = jnp.clip(jnp.floor(atoms.fraction * size + (size / 2 - middle)) + middle, 0, size - 1)
    in_space = jnp.clip(jnp.floor(atoms.position / cutoff), -_LARGEST, _LARGEST)
    home = jnp.where(of_frame(periodic, atoms.frame), in_cell, in_space).astype(np.int32)

    order = jnp.arange(home.shape[0], dtype=np.int32)
    frame, key = (jnp.where(atoms.frame >= 0, x, _LARGEST) for x in (atoms.frame, _key(home)))
    if grid.shape[0] == 1:  # With one key a GPU sorts by radix, in a tenth of the launches.
        key, atom = lax.sort((key, order), num_keys=1)
        frame = key & _LARGEST
    else:
        frame, key, atom = lax.sort((frame, key, order), num_keys=3)
    frames = jnp.arange(grid.shape[0] + 1, dtype=np.int32)
    frame_start = _first_not_below(frame, frames, 0, jnp.asarray(order.shape[0], np.int32))
    end = _first_not_below(key, key + 1, order, take(frame_start, frame + 1))
    padded = jnp.pad(atom, (0, WORD))
    return Bins(
        grid=grid.astype(np.int32),
        stencil=2 * layers.astype(np.int32) + 1,
        frame_start=frame_start,
        home=home,
        place=jnp.zeros_like(atom).at[atom].set(order, mode="promise_in_bounds"),
        key=key,
        end=end,
        atom=padded,
        position=take(atoms.position, padded).T,
    )


def nearby_bins(atoms: Atoms, bins: Bins, centres: jax.Array, first_bin: jax.Array) -> Nearby:
    """The 27 bins from `first_bin` on of each centre's stencil."""
    frame = jnp.where(centres >= 0, take(atoms.frame, centres), -1)
    widths, grid = (take(x, frame)[:, None] for x in (bins.stencil, bins.grid))
    step, in_use = unravel(first_bin + np.arange(BINS_AT_ONCE, dtype=np.int32)[None], widths)
    target = take(bins.home, centres)[:, None] + step - (widths >> 1)  # (C, 27, 3)
    dtype = atoms.position.dtype
    image = jnp.floor(target.astype(dtype) / grid.astype(dtype))
    image = jnp.where(take(atoms.periodic, frame)[:, None, None], image, 0)
    key = _key(target - image.astype(np.int32) * grid)

    low, high = (take(bins.frame_start, frame + i)[:, None] for i in (0, 1))
    first = _first_not_below(bins.key, key, low, high)
    found = (first < high) & (take(bins.key, first) == key) & in_use
    basis, origin = take(atoms.basis, frame)[:, None], take(atoms.position, centres)[:, None]
    origin -= sum(image[..., i, None] * basis[..., i, :] for i in range(3))
    unmoved = (image[..., 0] == 0) & (image[..., 1] == 0) & (image[..., 2] == 0)
    itself = jnp.where(unmoved, take(bins.place, centres)[:, None], -1)
    end = jnp.where(found, take(bins.end, first), first)
    return Nearby(first, end, itself, origin, image.astype(np.int16))


def nearby_runs(bins: Bins, near: Nearby, cutoff: jax.Array | float, skip: jax.Array) -> Candidates:
    """Test a run of atoms from each of these bins, past their first `skip`."""
    start, layout = near.start + skip, lax.GatherDimensionNumbers((2,), (), (0,))
    x, y, z = (
        lax.gather(bins.position[a], start[..., None], layout, (WORD,), mode="clip")
        - near.origin[..., a, None]
        for a in range(3)
    )
    place = start[..., None] + lax.broadcasted_iota(np.int32, x.shape, 2)
    is_other_atom = (place < near.end[..., None]) & (place != near.itself[..., None])
    words = bits.pack((x * x + y * y + z * z < cutoff * cutoff) & is_other_atom)
    return Candidates(words, start, near.image)


def neighbors_among(bins: Bins, near: Candidates, rank: jax.Array) -> tuple[Slots, jax.Array]:
    """Each centre's neighbours number `rank` (K,), and how many it has (C,) in all."""
    run, lane, count = bits.locate(near.words, rank)
    run += lax.broadcasted_iota(np.int32, run.shape, 0) * BINS_AT_ONCE
    index = take(bins.atom, take(near.start.reshape(-1), run) + lane)
    image = take(near.image.reshape(-1, 3), run)
    return Slots(jnp.where(rank[None] < count[:, None], index, -1), image), count


def _first_not_below(
    values: jax.Array, keys: jax.Array, low: jax.Array | int, high: jax.Array
) -> jax.Array:
    """``searchsorted`` within the ascending ``values[low:high]``, for a symbolic length too."""

    def halve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        place, step = state
        trial = place + step
        below = (trial <= high) & (take(values, trial - 1) < keys)
        return jnp.where(below, trial, place), step >> 1

    place, size = jnp.zeros_like(keys) + low, values.shape[0]
    if platform() != "cpu" and isinstance(size, int):  # Unrolled, the loop is one kernel.
        for bit in reversed(range(size.bit_length())):
            place, _ = halve((place, jnp.int32(1 << bit)))
        return place
    start = place, 1 << (31 - lax.clz(jnp.max(high - low, initial=1)))
    return lax.while_loop(lambda state: state[1] > 0, halve, start)[0]


def unravel(number: jax.Array | np.ndarray, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The places (..., 3) of numbers in a block of these widths, and whether they lie inside it."""
    row = lax.div(number, widths[..., 2])
    plane = lax.div(row, widths[..., 1])
    places = [plane, row - plane * widths[..., 1], number - row * widths[..., 2]]
    return jnp.stack(places, axis=-1), plane < widths[..., 0]


def _key(place: jax.Array) -> jax.Array:
    x, y, z = jnp.unstack(place & ((1 << _KEY_BITS) - 1), axis=-1)
    return (x << 2 * _KEY_BITS) | (y << _KEY_BITS) | z
