"""The planned search against trying every image of every atom."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxops._neighbors.plan import Plan, plan_search
from jaxops._neighbors.planned import displacements, find_neighbors, prepare

from tests.compiling import quick_jit
from tests.neighbors import brute_force
from tests.neighbors.brute_force import assert_same_neighbours
from tests.neighbors.frames import ATOMS, INVALID, RCUT, SEL, VALID, random_frame

pytestmark = pytest.mark.usefixtures("x64")

# Roomy enough for all the frames, so that each compiles once.
PAIRS = Plan(RCUT, SEL, images=48, bin_capacity=0, room=SEL)
BINS = Plan(RCUT, SEL, images=130, bin_capacity=40, room=SEL)
both_routes = pytest.mark.parametrize("plan", [PAIRS, BINS], ids=["pairs", "bins"])
EVERY_ATOM = np.arange(ATOMS, dtype=np.int32)


def plain_search(plan, coord, atype, box, centres=EVERY_ATOM):
    found = find_neighbors(plan, prepare(plan, coord, atype, box), centres)
    return found, displacements(coord, box, centres, found.index, found.shift)


search = quick_jit(plain_search, static_argnums=0)


def assert_right(plan, frame, *, like=None, atol=1e-9):
    found, rebuilt = search(plan, *frame)
    index, rij, counts = brute_force.neighbours(*(like or frame), RCUT, plan.sel)
    assert found.valid
    assert found.complete
    assert plan.grown(found.needed) == plan
    np.testing.assert_array_equal(found.counts, counts.max(axis=0))
    assert_same_neighbours((found.index, found.rij), (index, rij), plan.sel, atol)
    np.testing.assert_allclose(rebuilt, found.rij, rtol=0, atol=atol)


@both_routes
@pytest.mark.parametrize("name", VALID)
def test_any_cell(plan, name):
    frame, like = VALID[name]
    assert_right(plan, frame, like=like)


@both_routes
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_cells_in_a_random_basis(plan, seed):
    rng = np.random.default_rng(seed)
    box = rng.uniform(3, 9, (3, 1)) * (np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3)))
    frame = random_frame(box, seed, real=min(ATOMS, int(0.12 * abs(np.linalg.det(box))) + 1))
    shear = np.tril(rng.integers(-9, 9, (3, 3)), -1) + np.eye(3)
    assert_right(plan, (*frame[:2], rng.permutation(shear @ shear.T) @ box), like=frame, atol=1e-7)


@both_routes
@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_frame_is_flagged_and_grows_nothing(plan, name):
    found, _ = search(plan, *INVALID[name][0])
    assert not found.valid
    assert plan.grown(found.needed) == plan


@both_routes
def test_centres_come_in_any_order_with_padding(plan):
    frame, _ = VALID["triclinic"]
    centres = np.random.default_rng(0).permutation(EVERY_ATOM)
    centres[::3] = -1
    found, _ = search(plan, *frame, centres)
    index, rij, _ = brute_force.neighbours(*frame, RCUT, SEL)
    real = centres[:, None] >= 0
    expected = np.where(real, index[centres], -1), rij[centres] * real[..., None]
    assert_same_neighbours((found.index, found.rij), expected, SEL)


def test_a_plan_too_small_grows_until_the_nearest_are_kept_in_order():
    frame, _ = VALID["thin"]
    plan, sel = Plan(RCUT, (2, 3), images=27, bin_capacity=1, room=(2, 3)), (2, 3)
    for _ in range(3):
        found, _ = search(plan, *frame)
        assert found.complete == (plan.grown(found.needed) == plan)
        plan = plan.grown(found.needed)
    index, rij, counts = brute_force.neighbours(*frame, RCUT, sel)
    assert found.complete
    assert (counts.max(axis=0) > sel).all()
    np.testing.assert_array_equal(found.counts, counts.max(axis=0))
    np.testing.assert_array_equal(found.index, index)
    np.testing.assert_allclose(
        np.linalg.norm(found.rij, axis=-1), np.linalg.norm(rij, axis=-1), atol=1e-12
    )


def test_ordered_slots_under_vmap():
    frames = [VALID[name][0] for name in ("triclinic", "left-handed")]
    coord, atype, box = map(np.stack, zip(*frames, strict=True))
    plan = plan_search(ATOMS, box, rcut=RCUT, sel=SEL, ordered=True)
    found, _ = quick_jit(jax.vmap(partial(plain_search, plan)))(coord, atype, box)
    assert plan.grown(found.needed) == plan
    for index, frame in zip(found.index, frames, strict=True):
        np.testing.assert_array_equal(index, brute_force.neighbours(*frame, RCUT, SEL)[0])


def test_a_huge_box_costs_a_cluster_neither_fuller_bins_nor_float32_precision():
    (coord, atype, box), _ = VALID["cluster in a huge box"]
    frame = coord.astype(np.float32), atype, box.astype(np.float32)
    assert_right(BINS, frame, like=(frame[0].astype(float), atype, None), atol=2e-6)
    assert search(BINS, *frame)[0].needed[1] < ATOMS / 3  # The fullest bin.


def test_water_is_searched_by_pairs_and_a_supercell_by_bins_without_growing(shared):
    folder = shared / "deepmd/water/data_0"
    coord = np.load(folder / "set.000/coord.npy")[0].reshape(-1, 3).astype(float)
    box = np.load(folder / "set.000/box.npy")[0].reshape(3, 3).astype(float)
    atype = np.loadtxt(folder / "type.raw", int)
    sel = (46, 92)
    assert plan_search(192, box, rcut=6, sel=sel) == Plan(6.0, sel, 1, 0, sel)

    copies = np.array(list(np.ndindex(3, 3, 3))) @ box
    plan = plan_search(27 * 192, 3 * box, rcut=6, sel=sel)
    last_copy = np.arange(26 * 192, 27 * 192)
    found, _ = search(
        plan, (copies[:, None] + coord).reshape(-1, 3), np.tile(atype, 27), 3 * box, last_copy
    )
    assert plan.bin_capacity
    assert found.complete
    index = np.where(np.asarray(found.index) < 0, -1, np.asarray(found.index) % 192)
    expected = brute_force.neighbours(coord, atype, box, 6, sel)[:2]
    assert_same_neighbours((index, found.rij), expected, sel)


def test_the_usual_route_neither_sorts_nor_scatters():
    text = search.lower(PAIRS, *VALID["triclinic"][0]).as_text()
    assert "popcnt" in text
    assert not [name for name in ("sort", "scatter", "reduce_window") if f"hlo.{name}" in text]


@both_routes
def test_strict_promotion_is_obeyed(plan):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found, _ = search.eval_shape(replace(plan, ordered=True), *VALID["triclinic"][0])
    assert found.rij.shape == (ATOMS, sum(SEL), 3)


def test_shear_costs_no_images():
    box = np.array([[1, 0, 0], [40, 1, 0], [-17, 900, 1]]) * 7.0
    assert plan_search(ATOMS, box, rcut=RCUT, sel=SEL).images == 1


def test_planning_passes_over_unusable_boxes():
    boxes = np.stack([np.zeros((3, 3)), np.full((3, 3), np.nan), 0.01 * np.eye(3), 4 * np.eye(3)])
    assert plan_search(8, boxes, rcut=RCUT, sel=SEL).images == 2**3


def test_known_counts_make_room_beyond_sel():
    room = plan_search(ATOMS, None, rcut=RCUT, sel=(4, 9), counts=(7, 9)).room
    assert room[0] >= 7
    assert room[1] == 9


def test_steady_growth_recompiles_seldom():
    plans = [replace(BINS, images=27)]
    for size in range(1, 1000):
        plans.append(plans[-1].grown([size] * 4))
    last = plans[-1]
    assert min(last.images, last.bin_capacity, *last.room) >= 999
    assert len(set(plans)) < 50
