"""lmp and mpirun against DeepPot's exact results, which have their own tests."""

import contextlib
import functools
import io
import json
import os
import shutil

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

from jaxops._launcher import main
from jaxops.deepmd import DeepPot
from jaxops.deepmd._files.containers import write_model
from tests.checkout import ROOT
from tests.deepmd.model_by_hand import random_frame, random_model
from tests.deepmd.potentials import assert_close
from tests.lammps.jobs import (
    Frame,
    needs_lammps,
    read_frames,
    recorded,
    run_lammps,
    start,
    write_data,
)

pytestmark = needs_lammps
on_any_ranks = pytest.mark.parametrize("ranks", [1, 2, 4])

TOLERANCE = 1e-6  # The table's.
ELEMENTS = ("Cu", "Ag", "Au")
STORED = ROOT / "tests/deepmd/stored"
AWKWARD_NAME = "my $model #1.pkl"
STIFFNESS, SPRING_LENGTH = 0.8, 2.4  # Of the pair style harmonic/cut.
PLAIN = "pair_style mliap unified ../model.pkl 0\npair_coeff * * Cu Ag Au\n"
OVERLAY = f"""
pair_style hybrid/overlay mliap unified ../model.pkl 0 harmonic/cut
pair_coeff * * mliap Cu Ag Au
pair_coeff * * harmonic/cut {STIFFNESS} {SPRING_LENGTH}
"""
HYBRID = """
pair_style hybrid mliap unified ../model.pkl 0 zero 3.0
pair_coeff * * mliap Cu NULL Au
pair_coeff 1*2 2 zero
pair_coeff 2 3 zero
"""
DPA1_OPTIONS = {"format-3-attention": "--fparam 320 --aparam 0.25 0.75", "format-3-zbl": ""}
WARM = "velocity all create 600 1 loop geom\ntimestep 0.001\n"


def systems():
    coord, box, types = random_frame(natoms=24)
    shifts = np.array(list(np.ndindex(2, 2, 1))) @ box
    coord = (shifts[:, None] + coord).reshape(-1, 3)
    coord += np.random.default_rng(0).uniform(-0.1, 0.1, coord.shape)
    box, types = box * [[2], [2], [1]], np.tile(types, 4)
    # Of four ranks, one has the slab, one a lone atom, and two have nothing.
    slab = np.vstack([coord[1:] + np.array([3, 0, 0]), [50, 5, 3]])
    return {
        "bulk": Frame(coord, box, types),
        "slab": Frame(slab, box * [[7], [1], [1]], types),
        "crowded": Frame(coord, box, 0 * types),
        "clash": Frame(np.vstack([slab[:2], slab[1]]), box * [[7], [1], [1]], types[:3]),
    }


def printed_lines(folder, *arguments):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["lammps", *arguments]) == 0
    return output.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lammps")
    for seed in range(3):
        model = random_model(sel=(20, 20, 20), type_map=ELEMENTS, seed=seed)
        write_model(model, folder / f"{seed}.dp")
    for name, frame in systems().items():
        write_data(folder / f"{name}.data", frame)
    printed_lines(folder, "-m", "0.dp")
    return folder


@pytest.fixture(scope="module")
def pots(root):
    return [DeepPot(root / f"{seed}.dp", exact=True) for seed in range(3)]


def stages_for_any_ranks(folder):
    single = printed_lines(folder, "-m", "../0.dp", "-o", AWKWARD_NAME)
    committee = printed_lines(folder, "-m", "../0.dp", "../1.dp", "../2.dp", "-o", "three.pkl")
    keywords = "out_freq 100 out_file model_devi.out"
    return [
        'python source here "from tests.lammps.probe import watch; watch()"\n',
        start("../bulk.data") + single + recorded("bulk"),
        "pair_coeff * * Au Cu Ag\n" + recorded("reordered"),
        start("../slab.data") + PLAIN + recorded("slab"),
        start("../bulk.data") + OVERLAY + recorded("overlay"),
        start("../bulk.data") + HYBRID + recorded("hybrid"),
        start("../crowded.data") + PLAIN + "run 2\n" + PLAIN + recorded("crowded"),
        start("../bulk.data") + committee.replace("out_freq 100", "atomic out_freq 5"),
        WARM + "fix nve all nve\nreset_timestep 3\n" + recorded("committee", "run 12", every=5),
        start("../slab.data"),
        committee.replace(keywords, "out_file 'slab devi.out' relative 0.3 relative_v 0.02"),
        recorded("relative"),
    ]


