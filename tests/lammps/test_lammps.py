"""lmp and mpirun against DeepPot's exact results, which have their own tests."""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from ase import Atoms, units
from ase.neighborlist import neighbor_list

from jaxops.deepmd import DeepPot
from tests.checkout import ROOT, titled_block
from tests.deepmd.model_by_hand import random_frame, random_model, write_model
from tests.deepmd.potentials import assert_close
from tests.deepmd.training_runs import command
from tests.lammps.jobs import (
    BAR,
    ENVIRONMENT,
    MASS,
    Frame,
    dumped,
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
INVOKE = "python jaxops_setup invoke\n"
SETUP = 'python jaxops_setup input 2 SELF "" format ps exists\n' + INVOKE
BARE = "pair_style mliap unified ../model.pkl 0\npair_coeff * * Cu Ag Au\n"
PLAIN = BARE + SETUP
OVERLAY = f"""
pair_style hybrid/overlay mliap unified ../model.pkl 0 harmonic/cut
pair_coeff * * mliap Cu Ag Au
pair_coeff * * harmonic/cut {STIFFNESS} {SPRING_LENGTH}
{SETUP}"""
HYBRID = f"""
pair_style hybrid mliap unified ../model.pkl 0 zero 3.0
pair_coeff * * mliap Cu NULL Au
pair_coeff 1*2 2 zero
pair_coeff 2 3 zero
{SETUP}"""
TWICE = f"""
pair_style hybrid/overlay mliap unified ../model.pkl 0 mliap unified ../model.pkl 0
pair_coeff * * mliap 1 Cu Ag Au
pair_coeff * * mliap 2 Ag Au Cu
{SETUP}"""
BONDED = start("../bonded.data", "units metal\natom_style bond") + "bond_style zero\nbond_coeff *\n"
# LAMMPS's own constants: 1 eV in kcal/mol, 1 kcal/mol/Å³ in atm, and mass times speed² in energy.
KCAL, ATM = 0.0019872067 / 8.617343e-5, 68568.415
KINETIC = {1: 1.0364269e-4, KCAL: 48.88821291**2}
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
        "cluster": Frame(coord + 20, 60 * np.eye(3), types),
        "clash": Frame(np.vstack([slab[:2], slab[1]]), box * [[7], [1], [1]], types[:3]),
    }


def bond():
    """The cluster's first atom of the second type, and its nearest neighbour."""
    frame = systems()["cluster"]
    first = frame.types.tolist().index(1)
    return first, np.linalg.norm(frame.coord - frame.coord[first], axis=1).argsort()[1]


def with_flux(lines):
    return lines.replace('SELF "', 'SELF "heat_flux ')


def probe(name):
    return f'python source here "from tests.lammps import probe; probe.{name}()"\n'


def printed_lines(folder, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert command(folder, "lammps", *arguments) == 0
    return output.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lammps")
    for seed in range(3):
        model = random_model(sel=(20, 20, 20), type_map=ELEMENTS, seed=seed)
        write_model(model, folder / f"{seed}.dp")
    for name, frame in systems().items():
        write_data(folder / f"{name}.data", frame)
    write_data(folder / "bonded.data", systems()["cluster"], bond=bond())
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
        probe("watch"),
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
        start("../bulk.data", "units real") + with_flux(committee).replace("model_devi.", "real."),
        WARM + recorded("real", flux=True),
        start("../bulk.data") + with_flux(single) + WARM + "fix nve all nve\n",
        recorded("flux", "run 7", flux=True, every=7),
        start("../slab.data") + with_flux(OVERLAY) + WARM + recorded("overlay_flux", flux=True),
        start("../bulk.data") + with_flux(HYBRID) + WARM + recorded("hybrid_flux", flux=True),
        BONDED + PLAIN + "special_bonds lj/coul 1 1 1\n" + recorded("bonded"),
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
        start("../cluster.data") + with_flux(PLAIN) + WARM + recorded("cluster_flux", flux=True),
        start("../bulk.data") + with_flux(TWICE) + WARM + recorded("twice", "run 1", 1, flux=True),
        start("../bulk.data") + OVERLAY + recorded("minimized", "minimize 0 0 10 100", every=1),
    ]


