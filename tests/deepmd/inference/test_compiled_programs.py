"""Like models share their compiled programs, and dropped models leave none behind."""

import gc

import jax
import pytest
from ase import Atoms

from jaxops.deepmd import DeepPot
from jaxops.deepmd.calculator import DP
from tests.compiling import compilations
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    random_frame,
    random_model,
    write_model,
)
from tests.deepmd.potentials import assert_close, load

pytestmark = pytest.mark.slow

COORD, BOX, ATYPE = random_frame(natoms=4, ntypes=1)


@pytest.fixture(scope="module")
def _kept_programs():
    """These tests are about when programs go."""


def tiny_model(width=3, **settings):
    return random_model(sel=(4,), neuron=(width,), fitting=(3,), **settings)


def use_the_calculator(path):
    Atoms("C4", COORD, calculator=DP(path)).get_forces()


def use_the_energy_function(path):
    pot = DeepPot(path)
    jax.grad(pot.energy_function(COORD, None, ATYPE), 1)(pot.params, COORD, None)


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("use", [use_the_calculator, use_the_energy_function])
def test_dropped_models_leave_no_programs(x64, tmp_path, use):
    live = []
    for width, rcut in [(3, 3.0625), (5, 3.125)]:
        write_model(tiny_model(width, rcut=rcut), tmp_path / "model.dp")
        use(tmp_path / "model.dp")
        with_the_latest = live_programs()
        load(tiny_model(), tmp_path)  # Opening another kind of model lets go of the latest.
        live.append(live_programs())
        assert live[-1] < with_the_latest
    assert live[1] <= live[0]


def test_like_models_compile_once(tmp_path):
    """One at a time, and as a committee whose first member goes and beside which others open."""
    models = [tiny_model(seed=seed) for seed in range(3)]
    load(models[0], tmp_path).eval(COORD, None, ATYPE)
    gc.collect()
    committee = [load(model, tmp_path) for model in models]
    load(tiny_model(rcut=3.25), tmp_path)
    del committee[0]
    gc.collect()
    committee.insert(0, load(models[0], tmp_path))
    with compilations() as compiled:
        energies = [pot.eval(COORD, None, ATYPE)[0].item() for pot in committee]
    assert not compiled
    wanted = [atom_energies_by_hand(model, COORD, None, ATYPE).real.sum() for model in models]
    assert_close(energies, wanted)
