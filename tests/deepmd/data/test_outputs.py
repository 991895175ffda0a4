"""The outputs of electronic-structure programs, cut down to the lines that are read."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.constants import electron_volt

from tests.deepmd.data.reading import BOHR, HARTREE, energy_of

GPA = 1e-21 / electron_volt
# Not a lower triangle, so that a reader which rotates it turns the forces.
BOX = np.array([[5.0, 1, 0], [0, 5, 0], [0, 0, 5]])
UNCONVERGED = "since the electronic steps did not converge"


def rows(template, table):
    return "".join(template.format(*row) + "\n" for row in table)


def dimer(x):
    return np.array([[0, 0, 0], [x, 0, 0]], float)


def assert_steps(found, bonds, energies, force, box=BOX):
    """The frames are dimers of these lengths, whose first atom has this force along x."""
    assert_allclose(found.energy, energies, 1e-6)
    assert_allclose(found.predicted, [energy_of("OH", dimer(x), box) for x in bonds], 1e-9)
    assert_allclose(found.force[::2], [[force, 0, 0]] * len(bonds), 1e-6, 1e-12)


OUTCAR = """ vasp.6.4.2
   TITEL  = PAW_PBE O_s 07Sep2000
   TITEL  = PAW_PBE H1.25 07Sep2000
   ions per type =  1 1
   NWRITE =      0
   NELM   =      4;   NELMIN=  2
