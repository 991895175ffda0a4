"""Extended XYZ, ASE's trajectories and LAMMPS dumps, as ``jaxops-dp`` reads them."""

import contextlib
import re
import resource
import tempfile

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from numpy.testing import assert_allclose, assert_array_equal
from scipy.constants import Avogadro, electron_volt

from tests.deepmd.data.reading import BOHR, HARTREE, energy_of
from tests.deepmd.data_files import random_arrays, write_npy
from tests.deepmd.training_runs import command

WATER = """\
3
Lattice="5 0 0 1 4 0 0 0 2" Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5 \
stress="1 2 3 4 5 6" pbc="T T T"
O 0.00000000 0.00000000 0.00000000 0.10000000 0.20000000 0.30000000
H 1.00000000 0.00000000 0.00000000 0.40000000 0.50000000 0.60000000
H 0.00000000 1.00000000 0.00000000 0.70000000 0.80000000 0.90000000
"""
VIRIAL = -40.0 * np.array([[1, 6, 5], [6, 2, 4], [5, 4, 3]])
DUMP = """\
ITEM: TIMESTEP
10
ITEM: NUMBER OF ATOMS
2
ITEM: BOX BOUNDS xy xz yz pp pp pp
0 6 1
0 4 0
0 3 0
ITEM: ATOMS id type mass x y z fx fy fz
2 1 16.0 1 1 1 0 0 -1
1 2 1.008 2 1 1 0 0 1
"""
COORD, BOX = (
    np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]]),
    np.array([[5, 0, 0], [1, 4, 0], [0, 0, 2]]),
)
FORCES = np.arange(1, 10).reshape(3, 3) / 10
KCAL_PER_MOLE, BAR = 4184 / Avogadro / electron_volt, 1e-25 / electron_volt


def with_keys(keys):
    return WATER.replace("energy=", f"{keys} energy=")


def test_the_virial_is_minus_the_derivative_of_the_energy_by_strain(read, tmp_path):
    atoms = bulk("Cu", a=3.5).repeat((2, 1, 1))
    atoms.set_cell(atoms.cell @ [[1, 0.05, 0.02], [0, 1, -0.03], [0, 0, 1]], scale_atoms=True)
    atoms.rattle(0.1, seed=1)
    atoms.calc, atoms.constraints = EMT(), [FixAtoms([0])]
    atoms.get_stress()
    ase.io.write(tmp_path / "a.xyz", atoms)
    found = read((tmp_path / "a.xyz").read_text().replace("Cu", "O"))
    assert_allclose(found.force, atoms.get_forces(apply_constraint=False), atol=1e-8)

    def energy(strain):
        cell, positions = (x @ (np.eye(3) + strain) for x in (atoms.cell.array, atoms.positions))
        return EMT().get_potential_energy(Atoms("Cu2", positions, cell=cell, pbc=True))

    slopes = [(energy(step) - energy(-step)) / 2e-5 for step in 1e-5 * np.eye(9).reshape(9, 3, 3)]
    assert_allclose(found.virial.ravel(), -np.array(slopes), atol=1e-6)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "# énergies\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace(" ", "\t").rstrip(),
        str.lower,
        str.upper,
        lambda text: text.replace("1 2 3 4 5 6", "1 6 5 6 2 4 5 4 3"),
        lambda text: text.replace("stress=", 'virial="-40 -80 -120 -160 -200 -240" other='),
        lambda text: text.replace("energy=-1.5", "energy=7 free_energy=-0.15D1"),
        lambda text: text.replace("Lattice", "a=5'-end Lattice").replace("pbc", "b=3'-end pbc"),
        lambda text: text.replace("energy", 'size=5" range=[0,1) folder=C:\\ energy'),
        lambda text: text.replace("energy", "name= energy").replace("stress", 'note="" stress'),
        lambda text: text.replace("energy", """note="it's energy=3" by='A B' energy"""),
    ],
)
def test_xyz_as_people_save_it(read, resave):
    found = read(resave(WATER * 2))
    assert found.energy.tolist() == [-1.5] * 2
    assert_allclose(found.predicted, [energy_of("OHH", COORD, BOX)] * 2)
    assert_array_equal(found.force[3:], FORCES)
    assert_allclose(found.virial[1], VIRIAL, 1e-14)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1.5", "nan", "energy: nan is not a finite"),
        ("-1.5", "-1,5", r"the shape of energy is \(2,\)"),
        ("-1.5", "high", "energy: 'high' is not a number"),
        ("0.50000000", "inf", "forces, atom 1: inf"),
        ("0.50000000", "half", "it cannot be parsed .*half"),
        ("0.50000000", "", "line 9 has 6 entries, but each of the 3 atoms needs 7"),
        ("3\nL", "4\nL", "the file is cut short, after 3 of the frame's 4 atoms"),
        ("3\nL", "Water\nL", "line 6 is 'Water', but it must be the number of atoms"),
        ("0.90000000\n", "0.90", "line 10: the file seems cut short"),
        ("O 0", "C 0", r"atom 0 is C, which is not in the model's type_map \['O', 'H', 'D'\]"),
        ("4 5 6", "4", r"the shape of stress is \(4,\)"),
        ("0 0 2", "", "Lattice is .* nine numbers"),
        ("Lattice", "Cell", r"pbc is \[True, True, True\], but the cell is"),
        ("T T T", "no", "pbc is 'no'"),
        ("Lattice", "by=Bob,Lattice", "Lattice is inside quotes or part of another key"),
        ("pos", "coord", "Properties has .* no pos"),
        ("pbc", "weight=-1 pbc", "weight: -1 is not a finite number from 0"),
        ("pbc", "energy-unit=erg pbc", "the unit of energy, 'erg', is not known"),
        ("pbc", "units=lj pbc", "the unit of .*'lj', is not known"),
        ("pbc", "energy-unit=Ha pbc", "it states .* leave that of the force open; add force-unit="),
        ("pbc", "# CELL(abcABC): pbc", "its cell and units are in i-PI's notation"),
    ],
)
def test_a_fault_names_the_file_and_the_frame(refusal, old, new, message):
    assert re.search(f"data.xyz, frame 1: {message}", refusal(WATER + WATER.replace(old, new)))


