"""Force constants beside differences of the energy by hand, and beside phonopy's and phono3py's."""

import itertools
import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

from jaxops.deepmd import DeepPot, InputError
from jaxops.deepmd.calculator import DP
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model, write_model
from tests.deepmd.potentials import assert_close, load, supercell
from tests.deepmd.training_runs import command

COORD, BOX, ATYPE = random_frame(natoms=3, ntypes=2)


def small_model(sel=(8, 8), **settings):
    return random_model(sel=sel, neuron=(3,), fitting=(4,), type_one_side=True, **settings)


def assert_slopes_of(force, constants, coord):
    """Along random directions, by central differences of fourth order."""
    one, other = np.random.default_rng(0).normal(size=(2, *coord.shape)) / np.sqrt(coord.size)
    stencil, step = {-2: 1 / 12, -1: -2 / 3, 1: 2 / 3, 2: -1 / 12}, 2e-3

    def slope(function, direction):
        return lambda x: (
            sum(c * function(x + n * step * direction) for n, c in stencil.items()) / step
        )

    if constants.ndim == 4:
        got, expected = np.einsum("ijab,jb->ia", constants, one), slope(force, one)(coord)
    else:
        got = np.einsum("ijkabc,jb,kc->ia", constants, one, other)
        expected = slope(slope(force, one), other)(coord)
    assert_close(got, -expected, 1e-6 * abs(expected).max())
    assert abs(constants.sum(axis=1)).max() < 1e-9


@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_crystal_of_repeated_cells_one_that_is_not_and_a_cluster(tmp_path, order):
    model = small_model(sel=(30, 30))
    pot, repeated = load(model, tmp_path), supercell(COORD, BOX, ATYPE, 2)
    nearly = repeated[0] + 1e-3 * (np.arange(24) == 5)[:, None], *repeated[1:]
    for coord, box, atype in (repeated, nearly, (repeated[0], None, repeated[2])):
        constants = pot.force_constants(coord, box, atype, order)
        assert constants.shape == (24,) * order + (3,) * order
        exact = lambda x: pot.eval(x, box, atype)[1][0]  # noqa: B023, E731
        assert_slopes_of(exact, constants, coord)
        picked = pot.force_constants(coord, box, atype, order, atoms=[7, 2])
        assert_close(picked, constants[[7, 2]], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "stretch"), [(3, 1.0), (2, 1.0), (2, 1.5)])
def test_a_crystal_with_screw_axes_also_if_the_model_prefers_an_axis(tmp_path, order, stretch):
    model, atoms = small_model(sel=(30, 30)), bulk("ZnO", "wurtzite", a=3.25, c=5.2) * (2, 2, 1)
    model.statistics["dstd"][..., 1] *= stretch
    atoms.rotate(40, (1, 2, 3), rotate_cell=True)
    pot, rest = load(model, tmp_path), (atoms.cell.array, [0, 1] * 8)
    constants = pot.force_constants(atoms.positions, *rest, order)
    assert_slopes_of(lambda x: pot.eval(x, *rest)[1][0], constants, atoms.positions)
    picked = pot.force_constants(atoms.positions, *rest, order, atoms=[7, 2])
    assert_close(picked, constants[[7, 2]], 1e-12)


def test_a_cell_so_small_that_atoms_see_their_own_images(tmp_path):
    model, box = small_model(sel=(30, 30)), BOX * 3.2 / np.linalg.norm(BOX, axis=1, keepdims=True)
    constants = load(model, tmp_path).force_constants(COORD, box, ATYPE)
    assert_slopes_of(lambda x: by_hand(model, x, box, ATYPE)[1], constants, COORD)


def test_more_neighbours_than_sel(tmp_path):
    model = small_model(sel=(1, 1))
    coord = np.array([[0, 0, 0], [1.2, 0, 0], [0.2, 1.5, 0], [0, 0.3, 1.7], [1.6, 1.4, 1.3]])
    with pytest.warns(UserWarning, match="sel = "):
        constants = load(model, tmp_path).force_constants(coord, None, [0, 1, 0, 1, 1])
    assert_slopes_of(
        lambda x: by_hand(model, x, None, np.array([0, 1, 0, 1, 1]))[1], constants, coord
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "order"), [("attention", 3), ("zbl", 2)])
def test_attention_parameters_and_a_short_range_table(name, order):
    folder = ROOT / f"tests/deepmd/stored/format-3-{name}"
    known = json.loads((folder / "expected.json").read_text())
    coord, rest = np.reshape(known["coord"], (-1, 3)), [known["box"], known["atype"]]
    pot = DeepPot(folder / "model.dp", exact=True)
    parameters = {key: known.get(key) for key in ("fparam", "aparam")}
    constants = pot.force_constants(coord, *rest, order, **parameters)
    assert_slopes_of(lambda x: pot.eval(x, *rest, **parameters)[1][0], constants, coord)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"order": 4}, "order must be 2 or 3, got 4"),
        ({"atoms": [3]}, r"atoms must be different indices from 0 to 2, got \[3\]"),
        ({"atoms": [1, 1]}, "atoms must be different"),
        ({"atoms": {0, 1}}, "atoms must be different indices"),
        ({"atoms": [0.5]}, "atoms must be different indices"),
        ({"coords": [COORD, COORD]}, "force_constants takes one frame, but coords has 2"),
        ({"coords": COORD[[0, 1, 0]]}, "atoms 0 and 2 coincide"),
        ({"coords": COORD * np.nan}, "atoms 0, 1, 2: .* finite"),
        ({"cell": 0 * BOX}, "singular"),
        ({"coords": np.ones((999, 3)), "atom_types": [0] * 999, "order": 3}, "201 GiB.* atoms="),
    ],
)
def test_bad_input_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        given = {"coords": COORD, "cell": BOX, "atom_types": ATYPE} | changes
        load(small_model(), tmp_path).force_constants(**given)