def stages_of_restarts(folder):
    """As in DP-GEN. The first run goes on past its restart file, from which the third starts."""
    for seed in range(2):
        (folder / f"../graph.00{seed}.savedmodel").symlink_to(f"{seed}.dp")
    (folder / "input.lammps").write_text(
        "variable THERMO_FREQ equal 2\npair_style      deepmd ../graph.000.savedmodel "
        "../graph.001.savedmodel  out_freq ${THERMO_FREQ} out_file restarts/devi.out \n"
        "pair_coeff      * *\nfix 1 all nve\n"
    )
    wrapper = ["sh", "-ec", titled_block("active-learning.md", "explore.sh"), "sh", "-help"]
    subprocess.run(wrapper, cwd=folder, env=os.environ | ENVIRONMENT, check=True)
    lines = "include input.lammps\n"
    keep = "shell cp restarts/devi.out restarts/{}\n".format
    return [
        "shell mkdir restarts\n" + start("../bulk.data") + lines + WARM,
        "restart 4 at.*\nrun 8\nrestart 0\n" + keep("first"),
        "clear\nread_restart at.8\n" + lines + "run 12 upto\n" + keep("second"),
        "clear\nread_restart at.4\n" + lines + "run 6 upto\n" + keep("third"),
        "clear\nread_restart at.4\n" + lines + "reset_timestep 0\nrun 0\n",
        "python model_devi invoke\nrun 2\n",
    ]


def stages_of_the_manual(folder):
    """Its Green-Kubo script, shortened by its variable, and with a dump of the sampled steps."""
    script = titled_block("lammps.md", "in.conductivity")
    shutil.copy(folder / "../model.pkl", folder)
    data = (folder / "../bulk.data").read_text()
    (folder / "start.data").write_text(f"{data}\nMasses\n\n1 {MASS}\n2 {MASS}\n3 {MASS}\n")
    script = script.replace("fix dynamics", dumped("green_kubo", 5) + "fix dynamics")
    return ["clear\nvariable lags index 3\n" + script]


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
        if ranks == 1:
            stages = [probe("as_in_srun_shell"), *stages, *stages_of_stored_files(folder)]
        if ranks == 2:
            stages += stages_of_dynamics() + stages_of_restarts(folder)
            stages += stages_of_the_manual(folder)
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


@on_any_ranks
def test_real_units_are_converted(job, pots, ranks):
    frame = last_frame(job(ranks), "real")
    np.testing.assert_allclose(frame.flux, heat_flux(pots[0], frame, KCAL), 0, 1e-7)
    frame.energy, frame.energies = frame.energy / KCAL, frame.energies / KCAL
    frame.force, frame.virial = frame.force / KCAL, frame.virial * BAR / ATM / KCAL
    assert_agrees(frame, predicted(pots[0], frame))
    row = np.loadtxt(job(ranks) / "real.out")
    np.testing.assert_allclose(row[1:] / KCAL, deviations(pots, frame)[0], 1e-6, 1e-7)


@on_any_ranks
def test_bonds_hide_nothing_with_the_line_that_the_error_gives(job, pots, ranks):
    assert_agrees(last_frame(job(ranks), "bonded"), predicted(pots[0], systems()["cluster"]))


def heat_flux(pot, frame, unit=1, types=(0, 1, 2)):
    """From DeepPot's atomic energies and virials: the whole, and the part that the atoms carry."""
    types = np.array(types)[frame.types]
    *_, energies, virials = pot.eval(frame.coord, frame.box, types, True, mixed_type=True)
    kinetic = KINETIC[unit] * MASS * np.square(frame.velocity).sum(axis=1) / 2
    carried = (kinetic + unit * energies.ravel()) @ frame.velocity
    work = unit * np.einsum("na,nab->b", frame.velocity, virials.reshape(-1, 3, 3))
    assert np.abs(work).max() > 1e-4
    return np.concatenate([carried + work, carried])


