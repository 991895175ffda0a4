"""The three operators and the two transposes against the outputs of deepmd-kit's own."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxops import prod_env_mat_a, prod_force_se_a, prod_virial_se_a
from tests.compiling import quick_jit
from tests.neighbors.brute_force import canonical_order, reorder

pytestmark = pytest.mark.usefixtures("x64")

UNTIED = ["cluster", "triclinic", "absent_type", "overflow", "virtual_atom"]
TIED = ["small_cell", "lattice_ties", "seed_smth58"]
CUT_THROUGH_A_TIE = ["lattice_ties_overflow", "cluster_ties_overflow"]

assert_close = partial(np.testing.assert_allclose, rtol=0, atol=1e-10)


def load(shared, name):
    """A reference file, with its flat arrays in the shapes that the operators take."""
    data = dict(np.load(shared / "deepmd/ops" / f"{name}.npz"))
    slots = (*data["type"].shape, data["sel_a"].sum())
    frames, atoms, _ = slots
    shapes = {
        "coord force grad_force": (frames, atoms, 3),
        "box virial grad_virial": (frames, 3, 3),
        "atom_virial": (frames, atoms, 3, 3),
        "davg dstd": (-1, slots[2], 4),
        "descrpt net_deriv force_grad_net virial_grad_net": (*slots, 4),
        "descrpt_deriv": (*slots, 4, 3),
        "rij": (*slots, 3),
        "nlist": slots,
    }
    return data | {
        k: data[k].reshape(shape) for keys, shape in shapes.items() for k in keys.split()
    }


def environment(data):
    box = data["box"] if data["mesh"].size else None
    settings = {"rcut": data["rcut_r"], "rcut_smth": data["rcut_r_smth"], "sel": data["sel_a"]}
    run = quick_jit(partial(prod_env_mat_a, **settings))
    results = run(data["coord"], data["type"], box, data["davg"], data["dstd"])
    return [np.asarray(x) for x in results]


def expected(data):
    return [data[key] for key in ("descrpt", "descrpt_deriv", "rij", "nlist")]


def unnormalised(data, descrpt, deriv, rij, nlist):
    """The results without davg and dstd, which differ between the slots of tied neighbours."""
    mean, deviation = data["davg"][data["type"]], data["dstd"][data["type"]]
    return descrpt * deviation + mean, deriv * deviation[..., None], rij, nlist


@pytest.mark.parametrize("name", UNTIED)
def test_environment(shared, name):
    data = load(shared, name)
    for actual, wanted in zip(environment(data), expected(data), strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", TIED + CUT_THROUGH_A_TIE)
def test_environment_up_to_the_order_of_ties(shared, name):
    data = load(shared, name)
    ours, theirs = unnormalised(data, *environment(data)), unnormalised(data, *expected(data))
    atol = 1e-4 if name == "seed_smth58" else 1e-10  # deepmd-kit rounds its 5.8 to float32.
    assert_close(ours[0][..., 0], theirs[0][..., 0], atol=atol)
    assert_close(np.linalg.norm(ours[2], axis=-1), np.linalg.norm(theirs[2], axis=-1))
    if name in TIED:
        orders = [canonical_order(x[3], x[2], data["sel_a"]) for x in (ours, theirs)]
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_close(reorder(actual, orders[0]), reorder(wanted, orders[1]), atol=atol)


@quick_jit
def products(net_deriv, descrpt_deriv, rij, nlist, grad_force, grad_virial):
    force, force_back = jax.vjp(lambda x: prod_force_se_a(x, descrpt_deriv, nlist), net_deriv)
    virial, virial_back, atom_virial = jax.vjp(
        lambda x: prod_virial_se_a(x, descrpt_deriv, rij, nlist), net_deriv, has_aux=True
    )
    return {
        "force": force,
        "virial": virial,
        "atom_virial": atom_virial,
        "force_grad_net": force_back(grad_force)[0],
        "virial_grad_net": virial_back(grad_virial)[0],
    }


def product_inputs(data):
    keys = ("net_deriv", "descrpt_deriv", "rij", "nlist", "grad_force", "grad_virial")
    return [data[key] for key in keys]


@pytest.mark.parametrize("name", UNTIED + TIED + CUT_THROUGH_A_TIE)
def test_force_virial_and_their_transposes(shared, name):
    data = load(shared, name)
    for key, actual in products(*product_inputs(data)).items():
        assert_close(actual, data[key], err_msg=key)


def test_the_transposes_are_the_grad_primitives(shared):
    jaxpr = products.trace(*product_inputs(load(shared, "cluster"))).jaxpr
    names = {equation.primitive.name for equation in jaxpr.eqns}
    assert {f"prod_{x}_se_a{grad}" for x in ("force", "virial") for grad in ("", "_grad")} <= names