def stages_of_dynamics():
    log_energies = 'fix log all print 5 "$(ke:%.17g) $(etotal:%.17g)" file nve.out screen no\n'
    return [
        start("../bulk.data") + PLAIN + WARM + "fix nve all nve\n" + log_energies,
        recorded("first_half", "run 50", every=5) + "write_restart half.restart\n",
        recorded("nve", "run 50", every=5),
        "clear\nread_restart half.restart\n" + PLAIN + "fix nve all nve\n",
        recorded("restarted", "run 50", every=50),
        start("../bulk.data") + PLAIN + WARM + "fix npt all npt temp 600 600 0.1 tri 2e4 2e4 0.3\n",
        recorded("npt", "run 40", every=40),
        start("../bulk.data") + OVERLAY + recorded("minimized", "minimize 0 0 10 100", every=1),
    ]


def stored_results(name):
    return json.loads((STORED / name / "expected.json").read_text())


def stages_of_stored_files(folder):
    shutil.copytree(STORED / "lammps-1", folder, dirs_exist_ok=True)
    lines = {"format-2": "include lines.in\n"}
    for name, options in DPA1_OPTIONS.items():
        model = str(STORED / name / "model.dp")
        lines[name] = printed_lines(folder, "-m", model, "-o", f"{name}.pkl", *options.split())
    for name, pair_style in lines.items():
        frame = Frame(*(np.array(stored_results(name)[key]) for key in ("coord", "box", "atype")))
        write_data(folder / f"{name}.data", frame, ntypes=2)
        yield start(f"{name}.data") + pair_style + recorded(name)


@pytest.fixture(scope="module")
def job(root):
    """The folder of the job on so many ranks. That on two runs first, with an empty cache."""

    @functools.cache
    def outcome(ranks):
        (folder := root / f"on-{ranks}").mkdir()
        stages = stages_for_any_ranks(folder)
        stages += {1: stages_of_stored_files(folder), 2: stages_of_dynamics(), 4: []}[ranks]
        cache = root / "cache"
        status, output = run_lammps(folder, "".join(stages), ranks, JAXOPS_CACHE_DIR=str(cache))
        (folder / "output").write_text(output)
        (folder / "programs").write_text(str(len(list(cache.glob("compiled/*-cache")))))
        return status, output, folder

    def finished(ranks):
        outcome(2)
        status, output, folder = outcome(ranks)
        assert status == 0, output[-3000:]
        return folder

    return finished


def predicted(pot, frame, types=None):
    """Atom energies, forces and the virial. An atom of type -1 is left out."""
    types = frame.types if types is None else np.array(types)[frame.types]
    _, force, virial, energies, _ = pot.eval(frame.coord, frame.box, types, True, mixed_type=True)
    return energies.ravel(), force[0], virial.reshape(3, 3)


def with_springs(pot, frame):
    energies, force, virial = predicted(pot, frame)
    atoms = Atoms(positions=frame.coord, cell=frame.box, pbc=True)
    centre, distance, vector = neighbor_list("idD", atoms, SPRING_LENGTH)
    slope = (2 * STIFFNESS * (1 - SPRING_LENGTH / distance))[:, None] * vector
    np.add.at(energies, centre, STIFFNESS * (distance - SPRING_LENGTH) ** 2 / 2)
    np.add.at(force, centre, slope)
    return energies, force, virial - slope.T @ vector / 2


