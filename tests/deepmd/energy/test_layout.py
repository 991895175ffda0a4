"""The atoms of a batch, grouped by type and padded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxops.deepmd._energy.layout import count_types, make_layout, round_up


@given(st.lists(st.integers(-1, 2), min_size=1, max_size=40), st.integers(1, 4))
def test_a_layout_holds_each_real_atom_once_under_its_type(types, chunks):
    atype = np.array([types, types[::-1]])
    layout = make_layout(atype, -(-count_types(atype, 3) // chunks), chunks)
    for kind, block in enumerate(layout):
        assert len(block) == chunks
        assert sorted(block[block >= 0]) == [i for i, t in enumerate(atype.flat) if t == kind]


def test_a_layout_drops_no_atom():
    with pytest.raises(ValueError, match="3 atoms of type 1"):
        make_layout(np.array([[1, 0, 1, 1]]), [1, 2])


def test_rounded_sizes_are_few_and_waste_little():
    sizes = np.arange(1, 4097)
    rounded = np.array([round_up(size) for size in sizes])
    assert ((sizes <= rounded) & (rounded <= 1.25 * sizes)).all()
    assert len(set(rounded)) <= 4 * 12
