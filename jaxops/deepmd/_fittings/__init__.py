"""The fittings, a folder each. The first is the one of an input that names no type."""

from jaxops.deepmd._fittings import energy

FITTINGS = (energy.KIND,)
