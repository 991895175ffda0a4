"""The pure energy function under the user's own transformations."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxops.deepmd import InputError
from tests.compiling import warnings_are_errors
from tests.deepmd.model_by_hand import atom_energies_by_hand, by_hand, random_frame, random_model
from tests.deepmd.potentials import assert_close, load, supercell

pytestmark = warnings_are_errors

COORD, BOX, ATYPE = random_frame(natoms=6, ntypes=2)


@pytest.fixture(scope="module")
def model():
    return random_model(sel=(8, 8), neuron=(3,), fitting=(4,), type_one_side=True)


@pytest.fixture(scope="module")
def pot(model, tmp_path_factory):
    return load(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def derivatives(pot):
    """The energy, its gradient in all three arguments, and its Hessian in the coordinates."""
    energy = pot.energy_function(COORD, BOX, ATYPE)

    def gradients(params, coord, box):
        value, gradient = jax.value_and_grad(energy, (0, 1, 2))(params, coord, box)
        return gradient[1], (value, gradient)

    compiled = jax.jit(jax.jacfwd(gradients, argnums=1, has_aux=True))

    def evaluate(coord, box):
        hessian, (value, gradient) = compiled(pot.params, coord, box)
        return value, gradient, hessian

    return evaluate


@pytest.mark.parametrize("scale", [1, 0.8])
def test_energy_force_and_virial_follow_the_atoms_and_the_cell(x64, model, derivatives, scale):
    coord, box = scale * (COORD + 2 * BOX[0] * np.arange(6)[:, None]), scale * BOX
    value, (_, by_coord, by_box), _ = derivatives(coord, box)
    energies, force, virial = by_hand(model, scale * COORD, box, ATYPE)
    assert_close(value, energies.sum())
    assert_close(-by_coord, force)
    assert_close(-(by_coord.T @ coord + by_box.T @ box).ravel(), virial)


def test_the_gradient_in_the_weights(x64, model, derivatives):
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda w: rng.normal(size=w.shape), model.params)
    moved = jax.tree.map(lambda w, d: w + 1e-30j * d, model.params, direction)
    energies = atom_energies_by_hand(replace(model, params=moved), COORD, BOX, ATYPE)
    products = jax.tree.map(np.vdot, derivatives(COORD, BOX)[1][0], direction)
    assert_close(sum(jax.tree.leaves(products)), energies.sum().imag / 1e-30)


def test_the_hessian_is_the_slope_of_the_forces(x64, model, derivatives):
    step = np.random.default_rng(0).normal(size=COORD.shape)
    ahead, behind = (by_hand(model, COORD + h * step, BOX, ATYPE)[1] for h in (1e-6, -1e-6))
    hessian = derivatives(COORD, BOX)[2]
    assert_close(np.tensordot(hessian, step), (behind - ahead) / 2e-6, 1e-7)


@pytest.mark.parametrize(
    ("coord", "box"),
    [
        pytest.param(np.vstack([COORD[:5], [np.nan, 0, 0]]), BOX, id="NaN"),
        pytest.param(COORD[[0, 1, 2, 3, 4, 0]], BOX, id="coincident"),
        pytest.param(COORD, 0 * BOX, id="singular"),
        pytest.param(0.4 * COORD, 0.4 * BOX, id="past the capacities"),
    ],
)
def test_an_unusable_geometry_is_nan_in_every_derivative(x64, derivatives, coord, box):
    assert all(np.isnan(x).all() for x in jax.tree.leaves(derivatives(coord, box)))


@pytest.mark.slow
def test_chunks_and_cell_lists_under_vmap_in_float32_without_x64(tmp_path):
    model = random_model(
        sel=(40, 40), neuron=(3,), fitting=(4,), dtype="float32", type_one_side=True
    )
    pot = load(model, tmp_path)
    coord, box, atype = supercell(COORD, BOX, ATYPE, 6)
    energy = pot.energy_function(coord, box, atype)
    gradient = jax.jit(jax.vmap(jax.grad(energy, 1), (None, 0, 0)))
    results = gradient(pot.params, np.stack([coord, 0.85 * coord]), np.stack([box, 0.85 * box]))
    assert results.dtype == np.float32
    for result, scale in zip(results, (1, 0.85), strict=True):
        force = by_hand(model, scale * COORD, scale * BOX, ATYPE)[1]
        assert_close(-result, np.tile(force, (216, 1)), 1e-4 * abs(force).max())


def test_a_float64_model_asks_for_x64(pot):
    with pytest.raises(InputError, match="jax_enable_x64"):
        jax.jit(pot.energy_function(COORD, BOX, ATYPE))(pot.params, COORD, BOX)


def test_wrong_arguments(x64, pot):
    with pytest.raises(InputError, match="one frame, but coords has 2"):
        pot.energy_function([COORD, COORD], BOX, ATYPE)
    with pytest.raises(InputError, match="atoms 0 and 5 coincide"):
        pot.energy_function(COORD[[0, 1, 2, 3, 4, 0]], BOX, ATYPE)
    with pytest.warns(UserWarning, match="need sel"):
        pot.energy_function(0.4 * COORD, 0.4 * BOX, ATYPE)
    with pytest.raises(InputError, match="made for open boundaries"):
        pot.energy_function(COORD, None, ATYPE)(pot.params, COORD, BOX)
    with pytest.raises(InputError, match=r"coords has shape \(5, 3\)"):
        pot.energy_function(COORD, BOX, ATYPE)(pot.params, COORD[:5], BOX)


def test_the_weights_handed_out_are_a_copy(model, pot):
    pot.params["fitting"][0][0]["w"][:] = 0
    assert_close(pot.params["fitting"][0][0]["w"], model.params["fitting"][0][0]["w"], 0)