def test_files_without_frames(refusal):
    assert "a.xyz: the file has no frames" in refusal("\n", "a.xyz")
    assert "a.traj, frame 0: it cannot be parsed" in refusal("words", "a.traj")
    for name in ("a.notes", "a.log", "a.out"):
        assert f"{name}, frame 0: its name and its first lines show no" in refusal("words", name)


@pytest.mark.parametrize(
    ("keys", "energy", "length", "force", "stress"),
    [
        (
            "energy-unit=hartree force-unit=Hartree/Bohr stress-unit=GPa",
            HARTREE,
            1,
            HARTREE / BOHR,
            1e4 * BAR,
        ),
        (
            "Energy_Units=Ry pos_unit=bohr",
            HARTREE / 2,
            BOHR,
            HARTREE / 2 / BOHR,
            HARTREE / 2 / BOHR**3,
        ),
        ("units=metal unit_cell=conventional formula_units=2", 1, 1, 1, 1),
        ("units=real", KCAL_PER_MOLE, 1, KCAL_PER_MOLE, KCAL_PER_MOLE),
        ('units="a.u."', HARTREE, BOHR, HARTREE / BOHR, HARTREE / BOHR**3),
        ('units="energy:meV length:Å"', 1e-3, 1, 1e-3, 1e-3),
        ('forces_unit="kcal mol-1 Å-1" stress_unit=eV/Å³ dipole_unit=D', 1, 1, KCAL_PER_MOLE, 1),
    ],
)
def test_each_frame_has_the_units_that_it_states(read, keys, energy, length, force, stress):
    text = with_keys(keys).replace("5 0 0 1 4 0 0 0 2", " ".join(map(str, BOX.ravel() / length)))
    found = read(text.replace("1.00000000", str(1 / length)) + WATER)
    assert_allclose(found.energy, [-1.5 * energy, -1.5], 1e-7)
    assert_allclose(found.force, np.vstack([FORCES * force, FORCES]), 1e-7)
    assert_allclose(found.virial, [VIRIAL * stress, VIRIAL], 1e-7)
    assert_allclose(found.predicted[0], energy_of("OHH", COORD, BOX), 1e-7)


