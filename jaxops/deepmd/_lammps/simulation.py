"""The running LAMMPS, which knows what ML-IAP does not pass on: units, computes, IDs and ranks.

It lets a model check the script around it, sum over ghost atoms, and supply a heat flux.
"""

import ctypes
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._lammps import quoted
from jaxops.deepmd._lammps.process import prepare_process

_BOLTZMANN = 8.617343e-5  # LAMMPS's value in eV/K. `pair_style deepmd` converts by it too.
_ATOM_ENERGY, _ATOM_VIRIAL = 2, 4  # The bits of eflag and vflag on steps that need these.
# Pairs this near the cutoff, in Å, weigh next to nothing, and a list with no skin may miss them.
_MARGIN = 0.05
_LONE_ENERGY = 1e-4  # In eV: above the rounding of float32, and far below kT.
_FLUX_INPUTS = {"ke/atom", "pe/atom", "stress/atom"}
_FLUX_ADVICE = (
    "it is wrong for a many-body model. Put the keyword heat_flux between the quotes of the python "
    "line, and use c_heat_flux instead"
)


class Simulation:
    """All ranks make each call together. `invoke_line` is the script's line that makes one."""

    def __init__(self, pointer: Any, invoke_line: str) -> None:
        from lammps.core import lammps

        self._lammps, self._invoke_line = lammps(ptr=pointer), invoke_line
        setting = self._lammps.extract_setting
        self.rank, self._ranks = setting("world_rank"), setting("world_size")
        prepare_process(setting("universe_rank"), setting("universe_size"))
        self.electron_volt = 1.0  # In LAMMPS's unit of energy.
        if setting("box_exist"):  # In other lengths than Å, the run may never reach the model.
            self._read_units()
        self._bonds, self._first_style = 0, None
        # Only a command tells the computes' styles, and LAMMPS takes none during a run.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "computes")
            self._lammps.command(f"info computes out overwrite {quoted(str(path))}")
            text = "" if self.rank else path.read_text()
        self._styles = dict(re.findall(r"(\w+), +style = ([^,]+?)(?:/kk[^,]*|/omp)?,", text))

    @property
    def step(self) -> int:
        return self._lammps.extract_global("ntimestep")

    def where(self, *atoms: int) -> str:
        """The step and the IDs of atoms or ghosts of this rank, for a message."""
        ids = " and ".join(str(self._lammps.numpy.extract_atom("id")[atom]) for atom in atoms)
        return f"step {self.step}" + f", atom ID{'s' * (len(atoms) > 1)} {ids}" * bool(atoms)

    def check(
        self, data: Any, centre: np.ndarray, cutoff: float, lone_energies: Callable[[], np.ndarray]
    ) -> None:
        """Refuse a script that would give wrong physics, before the model takes ML-IAP's `data`."""
        lammps = self._lammps
        # The flag of a run's first evaluation, which the Python module does not wrap.
        is_setup = ctypes.c_int.from_address(lammps.lib.lammps_last_thermo(lammps.lmp, b"setup", 0))
        if is_setup:
            self._read_units()
            groups = filter(None, lammps.available_ids("group"))
            has_deletions = any("gcmc_exclusion_group" in name for name in groups)
            if has_deletions and np.abs(lone := lone_energies()).max() > _LONE_ENERGY:
                raise InputError(
                    "fix gcmc and charge/regulation delete an atom by hiding its neighbours, but a "
                    f"lone atom has {lone.round(6).tolist()} eV. Train with atom_ener 0 for each "
                    "type, on energies relative to lone atoms"
                )
        bonds, self._bonds = self._bonds, lammps.extract_global("nbonds")
        if is_setup or bonds == 0 < self._bonds:  # A fix may create the first bond during a run.
            self._check_pairs(data, centre, cutoff - _MARGIN)
        if data.eflag & _ATOM_ENERGY and data.vflag & _ATOM_VIRIAL and self.rank == 0:
            self._check_computes()

    def _read_units(self) -> None:
        if (units := self._lammps.extract_global("units")) not in ("metal", "real"):
            raise InputError(f"the units are {units}, but a model needs `units metal` or `real`")
        self.electron_volt = self._lammps.extract_global("boltz") / _BOLTZMANN

    def _check_pairs(self, data: Any, centre: np.ndarray, radius: float) -> None:
        """Count each atom's neighbours afresh, since many settings take pairs out of the list."""
        if not data.nlistatoms:
            return
        x, seen = self._lammps.numpy.extract_atom("x"), np.flatnonzero(data.elems >= 0)
        tree, atoms = KDTree(x[seen]), data.iatoms
        rij, neighbor = (data.rij, data.pair_j) if data.npairs else (np.zeros((0, 3)), centre)
        listed = np.bincount(centre, np.linalg.norm(rij, axis=1) < radius + 1e-6, len(atoms))
        # The tree counts an atom among its own neighbours.
        present = tree.query_ball_point(x[atoms], radius, return_length=True) - 1
        if len(short := np.flatnonzero(listed < present)):
            atom = atoms[short[0]]
            near = set(seen[tree.query_ball_point(x[atom], radius)])
            hidden = min(near.difference([atom], neighbor[centre == short[0]]))
            raise InputError(
                f"{self.where(atom, hidden)}: LAMMPS hides this pair from the model, which needs "
                "all within its cutoff. With bonds, add the line\nspecial_bonds lj/coul 1 1 1\n"
                "Use no `neigh_modify exclude`, and under `hybrid` leave atoms out only as NULL"
            )

    def _check_computes(self) -> None:
        """Refuse ``compute heat/flux``, and computes that came too late to rule it out."""
        names = self._lammps.available_ids("compute")
        for name in names:
            if self._styles.get(name) == "heat/flux":
                raise InputError(f"remove compute {name}: as a compute heat/flux, {_FLUX_ADVICE}")
        # jaxops and fixes such as npt define computes of their own.
        own = re.compile(r"jaxops_\w+|\w+_(temp|press)" + "|heat_flux" * self._has_heat_flux())
        styles = {name: self._styles.get(name) for name in names if not own.fullmatch(name)}
        unknown = [name for name, style in styles.items() if style is None]
        # A compute heat/flux comes after those that it takes as inputs.
        if suspects := unknown[len(_FLUX_INPUTS - set(styles.values())) :]:
            raise InputError(
                f"the model cannot see the style of compute {', '.join(suspects)}. If one is a "
                f"compute heat/flux, {_FLUX_ADVICE}. If not, repeat this line after the computes:\n"
                + self._invoke_line
            )

    def _has_heat_flux(self) -> bool:
        return self._lammps.has_id("fix", "jaxops_virial")

    def define_heat_flux(self) -> None:
        """Give the script c_heat_flux, with the six components of ``compute heat/flux``.

        LAMMPS evaluates it, since the velocities are half a step behind when the model is called.
        Its atomic virials serve for all other forces, and `tally_heat_flux` corrects the model's.
        """
        if self._has_heat_flux():
            return
        lines = [
            "fix jaxops_virial all property/atom d2_jaxops_virial 9 writedata no",
            "compute jaxops_ke all ke/atom",
            "compute jaxops_pe all pe/atom",
            "compute jaxops_stress all stress/atom NULL virial",
        ]
        pressure = self._lammps.extract_global("nktv2p")  # A unit of energy per volume.
        for row, (a, columns) in enumerate(zip("xyz", ("145", "426", "563"), strict=True)):
            work = "+".join(
                f"(d2_jaxops_virial[{3 * row + n}]-c_jaxops_stress[{column}]/{pressure!r})*v{b}"
                for n, b, column in zip((1, 2, 3), "xyz", columns, strict=True)
            )
            lines.append(f"variable jaxops_carried_{a} atom (c_jaxops_ke+c_jaxops_pe)*v{a}")
            lines.append(f"variable heat_flux_{a} atom v_jaxops_carried_{a}+{work}")
        sums = " ".join(f"v_{name}_{a}" for name in ("heat_flux", "jaxops_carried") for a in "xyz")
        self._lammps.commands_list([*lines, f"compute heat_flux all reduce sum {sums}"])

    def tally_heat_flux(self, style: Any, data: Any, gradient: np.ndarray) -> None:
        """Store for each atom the virial that a heat flux needs, less what ML-IAP gives it."""
        if not (data.vflag & _ATOM_VIRIAL and self._has_heat_flux()):
            return
        if self._lammps.extract_global("pair_style").startswith("hybrid/scaled"):
            advice = "use hybrid/overlay"
            raise InputError(f"heat_flux cannot see the factors of hybrid/scaled; {advice}")
        rij = data.rij if data.npairs else gradient
        virials = -rij[:, :, None] * gradient[:, None]
        of_centre, of_neighbor = pair_sums(data, virials.reshape(-1, 9))
        # A pair's energy flows as its neighbour moves, so all nine components belong to that atom.
        # ML-IAP gives each atom half of the upper triangle, which LAMMPS takes as symmetric.
        given = (of_centre + of_neighbor)[:, [0, 1, 2, 1, 4, 5, 2, 5, 8]] / 2
        _, correction = self.sum_over_ghosts(of_neighbor - given)
        self._first_style = self._first_style or style  # Any others of a hybrid add to its values.
        if len(correction):
            stored = self._lammps.numpy.extract_atom("d2_jaxops_virial")[: len(correction)]
            stored[:] = correction if style is self._first_style else stored + correction

    def sum_over_ghosts(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a row for each atom and ghost: the IDs of the rank's atoms, and their rows' sums."""
        if not self._lammps.extract_setting("tag_enable"):
            raise InputError("a deviation or heat flux needs atom IDs; remove `atom_modify id no`")
        ids = self._lammps.numpy.extract_atom("id") if len(values) else np.zeros(0, int)
        # All rows of an ID go to the rank that the ID names, and that returns their sum to each.
        order = np.argsort(ids % self._ranks)
        parts = np.split(order, np.searchsorted(ids[order] % self._ranks, range(1, self._ranks)))
        their_ids, rows = zip(*self._exchange([(ids[x], values[x]) for x in parts]), strict=True)
        distinct, place = np.unique(np.concatenate(their_ids), return_inverse=True)
        sums = _sums(place, np.concatenate(rows), len(distinct))[place]
        replies = self._exchange(np.split(sums, np.cumsum(list(map(len, rows)))[:-1]))
        own = np.argsort(order)[: self._lammps.extract_setting("nlocal")]
        return ids[: len(own)], np.concatenate(replies)[own]

    def gather(self, part: Any) -> list[Any]:
        """Every rank's part on rank 0, and none on the others."""
        return [part] if self._ranks == 1 else self._world.gather(part) or []

    def _exchange(self, parts: list[Any]) -> list[Any]:
        """Send one part to each rank, and return those that came."""
        return parts if self._ranks == 1 else self._world.alltoall(parts)

    @functools.cached_property
    def _world(self) -> Any:
        if (world := self._lammps.get_mpi_comm()) is None:
            raise InputError("on several ranks, a deviation or heat flux needs mpi4py")
        return world


def pair_sums(data: Any, values: np.ndarray) -> list[np.ndarray]:
    """For each atom and ghost, the sums of its pairs' rows: as the centre, and as the neighbour."""
    ends = (data.pair_i, data.pair_j) if data.npairs else np.zeros((2, 0), int)
    return [_sums(atoms, values, data.ntotal) for atoms in ends]


def _sums(index: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack([np.bincount(index, column, count) for column in rows.T])
