"""No setting of the calling program changes a result, at any entry point."""

import contextlib
import pickle

import jax
import numpy as np
import pytest
from ase import Atoms

import jaxops
from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd.calculator import DP
from tests.compiling import warnings_are_errors
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model, write_model
from tests.deepmd.potentials import assert_close

pytestmark = warnings_are_errors

COORD, BOX, ATYPE = random_frame(natoms=6, ntypes=2)

SETTINGS = {
    "no_grad": jaxops.no_grad,
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "matmul precision": lambda: jax.default_matmul_precision("BF16_BF16_BF16"),
    "old threefry": lambda: jax.threefry_partitionable(False),
    "NumPy's errors": lambda: np.errstate(all="raise"),
    "enable_checks": lambda: jax.enable_checks(True),
    "checking_leaks": jax.checking_leaks,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((2,), ("x",))),
}


def small_model():
    return random_model(sel=(8, 8), neuron=(3,), fitting=(4,), type_one_side=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_model(small_model(), path := tmp_path_factory.mktemp("model") / "model.dp")
    return path


@pytest.fixture(scope="module")
def expected():
    energies, force, virial = by_hand(small_model(), COORD, BOX, ATYPE)
    return energies.sum(), force, virial


@contextlib.contextmanager
def under(*names):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(SETTINGS[name]())
        yield


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_eval_a_pickle_and_the_calculator(path, expected, setting):
    atoms = Atoms(["CH"[kind] for kind in ATYPE], COORD, cell=BOX, pbc=True)
    with under(setting):
        pot = DeepPot(path)
        results = [p.eval(COORD, BOX, ATYPE) for p in (pot, pickle.loads(pickle.dumps(pot)))]
        with pytest.raises(InputError, match="atoms 0 and 5 coincide"):
            pot.eval(COORD[[0, 1, 2, 3, 4, 0]], BOX, ATYPE)
        atoms.calc = DP(path, exact=True)
        names = "energy", "forces", "virial"
        results.append([np.asarray(atoms.calc.get_property(name, atoms)) for name in names])
    for result in results:
        for actual, wanted in zip(result, expected, strict=True):
            assert_close(actual.reshape(wanted.shape), wanted, 1e-6)


EAGER = ["disable_jit", "transfer_guard"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[name for name in SETTINGS if name not in EAGER], EAGER])
def test_the_energy_function_and_its_gradient(x64, path, expected, settings):
    with under(*settings):
        pot = DeepPot(path)
        energy = pot.energy_function(COORD, BOX, ATYPE)
        arguments = jax.device_put((pot.params, COORD, BOX))
        if settings == EAGER:  # The gradient would be compiled one operation at a time.
            value = energy(*arguments)
        else:
            value, gradient = jax.jit(jax.value_and_grad(energy, 1))(*arguments)
            assert_close(-jax.device_get(gradient), expected[1])
    assert_close(value, expected[0])


def test_no_grad_as_a_decorator_still_stops_the_energys_gradient(x64, path):
    pot = DeepPot(path)
    energy = jaxops.no_grad()(pot.energy_function(COORD, BOX, ATYPE))
    assert not jax.jit(jax.grad(energy, 1))(pot.params, COORD, BOX).any()


def test_the_callers_settings_come_back_even_after_an_error(path):
    with under("no_grad", "strict ranks"):
        with pytest.raises(InputError, match="singular"):
            DeepPot(path).eval(COORD, 0 * BOX, ATYPE)
        assert not jaxops.is_grad_enabled()
        assert jax.config.jax_numpy_rank_promotion == "raise"


@pytest.mark.slow
def test_deepmd_kits_forces_with_gradients_off_and_strict_promotion(shared):
    reference = np.load(shared / "deepmd/models/two_side_eval.npz")
    frames = (reference[key] for key in ("coord", "box", "atype"))
    with under("no_grad", "strict dtypes", "strict ranks"):
        force = DeepPot(shared / "deepmd/models/two_side.dp", exact=True).eval(*frames)[1]
    assert_close(force, reference["force"])
