"""The search on a traced frame, against trying every image of every atom."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops._neighbors.atoms import box_shift, separation, wrap
from jaxops._neighbors.candidates import sort_into_bins
from jaxops._neighbors.lattice import reduce_boxes_on_host
from jaxops._neighbors.search import coincident, list_neighbors, nearest_by_type
from tests.compiling import quick_jit
from tests.neighbors import brute_force
from tests.neighbors.brute_force import assert_same_neighbours
from tests.neighbors.frames import ATOMS, INVALID, RCUT, SEL, VALID, random_frame, sheared_frame

pytestmark = pytest.mark.usefixtures("x64")

EVERY_ATOM = np.arange(ATOMS, dtype=np.int32)
CAPACITY = sum(SEL)


def vectors(frame, centres, slots):
    rij = jnp.stack(separation(frame.atoms, centres, slots), axis=-1)
    return jnp.where(slots.index[..., None] >= 0, rij, 0)


def plain_search(coord, atype, box, centres=EVERY_ATOM):
    frame = wrap(coord, atype, box, cutoff=RCUT, ntypes=2)
    bins = sort_into_bins(frame.atoms, RCUT)
    slots, count = list_neighbors(frame.atoms, bins, centres, RCUT, CAPACITY)
    rebuilt = coord[slots.index] - coord[centres][:, None]
    if box is not None:
        rebuilt += box_shift(frame, centres, slots) @ box
    return {
        "index": slots.index,
        "rij": vectors(frame, centres, slots),
        "rebuilt": jnp.where(slots.index[..., None] >= 0, rebuilt, 0),
        "count": count,
        "valid": frame.valid & ~coincident(frame, centres, slots).any(),
        "fullest_bin": (bins.end - np.arange(len(coord), dtype=np.int32)).max(),
        "stencil": bins.stencil[0],
    }


search = quick_jit(plain_search)


def plain_nearest(coord, atype, box):
    frame = wrap(coord, atype, box, cutoff=RCUT, ntypes=2)
    slots = nearest_by_type(frame, atype, RCUT, (2, 3))
    return slots.index, vectors(frame, EVERY_ATOM, slots)


def assert_right(frame, *, like=None, atol=1e-9):
    found = search(*frame)
    index, rij, count = brute_force.all_neighbours(*(like or frame), RCUT, CAPACITY)
    assert found["valid"]
    np.testing.assert_array_equal(found["count"], count)
    assert_same_neighbours((found["index"], found["rij"]), (index, rij), [CAPACITY], atol)
    np.testing.assert_array_equal(found["index"] >= 0, index >= 0)  # Empty slots come last.
    np.testing.assert_allclose(found["rebuilt"], found["rij"], rtol=0, atol=atol)


@pytest.mark.parametrize("name", VALID)
def test_any_cell(name):
    frame, like = VALID[name]
    assert_right(frame, like=like)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_cells_in_a_random_basis(seed):
    frame, like = sheared_frame(seed)
    assert_right(frame, like=like, atol=1e-7)


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_frame_is_flagged_and_asks_for_no_more_slots(name):
    found = search(*INVALID[name][0])
    assert not found["valid"]
    assert found["count"].max() <= CAPACITY


def test_centres_come_in_any_order_with_padding():
    frame, _ = VALID["triclinic"]
    centres = np.random.default_rng(0).permutation(EVERY_ATOM)
    centres[::3] = -1
    found = search(*frame, centres)
    index, rij, _ = brute_force.all_neighbours(*frame, RCUT, CAPACITY)
    real = centres[:, None] >= 0
    expected = np.where(real, index[centres], -1), rij[centres] * real[..., None]
    assert_same_neighbours((found["index"], found["rij"]), expected, [CAPACITY])


def test_an_overflow_fills_the_slots_and_reports_the_true_count():
    frame = random_frame(4 * np.eye(3))
    found = search(*frame)
    count = brute_force.all_neighbours(*frame, RCUT, CAPACITY)[2]
    assert count.min() > CAPACITY
    np.testing.assert_array_equal(found["count"], count)
    assert (found["index"] >= 0).all()
    assert np.linalg.norm(found["rij"], axis=-1).max() < RCUT


def test_the_nearest_of_each_type_are_kept_in_order_under_vmap():
    frames = [VALID[name][0] for name in ("thin", "triclinic", "left-handed")]
    results = quick_jit(jax.vmap(plain_nearest))(*map(np.stack, zip(*frames, strict=True)))
    for frame, *found in zip(frames, *results, strict=True):
        index, rij, counts = brute_force.neighbours(*frame, RCUT, (2, 3))
        assert (counts.max(axis=0) > (2, 3)).all()
        np.testing.assert_array_equal(found[0], index)
        np.testing.assert_allclose(
            np.linalg.norm(found[1], axis=-1), np.linalg.norm(rij, axis=-1), atol=1e-12
        )


def test_a_huge_box_costs_a_cluster_neither_fuller_bins_nor_float32_precision():
    (coord, atype, box), _ = VALID["cluster in a huge box"]
    frame = coord.astype(np.float32), atype, box.astype(np.float32)
    assert_right(frame, like=(frame[0].astype(float), atype, None), atol=2e-6)
    assert search(*frame)["fullest_bin"] < ATOMS / 3


@pytest.mark.parametrize("function", [plain_search, plain_nearest])
def test_strict_promotion_is_obeyed(function):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(function, *VALID["triclinic"][0])
    assert any(x.shape[::2] == (ATOMS, 3) for x in jax.tree.leaves(shapes))


def test_shear_costs_no_images():
    box = np.array([[1, 0, 0], [40, 1, 0], [-17, 900, 1]]) * 7.0
    assert search(*random_frame(7 * np.eye(3))[:2], box)["stencil"].tolist() == [3, 3, 3]
    np.testing.assert_allclose(reduce_boxes_on_host(box[None], RCUT).spacing, 7)
