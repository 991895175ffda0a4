"""prod_env_mat_a on awkward cells, on bad input, and at the edges of shape and dtype."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import prod_env_mat_a, prod_force_se_a, prod_virial_se_a
from tests.compiling import quick_jit
from tests.neighbors import brute_force
from tests.neighbors.frames import ATOMS, INVALID, RCUT, SEL, VALID, random_frame

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.quick]

SETTINGS = {"rcut": RCUT, "rcut_smth": 1.0, "sel": SEL}
DAVG, DSTD = np.random.default_rng(0).uniform(0.5, 1.5, (2, 2, sum(SEL), 4))
environment = partial(prod_env_mat_a, **SETTINGS)


def arguments(*frames):
    coord, atype, box = zip(*frames, strict=True)
    return np.stack(coord), np.stack(atype), None if box[0] is None else np.stack(box), DAVG, DSTD


@quick_jit
def traced(coord, atype, box, davg, dstd):
    """The four results, then what a model would make of them."""
    results, pull_back = jax.vjp(lambda x: environment(x, atype, box, davg, dstd), coord)
    descrpt, deriv, rij, nlist = results
    ones = jnp.ones_like(descrpt)
    (gradient,) = pull_back((ones, 0 * deriv, 0 * rij, np.zeros(nlist.shape, jax.dtypes.float0)))
    force = prod_force_se_a(ones, deriv, nlist)
    return results, (gradient, force, *prod_virial_se_a(ones, deriv, rij, nlist))


def beside_a_good_frame(frame):
    return arguments(frame, VALID["open" if frame[2] is None else "triclinic"][0])


def assert_right(frame, like=None):
    results, _ = traced(*beside_a_good_frame(frame))
    descrpt, _, rij, nlist = (np.asarray(x)[0] for x in results)
    index, vectors, _ = brute_force.neighbours(*(like or frame), RCUT, SEL)
    brute_force.assert_same_neighbours((nlist, rij), (index, vectors), SEL, atol=1e-9)

    r = np.where(index >= 0, np.linalg.norm(vectors, axis=-1), RCUT)[..., None]
    u = np.clip((r - 1) / (RCUT - 1), 0, 1)
    matrix = (1 - 10 * u**3 + 15 * u**4 - 6 * u**5) * np.concatenate([1 / r, rij / r**2], axis=-1)
    atype = frame[1]
    expected = (matrix - DAVG[atype]) / DSTD[atype] * (atype >= 0)[:, None, None]
    np.testing.assert_allclose(descrpt, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", VALID)
def test_any_cell(name):
    assert_right(*VALID[name])


def test_the_nearest_are_kept_from_an_overfull_bin():
    coord, atype, _ = random_frame(np.eye(3), cells=0.5)
    assert_right((coord + 1.5, 0 * atype, None))


def test_a_cell_near_the_limit_of_images():
    box, atom = np.diag([0.19, 0.2, 0.21]), np.zeros((1, 1, 3))
    _, _, rij, _ = quick_jit(environment)(atom, np.zeros((1, 1), int), box[None], DAVG, DSTD)
    lengths = np.linalg.norm((np.array(list(np.ndindex(5, 5, 5))) - 2) @ box, axis=-1)
    found = np.linalg.norm(np.asarray(rij)[0, 0, : SEL[0]], axis=-1)
    np.testing.assert_allclose(found, np.sort(lengths)[1 : SEL[0] + 1], atol=1e-12)


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_traced_frame_gives_nan_and_spares_the_others(name):
    (*floats, nlist), derived = traced(*beside_a_good_frame(INVALID[name][0]))
    for values in map(np.asarray, (*floats, *derived)):
        assert np.isnan(values[0]).all()
        assert np.isfinite(values[1]).all()
    assert (np.asarray(nlist)[0] == -1).all()


@pytest.mark.parametrize(("which", "value"), [(3, np.nan), (4, 0), (4, np.inf)])
def test_invalid_statistics(which, value):
    operands = list(beside_a_good_frame(VALID["thin"][0]))
    operands[which] = operands[which].copy()
    operands[which][1, 2, 3] = value
    assert np.isnan(traced(*operands)[0][0]).all()
    with pytest.raises(ValueError, match=rf"prod_env_mat_a: d(avg|std) .*\[1, 2, 3\] is {value}"):
        environment(*operands)


@pytest.mark.parametrize("name", [name for name in INVALID if name != "open, coincident"])
def test_an_invalid_concrete_frame_is_named(name):
    frame, message = INVALID[name]
    with pytest.raises(ValueError, match=f"^prod_env_mat_a: .*{message}"):
        environment(*arguments(frame))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coord": np.zeros((1, 3 * ATOMS))}, ValueError, r"coord .* \(F, N, 3\), got \(1, 120\)"),
        ({"coord": [[[0.0, 0.0, 0.0]]]}, TypeError, "coord must be .* array, got list"),
        ({"coord": np.zeros((1, ATOMS, 3), complex)}, TypeError, "coord must hold real"),
        ({"atype": np.zeros((1, 7), int)}, ValueError, r"atype .* F=1, N=40, got \(1, 7\)"),
        ({"atype": np.zeros((1, ATOMS))}, TypeError, "atype must hold integers"),
        ({"box": np.eye(3)}, ValueError, r"box must have shape \(F, 3, 3\)"),
        ({"davg": DAVG[:1]}, ValueError, "davg .* T=2, K=48"),
        ({"dstd": DSTD[:, 1:]}, ValueError, "dstd .* T=2, K=48"),
        ({"rcut": 0}, ValueError, "rcut must be positive"),
        ({"rcut": np.nan}, ValueError, "rcut must be finite"),
        ({"rcut": "3"}, TypeError, "rcut must be a real number"),
        ({"rcut_smth": 3.5}, ValueError, "rcut_smth must be between 0 and rcut=3.0, got 3.5"),
        ({"sel": 48}, TypeError, "sel must be a sequence"),
        ({"sel": (20.0, 28.0)}, TypeError, "sel must be a sequence"),
        ({"sel": (49, -1)}, ValueError, "sel must have no negative"),
        ({"sel": ()}, ValueError, "sel .* sum from 1"),
        ({"sel": (10**9, 1)}, ValueError, "sel .* to 100000"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ("coord", "atype", "box", "davg", "dstd")
    good = dict(zip(names, arguments(VALID["triclinic"][0]), strict=True))
    with pytest.raises(error, match=f"^prod_env_mat_a: {message}"):
        environment(**good | change)


def test_a_traced_cutoff_is_refused():
    operands = arguments(VALID["triclinic"][0])
    with pytest.raises(TypeError, match="rcut must be a concrete number, got traced"):
        jax.eval_shape(lambda rcut: environment(*operands, rcut=rcut), 3.0)


def abstract(frames, atoms, dtype):
    shapes = [(frames, atoms, 3), (frames, atoms), (frames, 3, 3), DAVG.shape, DSTD.shape]
    return map(jax.ShapeDtypeStruct, shapes, [dtype, np.int8, dtype, dtype, dtype])


def test_too_many_atoms_to_number_are_refused():
    with pytest.raises(ValueError, match="may have 33554431 atoms, got 100000000"):
        jax.eval_shape(environment, *abstract(1, 10**8, np.float32))


@pytest.mark.parametrize(
    ("given", "result"), [(jnp.bfloat16, jnp.bfloat16), (np.float32, np.float32), (int, float)]
)
def test_dtypes(given, result):
    results = jax.eval_shape(environment, *abstract(1, 5, given))
    assert [x.dtype for x in results] == [result] * 3 + [np.int32]


@pytest.mark.parametrize(("frames", "atoms"), [(0, 5), (2, 0)])
def test_no_frames_or_no_atoms(frames, atoms):
    box = np.tile(9 * np.eye(3), (frames, 1, 1))
    coord, atype = np.zeros((frames, atoms, 3)), np.zeros((frames, atoms), int)
    (descrpt, *_), (_, force, virial, _) = traced(coord, atype, box, DAVG, DSTD)
    assert descrpt.shape == (frames, atoms, sum(SEL), 4)
    assert force.shape == coord.shape
    np.testing.assert_array_equal(virial, 0 * box)
