"""A tiny model, whose energies show which atoms and cell were read from a file."""

import functools

import numpy as np
from scipy.constants import physical_constants

from tests.deepmd.model_by_hand import atom_energies_by_hand, random_model

HARTREE = physical_constants["Hartree energy in eV"][0]
BOHR = physical_constants["Bohr radius"][0] * 1e10
TYPES = ("O", "H", "D")


@functools.cache
def model():
    return random_model(sel=(100, 200, 40), type_map=TYPES)


def energy_of(symbols, coord, box=None):
    atype = np.array([TYPES.index(symbol) for symbol in symbols])
    box = None if box is None else np.array(box, float)
    return atom_energies_by_hand(model(), np.array(coord, float), box, atype, 3).sum().real