def assert_agrees(frame, expected):
    energies, force, virial = expected
    assert np.abs(force).max() > 1e3 * TOLERANCE
    assert_close(frame.energy, energies.sum(), TOLERANCE)
    assert_close(frame.energies, energies, TOLERANCE)
    assert_close(frame.force, force, TOLERANCE)
    assert_close(frame.virial, virial, TOLERANCE)


def last_frame(folder, name):
    return read_frames(folder, name)[-1]


@on_any_ranks
def test_the_printed_lines_give_deep_pots_results_in_a_triclinic_cell(job, pots, ranks):
    frame = last_frame(job(ranks), "bulk")
    assert len(set(frame.owners)) == ranks
    assert_agrees(frame, predicted(pots[0], systems()["bulk"]))


@on_any_ranks
def test_types_may_come_in_another_order(job, pots, ranks):
    frame = last_frame(job(ranks), "reordered")
    assert_agrees(frame, predicted(pots[0], frame, types=[2, 0, 1]))


@on_any_ranks
def test_a_rank_may_have_no_atoms_or_no_pairs(job, pots, ranks):
    frame = last_frame(job(ranks), "slab")
    atoms = np.bincount(frame.owners.astype(int), minlength=ranks).tolist()
    assert atoms == {1: [96], 2: [95, 1], 4: [95, 0, 1, 0]}[ranks]
    assert_agrees(frame, predicted(pots[0], frame))


@on_any_ranks
def test_hybrid_overlay_adds_another_potential(job, pots, ranks):
    frame = last_frame(job(ranks), "overlay")
    assert_agrees(frame, with_springs(pots[0], frame))


@on_any_ranks
def test_hybrid_leaves_out_the_atoms_of_a_null_type(job, pots, ranks):
    frame = last_frame(job(ranks), "hybrid")
    assert_agrees(frame, predicted(pots[0], frame, types=[0, -1, 2]))


@on_any_ranks
def test_a_sel_overflow_is_reported_once(job, pots, ranks):
    frame = last_frame(job(ranks), "crowded")
    with pytest.warns(UserWarning, match="too small"):
        assert_agrees(frame, predicted(pots[0], frame))
    assert (job(ranks) / "output").read_text().count("sel = [20, 20, 20] is too small") == 1


def deviations(pots, frame, level_f=None, level_v=None):
    """The six columns and each atom's value, as ``pair_style deepmd`` defines them."""
    _, forces, virials = map(np.array, zip(*(predicted(pot, frame) for pot in pots), strict=True))
    virials /= len(frame.types)
    f, v = np.sqrt(forces.var(axis=0).sum(axis=1)), virials.std(axis=0)
    if level_f:
        f /= np.linalg.norm(forces.mean(axis=0), axis=1) + level_f
        v /= np.abs(virials.mean(axis=0)) + level_v
    return [v.max(), v.min(), np.linalg.norm(v) / 3, f.max(), f.min(), f.mean()], f


@on_any_ranks
def test_the_first_model_drives_and_the_deviation_is_written(job, pots, ranks):
    frames = read_frames(job(ranks), "committee")[1:]
    assert_agrees(frames[-1], predicted(pots[0], frames[-1]))
    heading, *rows = (job(ranks) / "model_devi.out").read_text().splitlines()
    columns = "max_devi_v min_devi_v avg_devi_v max_devi_f min_devi_f avg_devi_f"
    assert heading.split() == ["#", "step", *columns.split(), "atm_devi_f(N)"]
    assert [row[:12] for row in rows] == [f"{step:12d}" for step in (5, 10, 15)]
    for row, frame in zip(np.loadtxt(rows), frames, strict=True):
        np.testing.assert_allclose(row[1:], np.concatenate(deviations(pots, frame)), 1e-6, 1e-7)


@on_any_ranks
def test_the_deviation_may_be_relative_and_ranks_empty(job, pots, ranks):
    expected, _ = deviations(pots, last_frame(job(ranks), "relative"), 0.3, 0.02)
    row = np.loadtxt(job(ranks) / "slab devi.out")
    np.testing.assert_allclose(row, [0, *expected], 1e-6, 1e-7)