@on_any_ranks
@pytest.mark.parametrize(("name", "types"), [("flux", [0, 1, 2]), ("hybrid_flux", [0, -1, 2])])
def test_the_heat_flux_is_that_of_deep_pots_atomic_virials(job, pots, ranks, name, types):
    frame = last_frame(job(ranks), name)
    assert_close(frame.flux, heat_flux(pots[0], frame, types=types), 10 * TOLERANCE)


@on_any_ranks
def test_the_heat_flux_takes_in_another_potential(job, pots, ranks):
    frame = last_frame(job(ranks), "overlay_flux")
    atoms = Atoms(positions=frame.coord, cell=frame.box, pbc=True)
    centre, distance, vector = neighbor_list("idD", atoms, SPRING_LENGTH)
    velocity, stretch = frame.velocity[centre], distance - SPRING_LENGTH
    carried = STIFFNESS * stretch**2 / 2 @ velocity
    work = -STIFFNESS * stretch / distance * (vector * velocity).sum(axis=1) @ vector
    springs = np.concatenate([carried + work, carried])
    assert_close(frame.flux, heat_flux(pots[0], frame) + springs, 10 * TOLERANCE)


def test_the_heat_fluxes_of_two_files_add_up(job, pots):
    frame = last_frame(job(2), "twice")
    kinetic = KINETIC[1] * MASS * np.square(frame.velocity).sum(axis=1) / 2 @ frame.velocity
    both = heat_flux(pots[0], frame) + heat_flux(pots[0], frame, types=[1, 2, 0])
    assert_close(frame.flux, both - np.tile(kinetic, 2), 10 * TOLERANCE)


def test_the_heat_flux_of_a_cluster_is_the_rate_of_its_energys_first_moment(job, pots):
    """This is the flux's definition, which needs no atomic virial."""
    frame, time = last_frame(job(2), "cluster_flux"), 1e-5
    later, earlier = (
        predicted(pots[0], Frame(frame.coord + dt * frame.velocity, frame.box, frame.types))[0]
        for dt in (time, -time)
    )
    power = (later - earlier) / (2 * time) + (frame.force * frame.velocity).sum(axis=1)
    work = power @ (frame.coord - frame.coord.mean(axis=0))
    assert np.abs(work).max() > 0.1
    assert_close(frame.flux[:3] - frame.flux[3:], work, 1e-4)


def test_the_manuals_script_gives_the_green_kubo_integral(job, pots):
    frames = read_frames(job(2), "green_kubo")
    flux = np.array([heat_flux(pots[0], frame)[:3] for frame in frames])
    correlation = [(flux[lag:] * flux[: len(flux) - lag]).sum(axis=1).mean() for lag in range(3)]
    per_volume = np.trapezoid(correlation, dx=0.005) / np.linalg.det(frames[0].box)
    expected = per_volume / (3 * units.kB * 300**2) / units.J * units.m * 1e12
    (found,) = re.findall(r"conductivity (\S+) W/\(m K\)", (job(2) / "output").read_text())
    assert len(frames) == 31 and float(found) == pytest.approx(expected, rel=1e-5)


def test_a_restart_keeps_the_deviations_up_to_its_step(job):
    texts = {x.name: x.read_text() for x in (job(2) / "restarts").iterdir() if x.is_file()}
    steps = {name: np.loadtxt(text.splitlines())[:, 0].tolist() for name, text in texts.items()}
    assert steps == {
        "first": [0, 2, 4, 6, 8],
        "second": [0, 2, 4, 6, 8, 8, 10, 12],
        "third": [0, 2, 4, 4, 6],
        "devi.out": [0, 0, 2],
    }
    assert texts["second"].startswith(texts["first"]) and texts["second"].count("#") == 1
    backups = sorted(job(2).glob("restarts/backup-*/devi.out"))
    assert [path.read_text() for path in backups] == [texts["second"], texts["third"]]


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
    assert "WARNING: model 0 and model 1 have equal weights" in (job(1) / "output").read_text()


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


