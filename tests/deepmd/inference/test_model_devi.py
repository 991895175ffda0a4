"""A committee's deviations, beside the formulas applied to each model's results by hand."""

import ase.io
import numpy as np
import pytest
from ase import Atoms

from jaxops.deepmd import DeepPot, InputError, calc_model_devi
from tests.deepmd.data_files import write_npy
from tests.deepmd.model_by_hand import by_hand, random_frame, random_model, write_model
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import command

NAMES = ["a.dp", "b.dp", "wide.dp"]
MODELS = [random_model(seed=0), random_model(seed=1), random_model(seed=2, rcut=4.0)]
_, BOX, ATYPE = random_frame(6)
COORD = np.array([random_frame(6, seed=seed)[0] for seed in (0, 1)])
HEADINGS = "# step max_devi_v min_devi_v avg_devi_v max_devi_f min_devi_f avg_devi_f devi_e"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("committee")
    for name, model in zip(NAMES, MODELS, strict=True):
        write_model(model, folder / name)
    return folder


@pytest.fixture(scope="module")
def committee(folder):
    return [DeepPot(folder / name, exact=True) for name in NAMES]


@pytest.fixture(scope="module")
def results():
    """For each frame, the models' energies and virials per atom, and their forces."""
    found = [zip(*(by_hand(model, x, BOX, ATYPE) for model in MODELS), strict=True) for x in COORD]
    return [(np.mean(e, axis=1), np.array(f), np.array(v) / len(ATYPE)) for e, f, v in found]


def row_by_hand(energies, forces, virials, labels=None, relative=None, relative_v=None):
    e, f, v = labels or (energies.mean(), forces.mean(axis=0), virials.mean(axis=0))
    d = np.sqrt(((forces - f) ** 2).sum(axis=2).mean(axis=0))
    s = np.sqrt(((virials - v) ** 2).mean(axis=0))
    if relative:
        d, s = d / (np.sqrt((f**2).sum(axis=1)) + relative), s / (np.sqrt(v @ v) + relative_v)
    of_energy = np.sqrt(((energies - e) ** 2).mean())
    return [s.max(), s.min(), np.sqrt(s @ s / 9), d.max(), d.min(), d.mean(), of_energy, *d]


def model_devi(folder, tmp_path, *arguments):
    return command(
        tmp_path, "model-devi", "--exact", "-m", *(folder / x for x in NAMES), *arguments
    )


@pytest.mark.parametrize("levels", [{}, {"relative": 0.002, "relative_v": 0.001}])
@pytest.mark.slow
def test_models_of_different_cutoffs(committee, results, levels):
    found = calc_model_devi(COORD, BOX, ATYPE, committee, frequency=5, atomic=True, **levels)
    assert found[:, 0].tolist() == [0, 5]
    assert_close(found[:, 1:], [row_by_hand(*result, **levels) for result in results])


def test_labels_take_the_place_of_the_mean(committee, results):
    random = np.random.default_rng(0)
    labels = [random.normal(size=shape) for shape in [(2,), (2, 6, 3), (2, 9)]]
    real = dict(zip(["energy", "force", "virial"], labels, strict=True))
    levels = {"relative": 1, "relative_v": 2}
    found = calc_model_devi(COORD, BOX, ATYPE, committee, real_data=real, **levels)
    expected = [row_by_hand(*results[i], [x[i] for x in labels], **levels) for i in range(2)]
    assert_close(found[:, 1:], np.array(expected)[:, :7])


def test_padding_atoms_do_not_count(committee, results):
    coord, atype = np.pad(COORD, [(0, 0), (1, 0), (0, 0)]), np.tile([-1, *ATYPE], (2, 1))
    found = calc_model_devi(coord, BOX, atype, committee, mixed_type=True, atomic=True)
    assert_close(np.delete(found, [0, 8], axis=1), [row_by_hand(*result) for result in results])
    assert not found[:, 8].any()


def test_paths_serve_as_models_and_rows_are_appended(folder, committee, tmp_path):
    for models in ([str(folder / "a.dp"), folder / "b.dp"], committee[1:]):
        calc_model_devi(COORD, BOX, ATYPE, models, tmp_path / "out")
    rows = np.loadtxt(tmp_path / "out")
    np.testing.assert_allclose(rows[:2], calc_model_devi(COORD, BOX, ATYPE, committee[:2]), 1e-5)
    np.testing.assert_allclose(rows[2:], calc_model_devi(COORD, BOX, ATYPE, committee[1:]), 1e-6)


