"""The ASE calculator, and dynamics with it."""

import pickle
import runpy
from types import MappingProxyType

import ase.io
import jax
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from jaxops.deepmd import InputError
from jaxops.deepmd.calculator import DP
from tests.checkout import ROOT
from tests.compiling import compilations, full_compilation
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    by_hand,
    random_frame,
    random_model,
    write_model,
)
from tests.deepmd.potentials import assert_close

COORD, BOX, ATYPE = random_frame()
EXAMPLE = ROOT / "examples/nve_dynamics.py"


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.dp"
    write_model(model, path)
    return path


@pytest.fixture
def atoms(path):
    return Atoms(["CHO"[kind] for kind in ATYPE], COORD, cell=BOX, pbc=True, calculator=DP(path))


def test_every_property(model, atoms):
    energies, force, virial = by_hand(model, COORD, BOX, ATYPE, reach=1)
    stress = -virial[[0, 4, 8, 5, 2, 1]] / np.linalg.det(BOX)
    assert_close(atoms.get_potential_energy(), energies.sum())
    assert_close(atoms.get_potential_energy(force_consistent=True), energies.sum())
    assert_close(atoms.get_forces(), force)
    assert_close(atoms.calc.get_property("virial", atoms), virial.reshape(3, 3))
    assert_close(atoms.get_stress(), stress)
    assert_close(atoms.get_properties(["forces"])["forces"], force)
    assert_close(atoms.get_potential_energies(), energies)
    assert_close(atoms.get_stresses().sum(axis=0), stress)


@pytest.mark.parametrize("pbc", [(1, 1, 0), (0, 1, 0)])
@pytest.mark.parametrize("has_vectors", [True, False])
def test_an_open_axis_is_open_however_thin_its_vacuum(model, atoms, pbc, has_vectors):
    is_open = ~np.array(pbc, bool)[:, None]
    _, force, virial = by_hand(model, COORD, np.where(is_open, 50 * BOX, BOX), ATYPE, reach=1)
    atoms.pbc, atoms.cell = pbc, np.where(is_open, has_vectors * BOX, BOX)
    assert_close(atoms.get_forces(), force)
    if has_vectors:
        assert_close(atoms.get_stress(), -virial[[0, 4, 8, 5, 2, 1]] / np.linalg.det(BOX))
    else:
        with pytest.raises(PropertyNotImplementedError, match="three vectors"):
            atoms.get_stress()


def test_a_pickled_calculator_gives_the_same_bits_without_the_file(model, atoms, tmp_path):
    write_model(model, path := tmp_path / "gone.dp")
    atoms.calc = DP(path)
    atoms.get_forces()
    path.unlink()
    other = pickle.loads(pickle.dumps(atoms))
    for each in (atoms, other):
        each.rattle(0.01, seed=1)
    np.testing.assert_array_equal(other.get_forces(), atoms.get_forces())


def test_setting_the_model_loads_it_and_trajectories_record_it(atoms, tmp_path):
    atoms.get_forces()
    write_model(other := random_model(seed=5), path := tmp_path / "other.dp")
    atoms.calc.set(model=path)
    assert_close(atoms.get_forces(), by_hand(other, COORD, BOX, ATYPE, reach=1)[1])
    with pytest.raises(InputError, match=r"absent\.dp"):
        atoms.calc.set(model="absent.dp")
    atoms.write(tmp_path / "atoms.traj")
    assert ase.io.read(tmp_path / "atoms.traj").calc.parameters["model"] == str(path)


def test_other_settings_leave_the_loaded_model_in_place(model, atoms, tmp_path):
    write_model(model, path := tmp_path / "model.dp")
    atoms.calc = DP(path)
    write_model(random_model(seed=5), path)
    atoms.calc.set(type_dict=MappingProxyType({"C": 0, "H": 1, "O": 2}), exact=True)
    assert_close(atoms.get_forces(), by_hand(model, COORD, BOX, ATYPE, reach=1)[1])
    atoms.write(tmp_path / "atoms.traj")
    assert ase.io.read(tmp_path / "atoms.traj").calc.parameters["exact"] is True


def test_a_misspelt_setting_is_refused(path):
    with pytest.raises(InputError, match="but got typedict"):
        DP(path, typedict={"O": 0})
    assert DP(path, head=None, neighbor_list=None).type_dict == {"C": 0, "H": 1, "O": 2}