def test_ranks_share_the_cores_and_a_serial_run_in_a_slurm_step_has_them_all(job):
    cores = sorted(os.sched_getaffinity(0))
    assert [rank["threads"] for rank in reports(job(2))] == [str(max(1, len(cores) // 2))] * 2
    assert [(rank["cores"], rank["threads"]) for rank in reports(job(1))] == [(cores, None)]


def test_partitions_take_a_device_each_and_cannot_share_an_out_file(root):
    (folder := root / "partitions").mkdir()
    script = probe("as_under_flux") + start("../cluster.data")
    script += printed_lines(folder, "-m", "../0.dp", "../1.dp") + probe("note_device")
    barrier = 'python source here "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"\n'
    script += f"{barrier}run 0\n{barrier}"
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAXOPS_CACHE_DIR": str(root / "cache")}
    status, output = run_lammps(folder, script, 2, ["-partition", "2x1"], **settings)
    assert status != 0 and "another job or partition is writing" in output
    assert [(folder / f"device-{rank}").read_text() for rank in (0, 1)] == ["0", "1"]


@pytest.mark.parametrize("has_mpi4py", [True, False])
def test_an_error_on_one_rank_ends_the_job_with_its_message(root, has_mpi4py):
    (folder := root / f"clash-{has_mpi4py}").mkdir()
    hide = "python source here \"import sys; sys.modules['mpi4py'] = None\"\n" * (not has_mpi4py)
    status, output = run_lammps(folder, hide + start("../clash.data") + PLAIN + "run 5\n", ranks=2)
    assert status != 0 and "Loop time" not in output
    assert "jaxops on rank 0: ERROR: step 0, atom IDs " in output and "coincide" in output
    assert "IDs 3 and 5: " in output or "IDs 5 and 3: " in output
    assert "Traceback" not in output


def test_a_model_without_its_lines_stops_and_prints_them(root):
    (folder := root / "unconnected").mkdir()
    status, output = run_lammps(folder, start("../bulk.data") + BARE + "run 0\n")
    assert status != 0 and "Loop time" not in output and SETUP in output


BULK = start("../bulk.data")
COMMITTEE = BARE.replace("../model", "two")
ATOMIC = "compute k all ke/atom\ncompute p all pe/atom\ncompute s all stress/atom NULL\n"
FLUX = ATOMIC + "compute J all heat/flux k p s\nthermo_style custom step c_J[1]\n"
SUMS = ATOMIC + "compute J all reduce sum c_k c_p c_s[1]\nthermo_style custom step c_J[1]\n"
GCMC = "fix gas all gcmc 1 4 0 1 5 300 -1 0.1\nrun 1\n"
HIDDEN = "LAMMPS hides this pair from the model"
SCALED = "pair_style hybrid/scaled 2 mliap unified ../model.pkl 0\npair_coeff * * mliap Cu Ag Au\n"
BOND_IDS = sorted(2 * atom + 1 for atom in bond())


def keywords(text):
    return BULK + COMMITTEE + SETUP.replace('""', f'"{text}"')


# Each script is followed by "run 0". None stands for one that is right and so has to finish.
SCRIPTS = {
    "no units": (start("../bulk.data", "") + PLAIN, "the units are lj, but a model needs"),
    "lengths in metres": (start("../bulk.data", "units si") + PLAIN, "the units are si"),
    "units after the lines": (
        "units metal\npair_style mliap unified ../model.pkl 0\n"
        f"{SETUP}units nano\nread_data ../cluster.data\nmass * 1\npair_coeff * * Cu Ag Au\n",
        "the units are nano",
    ),
    "a bond": (
        BONDED + PLAIN,
        "atom IDs ({0} and {1}|{1} and {0}): ".format(*BOND_IDS)
        + f"{HIDDEN}.*\nspecial_bonds lj/coul 1 1 1\n",
    ),
    "a bond made in the run": (
        f"{BONDED}{PLAIN}delete_bonds all bond 1 remove special\n"
        "fix new all bond/create 2 1 2 2.5 1 iparam 1 1 jparam 1 2\nrun 3\n",
        f"step 2, atom IDs .*{HIDDEN}",
    ),
    "a bond of weight one half": (BONDED + PLAIN + "special_bonds lj 0.5 1 1\n", None),
    "a bond to an atom of type NULL": (BONDED + HYBRID, None),
    "exclusions in a later run": (BULK + PLAIN + "run 1\nneigh_modify exclude type 1 1\n", HIDDEN),
    "pairs given to another style": (BULK + HYBRID + "pair_coeff 1 3 zero\n", HIDDEN),
    "gcmc": (BULK + PLAIN + GCMC, "Train with atom_ener 0"),
    "gcmc with lone atoms at 0": (BULK + PLAIN.replace("../model", "zero") + GCMC, None),
    "heat/flux first": (BULK + FLUX + PLAIN, "remove compute J: .* use c_heat_flux"),
    "heat/flux last": (BULK + PLAIN + FLUX, "style of compute J. .* use c_heat_flux"),
    "heat/flux beside the keyword": (BULK + with_flux(PLAIN) + FLUX, "use c_heat_flux"),
    "heat/flux under that name": (BULK + PLAIN + FLUX.replace("J", "heat_flux"), "use c_heat_flux"),
    "heat/flux after its inputs were seen": (
        BULK + ATOMIC + PLAIN + FLUX.removeprefix(ATOMIC),
        "use c_heat_flux",
    ),
    "a compute that could be heat/flux": (BULK + PLAIN + SUMS, f"after the computes:\n{INVOKE}"),
    "that compute, shown": (BULK + PLAIN + SUMS + INVOKE, None),
    "atomic energies and stresses": (
        f"{BULK}{PLAIN}{ATOMIC}fix n all npt temp 9 9 1 iso 0 0 1\n"
        "dump d all custom 1 atoms.dump c_k c_p c_s[*]\n",
        None,
    ),
    "the flux of a scaled model": (
        BULK + SCALED + with_flux(SETUP) + "thermo_style custom c_heat_flux[1]\n",
        "cannot see the factors",
    ),
    "a committee without its lines": (
        BULK + COMMITTEE,
        'python model_devi input 2 SELF "out_freq 100 out_file model_devi.out" format ps exists\n'
        "python model_devi invoke\n",
    ),
    "a second pair_style without them": (BULK + PLAIN + BARE, SETUP),
    "the ghosts' neighbours": (BULK + PLAIN.replace("pkl 0", "pkl 1"), "must be 0"),
    "unknown keyword": (keywords("freq 10"), "unknown keyword 'freq'"),
    "no value": (keywords("out_freq"), "out_freq needs a value"),
    "a fraction": (keywords("out_freq 1.5"), "out_freq must be an integer from 0 on, not '1.5'"),
    "a negative number": (keywords("out_freq -1"), "not '-1'"),
    "nan": (keywords("relative nan"), "relative must be a number"),
    "an open quote": (keywords("out_file 'a"), "cannot read"),
    "no rows": (keywords("out_freq 0 out_file absent/folder"), None),
}


@pytest.fixture(scope="module")
def outcomes(root, job):
    job(2)  # It fills the cache.
    (folder := root / "scripts").mkdir()
    change_bias = "change-bias", "../0.dp", "-o", "z.dp", "-b"
    assert command(folder, *change_bias, 0, 0, 0) == 0
    lone = Frame(20 * np.eye(3), 60 * np.eye(3), np.arange(3))
    energies = predicted(DeepPot(folder / "z.dp", exact=True), lone)[0]
    assert command(folder, *change_bias, *-energies) == 0
    printed_lines(folder, "-m", "z.dp", "-o", "zero.pkl")
    printed_lines(folder, "-m", "../0.dp", "../1.dp", "-o", "two.pkl")
    for number, (script, _) in enumerate(SCRIPTS.values()):
        (folder / f"{number}.in").write_text(script + "run 0\n")
    driver = [sys.executable, "-m", "tests.lammps.many_scripts", *map(str, range(len(SCRIPTS)))]
    environment = os.environ | ENVIRONMENT | {"JAXOPS_CACHE_DIR": str(root / "cache")}
    subprocess.run(driver, cwd=folder, env=environment, check=True, timeout=400)
    return {name: (folder / f"{number}.out").read_text() for number, name in enumerate(SCRIPTS)}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_finishes_only_if_its_physics_is_right(outcomes, name):
    output, message = outcomes[name], SCRIPTS[name][1]
    assert output.endswith("stopped" if message else "finished"), output
    assert re.search(message or "", output), output
