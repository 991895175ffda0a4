"""From positions to pairs, against trying every image of every atom."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops._neighbors.lattice import reduce_boxes_on_host
from jaxops.deepmd import InputError
from jaxops.deepmd._data import Frames
from jaxops.deepmd._engine import graph
from jaxops.deepmd._engine.plan import Capacity, plan, round_up
from jaxops.deepmd._engine.survey import search, survey
from tests.compiling import compilations
from tests.deepmd.model_by_hand import random_model
from tests.deepmd.opened import opened
from tests.neighbors import brute_force
from tests.neighbors.brute_force import assert_same_neighbours
from tests.neighbors.frames import ATOMS, INVALID, RCUT, VALID, random_frame, sheared_frame

pytestmark = pytest.mark.usefixtures("x64")

BY_BINS = plan(None, Capacity(2 * ATOMS, 2, 64))
BY_ALL_PAIRS = plan(None, Capacity(2 * ATOMS, 2, 64, all_pairs=(ATOMS, 64)))
WITH_SKIN = plan(None, Capacity(ATOMS, 1, 48, listed=64))


def as_frames(coord, atype, box):
    return Frames(coord[None], atype[None], None if box is None else box[None])


@functools.partial(jax.jit, static_argnums=0)
def traced(sizes, batch, kept=None):
    found = graph.update(sizes, batch, RCUT, skin=0.5 * bool(sizes.listed), kept=kept)
    pairs, most, coincide = graph.pairs_of(sizes, found, 0, RCUT, float)
    return found, pairs._replace(most_types=None), most, coincide


def assert_pairs(pairs, frame, first=0, atol=1e-9):
    """The rows from `first` on are those of this frame."""
    own = slice(first, first + len(frame[0]))
    index, types = np.asarray(pairs.neighbor)[own, 0], np.asarray(pairs.neighbor_type)[own, 0]
    index = np.where(index >= 0, index - first, -1)
    rij = np.where(index[..., None] >= 0, np.moveaxis(pairs.xyz, 0, -1)[own, 0], 0)
    *expected, count = brute_force.all_neighbours(*frame, RCUT, index.shape[1])
    assert count.max() <= index.shape[1]
    assert_same_neighbours((index, rij), expected, index.shape[1:], atol)
    np.testing.assert_array_equal(types, np.where(index >= 0, frame[1][index], -1))
    return count.max()


def assert_found_beside_another(sizes, frame, like, atol=1e-9):
    other = VALID["triclinic"][0]
    if sizes.all_pairs:  # That search takes compact cells, and frames without padding.
        frame, like = ((x[t >= 0], t[t >= 0], box) for x, t, box in (frame, like))
        if frame[2] is not None:
            frame = *frame[:2], reduce_boxes_on_host(frame[2][None], RCUT).basis[0]
    batch = graph.as_batch([as_frames(*other), as_frames(*frame)], 2 * ATOMS, 2)
    found, pairs, most, coincide = traced(sizes, batch)
    expected = assert_pairs(pairs, other)
    if len(frame[0]):
        expected = max(expected, assert_pairs(pairs, like, ATOMS, atol))
    assert most == found.neighbors.counts.max() == expected and found.valid and not coincide


@pytest.mark.parametrize("sizes", [BY_BINS, BY_ALL_PAIRS], ids=["bins", "all pairs"])
@pytest.mark.parametrize("name", VALID)
def test_any_cell(sizes, name):
    frame, like = VALID[name]
    assert_found_beside_another(sizes, frame, like or frame)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1), sizes=st.sampled_from([BY_BINS, BY_ALL_PAIRS]))
def test_random_cells_in_a_random_basis(seed, sizes):
    assert_found_beside_another(sizes, *sheared_frame(seed), atol=1e-7)


def test_a_search_among_all_pairs_says_if_it_has_too_few_images():
    frame = np.zeros((1, 3)), np.zeros(1, np.int32), np.diag([1.0, 1, 2])
    found, *_ = traced(BY_ALL_PAIRS, graph.as_batch([as_frames(*frame)], 2 * ATOMS, 2))
    assert found.neighbors.counts.max() > BY_ALL_PAIRS.slots


@pytest.mark.parametrize("name", [name for name in INVALID if "type" not in name])
def test_an_invalid_frame_is_flagged_on_the_device_and_named_on_the_host(name):
    """Types are checked where they are read."""
    frames = as_frames(*INVALID[name][0])
    found, _, _, coincide = traced(BY_BINS, graph.as_batch([frames], 2 * ATOMS, 2))
    assert coincide or not found.valid
    with pytest.raises(InputError, match=r"frame 0.*(finite|singular|too thin|coincide)"):
        survey(frames, RCUT, 2)


def test_a_survey_of_any_cells_and_cutoffs_is_one_program():
    survey(as_frames(*VALID["triclinic"][0]), RCUT / 2, 2)
    tagged = [(name, as_frames(*frame)) for name, (frame, _) in VALID.items()]
    with compilations() as compiled:
        [(tags, found)] = search(tagged, RCUT, 2)
    assert tags == list(VALID) and not compiled
    for own, (frame, like) in zip(found.surveys, VALID.values(), strict=True):
        index, rij, count = brute_force.all_neighbours(*(like or frame), RCUT, 64)
        types = np.where(index >= 0, frame[1][index], -1)
        assert own.neighbors == (tuple((types == t).sum(1).max() for t in (0, 1)), count.max())
        assert own.max_type_counts == tuple((frame[1] == t).sum() for t in (0, 1))
        closest = np.linalg.norm(rij[index >= 0], axis=-1).min(initial=np.inf)
        assert own.min_distance == pytest.approx(closest, abs=1e-8)


def moved_to(frame, kept=None):
    """The list, its pairs, and whether it is the one that was kept."""
    batch = graph.as_batch([as_frames(*frame)], ATOMS, 1)
    kept = kept or graph.empty_list(WITH_SKIN, batch)
    found, pairs, _, _ = traced(WITH_SKIN, batch, kept)
    same = map(np.array_equal, *map(jax.tree.leaves, (found.neighbors, kept)))
    return found.neighbors, pairs, all(same)


@pytest.mark.parametrize("change", ["atoms", "cell", "both", "open"])
def test_a_list_with_a_skin_serves_only_while_it_is_complete(change):
    random = np.random.default_rng(0)
    coord, atype, box = random_frame(np.array([[9, 0, 0], [11, 8, 0], [1, -2, 8.5]]), cells=1)
    box = None if change == "open" else box
    kept, _, _ = moved_to((coord, atype, box))
    step = random.normal(size=coord.shape) * (change != "cell")
    step /= np.linalg.norm(step, axis=1, keepdims=True) + 1e-300
    strain = (0.2 * random.normal(size=(3, 3)) - 0.5 * np.eye(3)) * (change in ("cell", "both"))
    served = []
    for size in np.linspace(0.01, 0.6, 30):
        deform = np.eye(3) + size * strain
        frame = (coord + size * step) @ deform, atype, None if box is None else box @ deform
        if box is not None:  # As an integrator wraps them.
            frame = frame[0] + random.integers(-1, 2, coord.shape) @ frame[2], *frame[1:]
        _, pairs, is_kept = moved_to(frame, kept)
        served.append(is_kept)
        assert_pairs(pairs, frame)
    assert all(served[:3]) and not any(served[-10:])


def test_two_atoms_that_each_cross_half_the_skin_end_a_list():
    def pair(distance):
        return np.array([[-distance / 2, 0, 0], [distance / 2, 0, 0]]), np.zeros(2, np.int32), None

    kept, _, _ = moved_to(pair(RCUT + 0.501))
    assert kept.counts.max() == 0
    assert moved_to(pair(RCUT + 0.002), kept)[2]
    assert not moved_to(pair(RCUT - 0.001), kept)[2]


def test_a_list_serves_no_other_atoms_and_no_bad_geometry():
    coord, atype, box = random_frame(8 * np.eye(3))
    kept, _, _ = moved_to((coord, atype, box))
    assert moved_to((coord, atype, box), kept)[2]
    for frame in [
        (coord, 1 - atype, box),
        (coord[1:], atype[1:], box),
        (coord, atype, None),
        (coord, atype, np.nan * box),
        (coord, atype, 0 * box),
        (np.nan * coord, atype, box),
    ]:
        assert not moved_to(frame, kept)[2]


def assert_placed_once(sizes, atype):
    atype = np.pad(atype, (0, sizes.atoms - len(atype)), constant_values=-1).astype(np.int32)
    sort = jax.jit(jax.vmap(functools.partial(graph.sort_into_tiles, sizes), (None, 0)))
    centres, types = jax.device_get(sort(atype, np.arange(sizes.parts, dtype=np.int32)))
    assert centres.shape == (sizes.parts, sizes.chunks, sizes.tiles, sizes.size)
    assert sizes.fixed_types in (None, tuple(types.flat))
    for kind in range(sizes.sorted_types):
        own = centres[types == kind]
        np.testing.assert_array_equal(np.sort(own[own >= 0]), np.flatnonzero(atype == kind))


@pytest.mark.parametrize(
    ("counts", "neighbors", "parts"),
    [((1, 0, 0), 20, 1), ((7, 0, 12), 20, 1), ((9, 5, 2), 20_000, 1), ((70, 3, 200), 2000, 6)],
)
def test_the_tiles_hold_each_real_atom_once_under_its_type(counts, neighbors, parts):
    """Also in a short batch, with half the frames that the plan was made for."""
    a, random = opened(random_model()).architecture, np.random.default_rng(0)
    frame = random.permutation(np.repeat([0, 1, 2], counts))
    capacity, both = Capacity(2 * len(frame) + 1, 2, neighbors), tuple(2 * n for n in counts)
    for compositions, batches in itertools.product([[(sum(both), both)], []], [1, 2]):
        sizes = plan(a, capacity, "training", parts=parts, compositions=compositions)
        assert sizes.fixed_types or sizes.tiles * sizes.size * neighbors <= 2**16
        assert_placed_once(sizes, np.concatenate([[-1], *[frame] * batches]))


def test_twenty_single_element_systems_are_not_padded_by_the_number_of_types():
    a = opened(random_model(sel=(8,) * 20, type_map=(), type_one_side=True)).architecture
    compositions = [(108, tuple(108 * own)) for own in np.eye(20, dtype=int)]
    sizes = plan(a, Capacity(108, 2, 16), "training", compositions=compositions)
    assert 108 <= sizes.chunks * sizes.tiles * sizes.size < 1.1 * 108


def test_rounded_sizes_are_few_and_waste_little():
    sizes = np.arange(1, 4097)
    rounded = np.array([round_up(size) for size in sizes])
    assert ((sizes <= rounded) & (rounded <= 1.25 * sizes)).all()
    assert len(set(rounded)) <= 4 * 12
