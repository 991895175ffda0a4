"""DeepPot.eval_pairs on ASE's neighbour lists, against the energy worked out by hand."""

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

from jaxops.deepmd import DeepPot, InputError
from tests.compiling import compilations, full_compilation, quick_compilation, warnings_are_errors
from tests.deepmd.model_by_hand import (
    atom_energies_by_hand,
    by_hand,
    random_frame,
    random_model,
    write_model,
)
from tests.deepmd.potentials import assert_close, load, supercell

pytestmark = warnings_are_errors

COORD, BOX, ATYPE = FRAME = random_frame()
MODEL = random_model()


@pytest.fixture(scope="module", autouse=True)
def _quickly():
    with quick_compilation():
        yield


@pytest.fixture(scope="module")
def pot(tmp_path_factory):
    return load(MODEL, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected():
    return by_hand(MODEL, *FRAME)


def pairs_of(coord, box, cutoff=3.5):
    return neighbor_list("ijD", Atoms(positions=coord, cell=box, pbc=True), cutoff)


def evaluated(pot, atype, centre, neighbor, rij):
    """Atom energies, forces and the virial, by the rules of the docstring."""
    energies, gradient = pot.eval_pairs(rij, centre, atype, atype[neighbor])
    assert energies.dtype == gradient.dtype == np.float64 and gradient.flags.writeable
    force = np.zeros((len(atype), 3))
    np.add.at(force, centre, gradient)
    np.add.at(force, neighbor, -gradient)
    return energies, force, (-gradient.T @ rij).ravel()


def assert_matches(results, expected, tolerance=1e-9):
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, tolerance)


@pytest.mark.parametrize("cutoff", [3.5, 9.0])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_pairs_come_in_any_order_and_may_lie_beyond_the_cutoff(pot, expected, cutoff, is_shuffled):
    pairs = pairs_of(COORD, BOX, cutoff)
    if is_shuffled:
        order = np.random.default_rng(0).permutation(len(pairs[0]))
        pairs = [array[order] for array in pairs]
    assert_matches(evaluated(pot, ATYPE, *pairs), expected)


def test_lists_and_names_will_do(pot, expected):
    centre, neighbor, rij = pairs_of(COORD, BOX)
    names = np.array(["C", "H", "O"])[ATYPE]
    arguments = rij, centre, names, names[neighbor]
    energies, _ = pot.eval_pairs(*(array.tolist() for array in arguments))
    assert_close(energies, expected[0])


def test_there_may_be_no_pairs_or_no_atoms(pot):
    alone = atom_energies_by_hand(MODEL, 10 * np.eye(3), None, np.array([2, 0, 1])).real
    assert_matches(pot.eval_pairs([], [], [2, 0, 1], []), (alone, np.zeros((0, 3))))
    far = [[0, 3.5, 0], [1e200, 0, 0]]
    assert_matches(pot.eval_pairs(far, [1, 0], [2, 0, 1], [0, 0]), (alone, np.zeros((2, 3))))
    assert_matches(pot.eval_pairs([], [], [], []), (np.zeros(0), np.zeros((0, 3))))


def test_drifting_sizes_compile_nothing(pot, expected):
    evaluated(pot, ATYPE, *pairs_of(COORD, BOX))
    coord, box, atype = supercell(*FRAME, 4)
    centre, neighbor, rij = pairs_of(coord, box, 4.0)
    with compilations() as compiled:
        for natoms in (5, 96, 97, 768, 300):
            own = centre < natoms
            energies, _ = pot.eval_pairs(
                rij[own], centre[own], atype[:natoms], atype[neighbor[own]]
            )
            assert_close(energies, np.resize(expected[0], natoms))
    assert not compiled


@pytest.mark.slow
def test_capacities_grow_and_an_overflow_of_sel_warns(tmp_path, expected):
    pot = load(MODEL, tmp_path)
    evaluated(pot, ATYPE, *pairs_of(COORD, BOX))
    coord, box, atype = random_frame(natoms=27)
    dense = 0.8 * coord, 0.8 * box, atype
    energies, force, virial = by_hand(MODEL, *dense)
    coord, box, atype = supercell(*dense, 4)
    pairs = pairs_of(coord, box)
    assert np.bincount(pairs[0]).max() > sum(pot.get_sel()) and len(atype) > 1024
    with pytest.warns(UserWarning, match=r"sel = \[10, 11, 12\] is too small") as caught:
        results = evaluated(pot, atype, *pairs)
    assert [warning.filename for warning in caught] == [__file__]
    assert_matches(results, (np.tile(energies, 64), np.tile(force, (64, 1)), 64 * virial))
    with compilations() as compiled:
        assert_matches(evaluated(pot, ATYPE, *pairs_of(COORD, BOX)), expected)
    assert not compiled


def test_a_float32_model_with_its_table_keeps_the_bias_in_float64(tmp_path):
    model = random_model(dtype="float32")
    write_model(model, tmp_path / "model.dp")
    with full_compilation():  # The tolerance is that of the rounding which users get.
        results = evaluated(DeepPot(tmp_path / "model.dp"), ATYPE, *pairs_of(COORD, BOX))
    assert np.spacing(np.float32(np.abs(model.bias).max())) > 1e-5
    assert_matches(results, by_hand(model, *FRAME), 3e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rij": np.ones((2, 2))}, r"rij has shape \(2, 2\); it must be \(pairs, 3\)"),
        ({"rij": np.ones(3)}, r"rij has shape \(3,\)"),
        ({"rij": np.ones((2, 3), complex)}, "rij must hold real numbers"),
        ({"rij": [[1, 1, 1], [1, np.nan, 1]]}, r"pair 1, of centre 0, is \[1.0, nan, 1.0\]"),
        ({"rij": [[np.inf, 1, 1], [1, 1, 1]]}, r"pair 0, of centre 1, is \[inf"),
        ({"rij": [[1, 1, 1], [0, 0, 0]]}, "pair 1, of centre 0, coincide"),
        ({"centre": [0]}, r"centre has shape \(1,\); it must be \(2,\)"),
        ({"centre": [0.0, 1.0]}, "centre must hold integers"),
        ({"centre": [0, 2]}, "pair 1 has centre 2, but atom_types has 2 atoms"),
        ({"centre": [-1, 0]}, "pair 0 has centre -1"),
        ({"atom_types": [[0, 1]]}, r"atom_types has shape \(1, 2\)"),
        ({"atom_types": [0, -1]}, "atom_types: atom 1 has type -1"),
        ({"neighbor_types": [0, 1, 2]}, r"neighbor_types has shape \(3,\)"),
        ({"neighbor_types": [3, 0]}, "neighbor_types: pair 0 has type 3, but .* 0 to 2"),
        ({"neighbor_types": ["H", "Xe"]}, "neighbor_types: pair 1 has type 'Xe'"),
    ],
)
def test_bad_arguments_are_named(pot, change, message):
    good = {"rij": np.ones((2, 3)), "centre": [1, 0], "atom_types": [0, 1]}
    with pytest.raises(InputError, match=message):
        pot.eval_pairs(**good | {"neighbor_types": [0, 1]} | change)


def test_a_heap_of_neighbours_is_refused(pot):
    zeros = np.zeros(10**5 + 1, int)
    with pytest.raises(InputError, match="centre 0 has more than the limit of"):
        pot.eval_pairs(np.ones((len(zeros), 3)), zeros, [0], zeros)