def forces_of(calculator, cells):
    frames = (Atoms(x.symbols, x.positions, cell=x.cell, pbc=True) for x in cells)
    return np.array([calculator.get_forces(atoms) for atoms in frames])


@pytest.mark.slow
def test_molybdenum_as_phonopy_and_phono3py_find_it(shared, tmp_path, monkeypatch, capsys):
    import phono3py
    import phonopy

    monkeypatch.chdir(tmp_path)
    model = shared / "deepmd/published/Mo.pb"
    ase.io.write("POSCAR", bulk("Mo", a=3.25))
    arguments = "-m", model, "--supercell", 3, 3, 2, "--order", 3, "--plot", "bands.png"
    assert command(tmp_path, "force-constants", *arguments) == 0
    assert "POSCAR is not relaxed" in capsys.readouterr().err
    assert (tmp_path / "bands.png").read_bytes().startswith(b"\x89PNG")
    as_read = {"symmetrize_fc": False, "is_compact_fc": True}
    second = phonopy.load("phonopy_params.yaml", **as_read)
    third = phono3py.load("phono3py.yaml", **as_read)
    ours = [second.force_constants, third.fc2, third.fc3]
    assert_close(phonopy.file_IO.parse_FORCE_CONSTANTS(), ours[0], 1e-12)
    assert max(abs(x.sum(axis=axis)).max() for x, axis in zip(ours, (1, 1, 2), strict=True)) < 1e-9

    calculator = DP(model, exact=True)
    second.generate_displacements(distance=1e-4, is_plusminus=True)
    second.forces = forces_of(calculator, second.supercells_with_displacements)
    second.produce_force_constants(calculate_full_force_constants=False)
    third.generate_displacements(distance=1e-4, is_plusminus=True)
    third.forces = forces_of(calculator, third.supercells_with_displacements)
    third.produce_fc3(is_compact_fc=True)
    for got, expected in zip(ours, [second.force_constants, third.fc2, third.fc3], strict=True):
        assert_close(got, expected, 1e-4 * abs(expected).max())


@pytest.mark.slow
def test_a_left_handed_cell_and_a_model_that_names_its_types_otherwise(tmp_path):
    import phonopy

    write_model(small_model(sel=(30, 30)), tmp_path / "model.dp")
    for name, order in (("left", [1, 0, 2]), ("right", [0, 1, 2])):
        atoms = bulk("Cu", a=4.2)
        atoms.cell = atoms.cell[order]
        ase.io.write(tmp_path / "poscar", atoms, format="vasp")
        arguments = "-s", "poscar", "--supercell", 2, 2, 2, "-t", "Cu", "Ag", "-o", name
        assert command(tmp_path, "force-constants", *arguments) == 0
    left, right = (phonopy.load(tmp_path / f"{x}/phonopy_params.yaml") for x in ("left", "right"))
    for phonons in (left, right):
        phonons.run_qpoints([[0.5, 0.5, 0]])
    assert abs(right.qpoints.frequencies).min() > 0.01
    assert_close(left.qpoints.frequencies, right.qpoints.frequencies, 1e-6)


@pytest.mark.slow
def test_the_command_keeps_earlier_files_and_names_a_bad_structure(tmp_path, capsys):
    write_model(small_model(sel=(30, 30)), tmp_path / "model.dp")
    (tmp_path / "FORCE_CONSTANTS").write_text("from DFT")
    ase.io.write(tmp_path / "POSCAR", Atoms("CH", [[0] * 3, [1.6] * 3], cell=[3.2] * 3, pbc=True))
    ase.io.write(tmp_path / "molecule.xyz", Atoms("C"))
    run = "force-constants", "--supercell", 1, 1, 2
    assert command(tmp_path, *run) == 0
    assert [x.read_text() for x in tmp_path.glob("*/FORCE_CONSTANTS")] == ["from DFT"]
    assert (tmp_path / "FORCE_CONSTANTS").read_text().split()[:2] == ["2", "4"]
    for name, message in itertools.zip_longest(("molecule.xyz", "none", "model.dp"), ["periodic"]):
        assert command(tmp_path, *run, "-s", name) == 1
        error = capsys.readouterr().err.splitlines()[-1]
        assert name in error and (message or "") in error