def test_the_shared_hard_files(read, shared):
    def hard(name):
        return read((shared / "deepmd/hard" / name).read_text().replace("\nC ", "\nH "))

    found = hard("hartree.xyz")
    assert_allclose([found.energy[0], found.force[0, 0]], [-31.837, 1.0284], 5e-5)
    assert_allclose(hard("lammps_dump.xyz").virial[0], 0.9362 * np.eye(3), 5e-5)
    assert hard("apostrophe.xyz").energy.tolist() == [-1.5]


def test_the_kinetic_part_of_a_pressure_of_lammps_is_removed_or_the_pressure_is_named(read):
    # LAMMPS wrote this, and its "compute pressure NULL virial" gave the expected xx and xy.
    pressure = "19319.689 13283.057 8955.1 13283.057 8784.171 5855.647 8955.1 5855.647 4467.72"
    text = (
        f'2\nTimestep=0 Lattice="5 0 0 1 6 0 -0.5 0.7 7" Potential_energy=0.1 Temperature=300 '
        f'Stress="{pressure}" Properties=species:S:1:pos:R:3:vel:R:3:mass:R:1\n'
        "H 1 1 1 -3.51352 -3.00379 3.77702 12\nO 2.5 2 1.7 2.63514 2.25284 -2.83277 16\n"
    )
    assert_allclose(read(text).virial[0, 0, :2], np.array([19114.698, 13107.806]) * 210 * BAR, 1e-6)
    found = read(text.replace(":mass:", ":q:"))
    assert found.energy.tolist() == [0.1] and np.isnan(found.virial).all()
    assert "no virial in 1 frame (data.xyz, frame 0), since LAMMPS's Stress has a" in found.log


def test_labels_of_no_weight_and_isolated_atoms_are_left_out_and_named(read):
    lone = "1\nconfig_type=IsolatedAtom energy=-400\nO 0 0 0\n"
    found = read(
        lone + with_keys("config_weight=0") * 2 + with_keys("config_stress_weight=0") + WATER
    )
    assert found.energy.tolist() == [-1.5] * 2
    assert_allclose(found.virial, [np.full((3, 3), np.nan), VIRIAL])
    assert "weight from config_stress_weight" in found.log
    assert "left out 1 frame (data.xyz, frame 0), since an isolated atom" in found.log
    assert "left out 2 frames (data.xyz, frames 1-2), since the weight is 0" in found.log
    assert "no virial in 1 frame (data.xyz, frame 3), since its weight is 0" in found.log


def test_labels_under_other_keys(read, refusal):
    text = re.sub("(energy|forces|stress)", r"REF_\1", WATER)
    keys = "has the keys REF_energy, REF_stress, REF_forces"
    assert re.search(f"{keys}, and so no energy or force.*label_keys", refusal(text))
    message = refusal(text, "data.xyz", "--label-keys", "forces=dft_forces")
    assert re.search(f"under dft_forces, but no frame has that key.*{keys}", message)
    found = read(text, "data.xyz", "--label-keys", "energy=ref_energy")
    assert "no force in 1 frame (data.xyz, frame 0), since there is REF_forces" in found.log
    text = text.replace("pbc", 'energy=9 virial="0 0 0 0 0 0" pbc')
    found = read(text, "data.xyz", "--label-keys", "energy=REF_energy", "stress=REF_stress")
    assert found.energy.tolist() == [-1.5] and "passing over energy, virial" in found.log
    assert_allclose(found.virial[0], VIRIAL, 1e-14)


def test_frames_that_lack_a_label_of_others_are_named(read):
    text = WATER + WATER.replace("energy", "REF_energy") + WATER.replace("energy=-1.5", "")
    log = read(text).log
    assert "no energy in 1 frame (data.xyz, frame 1), since there is REF_energy" in log
    assert "no energy in 1 frame (data.xyz, frame 2)" in log
    log = read(text, "data.xyz", "--label-keys", "energy=REF_energy").log
    assert "no energy in 1 frame (data.xyz, frame 0), since there is energy" in log


def test_files_of_frames_in_a_searched_folder_are_named_unless_they_are_read(read, tmp_path):
    folder = write_npy(tmp_path / "all", random_arrays(1))
    for name, text in {"b.xyz": WATER, "c.log": " Entering Gaussian System", "d.log": "x"}.items():
        (folder / name).write_text(text)
    assert "passing over all/b.xyz, all/c.log: a folder" in read(None, "all").log
    assert "passing over all/c.log: a folder" in read(None, "all", "all/b.xyz").log


