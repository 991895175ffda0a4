"""Extended XYZ, ASE's trajectories and LAMMPS dumps as systems."""

import gzip
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose, assert_array_equal

from jaxops.deepmd._config.document import parse_input
from jaxops.deepmd._data import find_systems, load_data, system_groups
from jaxops.deepmd._errors import InputError
from tests.deepmd.data_files import random_arrays, write_npy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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


def read(path, type_map=("O", "H"), **options):
    (group,) = system_groups(find_systems(path, type_map, **options))
    return list(group.chunks())


def saved(folder, text, name="data.xyz"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def mixed_file(path):
    """Seven frames of four kinds, whose energies count them."""
    kinds = [("OH2", True), ("H2", True), ("HO2", True), ("OH2", False), ("H2", True)]
    images = []
    for number, (formula, pbc) in enumerate([*kinds, kinds[0], kinds[0]]):
        atoms = Atoms(formula, cell=[5, 5, 5], pbc=pbc)
        atoms.positions = np.random.default_rng(number).uniform(0, 5, (len(atoms), 3))
        forces = {} if number == 5 else {"forces": atoms.positions - 1}
        atoms.calc = SinglePointCalculator(atoms, energy=float(number), **forces)
        images.append(atoms)
    ase.io.write(path, images)
    return images


def load(**section):
    model = {"type_map": ["O", "H"], "descriptor": {}, "fitting_net": {}}
    validation = {"systems": section["systems"]}
    run = {"numb_steps": 1, "training_data": section, "validation_data": validation}
    document = {"model": model, "learning_rate": {"start_lr": 1e-3}, "training": run}
    return load_data(parse_input(document))


@pytest.mark.parametrize("name", ["a@1.extxyz", "OUTCAR.xyz.gz", "mysql.traj", "a.db"])
def test_frames_of_any_kind_share_a_file_and_keep_their_order(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    plain = tmp_path / ("plain.xyz" if "xyz" in name else f"plain.{name.partition('.')[2]}")
    images = mixed_file(plain)
    content = plain.read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    systems = find_systems(name, ["H", "O"])
    assert [system.name.removeprefix(name) for system in systems] == [
        *(" (3 atoms)", " (2 atoms)", " (3 atoms, no cell)", " (3 atoms, no force)")
    ]
    assert systems[1].read(0, np.array([1, 0])).where(0) == f"{name} (2 atoms), frame 4"
    (group,) = system_groups(systems)
    assert [frames.index.tolist() for frames in group.chunks(3)] == [[0], [1], [2]]
    for number, (frames, atoms) in enumerate(zip(group.chunks(), images, strict=True)):
        assert frames.energy.tolist() == frames.index.tolist() == [number]
        assert_array_equal(frames.atype[0], atoms.numbers == 8)
        assert_allclose(frames.coord[0], atoms.positions, atol=1e-8)
        assert (frames.box is None, frames.force is None) == (number == 3, number == 5)
    chosen = [f.energy.tolist() for f in group.shuffled_chunks(np.random.RandomState(0), 3)]
    assert sorted(np.concatenate(chosen)) == sorted(np.random.RandomState(0).permutation(7)[:3])


def test_the_virial_is_minus_the_derivative_of_the_energy_by_strain(tmp_path):
    atoms = bulk("Cu", a=3.5).repeat((2, 1, 1))
    atoms.set_cell(atoms.cell @ [[1, 0.05, 0.02], [0, 1, -0.03], [0, 0, 1]], scale_atoms=True)
    atoms.rattle(0.1, seed=1)
    atoms.calc, atoms.constraints = EMT(), [FixAtoms([0])]
    atoms.get_stress()
    ase.io.write(tmp_path / "a.xyz", atoms)
    (frames,) = read(tmp_path / "a.xyz", ["Cu"])
    assert_allclose(frames.force[0], atoms.get_forces(apply_constraint=False), atol=1e-8)

    def energy(strain):
        cell, positions = (x @ (np.eye(3) + strain) for x in (atoms.cell.array, atoms.positions))
        return EMT().get_potential_energy(Atoms("Cu2", positions, cell=cell, pbc=True))

    slopes = [(energy(step) - energy(-step)) / 2e-5 for step in 1e-5 * np.eye(9).reshape(9, 3, 3)]
    assert_allclose(frames.virial.ravel(), -np.array(slopes), atol=1e-6)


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
    ],
)
def test_xyz_as_people_save_it(tmp_path, resave):
    (frames,) = read(saved(tmp_path, resave(WATER * 2)))
    assert frames.energy.tolist() == [-1.5] * 2 and frames.atype.tolist() == [[0, 1, 1]] * 2
    assert frames.box[1].tolist() == [[5, 0, 0], [1, 4, 0], [0, 0, 2]]
    assert_array_equal(frames.force[1].ravel(), np.arange(1, 10) / 10)
    assert_allclose(frames.virial[1], VIRIAL, 1e-14)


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
        ("O 0", "C 0", r"atom 0 is C, which is not in the model's type_map \['O', 'H'\]"),
        ("4 5 6", "4", r"the shape of stress is \(4,\)"),
        ("0 0 2", "", "Lattice is .* nine numbers"),
        ("Lattice", "Cell", r"pbc is \[True, True, True\], but the cell is"),
        ("T T T", "no", "pbc is 'no'"),
        ("Lattice", "by=Bob,Lattice", "Lattice is inside quotes or part of another key"),
        ("pos", "coord", "Properties has .* no pos"),
    ],
)
def test_a_fault_names_the_file_and_the_frame(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"data.xyz, frame 1: {message}"):
        read(saved(tmp_path, WATER + WATER.replace(old, new)))


