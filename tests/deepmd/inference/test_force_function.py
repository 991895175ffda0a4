"""The pure step for dynamics, against the model worked out by hand."""

import jax
import numpy as np
import pytest

from jaxops.deepmd import DeepPot, InputError
from tests.compiling import warnings_are_errors
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model, write_model
from tests.deepmd.potentials import assert_close

pytestmark = [warnings_are_errors, pytest.mark.usefixtures("x64")]

COORD, BOX, ATYPE = random_frame(natoms=6, ntypes=2)
MODEL = random_model(sel=(40, 40), neuron=(3,), fitting=(4,), type_one_side=True)


@pytest.fixture(scope="module")
def pot(tmp_path_factory):
    write_model(MODEL, path := tmp_path_factory.mktemp("model") / "model.dp")
    return DeepPot(path)


@pytest.fixture(scope="module")
def start(pot):
    with jax.enable_x64(True):
        return pot.force_function(COORD, BOX, ATYPE)


def assert_right(results, coord, box, model=MODEL, tolerance=1e-6):
    energies, force, virial = by_hand(model, coord, box, ATYPE)
    expected = energies.sum(), force, virial.reshape(3, 3)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, tolerance)


def test_replicas_move_past_the_skin_under_jit_scan_and_vmap(start):
    step, state = start
    times = np.arange(12)[:, None, None]
    velocities = np.random.default_rng(0).uniform(-0.04, 0.04, (2, 1, *COORD.shape))
    deform = np.eye(3) + times * np.array([[-0.004, 0.01, 0], [0, 0.003, 0], [0, 0, 0]])
    coords, cells = (COORD + times * velocities) @ deform, BOX @ deform
    wrapped = coords - np.floor(coords @ np.linalg.inv(cells)) @ cells

    def run(path):
        return jax.lax.scan(lambda state, x: step(state, *x)[::-1], state, (path, cells))

    states, results = jax.jit(jax.vmap(run))(wrapped)
    assert states.ok.all()
    for replica, time in [(0, 1), (1, 5), (0, 11)]:
        assert_right([x[replica, time] for x in results], coords[replica, time], cells[time])


def test_the_energys_gradient_is_minus_the_force_or_else_nan(start):
    step, state = start
    gradient = jax.jit(jax.grad(lambda *frame: step(state, *frame)[0][0]))
    assert_close(-gradient(COORD, BOX), by_hand(MODEL, COORD, BOX, ATYPE)[1], 1e-6)
    assert np.isnan(gradient(0.55 * COORD, 0.55 * BOX)).all()


def with_pair(distance):
    return np.r_[[COORD[1] + [distance, 0, 0]], COORD[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coord", "box"),
    [(0.55 * COORD, 0.55 * BOX), (with_pair(0.3), BOX)],
    ids=["too many neighbours", "past the table"],
)
def test_a_shortfall_is_nan_for_good_and_a_larger_function_redoes_it(pot, start, coord, box):
    step, state = start
    for frame in [(coord, box), (COORD, BOX), (np.nan * COORD, BOX)]:
        results, state = step(state, *frame)
        assert not state.ok and all(np.isnan(x).all() for x in results)
    batch = jax.tree.map(lambda *each: np.stack(each), start[1], state)
    step, state = pot.force_function(COORD, BOX, ATYPE, state=batch)
    results, state = step(state, coord, box)
    assert state.ok
    assert_right(results, coord, box)


@pytest.mark.parametrize(
    ("coord", "box", "cause"),
    [
        (with_pair(0), BOX, "0 and 1 coincide"),
        (np.nan * COORD, BOX, "finite"),
        (COORD, 0 * BOX, "singular"),
    ],
)
def test_bad_geometry_is_nan_and_is_not_taken_for_a_shortfall(pot, start, coord, box, cause):
    results, state = start[0](start[1], coord, box)
    assert not state.ok and all(np.isnan(x).all() for x in results)
    with pytest.raises(InputError, match=f"the step at which state failed, .*{cause}"):
        pot.force_function(COORD, BOX, ATYPE, state=state)


@pytest.mark.slow
def test_more_neighbours_than_sel_fail_until_they_are_announced(tmp_path):
    """In float32 without the 64-bit mode, with open boundaries."""
    model = random_model(sel=(2, 2), neuron=(3,), fitting=(4,), dtype="float32")
    write_model(model, tmp_path / "model.dp")
    pot, dense = DeepPot(tmp_path / "model.dp", exact=True), 0.5 * COORD
    with jax.enable_x64(False):
        step, state = pot.force_function(3 * COORD, None, ATYPE)
        _, state = step(state, dense, None)
        assert not state.ok
        with pytest.warns(UserWarning, match=r"need sel = \[3, 3\]"):
            step, state = pot.force_function(3 * COORD, None, ATYPE, state=state)
        results, _ = step(state, dense, None)
    assert results[1].dtype == np.float32
    assert_right(results, dense, None, model, 3e-4)


def test_wrong_arguments(pot, start):
    step, state = start
    with pytest.raises(InputError, match=r"skin must be from 0 to the cutoff of 3\.5, got -1"):
        pot.force_function(COORD, BOX, ATYPE, skin=-1)
    with pytest.raises(InputError, match="force_function takes one frame, but coords has 2"):
        pot.force_function([COORD, COORD], BOX, ATYPE)
    with pytest.raises(InputError, match="for the same 5 atoms"):
        pot.force_function(COORD[:5], BOX, ATYPE[:5], state=state)
    with pytest.raises(InputError, match="made for a periodic cell"):
        step(state, COORD, None)
    with jax.enable_x64(False), pytest.raises(InputError, match="jax_enable_x64"):
        step(state, COORD, BOX)
