"""The two ways to list an atom's possible neighbours: every atom, or those in nearby bins.

Both test runs of up to 32 consecutive atoms at a time, and keep one word of bits for each run.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._neighbors import bits
from jaxops._neighbors.bits import WORD, take
from jaxops._neighbors.frame import Frame, Slots
from jaxops._neighbors.lattice import images_per_axis, stencil_per_axis, times

# A bin's key keeps this many bits of each grid coordinate. Bins that far apart share a key, which
# costs a few more distance tests and lets the grid be as large and empty as it likes.
_KEY_BITS = 10
_NO_BIN = 1 << 3 * _KEY_BITS
_MAX_GRID = 1 << 23


class Candidates(NamedTuple):
    """Which candidates are neighbours, and how to name the one behind a bit."""

    words: jax.Array  # (T, C, runs): a bit for each neighbour of that type
    identify: Callable[..., Slots]  # From each slot's run, its place there, and if it is filled.


class Bins(NamedTuple):
    """The atoms of a frame, sorted by the bin, at least one cutoff wide, that holds them."""

    grid: jax.Array  # (3,) bins along each lattice vector
    home: jax.Array  # (N, 3) each atom's bin, in input order
    key: jax.Array  # (N,) ascending; the fields below follow this order
    end: jax.Array  # (N,) one past the last atom of the same bin
    atom: jax.Array  # (N + 32,) the index in input order
    position: jax.Array  # (3, N + 32)
    type_bits: jax.Array  # (T, words)
    fullest: jax.Array  # The most atoms in one bin.


def image_widths(frame: Frame, rcut: float) -> jax.Array:
    """The images (3,) along each axis that `all_pairs` has to visit."""
    if frame.lattice is None:
        return jnp.ones(3, np.int32)
    return images_per_axis(jnp, frame.lattice.spacing, rcut).astype(np.int32)


def stencil_widths(frame: Frame, rcut: float) -> jax.Array:
    """The bins (3,) along each axis that `nearby_bins` has to visit."""
    if frame.lattice is None:
        return jnp.full(3, 3, np.int32)
    return stencil_per_axis(jnp, frame.lattice.spacing, rcut).astype(np.int32)


def all_pairs(
    frame: Frame, centres: jax.Array, *, rcut: float, ntypes: int, images: int
) -> Candidates:
    """Test every atom against each centre, in at most ``images`` of its periodic images."""
    runs = -(-frame.atype.shape[0] // WORD)
    widths = image_widths(frame, rcut)
    classes, in_use = _unravel(jnp.arange(images, dtype=np.int32), widths)
    classes, period = classes.astype(frame.position.dtype), widths.astype(frame.position.dtype)

    def offsets(values: jax.Array) -> list[jax.Array]:
        """Each component of atom less centre, shaped (C, 1, runs, 32)."""
        atoms, own = _in_runs(values.T, runs, 0), take(values, centres)
        return [atoms[a][None, None] - own[:, a, None, None, None] for a in range(3)]

    def nearest(member: jax.Array, offset: jax.Array, period: jax.Array) -> jax.Array:
        # Of images that are `period` cells apart only the nearest can be in range. Where two tie,
        # neither is, so rounding cannot make `identify` disagree with the test.
        return member - period * jnp.floor((offset + member) * (1 / period) + 0.5)

    rij = offsets(frame.position)
    if frame.lattice is not None and frame.fraction is not None:
        for axis, offset in enumerate(offsets(frame.fraction)):
            image = nearest(classes[None, :, axis, None, None], offset, period[axis])
            rij = [rij[a] + image * frame.lattice.basis[axis, a] for a in range(3)]
    words = bits.pack(rij[0] * rij[0] + rij[1] * rij[1] + rij[2] * rij[2] < rcut * rcut)

    numbers = np.arange(runs, dtype=np.int32)[None, None]
    own = centres[:, None, None]
    is_own_run = (numbers == own >> 5) & (np.arange(images) == 0)[None, :, None]
    words &= ~(is_own_run.astype(np.uint32) << (own & 31).astype(np.uint32))
    words = jnp.where(in_use[None, :, None] & _is_real(frame, centres)[:, None, None], words, 0)
    words = words[None] & _type_bits(frame.atype, ntypes, runs)[:, None, None, :]

    def identify(run: jax.Array, place: jax.Array, filled: jax.Array) -> Slots:
        number = 0 if images == 1 else lax.div(run, np.int32(runs))
        index = jnp.where(filled, (run - number * runs) * WORD + place, -1)
        if frame.fraction is None:
            return Slots(index, jnp.zeros((*index.shape, 3), frame.position.dtype))
        offset = take(frame.fraction, index) - take(frame.fraction, centres)[:, None]
        member = classes[None] if images == 1 else take(classes, jnp.asarray(number))
        return Slots(index, nearest(member, offset, period[None, None]))

    return Candidates(words.reshape(ntypes, centres.shape[0], images * runs), identify)


def sort_into_bins(frame: Frame, *, rcut: float, ntypes: int) -> Bins:
    """Bin a frame, in time and memory that do not depend on the empty space in it."""
    natoms = frame.atype.shape[0]
    if frame.lattice is None or frame.fraction is None:
        grid = jnp.full(3, 1 << _KEY_BITS, np.int32)
        home = jnp.clip(jnp.floor(frame.position / rcut), -_NO_BIN, _NO_BIN).astype(np.int32)
    else:
        size = jnp.clip(jnp.floor(frame.lattice.spacing / rcut), 1, _MAX_GRID)[None]
        middle = jnp.floor(size / 2)  # Added last, so that no precision is lost near the origin.
        home = jnp.floor(frame.fraction * size + (size / 2 - middle)) + middle
        grid, home = size[0].astype(np.int32), jnp.clip(home, 0, size - 1).astype(np.int32)

    place = jnp.arange(natoms, dtype=np.int32)
    key, atom = lax.sort((jnp.where(frame.atype >= 0, _key(home), _NO_BIN), place), num_keys=2)
    end = _count_below(key, key + 1)
    padded = jnp.pad(atom, (0, WORD))
    return Bins(
        grid=grid,
        home=home,
        key=key,
        end=end,
        atom=padded,
        position=take(frame.position, padded).T,
        type_bits=_type_bits(take(frame.atype, atom), ntypes, natoms // WORD + 2),
        fullest=jnp.where(key < _NO_BIN, end - place, 0).max(),
    )


def nearby_bins(
    frame: Frame,
    bins: Bins,
    centres: jax.Array,
    stencil: jax.Array,
    skips: jax.Array,
    *,
    rcut: float,
    width: int,
) -> Candidates:
    """Test ``width`` atoms from each of ``skips`` on, in the bins numbered ``stencil``."""
    widths = stencil_widths(frame, rcut)
    step, in_use = _unravel(stencil, widths)
    step -= (widths >> 1)[None]
    target = take(bins.home, centres)[:, None] + step[None]  # (C, S, 3)
    origin = take(frame.position, centres)[:, None]
    if frame.lattice is None:
        image = jnp.zeros(target.shape, origin.dtype)
    else:
        grid = bins.grid[None, None]
        image = jnp.floor(target.astype(origin.dtype) / grid.astype(origin.dtype))
        target -= image.astype(np.int32) * grid
        origin -= times(image, frame.lattice.basis)

    key = _key(target)
    first = _count_below(bins.key, key)
    found = (take(bins.key, first) == key) & in_use[None] & _is_real(frame, centres)[:, None]
    end = jnp.where(found, take(bins.end, first), 0)
    start = first[:, :, None] + skips[None, None]  # (C, S, runs in a bin)

    def read(values: jax.Array) -> jax.Array:
        layout = lax.GatherDimensionNumbers((3,), (), (0,))
        return lax.gather(values, start[..., None], layout, (width,), mode="clip")

    x, y, z = (read(bins.position[a]) - origin[:, :, a, None, None] for a in range(3))
    unmoved = (image[..., 0] == 0) & (image[..., 1] == 0) & (image[..., 2] == 0)
    itself = jnp.where(unmoved, centres[:, None], -1)[:, :, None, None]
    inside = lax.broadcasted_iota(np.int32, x.shape, 3) < (end[:, :, None] - start)[..., None]
    words = bits.pack((x * x + y * y + z * z < rcut * rcut) & inside & (read(bins.atom) != itself))
    words = words[None] & bits.window(bins.type_bits, start)
    ntypes, count, nbins, runs = words.shape

    def identify(run: jax.Array, place: jax.Array, filled: jax.Array) -> Slots:
        run += lax.broadcasted_iota(np.int32, run.shape, 0) * (nbins * runs)
        index = take(bins.atom, take(start.reshape(-1), run) + place)
        images = take(image.reshape(-1, 3), lax.div(run, np.int32(runs)))
        return Slots(jnp.where(filled, index, -1), images)

    return Candidates(words.reshape(ntypes, count, nbins * runs), identify)


def _count_below(ascending: jax.Array, keys: jax.Array) -> jax.Array:
    """``searchsorted``, but with one array in its loop and for a symbolic length too."""
    size = jnp.asarray(ascending.shape[0], np.int32)

    def halve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, step = state
        trial = count + step
        below = (trial <= size) & (take(ascending, trial - 1) < keys)
        return jnp.where(below, trial, count), step >> 1

    start = jnp.zeros_like(keys), 1 << (31 - lax.clz(size))
    return lax.while_loop(lambda state: state[1] > 0, halve, start)[0]


def _unravel(number: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The places (S, 3) of numbers in a block of these widths, and whether they lie inside it."""
    row = lax.div(number, widths[2])
    plane = lax.div(row, widths[1])
    places = jnp.stack([plane, row - plane * widths[1], number - row * widths[2]], axis=-1)
    return places, plane < widths[0]


def _key(place: jax.Array) -> jax.Array:
    x, y, z = jnp.unstack(place & ((1 << _KEY_BITS) - 1), axis=-1)
    return (x << 2 * _KEY_BITS) | (y << _KEY_BITS) | z


def _is_real(frame: Frame, centres: jax.Array) -> jax.Array:
    return (centres >= 0) & (take(frame.atype, centres) >= 0)


def _in_runs(rows: jax.Array, runs: int, fill: int) -> jax.Array:
    padded = jnp.pad(rows, ((0, 0), (0, runs * WORD - rows.shape[1])), constant_values=fill)
    return padded.reshape(rows.shape[0], runs, WORD)


def _type_bits(atype: jax.Array, ntypes: int, runs: int) -> jax.Array:
    types = np.arange(ntypes, dtype=np.int32)[:, None, None]
    return bits.pack(_in_runs(atype[None], runs, -1) == types)
