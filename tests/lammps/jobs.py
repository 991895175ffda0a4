"""Real LAMMPS jobs. Starting a rank is most of their cost, so each job has many stages."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.checkout import ROOT

PROGRAMS = Path(sys.executable).parent
BAR = 1.6021765e6  # LAMMPS's own value of 1 eV/Å³.
MASS = 60
ENVIRONMENT = {
    "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
    "JAX_PLATFORMS": "cpu",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Shared memory only, and a waiting rank leaves its core to the others.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}

needs_lammps = pytest.mark.skipif(
    not (shutil.which("lmp", path=PROGRAMS) or os.environ.get("JAXOPS_REQUIRE_LAMMPS")),
    reason="LAMMPS is not in this environment; use `make test-lammps`",
)


@dataclass
class Frame:
    """Atoms in order of their IDs, with LAMMPS's types counted from 0."""

    coord: np.ndarray
    box: np.ndarray
    types: np.ndarray
    step: int = 0
    force: np.ndarray | None = None
    energies: np.ndarray | None = None
    owners: np.ndarray | None = None
    velocity: np.ndarray | None = None
    energy: float | None = None
    virial: np.ndarray | None = None
    flux: np.ndarray | None = None


def run_lammps(folder, script, ranks=1, options=(), **environment):
    (folder / "in.lammps").write_text(script)
    launcher = ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none"] * (ranks > 1)
    with subprocess.Popen(
        [*launcher, "lmp", "-in", "in.lammps", *options],
        cwd=folder,
        env=os.environ | ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            job.terminate()  # Unlike a kill, this lets mpirun end its ranks.
            pytest.fail(f"the job hangs:\n{job.communicate()[0][-3000:]}")
    return job.returncode, output


def write_data(path, frame, ntypes=3, bond=None):
    """The IDs have gaps, and the atoms come in reverse order. A `bond` is two atoms' indices."""
    (x, _, _), (xy, y, _), (xz, yz, z) = frame.box
    atoms = [
        f"{2 * n + 1} {'1 ' * bool(bond)}{kind + 1} {' '.join(map(str, position))}"
        for n, (kind, position) in enumerate(zip(frame.types, frame.coord, strict=True))
    ]
    header = f"atoms\n\n{len(atoms)} atoms\n{ntypes} atom types\n"
    cell = f"0 {x} xlo xhi\n0 {y} ylo yhi\n0 {z} zlo zhi\n{xy} {xz} {yz} xy xz yz\n"
    body = "\nAtoms\n\n" + "\n".join(reversed(atoms)) + "\n"
    if bond:
        header += "1 bonds\n1 bond types\n1 extra bond per atom\n4 extra special per atom\n"
        body += f"\nBonds\n\n1 1 {2 * bond[0] + 1} {2 * bond[1] + 1}\n"
    path.write_text(header + cell + body)


def start(data, settings="units metal"):
    """The ranks divide the cell along x."""
    return f"clear\n{settings}\nprocessors * 1 1\nread_data {data}\nmass * {MASS}\n"


def dumped(name, every):
    return f"""
compute atom_energy all pe/atom
dump frames all custom {every} {name}.dump id type x y z fx fy fz c_atom_energy proc vx vy vz
dump_modify frames sort id format float %.17g first yes
"""


def recorded(name, command="run 0", every=1000, flux=False):
    """Run a command, and keep its frames for `read_frames`."""
    values = ["step", "pe", "etotal", *(f"c_virial[{n}]" for n in range(1, 7))]
    values += [f"c_heat_flux[{n}]" for n in range(1, 7)] * flux
    row = " ".join(f"$({value}:%.17g)" for value in values)
    return f"""{dumped(name, every)}
compute virial all pressure NULL virial
thermo_style custom {" ".join(values)}
thermo {every}
{command}
print "{row}" file {name}.totals
undump frames
thermo_style one
uncompute atom_energy
uncompute virial
"""


def read_frames(folder, name):
    """After `recorded`, the last frame also has the totals."""
    frames = []
    for text in (folder / f"{name}.dump").read_text().split("ITEM: TIMESTEP\n")[1:]:
        lines = text.splitlines()
        (x0, x1, xy), (y0, y1, xz), (z0, z1, yz) = np.loadtxt(lines[4:7])
        width, depth = x1 - x0 - np.ptp([0, xy, xz, xy + xz]), y1 - y0 - abs(yz)
        box = np.array([[width, 0, 0], [xy, depth, 0], [xz, yz, z1 - z0]])
        table = np.loadtxt(lines[8:], ndmin=2)
        types, step = table[:, 1].astype(int) - 1, int(lines[0])
        results = table[:, 5:8], table[:, 8], table[:, 9], table[:, 10:]
        frames.append(Frame(table[:, 2:5], box, types, step, *results))
    if not (totals := folder / f"{name}.totals").exists():
        return frames
    step, energy, _, xx, yy, zz, xy, xz, yz, *flux = np.loadtxt(totals)
    last = frames[-1]
    last.flux = np.array(flux)
    assert last.step == step
    pressure = np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
    last.energy, last.virial = energy, pressure * np.linalg.det(last.box) / BAR
    return frames
