"""The running LAMMPS, which knows what ML-IAP does not pass on: the step, atom IDs and ranks."""

from typing import Any

import numpy as np

from jaxops.deepmd._errors import InputError


class Instance:
    """From the pointer that LAMMPS's ``python`` command passes for ``SELF``."""

    def __init__(self, pointer: Any) -> None:
        from lammps.core import lammps

        self._lammps = lammps(ptr=pointer)
        self.rank = self._lammps.extract_setting("world_rank")
        self.ranks = self._lammps.extract_setting("world_size")
        self._world = self._lammps.get_mpi_comm() if self.ranks > 1 else None
        if self.ranks > 1 and self._world is None:
            raise InputError("the deviation on several ranks needs mpi4py, built for LAMMPS's MPI")
        if (units := self._lammps.extract_global("units")) != "metal":
            raise InputError(f"the units are {units}, but a model needs `units metal`")
        if not self._lammps.extract_setting("tag_enable"):
            raise InputError("the deviation needs atom IDs; remove `atom_modify id no`")

    @property
    def step(self) -> int:
        return self._lammps.extract_global("ntimestep")

    def atom_ids(self, count: int) -> np.ndarray:
        """Of this rank's first `count` atoms. A ghost has the ID of the atom that it copies."""
        return self._lammps.numpy.extract_atom("id", nelem=count) if count else np.zeros(0, int)

    def exchange(self, parts: list[Any]) -> list[Any]:
        """Send one part to each rank, and return those that came."""
        return parts if self._world is None else self._world.alltoall(parts)

    def gather(self, part: Any) -> list[Any]:
        """Every rank's part on rank 0, and none on the others."""
        return [part] if self._world is None else self._world.gather(part) or []