def test_files_without_frames(tmp_path):
    for name, text, message in (
        ("a.xyz", "\n", "a.xyz: the file has no frames"),
        ("a.notes", "words", "a.notes.* show no known format"),
        ("a.traj", "words", "a.traj, frame 0: it cannot be parsed"),
    ):
        with pytest.raises(InputError, match=message):
            read(saved(tmp_path, text, name))


def test_labels_under_other_keys(tmp_path):
    path = saved(tmp_path, re.sub("(energy|forces|stress)", r"REF_\1", WATER))
    found = "has the keys REF_energy, REF_stress, REF_forces"
    with pytest.raises(InputError, match=f"{found}, and so no energy or force.*label_keys"):
        load(systems=str(path))
    with pytest.raises(InputError, match=f"under dft_forces, but no frame has that key.*{found}"):
        load(systems=str(path), label_keys={"forces": "dft_forces"})
    with pytest.raises(InputError, match=r"training_data\.label_keys is .* any of energy, force"):
        load(systems=str(path), label_keys={"dipole": "mu"})
    with pytest.warns(UserWarning, match="no force in 1 frame .* there is REF_forces"):
        load(systems=str(path), label_keys={"energy": "REF_energy"})
    saved(tmp_path, path.read_text().replace("pbc", 'energy=9 virial="0 0 0 0 0 0" pbc'))
    data = load(
        systems=str(path), label_keys={"energy": ["E", "REF_energy"], "force": "ref_forces"}
    )
    assert [s.read(np.array([0])).energy[0] for s in (data.training, data.validation)] == [-1.5] * 2
    keys = (("stress", ("REF_stress",)),)
    assert_allclose(read(path, labels={"virial"}, label_keys=keys)[0].virial[0], VIRIAL, 1e-14)


def test_a_file_is_one_entry_of_the_lists_in_an_input(tmp_path):
    mixed_file(tmp_path / "a.xyz")
    systems = [str(tmp_path / "a.xyz"), str(write_npy(tmp_path / "b", random_arrays()))]
    stream = load(systems=systems, batch_size=[1, 2], sys_probs=[0.7, 0.3]).training
    assert stream.batch_sizes == (1, 1, 1, 1, 2)
    assert_allclose(stream.probabilities, [0.3, 0.2, 0.1, 0.1, 0.3])
    stream = load(systems=systems, batch_size=1, auto_prob="prob_uniform").training
    assert_allclose(stream.probabilities, np.array([3, 2, 1, 1, 7]) / 14)
    with pytest.raises(InputError, match=r"each of the 2 systems found \(.*a.xyz, .*b\)"):
        load(systems=systems, batch_size=[1] * 5)
    assert find_systems(systems[0])[0].type_map == ("H", "O")
    assert find_systems(systems)[0].type_map == ("O", "H")


@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False)])
def test_open_axes_give_the_neighbours_that_ase_finds(tmp_path, pbc):
    slab = fcc111("Cu", (1, 1, 3))
    slab.pbc, slab.info = pbc, {}
    ase.io.write(tmp_path / "slab.traj", slab)
    (frames,) = read(tmp_path / "slab.traj", ["Cu"], labels=())
    periodic = Atoms("Cu3", frames.coord[0], cell=frames.box[0], pbc=True)
    assert_allclose(*(np.sort(neighbor_list("d", atoms, 9.0)) for atoms in (periodic, slab)))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_dump_numbers_types_as_the_model_does_unless_it_names_elements(tmp_path, line_end):
    path = saved(tmp_path, (DUMP * 2).replace("\n", line_end), "0.lammpstrj")
    (frames,) = read(path, ["Na", "Cl"])
    assert frames.atype.tolist() == [[1, 0]] * 2 and frames.index.tolist() == [0, 1]
    assert frames.box[0].tolist() == [[5, 0, 0], [1, 4, 0], [0, 0, 3]]
    assert frames.energy is None
    assert_allclose(frames.force[0, :, 2], [1, -1], 1e-6)
    assert find_systems(path, labels=())[0].type_map == ("Type_0", "Type_1")
    with pytest.raises(InputError, match=r"frame 0: atom 0 has type 2, but the model's types"):
        read(path, ["Na"])
    with pytest.raises(InputError, match="frame 0: line 5 must end in the three boundaries"):
        read(saved(tmp_path, DUMP.replace(" pp pp pp", ""), "old.dump"))
    named = DUMP.replace("mass", "element").replace("16.0", "H").replace("1.008", "He")
    (frames,) = read(saved(tmp_path, named, "dump"), ["He", "H"], labels=())
    assert frames.atype.tolist() == [[0, 1]]


def test_a_dump_that_is_cut_anywhere_in_a_frame_is_refused(tmp_path):
    for size in range(1, len(DUMP), 3):
        with pytest.raises(InputError, match=r"md\.dump, frame 1: "):
            read(saved(tmp_path, DUMP + DUMP[:size], "md.dump"), labels=())
