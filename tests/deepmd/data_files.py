"""Small systems written in each format, for the tests of the readers."""

import ase.io
import h5py
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator


def random_arrays(nframes=4, natoms=3, seed=0):
    """Arrays by file stem. A frame's energy is its number, so that it can be recognised."""
    random = np.random.default_rng(seed)
    return {
        "coord": random.uniform(0, 5, (nframes, 3 * natoms)),
        "box": np.tile(5 * np.eye(3).ravel(), (nframes, 1)),
        "energy": np.arange(nframes, dtype=float),
        "force": random.normal(size=(nframes, 3 * natoms)),
    }


def write_types(folder, types, names):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "type.raw").write_text("\n".join(map(str, types)) + "\n")
    if names:
        (folder / "type_map.raw").write_text("\n".join(names) + "\n")


def write_npy(folder, *sets, types=(0, 1, 1), names=("O", "H")):
    write_types(folder, types, names)
    for number, arrays in enumerate(sets):
        (folder / f"set.{number:03}").mkdir()
        for stem, values in arrays.items():
            np.save(folder / f"set.{number:03}" / stem, values)
    return folder


def write_raw(folder, arrays, types=(0, 1, 1), names=("O", "H")):
    write_types(folder, types, names)
    for stem, values in arrays.items():
        np.savetxt(folder / f"{stem}.raw", values)
    return folder


def write_hdf5(path, arrays, types=(0, 1, 1), group="/", **storage):
    with h5py.File(path, "a", userblock_size=512) as file:
        system = file.require_group(group)
        system["type.raw"] = types
        system["type_map.raw"] = np.array([b"O", b"H"])
        for stem, values in arrays.items():
            system.create_dataset(f"set.000/{stem}.npy", data=values, **storage)
    return path


def write_counted(folder, set_sizes, natoms=3, first=0):
    """A system whose energies count its frames from ``first``, across its sets."""
    sets = [random_arrays(size, natoms) for size in set_sizes]
    for arrays, start in zip(sets, np.cumsum([first, *set_sizes]), strict=False):
        arrays["energy"] += start
    return write_npy(folder, *sets, types=[0] * natoms)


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
