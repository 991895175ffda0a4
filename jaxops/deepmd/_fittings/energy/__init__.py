"""ener: a net for each type, from an atom's features to its energy."""

from jaxops.deepmd._fittings.energy import inputs, stored
from jaxops.deepmd._models.fitting import EnergyFitting
from jaxops.deepmd._models.protocols import Kind, StoredFitting

KIND = Kind[StoredFitting](("ener",), EnergyFitting, inputs.KEYS, inputs.read, stored)
