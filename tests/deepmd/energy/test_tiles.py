"""The atoms of a batch, grouped by type and padded."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jaxops.deepmd._capacity import round_up
from jaxops.deepmd._engine.tiles import cheapest_tiling, sort_into_tiles

from tests.deepmd.model_by_hand import random_model
from tests.deepmd.opened import opened


@given(
    st.lists(st.integers(-1, 2), min_size=1, max_size=40).filter(lambda types: max(types) >= 0),
    st.sampled_from([1, 3, 8, 1000]),
    st.booleans(),
)
def test_the_tiles_hold_each_real_atom_once_under_its_type(types, chunk_atoms, is_short):
    """A short batch has half the frames that the tiling was chosen for."""
    counts = 2 * np.bincount([kind for kind in types if kind >= 0], minlength=3)
    batches = [(counts.sum(), tuple(counts))]
    tiling = cheapest_tiling(opened(random_model()).architecture, batches, 20, chunk_atoms)
    assert (counts.sum() if tiling.fixed_types else tiling.tiles * tiling.size) <= chunk_atoms
    atype = np.array(types if is_short else types + types[::-1])
    tiles = tiling.fill(*sort_into_tiles(atype, tiling.size))
    assert tiles.centres.shape == (tiling.chunks, tiling.tiles, tiling.size)
    assert tiling.fixed_types in (None, tuple(tiles.types.flat))
    for kind in range(3):
        own = tiles.centres[tiles.types == kind]
        assert sorted(own[own >= 0]) == [i for i, t in enumerate(atype) if t == kind]


def test_rounded_sizes_are_few_and_waste_little():
    sizes = np.arange(1, 4097)
    rounded = np.array([round_up(size) for size in sizes])
    assert ((sizes <= rounded) & (rounded <= 1.25 * sizes)).all()
    assert len(set(rounded)) <= 4 * 12
