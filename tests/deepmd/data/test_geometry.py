import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.deepmd._data import Frames, find_systems
from jaxops.deepmd._engine.neighbor_list import NeighborSearch
from jaxops.deepmd._engine.survey import Survey, combined, survey_each, survey_frames
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models.pairs import NeighborCounts
from tests.deepmd.data_files import random_arrays, write_npy


def surveyed(frames, rcut, ntypes, capacity=0):
    lists = NeighborSearch(rcut, least_capacity=capacity).over([(None, frames)])
    return combined(survey for _, found in lists for survey in survey_frames(found, ntypes))


def brute_force(coord, atype, box, rcut, ntypes):
    """Counts and the least distance, for atoms inside cells whose faces are over rcut / 3 apart."""
    cells = np.array(list(itertools.product(range(-4, 5), repeat=3)))
    counts, least = np.zeros(ntypes + 1, int), np.inf
    for frame, types in enumerate(atype):
        x, types = coord[frame][types >= 0], types[types >= 0]
        shifts = np.zeros((1, 3)) if box is None else cells @ box[frame]
        r = np.linalg.norm(x[None, :, None] + shifts - x[:, None, None], axis=-1)
        within = (r > 0) & (r < rcut)
        least = min(least, r[within].min(initial=np.inf))
        per_type = [within[:, types == t].sum(axis=(1, 2)).max(initial=0) for t in range(ntypes)]
        counts = np.maximum(counts, [*per_type, within.sum(axis=(1, 2)).max(initial=0)])
    return NeighborCounts(tuple(counts[:-1]), counts[-1]), least


@given(st.integers(0, 2**32), st.booleans())
def test_any_cell_agrees_with_brute_force(seed, periodic):
    random = np.random.default_rng(seed)
    box = np.eye(3) * random.uniform(2, 9, (3, 1, 3)) + random.uniform(-0.3, 0.3, (3, 3, 3))
    box[0] *= -1
    coord = random.uniform(size=(3, 6, 3)) @ box
    atype = random.integers(-1, 3, (3, 6))
    counts, least = brute_force(coord, atype, box if periodic else None, 4.0, 4)
    frames = Frames(coord, atype)
    if periodic:  # The same crystal, with atoms far outside a strongly sheared cell.
        shear = np.array([[1, 0, 0], [37, 1, 0], [-20, 55, 1]])
        frames = Frames(coord + random.integers(-50, 50, (3, 6, 3)) @ box, atype, shear @ box)
    survey = surveyed(frames, 4.0, 4, capacity=384)  # One program for all the cells.
    assert survey.neighbors == counts
    assert survey.min_distance == pytest.approx(least, abs=1e-8)
    assert survey.max_type_counts == tuple((atype == t).sum(axis=1).max() for t in range(4))


def test_water_has_deepmd_kits_neighbour_counts(shared):
    systems = find_systems([shared / f"deepmd/water/data_{n}" for n in range(3)])
    assert combined(survey_each(systems, 6.0)).neighbors.by_type == (38, 72)


def test_systems_that_share_a_batch_keep_their_own_counts(tmp_path):
    for name, types in {"a": (0, 1, 1), "b": (0, 0), "c": (1,)}.items():
        coord = np.arange(3.0 * len(types)) / 3
        write_npy(tmp_path / name, {"coord": [coord], "box": [20 * np.eye(3)]}, types=types)
    surveys = survey_each(find_systems([tmp_path / name for name in "abc"]), 4.0)
    assert [survey.neighbors for survey in surveys] == [((1, 2), 2), ((1, 0), 1), ((0, 0), 0)]
    assert [survey.max_type_counts for survey in surveys] == [(1, 2), (2, 0), (0, 1)]


@pytest.mark.parametrize("box", [None, 1e6, 60.0])
def test_a_large_lattice_and_a_shell_exactly_at_the_cutoff(box):
    coord = 2.0 * np.indices((30, 30, 30)).reshape(1, 3, -1).swapaxes(1, 2)
    cell = None if box is None else box * np.eye(3)[None]
    survey = surveyed(Frames(coord, np.zeros((1, 30**3), int), cell), 3.0, 1)
    assert survey == Survey(NeighborCounts((6 + 12,), 6 + 12), (30**3,), 1, pytest.approx(2.0))
    pair = Frames(coord[:, :2], np.zeros((1, 2), int))
    assert surveyed(pair, 2.0, 1) == Survey(NeighborCounts((0,), 0), (2,), 1, np.inf)


@pytest.mark.parametrize(
    ("field", "position", "value", "message"),
    [
        ("coord", 2, [0, np.nan, 0], r", atom 2: the coordinates \[0.0, nan, 0.0\]"),
        ("coord", 0, [1e300, 0, 0], ", atom 0: the coordinates"),
        ("coord", 0, [3, 3, 3], r": atoms 0 and 2 coincide \("),
        ("coord", 2, [7 + 1e-6, -3, 2], ": atoms 1 and 2 coincide through the periodic boundary"),
        ("box", ..., 0, ": the cell .* is singular"),
        ("box", 2, [5, 5, 0], ": the cell .* is singular"),
        ("box", 2, [0, 0, np.nan], ": the cell .* must be finite"),
        ("box", 2, [0, 0, 1e-4], ": the cell .* is too thin.* 32768 periodic images"),
    ],
)
def test_a_fault_names_the_frame_and_the_atoms(field, position, value, message):
    arrays = {
        "coord": np.tile([[1.0], [2.0], [3.0]], (2, 1, 3)),
        "atype": np.array([[0, 1, 1]] * 2),
        "box": np.tile(5 * np.eye(3), (2, 1, 1)),
    }
    arrays[field][1, position] = value
    with pytest.raises(InputError, match=f"water/set.000, frame 17{message}"):
        surveyed(Frames(**arrays, source="water/set.000", index=np.array([3, 17])), 4.0, 2)


@pytest.mark.parametrize(
    ("spacing", "box", "message"),
    [(0, None, "coincide"), (0.01, None, "100000 neighbours"), (0.01, 1, "too small for its")],
)
def test_a_heap_of_atoms_is_refused_without_comparing_all_pairs(spacing, box, message):
    coord = spacing * np.indices((50, 50, 50), float).reshape(1, 3, -1).swapaxes(1, 2)
    frames = Frames(coord, np.zeros((1, 50**3), int), box and np.eye(3)[None])
    with pytest.raises(InputError, match=message):
        surveyed(frames, 6.0, 1)


def test_a_cutoff_of_60_on_water_is_refused_before_any_counting(shared, monkeypatch):
    monkeypatch.delattr(NeighborSearch, "__call__")
    with pytest.raises(InputError, match=r"rcut is 60 Å, .*data_0 about 90,000 neighbours"):
        survey_each(find_systems(shared / "deepmd/water/data_0"), 60.0)


def test_such_a_cutoff_on_little_data_is_only_a_warning(tmp_path):
    systems = find_systems(write_npy(tmp_path, random_arrays(1)))
    with pytest.warns(UserWarning, match="rcut is 60 Å, .* about 22,000 neighbours"):
        (result,) = survey_each(systems, 60.0)
    assert result.neighbors.total == pytest.approx(3 / 125 * 904_779, rel=0.02)