def test_models_that_cannot_disagree_are_refused(folder, committee, tmp_path, capsys):
    write_model(random_model(seed=1, dtype="float32"), tmp_path / "copy.dp")
    paths = [folder / "a.dp", folder / "b.dp", tmp_path / "copy.dp"]
    with pytest.raises(InputError, match=r"b\.dp and \S+copy\.dp have equal weights"):
        calc_model_devi(COORD, BOX, ATYPE, paths)
    with pytest.raises(InputError, match="model 0 and model 3 have equal weights"):
        calc_model_devi(COORD, BOX, ATYPE, committee * 2)
    with pytest.raises(InputError, match="one model always agrees with itself"):
        calc_model_devi(COORD, BOX, ATYPE, committee[:1])
    for name in ("model-devi", "lammps"):
        assert command(tmp_path, name, "-m", *paths) == 1
        assert "copy.dp have equal weights" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["copy.dp"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": "a.dp"}, "models must be a list"),
        ({"models": []}, "models must be a list"),
        ({"frequency": 0}, "frequency must be a whole number above 0, got 0"),
        ({"relative": -1}, "relative must be a number that is not negative, got -1"),
        ({"fparam": [1.0]}, "fparam was given"),
        ({"real_data": {"forces": COORD}}, r"the keys \['forces'\]"),
        ({"real_data": {"force": COORD[0]}}, r"shape \(6, 3\), but each of the 2 frames needs 18"),
    ],
)
def test_bad_arguments(committee, changes, message):
    with pytest.raises(InputError, match=message):
        calc_model_devi(COORD, BOX, ATYPE, **{"models": committee} | changes)


def test_the_type_maps_must_agree(folder, tmp_path):
    write_model(random_model(type_map=("H", "C", "O")), tmp_path / "other.dp")
    with pytest.raises(InputError, match=r"other\.dp are \['H', 'C', 'O'\]"):
        calc_model_devi(COORD, BOX, ATYPE, [folder / "a.dp", tmp_path / "other.dp"])


def test_the_command_writes_a_block_for_each_system(folder, results, tmp_path, capsys):
    sets = [{"coord": x.reshape(1, -1), "box": BOX.reshape(1, 9)} for x in COORD]
    write_npy(tmp_path / "data/one", *sets, types=2 - ATYPE, names="OHC")
    write_npy(tmp_path / "data/two", sets[1], types=ATYPE, names="CHO")
    assert model_devi(folder, tmp_path, "-s", "data", "-f", 10, "--atomic") == 0
    lines = (tmp_path / "model_devi.out").read_text().splitlines()
    assert [lines[0], lines[4]] == ["# data/one", "# data/two"]
    assert lines[1].split() == lines[5].split() == [*HEADINGS.split(), "atm_devi_f(N)"]
    assert len(lines[2]) == 12 + 19 * (7 + 6)
    expected = [[step, *row_by_hand(*results[i])] for step, i in [(0, 0), (10, 1), (0, 1)]]
    np.testing.assert_allclose(np.loadtxt(lines), expected, rtol=1e-6)

    assert model_devi(folder, tmp_path, "-s", "data", "--real_error") == 1
    assert "data/one/set.000 has none" in capsys.readouterr().err
    np.save(tmp_path / "data/two/set.000/energy.npy", [-60.0])
    assert model_devi(folder, tmp_path, "-s", "data/two", "--real_error") == 0
    assert "no force labels in data/two/set.000" in capsys.readouterr().err
    *earlier, _, _, last = (tmp_path / "model_devi.out").read_text().splitlines()
    assert earlier == lines
    assert last.split()[1:7] == ["nan"] * 6
    error = np.sqrt(np.mean((results[1][0] + 10) ** 2))
    assert float(last.split()[7]) == pytest.approx(error, rel=1e-6)


def test_a_trajectory_of_several_sizes_keeps_its_order(folder, results, tmp_path):
    first, last = (Atoms(np.array([*"CHO"])[ATYPE], x, cell=BOX, pbc=True) for x in COORD)
    ase.io.write(tmp_path / "run.traj", [first, first[:3], last])
    assert model_devi(folder, tmp_path, "-s", "run.traj") == 0
    rows = np.loadtxt(tmp_path / "model_devi.out")
    assert rows[:, 0].tolist() == [0, 1, 2]
    np.testing.assert_allclose(rows[::2, 1:], [row_by_hand(*x)[:7] for x in results], rtol=1e-6)


def test_a_dump_gives_its_own_steps(folder, results, tmp_path):
    (x, _, _), (xy, y, _), (xz, yz, z) = BOX
    cell = f"{xz} {x + xy} {xy}\n0 {y + yz} {xz}\n0 {z} {yz}\n"
    with (tmp_path / "run.dump").open("w") as dump:
        for step, frame in [(5000, 0), (5250, 1), (5500, 0)]:
            dump.write(f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n6\n")
            dump.write(f"ITEM: BOX BOUNDS xy xz yz pp pp pp\n{cell}ITEM: ATOMS id element x y z\n")
            for number, (kind, position) in enumerate(zip(ATYPE, COORD[frame], strict=True), 1):
                print(number, "CHO"[kind], *position, file=dump)
    assert model_devi(folder, tmp_path, "-s", "run.dump", "-f", 7) == 0
    rows = np.loadtxt(tmp_path / "model_devi.out")
    assert rows[:, 0].tolist() == [5000, 5250, 5500]
    np.testing.assert_allclose(rows[:2, 1:], [row_by_hand(*x)[:7] for x in results], rtol=1e-6)


def test_no_other_file_is_appended_to(folder, tmp_path, capsys):
    before = (folder / "b.dp").read_bytes()
    assert model_devi(folder, tmp_path, "-o", folder / "b.dp") == 1
    assert "it is not a file of model deviations" in capsys.readouterr().err
    assert model_devi(folder, tmp_path, "-l", folder / "b.dp") == 1
    assert (folder / "b.dp").read_bytes() == before