def test_nve_conserves_energy(job, pots):
    kinetic, total = np.loadtxt(job(2) / "nve.out").T
    assert np.ptp(kinetic) > 0.01 and np.ptp(total) < 1e-3 * np.ptp(kinetic)
    first, last = last_frame(job(2), "bulk"), last_frame(job(2), "nve")
    assert (first.owners != last.owners).any()
    assert_agrees(last, predicted(pots[0], last))


def test_a_restart_continues_the_trajectory(job):
    whole, restarted = last_frame(job(2), "nve"), last_frame(job(2), "restarted")
    assert whole.step == restarted.step == 100
    assert_agrees(restarted, (whole.energies, whole.force, whole.virial))


def test_npt_deforms_the_cell(job, pots):
    first, last = read_frames(job(2), "npt")
    assert np.abs(last.box - first.box)[np.tril_indices(3)].min() > 1e-4
    assert_agrees(last, predicted(pots[0], last))


def test_minimize_goes_downhill(job, pots):
    first, *_, last = read_frames(job(2), "minimized")
    assert last.energy < first.energies.sum() - 1
    assert np.linalg.norm(last.force) < np.linalg.norm(first.force) / 3
    assert_agrees(last, with_springs(pots[0], last))


def test_the_stored_file_gives_what_deepmd_kit_made_of_its_model(job):
    """It holds format-2's model twice, and lines.in is what the command printed for it."""
    expected, frame = stored_results("format-2"), last_frame(job(1), "format-2")
    assert_close(frame.energy, expected["energy"])
    assert_close(frame.force, expected["force"])
    assert_close(frame.virial.ravel(), expected["virial"])
    assert np.loadtxt(job(1) / "stored_devi.out").tolist() == [0] * 7


@pytest.mark.parametrize("name", DPA1_OPTIONS)
def test_dpa1_gives_what_deepmd_kit_does(job, name):
    expected, frame = stored_results(name), last_frame(job(1), name)
    assert_close(frame.energy, expected["energy"], TOLERANCE)
    assert_close(frame.force, expected["force"], TOLERANCE)
    assert_close(frame.virial.ravel(), expected["virial"], TOLERANCE)


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def test_each_program_is_compiled_by_one_rank_and_kept(job):
    first, second = reports(job(2))
    assert first["compiled"] + second["compiled"] == int((job(2) / "programs").read_text()) > 0
    later = reports(job(4))
    assert [(rank["compiled"], rank["reused"] > 0) for rank in later] == [(0, True)] * 4


def test_ranks_divide_the_cores(job):
    cores = sorted(os.sched_getaffinity(0))
    first, second = (rank["cores"] for rank in reports(job(2)))
    assert sorted(first + second) == (cores if len(cores) > 1 else 2 * cores)
    assert reports(job(1))[0]["cores"] == cores


@pytest.mark.parametrize("has_mpi4py", [True, False])
def test_an_error_on_one_rank_ends_the_job_with_its_message(root, has_mpi4py):
    (folder := root / f"clash-{has_mpi4py}").mkdir()
    hide = "python source here \"import sys; sys.modules['mpi4py'] = None\"\n" * (not has_mpi4py)
    status, output = run_lammps(folder, hide + start("../clash.data") + PLAIN + "run 5\n", ranks=2)
    assert status != 0 and "Loop time" not in output
    assert "jaxops on rank 0: ERROR: rij: the atoms of pair" in output and "coincide" in output
    assert "Traceback" not in output


def test_a_committee_without_its_lines_says_what_to_add(root):
    (folder := root / "unconnected").mkdir()
    lines = printed_lines(folder, "-m", "../0.dp", "../1.dp").splitlines(keepends=True)
    status, output = run_lammps(folder, start("../bulk.data") + "".join(lines[:2]) + "run 0\n")
    assert status != 0 and "holds 2 models" in output and "".join(lines[2:]) in output
