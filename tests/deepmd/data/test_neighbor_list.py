"""The application's neighbour list, against trying every image of every atom."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.deepmd import InputError
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine.geometry import Geometry
from jaxops.deepmd._engine.neighbor_list import NeighborSearch
from tests.compiling import compilations
from tests.neighbors import brute_force
from tests.neighbors.brute_force import assert_same_neighbours
from tests.neighbors.frames import ATOMS, INVALID, RCUT, VALID, random_frame, sheared_frame


def as_frames(coord, atype, box):
    return Frames(coord[None], atype[None], None if box is None else box[None])


def listed(frame, search=None, centres=None):
    search = search or NeighborSearch(RCUT)
    centres = np.arange(len(frame[0])) if centres is None else centres
    return search(Geometry([as_frames(*frame)], search.cutoff), centres)


def pairs_within_cutoff(found, count):
    index, _, xyz = found.rows(count, found.slots.index.shape[1])
    rij = np.moveaxis(xyz, 0, -1)
    within = (index >= 0) & (np.linalg.norm(rij, axis=-1) < found.cutoff)
    return np.where(within, index, -1), np.where(within[..., None], rij, 0)


def assert_right(found, frame, atol=1e-9):
    capacity = found.slots.index.shape[1]
    index, rij, count = brute_force.all_neighbours(*frame, found.cutoff, capacity)
    assert count.max() <= capacity
    assert_same_neighbours(pairs_within_cutoff(found, len(index)), (index, rij), [capacity], atol)
    return count


@pytest.mark.parametrize("name", VALID)
def test_any_cell(name):
    frame, like = VALID[name]
    found = listed(frame)
    count = assert_right(found, like or frame)
    assert found.extremes.listed == found.extremes.within_cutoff == count.max()
    index, types, _ = found.rows(ATOMS, count.max())
    np.testing.assert_array_equal(types, np.where(index >= 0, frame[1][index], -1))


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_cells_in_a_random_basis(seed):
    frame, like = sheared_frame(seed)
    assert_right(listed(frame), like, atol=1e-7)


@pytest.mark.parametrize("name", [name for name in INVALID if "type" not in name])
def test_an_invalid_frame_is_refused(name):
    """Types are checked where they are read."""
    with pytest.raises(InputError, match=r"frame 0.*(finite|singular|too thin|coincide)"):
        listed(INVALID[name][0])


def test_frames_of_any_cell_share_a_batch_and_a_program_but_no_neighbours():
    listed(VALID["triclinic"][0])
    tagged = [(name, as_frames(*frame)) for name, (frame, _) in VALID.items()]
    with compilations() as compiled:
        [(tags, found)] = NeighborSearch(RCUT).over(tagged)
    assert tags == list(VALID) and not compiled
    index, rij = pairs_within_cutoff(found, len(VALID) * ATOMS)
    for number, (frame, like) in enumerate(VALID.values()):
        own, capacity = slice(number * ATOMS, (number + 1) * ATOMS), index.shape[1]
        local = np.where(index[own] >= 0, index[own] - own.start, -1)
        expected = brute_force.all_neighbours(*(like or frame), RCUT, capacity)[:2]
        assert_same_neighbours((local, rij[own]), expected, [capacity], 1e-9)


def test_the_capacity_grows_for_a_dense_cluster_and_is_remembered():
    coord = np.random.default_rng(0).uniform(0, 1.5, (70, 3))
    cluster, search = (coord, np.zeros(70, np.int32), None), NeighborSearch(RCUT)
    before = listed(VALID["open"][0], search).slots.index.shape[1]
    assert assert_right(grown := listed(cluster, search), cluster).min() == 69 > before
    assert listed(VALID["open"][0], search).slots.index.shape == grown.slots.index.shape


def test_the_last_cell_of_a_water_supercell_has_the_neighbours_of_the_first(shared):
    folder = shared / "deepmd/water/data_0"
    coord = np.load(folder / "set.000/coord.npy")[0].reshape(-1, 3).astype(float)
    box = np.load(folder / "set.000/box.npy")[0].reshape(3, 3).astype(float)
    atype = np.loadtxt(folder / "type.raw", int)
    copies = np.array(list(np.ndindex(3, 3, 3))) @ box
    frame = (copies[:, None] + coord).reshape(-1, 3), np.tile(atype, 27), 3 * box
    found = listed(frame, NeighborSearch(6.0), np.arange(26 * 192, 27 * 192))
    index, rij = pairs_within_cutoff(found, 192)
    expected = brute_force.all_neighbours(coord, atype, box, 6, index.shape[1])[:2]
    assert_same_neighbours((np.where(index < 0, -1, index % 192), rij), expected, index.shape[1:])


@pytest.mark.parametrize("change", ["atoms", "cell", "both", "open"])
def test_a_list_with_a_skin_serves_only_while_it_is_complete(change):
    random = np.random.default_rng(0)
    coord, atype, box = random_frame(np.array([[9, 0, 0], [11, 8, 0], [1, -2, 8.5]]), cells=1)
    box = None if change == "open" else box
    found = listed((coord, atype, box), NeighborSearch(RCUT, skin=0.5))
    step = random.normal(size=coord.shape) * (change != "cell")
    step /= np.linalg.norm(step, axis=1, keepdims=True) + 1e-300
    strain = (0.2 * random.normal(size=(3, 3)) - 0.5 * np.eye(3)) * (change in ("cell", "both"))
    served = []
    for size in np.linspace(0.01, 0.8, 40):
        deform = np.eye(3) + size * strain
        frame = (coord + size * step) @ deform, atype, None if box is None else box @ deform
        served.append(moved := found.moved(as_frames(*frame)))
        if moved is not None:
            assert_right(moved, frame)
    assert all(served[:4]) and not any(served[-10:])


def test_two_atoms_that_each_cross_half_the_skin_end_a_list():
    def pair(distance):
        return np.array([[-distance / 2, 0, 0], [distance / 2, 0, 0]]), np.zeros(2, np.int32), None

    found = listed(pair(RCUT + 0.501), NeighborSearch(RCUT, skin=0.5))
    assert found.extremes.listed == 0
    assert found.moved(as_frames(*pair(RCUT + 0.002)))
    assert found.moved(as_frames(*pair(RCUT - 0.001))) is None


def test_a_list_serves_no_other_atoms_and_no_bad_geometry():
    coord, atype, box = random_frame(8 * np.eye(3))
    coord[1] = coord[0] + [0.1, 0, 0]
    found = listed((coord, atype, box), NeighborSearch(RCUT, skin=0.5))
    assert found.moved(as_frames(coord, atype, box))
    for frame in [
        (coord, 1 - atype, box),
        (coord[1:], atype[1:], box),
        (coord, atype, None),
        (coord, atype, np.nan * box),
        (coord, atype, 0 * box),
        (np.nan * coord, atype, box),
        (coord[[0, 0, *range(2, ATOMS)]], atype, box),
    ]:
        assert found.moved(as_frames(*frame)) is None
