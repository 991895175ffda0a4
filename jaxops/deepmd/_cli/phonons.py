"""``jaxops-dp force-constants``: the files of phonopy and phono3py, and the dispersion."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from ase.cell import Cell
from matplotlib.figure import Figure

from jaxops.deepmd._cli import log, plots, show_results
from jaxops.deepmd._data.stored_arrays import reading
from jaxops.deepmd._errors import InputError
from jaxops.deepmd._runtime import outputs
from jaxops.deepmd.calculator import DP

# In eV/Å and GPa. More moves frequencies by about a part in a thousand.
_RELAXED_FORCE, _RELAXED_STRESS = 1e-3, 0.1


def force_constants(options: Namespace) -> None:
    try:
        from phonopy import Phonopy, file_IO
        from phonopy.structure.atoms import PhonopyAtoms
        from phonopy.structure.cells import guess_primitive_matrix

        if options.order == 3:
            from phono3py import Phono3py
            from phono3py.file_IO import write_fc2_to_hdf5, write_fc3_to_hdf5
    except ImportError as error:
        raise InputError(f'{error}. Install it with `pip install ".[phonons]"` in jaxops') from None
    options.output.mkdir(parents=True, exist_ok=True)
    if options.plot:
        plots.check_path(options.plot)
    outputs.check_writable(options.output / "FORCE_CONSTANTS")
    atoms, names = _read_crystal(options.structure), options.type_map or ()
    calculator = DP(options.model, type_dict={x: i for i, x in enumerate(names)}, exact=True)
    atoms.info = parameters = {"fparam": options.fparam, "aparam": options.aparam}
    atoms.calc, atoms.constraints = calculator, []  # Selective dynamics would hide forces.
    force, stress = abs(atoms.get_forces()).max(), abs(atoms.get_stress()).max() / units.GPa
    if force > _RELAXED_FORCE or stress > _RELAXED_STRESS:
        sizes = f"forces reach {force:.2g} eV/Å, and stresses {stress:.2g} GPa"
        log.warning("%s is not relaxed for this model: %s", options.structure, sizes)
    layout = {"cell": atoms.cell.array, "scaled_positions": atoms.get_scaled_positions()}
    cell = PhonopyAtoms(symbols=atoms.get_chemical_symbols(), masses=atoms.get_masses(), **layout)
    axes = guess_primitive_matrix(cell)
    axes *= np.sign(np.linalg.det(axes))  # phonopy refuses its own guess for a left-handed cell.
    crystal: Any = {"supercell_matrix": np.diag(options.supercell), "primitive_matrix": axes}
    phonons = Phonopy(cell, **crystal)
    supercell, first = phonons.supercell, phonons.primitive.p2s_map
    types = [calculator.type_dict[symbol] for symbol in supercell.symbols]
    derive = partial(calculator.dp.force_constants, supercell.positions, supercell.cell, types)
    phonons.force_constants = second = derive(atoms=first, **parameters)
    with tempfile.TemporaryDirectory() as name:  # So that each file is written whole or not at all.
        folder = Path(name)
        file_IO.write_FORCE_CONSTANTS(second, folder / "FORCE_CONSTANTS", first)
        phonons.save(str(folder / "phonopy_params.yaml"), settings={"force_constants": True})
        if options.order == 3:
            third = derive(order=3, atoms=first, **parameters)
            write_fc2_to_hdf5(second, str(folder / "fc2.hdf5"), first)
            write_fc3_to_hdf5(third, filename=str(folder / "fc3.hdf5"), p2s_map=first)
            Phono3py(cell, **crystal).save(str(folder / "phono3py.yaml"))
        paths = [options.output / path.name for path in sorted(folder.iterdir())]
        outputs.Backup().keep(*paths)
        for path in paths:
            outputs.write_atomically(path, (folder / path.name).read_bytes())
    show_results(*map(str, paths))
    if options.plot:
        plots.save(_dispersion(phonons), options.plot)


def _read_crystal(path: Path) -> Atoms:
    with reading(str(path), "a crystal in a format of ASE's, such as POSCAR"):
        try:
            kind = "vasp" if path.name.upper() in ("POSCAR", "CONTCAR") else None
            atoms: Any = ase.io.read(path, format=kind, do_not_split_by_at_sign=True)
        except OSError:
            raise
        except Exception as error:  # Each of ASE's readers fails in its own way.
            raise ValueError(repr(error)) from error
    if not (len(atoms) and atoms.pbc.all() and atoms.cell.rank == 3):
        raise InputError(f"{path} must hold atoms in a cell that is periodic along all three axes")
    return atoms


def _dispersion(phonons: Any) -> Figure:
    path = Cell(phonons.primitive.cell).bandpath(npoints=400)
    phonons.run_qpoints(path.kpts)
    distances, corners, names = path.get_linear_kpoint_axis()
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(ylabel="frequency (THz)", xlim=(0, distances[-1]))
    axes.plot(distances, phonons.qpoints.frequencies, ".", color="C0", markersize=2)
    axes.set_xticks(corners, [name.replace("G", "Γ") for name in names])
    axes.grid(axis="x")
    return figure