def test_a_type_dict_that_is_misplaced_or_contradicts_the_model(path):
    with pytest.raises(InputError, match="pass type_dict by keyword"):
        DP(path, {"C": 0})
    with pytest.raises(InputError, match="type_dict must map each symbol"):
        DP(path, type_dict=["C", "H", "O"])
    with pytest.warns(UserWarning, match="type_dict makes O type 0, but the model has it as 2"):
        DP(path, type_dict={"O": 0})


def test_open_boundaries_ignore_the_cell_and_have_no_stress(model, atoms):
    atoms.get_stress()
    atoms.pbc = False
    energies = atom_energies_by_hand(model, COORD, None, ATYPE).real
    assert_close(atoms.get_potential_energy(), energies.sum())
    with pytest.raises(PropertyNotImplementedError, match="periodic"):
        atoms.get_stress()


def test_type_dict_renames_the_types(path, atoms):
    renamed = Atoms(np.array([14, 1, 16])[ATYPE], COORD, cell=BOX, pbc=True)
    renamed.calc = DP(model=path)
    with pytest.raises(InputError, match=r"is S, which is not among .*\['C', 'H', 'O'\]"):
        renamed.get_forces()
    renamed.calc = DP(model=path, type_dict={"Si": 0, "H": 1, "S": 2})
    assert_close(renamed.get_forces(), atoms.get_forces())


def test_refused_atoms_leave_no_stale_result(atoms):
    atoms.get_forces()
    atoms.positions[3] = atoms.positions[2]
    for _ in range(2):
        with pytest.raises(InputError, match="atoms 2 and 3 coincide"):
            atoms.get_forces()


def test_moving_the_atoms_and_the_cell_compiles_nothing(atoms):
    energies = {atoms.get_potential_energy()}
    with compilations() as compiled:
        for seed in range(10):
            atoms.rattle(0.02, seed=seed)
            atoms.set_cell(atoms.cell @ [[1.01, 0.01, 0], [0, 0.995, 0], [0, 0, 1.005]], True)
            energies.add(atoms.get_potential_energy())
    assert len(energies) == 11
    assert not compiled
    with compilations() as compiled:
        jax.jit(lambda: 0)()
    assert compiled  # The counter does count.


@pytest.mark.parametrize(("speed", "strain"), [(0.04, 0), (0, -0.012), (0.02, 0.01)])
def test_the_kept_neighbour_list_changes_no_result(atoms, speed, strain):
    velocity = np.random.default_rng(0).uniform(-speed, speed, COORD.shape)
    deform = np.eye(3) + strain * np.array([[1, 0.5, 0], [0, -0.5, 0], [0, 0.3, 0.5]])
    for _ in range(20):
        _, force, virial = atoms.calc.dp.eval(atoms.positions, atoms.cell.array, ATYPE)
        assert_close(atoms.get_forces(), force[0], 1e-12)
        assert_close(atoms.calc.results["virial"].ravel(), virial[0], 1e-12)
        atoms.positions += velocity
        atoms.set_cell(atoms.cell @ deform, scale_atoms=True)


def test_a_kept_list_follows_wrapped_atoms_and_swapped_types(model, atoms):
    atoms.get_forces()
    atoms.wrap()
    assert not np.allclose(atoms.positions, COORD)
    assert_close(atoms.get_forces(), by_hand(model, COORD, BOX, ATYPE, reach=1)[1])
    atoms.numbers = np.roll(atoms.numbers, 1)
    assert_close(atoms.get_forces(), by_hand(model, COORD, BOX, np.roll(ATYPE, 1), reach=1)[1])


@full_compilation()
@pytest.mark.slow
def test_the_example_conserves_energy(shared, capsys):
    """Verlet's error is of second order in the step, but only if the forces are the gradient."""
    main = runpy.run_path(str(EXAMPLE))["main"]
    model = str(shared / "deepmd/models/water_full.dp")
    drifts = []
    for timestep, steps, interval in [("0.25", "24", "1"), ("0.125", "48", "2")]:
        options = ["--timestep", timestep, "--steps", steps, "--interval", interval]
        main([model, "--per-side", "2", *options])
        _, potential, _, total = np.loadtxt(capsys.readouterr().out.splitlines(), unpack=True)
        assert np.ptp(potential) > 0.1
        assert np.ptp(total) < 0.01 * np.ptp(potential)
        drifts.append(np.ptp(total))
    assert drifts[0] / drifts[1] == pytest.approx(4, rel=0.05)