def test_species_need_not_be_elements(read, tmp_path):
    heavy = WATER.replace("H 1", "D 1")
    with_numbers = heavy.replace(":forces", ":Z:I:1:forces").replace("O 0", "OW 0")
    with_numbers = re.sub(
        r"(?m)^((O)?\w+( \S+){3})", lambda m: m[1] + (" 8" if m[2] else " 1"), with_numbers
    )
    assert_allclose(read(heavy + with_numbers).predicted, [energy_of("ODH", COORD, BOX)] * 2)
    named = DUMP.replace("mass", "element").replace("16.0", "D").replace("1.008", "O")
    expected = energy_of("OD", [[2, 1, 1], [1, 1, 1]], [[5, 0, 0], [1, 4, 0], [0, 0, 3]])
    assert_allclose(read(named, "dump").predicted, [expected])


@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False)])
def test_open_axes_are_open_and_the_stress_is_that_of_the_stated_cell(read, tmp_path, pbc):
    slab = fcc111("O", (1, 1, 3), a=4.0, vacuum=0.5)
    slab.pbc, slab.info = pbc, {"energy": 0.0, "stress": np.arange(6.0)}
    ase.io.write(tmp_path / "slab.traj", slab)
    found = read(None, "slab.traj")
    far_apart = slab.cell.array * np.where(pbc, 1, 20)[:, None]
    assert_allclose(found.predicted, [energy_of("OOO", slab.positions, far_apart)])
    assert_allclose(found.stress[0], [[0, 5, 4], [5, 1, 3], [4, 3, 2]])


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_dump_numbers_types_as_the_model_does(read, refusal, line_end):
    found = read((DUMP * 2).replace("\n", line_end), "0.lammpstrj")
    expected = energy_of("HO", [[2, 1, 1], [1, 1, 1]], [[5, 0, 0], [1, 4, 0], [0, 0, 3]])
    assert_allclose(found.predicted, [expected] * 2)
    assert np.isnan(found.energy).all()
    assert_allclose(found.force[:2, 2], [1, -1], 1e-6)
    message = refusal(DUMP.replace("1 2 1.008", "1 4 1.008"), "a.dump")
    assert "frame 0: atom 0 has type 4, but the model's types" in message
    assert "line 5 must end in the three" in refusal(DUMP.replace(" pp pp pp", ""), "old.dump")


def test_a_dump_whose_elements_are_lammps_default_is_refused(refusal):
    by_type = DUMP.replace("mass", "element").replace("16.0", "C").replace("1.008", "C")
    by_mass = (
        DUMP.replace("type", "element").replace("2 1 16", "2 C 16").replace("1 2 1.", "1 C 1.")
    )
    one_by_one = by_type.replace("1 2 C", "1 1 C") + by_type.replace("2 1 C", "2 2 C")
    for text in (by_type, by_mass, one_by_one):
        assert "without dump_modify element" in refusal(text, "a.dump")
    carbon = by_mass.replace("16.0", "12.011").replace("1.008", "13.003")
    assert "atom 0 is C, which is not in the model's" in refusal(carbon, "a.dump")


def test_a_dump_without_a_model_has_numbered_types(tmp_path, capsys):
    (tmp_path / "a.dump").write_text(DUMP)
    assert command(tmp_path, "neighbor-stat", "-s", "a.dump", "-r", 2) == 0
    assert "['Type_0', 'Type_1']" in "".join(capsys.readouterr())


def test_a_dump_that_is_cut_anywhere_in_a_frame_is_refused(tmp_path, capsys):
    for size in range(1, len(DUMP), 3):
        (tmp_path / "md.dump").write_text(DUMP + DUMP[:size])
        assert command(tmp_path, "neighbor-stat", "-s", "md.dump", "-r", 2) == 1
        assert "md.dump, frame 1: " in capsys.readouterr().err


@pytest.mark.parametrize("frames", [35, 100])  # The limit falls in the last write, or before it.
def test_a_full_temporary_folder_is_named(tmp_path, capsys, frames):
    (tmp_path / "a.xyz").write_text(WATER * frames)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (35 * 26 * 8 - 20, limits[1]))
        status = command(tmp_path, "neighbor-stat", "-s", "a.xyz", "-r", 2)
    assert status == 1
    assert (
        f"frame 34: cannot keep the parsed frames in {tempfile.gettempdir()}"
        in capsys.readouterr().err
    )