"""


def outcar_step(x, energy, iterations=3, forces=True, extra=""):
    text = rows("--- Iteration      1({:4})  ---", [[n + 1] for n in range(iterations)])
    text += "  FORCE on cell =-STRESS in cart. coord.  units (eV):\n  in kB  10 20 30 40 50 60\n"
    if forces:
        text += " VOLUME and BASIS-vectors are now :\n" + "-\n" * 4 + rows("{} {} {} 0 0 0", BOX)
        text += f" POSITION   TOTAL-FORCE (eV/Angst)\n ---\n0 0 0 1.5 0 0{extra}\n"
        text += f"{x} 0 0 -1.5 0 0{extra}\n"
    return text + f"  free  energy   TOTEN  =  {energy} eV\n"


def test_outcar(read, tmp_path):
    predicted = " POSITION  TOTAL-FORCE (eV/Angst) (ML)\n  free  energy ML TOTEN  =  -1.0 eV\n"
    steps = [
        outcar_step(0.9, -6.5, extra=" | 0.1 0.2 0.3"),
        outcar_step(1.0, 41, iterations=4),
        outcar_step(1.1, -6.6, forces=False),
        outcar_step(1.2, -6.7),
        outcar_step(1.3, -6.85)[:-5],
    ]
    (tmp_path / "run.gz").write_bytes(gzip.compress((OUTCAR + "".join(steps)).encode()))
    found = read(None, "run.gz")
    assert_steps(found, [0.9, 1.2], [-6.5, -6.7], 1.5)
    assert_allclose(found.virial[1], 125 * GPA * np.array([[1, 4, 6], [4, 2, 5], [6, 5, 3]]), 1e-6)
    assert f"left out 1 frame (run.gz, frame 1), {UNCONVERGED}" in found.log
    assert "left out 2 frames (run.gz, frames 2, 4), since the output lacks" in found.log
    for order in (1, -1):
        first, last = ("".join([predicted, steps[n]][::order]) for n in (0, 3))
        found = read(OUTCAR + first + predicted * 2 + last + predicted, "OUTCAR")
        assert_steps(found, [0.9, 1.2], [-6.5, -6.7], 1.5)
        assert "left out 3 frames (OUTCAR, frames 1-2, 4), since VASP's force field" in found.log


def test_the_shared_hard_files(read, refusal, shared):
    found = read(None, shared / "deepmd/hard/unconverged/OUTCAR")
    assert found.energy.tolist() == [-6.7] and f"OUTCAR, frame 1), {UNCONVERGED}" in found.log
    assert read(None, shared / "deepmd/hard/on_the_fly/OUTCAR").energy.tolist() == [-6.7]
    assert "only the standard orientation" in refusal(None, shared / "deepmd/hard/rotated.log")


def test_a_file_without_a_usable_frame_is_left_out_unless_it_is_the_only_one(
    read, refusal, tmp_path
):
    assert f"bad: no frame can be used, {UNCONVERGED}" in refusal(
        OUTCAR + outcar_step(1, 41, 4), "bad"
    )
    found = read(OUTCAR + outcar_step(1, -6), "good", "bad")
    assert found.energy.tolist() == [-6] and "left out 1 frame (bad, frame 0)" in found.log


def test_vasprun(read):
    def varray(name, table):
        return f'<varray name="{name}">\n{rows("<v>{} {} {}</v>", table)}</varray>\n'

    def step(x, energy, iterations):
        positions = varray("positions", dimer(x) @ np.linalg.inv(BOX))
        return (
            f"<calculation>{'<scstep></scstep>' * iterations}<structure><crystal>"
            f"{varray('basis', BOX)}</crystal>{positions}</structure>"
            f"{varray('forces', -dimer(2)[::-1])}"
            f'<energy><i name="e_fr_energy">{energy}</i></energy></calculation>\n'
        )

    header = (
        '<modeling><parameters><i name="NELM">4</i><i name="PSTRESS">10.0</i></parameters>'
        '<atominfo><array name="atoms"><set><rc><c>O</c><c>1</c></rc><rc><c>H</c><c>2</c></rc>'
        "</set></array></atominfo>\n"
    )
    steps = step(0.9, 41, 4) + step(1.0, -6, 3) + step(1.1, -5, 0) + step(1.2, -7, 3)[:-40]
    found = read(header + steps, "vasprun.xml")
    assert_steps(found, [1.0], [-6 - 125 * GPA], -2)
    assert f"frame 0), {UNCONVERGED}" in found.log and "frame 2), since VASP's" in found.log
    assert "frame 3), since the output lacks" in found.log


def gaussian_step(x, scf="", after="", heading="Input"):
    rule = " " + "-" * 67 + "\n"

    def geometry(name, coord):
        atoms = rows(
            "{:7}{:11}{:12}{:16.6f}{:12.6f}{:12.6f}", [(1, 8, 0, *coord[0]), (2, 1, 0, *coord[1])]
        )
        return f"{' ' * 26}{name} orientation:\n{rule} Center\n Number\n{rule}{atoms}{rule}"

    forces = rows(
        "{:7}{:9}       {:15.9f}{:15.9f}{:15.9f}", [(1, 8, 0.03, 0, 0), (2, 1, -0.03, 0, 0)]
    )
    return (
        geometry(heading, dimer(x)) * bool(heading)
        + geometry("Standard", dimer(x)[:, ::-1])
        + f"{scf} SCF Done:  E(RHF) =  -{x}  A.U. after 5 cycles\n{after}{rule}"
        + f" Center     Atomic{' ' * 19}Forces (Hartrees/Bohr)\n Number\n{rule}{forces}{rule}"
    )


def test_gaussian(read, refusal):
    failed = " >>>>>>>>>> Convergence criterion not met.\n"
    steps = [
        gaussian_step(0.9),
        gaussian_step(1.0, failed),
        gaussian_step(1.1, failed + " SCF Done:  E(RHF) =  7.0  A.U. after 65 cycles\n"),
        gaussian_step(1.2, after=" E2 =    -0.3D+00 EUMP2 =    -0.15D+01\n"),
        gaussian_step(1.3, after=" Total Energy, E(TD-HF/TD-DFT) =  -1.0\n"),
    ]
    found = read(" Entering Gaussian System\n" + "".join(steps), "a.out")
    assert_steps(
        found, [0.9, 1.1, 1.2], np.array([-0.9, -1.1, -1.5]) * HARTREE, 0.03 * HARTREE / BOHR, None
    )
    assert (
        f"frame 1), {UNCONVERGED}" in found.log and "frame 4), since the energy of an" in found.log
    )
    message = refusal(steps[0] + gaussian_step(1.0, heading=""), "a.log")
    assert "a.log, frame 1: it has only the standard orientation" in message


def test_quantum_espresso(read):
    def scf(energy, accuracy="1.0E-9"):
        return (
            f"!    total energy              =  {energy} Ry\n"
            f" estimated scf accuracy < {accuracy} Ry\n"
        )

    def moved(x):
        return f"\n\n\n\n\nATOMIC_POSITIONS (angstrom)\nO 0 0 0\nH {x} 0 0\n\n"

    forces = "Forces acting on atoms (Ry/au):\n\n" + rows(
        "atom {} type 1 force = {} 0 0", [(1, 0.1), (2, -0.1)]
    )
    header = (
        "     Program PWSCF v.7.2\n number of atoms/cell = 2\n number of atomic types = 2\n"
        f" convergence threshold = 1.0E-08\n celldm(1)= {1 / BOHR}\n crystal axes:\n"
        + rows(" a(1) = ( {} {} {} )", BOX)
        + " site n. atom positions (alat units)\n"
        + rows(" 1 {} tau( 1) = ( {} 0.0 0.0 )", [("O", 0.0), ("H", 0.9)])
    )
    steps = [
        scf(-1.0) + forces,
        moved(1.0) + scf(9.0, "3.0E-2") + forces,
        moved(1.1) + scf(-1.1) + scf(-1.2).replace("! ", "!!") + forces,
        moved(1.2) + " convergence NOT achieved after 100 iterations: stopping\n",
    ]
    found = read(header + "".join(steps), "pw.out")
    assert_steps(found, [0.9, 1.1], np.array([-0.5, -0.6]) * HARTREE, 0.05 * HARTREE / BOHR)
    assert f"left out 2 frames (pw.out, frames 1, 3), {UNCONVERGED}" in found.log


def test_a_relaxation_by_fhi_aims_pairs_each_energy_with_its_own_positions(read):
    def step(energy, x, verdict="converged"):
        return (
            f"  Begin self-consistency loop: Re-initialization.\n"
            f"  Self-consistency cycle {verdict}.\n"
            f"  Energy and forces in a compact form:\n"
            f"  | Total energy uncorrected : {energy:E} eV\n"
            f"  | Total energy corrected : {energy:E} eV\n"
            f"  | Electronic free energy : {energy - 1:E} eV\n"
            "  Total atomic forces\n  | 1 1.5E+00 0.0E+00 0.0E+00\n  | 2 -1.5E+00 0.0E+00 0.0E+00\n"
            "  Geometry optimization: Attempting to predict improved coordinates.\n\n"
            f"  Updated atomic structure:\n  x y z\n  atom   0 0 0 O\n  atom   {x} 0 0 H\n"
        )

    header = (
        "  Invoking FHI-aims ...\n  | Number of atoms : 2\n  Geometry relaxation: BFGS\n"
        "  | Number of Kohn-Sham states (occupied + empty): 9\n  | Number of spin channels : 1\n"
        "  The structure contains 2 atoms,  and a total of 9.000 electrons.\n"
        "  Occupation type: Gaussian broadening, width = 0.1 eV.\n"
        "  | Atomic structure:\n  | Atom x y z\n"
        "  | 1: Species O 0.0 0.0 0.0\n  | 2: Species H 0.9 0.0 0.0\n"
        "  Begin self-consistency loop: Initialization.\n  restarting mixer\n"
        "  Convergence:    q app. |  density  | eigen (eV) | Etot (eV)\n\n"
    )
    steps = step(-5.0, 1.0) + step(41.0, 1.1, "not converged") + step(-6.0, 1.2)
    aborted = "  Begin self-consistency loop: Re-initialization.\n  SCF cycle not converged.\n"
    found = read(header + steps + aborted, "aims.out")
    assert_steps(found, [0.9, 1.1], [-6, -7], 1.5, None)
    assert f"frames 1, 3), {UNCONVERGED}" in found.log


def test_cp2k(read, refusal, tmp_path):
    def step(energy, verdict="converged in 9 steps"):
        return (
            f"  *** SCF run {verdict} ***\n ENERGY| Total FORCE_EVAL ( QS ) energy [a.u.]:"
            f" {energy}\n\n"
            " ATOMIC FORCES in [a.u.]\n\n # Atom   Kind   Element X Y Z\n 1 1 O 0.03 0 0\n"
            " 2 2 H -0.03 0 0\n SUM OF ATOMIC FORCES\n\n STRESS| Analytical stress tensor [GPa]\n"
            + rows(" STRESS| x {:E} {:E} {:E}", np.diag([1.0, 2, 3]))
        )

    header = (
        " DBCSR| CPU Multiplication driver\n PROGRAM STARTED AT\n GLOBAL| Project name  run\n"
        + rows(" CELL| Vector a [angstrom]: {} {} {} |a| = 4.000400", 4.0 * np.eye(3))
        + "  1. Atomic kind: O_w\n  2. Atomic kind: H\n  Atom  Kind  Element X Y Z\n\n"
        + " 1 1 O 8 0.0 0.0 0.0\n 2 2 H 1 0.9 0.0 0.0\n\n"
    )
    frames = rows("2\n i = 1, time = 0.5, E = {}\nO 0 0 0\nH {} 0 0", [(9.0, 1.0), (-1.2, 1.1)])
    (tmp_path / "run-pos-1.xyz").write_text(frames)
    found = read(header + step(-1.1) + step(9.0, "NOT converged") + step(-1.2) + step(-1.3), "out")
    energies, box = np.array([-1.1, -1.2]) * HARTREE, 4.0004 * np.eye(3)
    assert_steps(found, [0.9, 1.1], energies, 0.03 * HARTREE / BOHR, box)
    assert_allclose(found.virial[0], np.diag([1, 2, 3]) * GPA * 4.0004**3, 1e-6)
    assert f"frame 1), {UNCONVERGED}" in found.log and "frame 3), since run-pos-1.xyz" in found.log
    assert "cell must be fixed" in refusal(
        header + " MD| Ensemble Type NPT_I\n" + step(-1.1), "out"
    )


@pytest.mark.parametrize("location", ["job", "job/OUT.ABACUS/running_scf.log"])
def test_abacus(read, refusal, tmp_path, location):
    (tmp_path / "job/OUT.ABACUS").mkdir(parents=True)
    (tmp_path / "job/INPUT").write_text("INPUT_PARAMETERS\n")
    (tmp_path / "job/STRU").write_text(
        f"ATOMIC_SPECIES\nO 16 O.upf\nH 1 H.upf\n\nLATTICE_CONSTANT\n{1 / BOHR}\n\n"
        "LATTICE_VECTORS\n"
        + rows("{} {} {}", BOX)
        + "\nATOMIC_POSITIONS\nCartesian\nO\n0\n1\n0 0 0 1 1 1\nH\n0\n1\n0.9 0 0 1 1 1\n"
    )
    log = tmp_path / "job/OUT.ABACUS/running_scf.log"
    results = " final etot is -6.5 eV\n TOTAL-FORCE (eV/Angstrom)\n O1 1.5 0 0\n H1 -1.5 0 0\n\n"
    log.write_text(" charge density convergence is achieved\n" + results)
    assert_steps(read(None, location), [0.9], [-6.5], 1.5)
    log.write_text(" !! convergence has not been achieved @_@\n" + results)
    assert UNCONVERGED in refusal(None, location)
